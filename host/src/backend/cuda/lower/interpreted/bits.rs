//! Packing and unpacking, by way of 16-bit fields in working memory.

use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable};
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::backend::cuda::lower::tensor::{Format, Operand, Tensor};
use crate::backend::cuda::lower::{Lowering, last_axis};
use crate::plan::{Dim, Expr, View};

const GROUP: usize = 8;

relocatable! {
    struct BitsJob {
        bytes: Tensor,
        groups: Reloc,
        group_count: usize,
        row_groups: usize,
        row_fields: usize,
        row_bytes: usize,
        bits: u32,
        packs: bool,
        padding: [u8; 3],
    }
}
const _: () = assert!(size_of::<BitsJob>() == 104);

impl Lowering<'_> {
    pub(super) fn pack(&mut self, target: &View, source: &Expr, bits: u32) -> Result<()> {
        let (job, fields) = self.fields(target, source.shape.last().copied().unwrap_or(1), bits);
        self.assign(fields, self.formula(source))?;
        let job = BitsJob { packs: true, ..job };
        self.tables.add(Kernel::Bits, &job, job.group_count.div_ceil(THREADS));
        Ok(())
    }

    pub(super) fn unpack(&mut self, target: &View, source: &View, bits: u32) -> Result<()> {
        let (job, fields) = self.fields(source, last_axis(target), bits);
        self.tables.add(Kernel::Bits, &job, job.group_count.div_ceil(THREADS));
        self.assign(self.operand(target), fields.into())
    }

    /// A job that unpacks, and its fields.
    fn fields(&mut self, packed: &View, row_fields: usize, bits: u32) -> (BitsJob, Operand) {
        let (row_bytes, row_groups) = (last_axis(packed), row_fields.div_ceil(GROUP));
        let rows = packed.len() / row_bytes;
        let mut fields = self.temporary(Format::U16, rows * row_groups * GROUP);
        fields.dims[0].size = rows * row_fields;
        if rows > 1 && !row_fields.is_multiple_of(GROUP) {
            fields.dims[0].size = row_fields;
            fields.dims.insert(0, Dim { size: rows, stride: row_groups * GROUP });
        }
        let mut bytes = self.operand(packed).describe(&mut self.tables);
        bytes.column_stride = packed.dims.last().map_or(1, |dim| dim.stride);
        let job = BitsJob {
            bytes,
            groups: fields.address,
            group_count: rows * row_groups,
            row_groups,
            row_fields,
            row_bytes,
            bits,
            packs: false,
            padding: [0; 3],
        };
        (job, fields)
    }
}
