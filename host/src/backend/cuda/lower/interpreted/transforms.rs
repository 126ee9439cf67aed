//! Hadamard transforms and tables, by way of their source's values in working memory.

use crate::Result;
use crate::backend::cuda::code::{Reloc, Relocatable, relocatable};
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::backend::cuda::lower::tensor::Format;
use crate::backend::cuda::lower::{Lowering, last_axis};
use crate::plan::{Expr, LONGEST_FUSED_ROW, TableUse, View, hadamard_factor};

/// Elements to a block, as in kernels/transforms.cu.
const SPAN: usize = 16 * THREADS;
const _: () = assert!(SPAN.is_multiple_of(LONGEST_FUSED_ROW), "a block must have whole rows");

relocatable! {
    struct HadamardJob {
        values: Reloc,
        len: usize,
        length: u32,
        factor_bits: u32,
    }
}
const _: () = assert!(size_of::<HadamardJob>() == 24);

relocatable! {
    struct TableJob {
        values: Reloc,
        len: usize,
        entries: Reloc,
        stride: usize,
        entry_count: u32,
        searches: bool,
        padding: [u8; 3],
    }
}
const _: () = assert!(size_of::<TableJob>() == 40);

impl Lowering<'_> {
    pub(super) fn hadamard(&mut self, target: &View, source: &Expr) -> Result<()> {
        let (len, length) = (target.len(), last_axis(target));
        let factor_bits = hadamard_factor(length).to_bits();
        self.assign_with(target, source, Kernel::Hadamard, |values| HadamardJob {
            values,
            len,
            length: length as u32,
            factor_bits,
        })
    }

    pub(super) fn table(
        &mut self,
        target: &View,
        source: &Expr,
        table: &View,
        usage: TableUse,
    ) -> Result<()> {
        let table = self.operand(table);
        self.assign_with(target, source, Kernel::Table, |values| TableJob {
            values,
            len: target.len(),
            entries: table.address,
            stride: table.dims[0].stride,
            entry_count: table.len() as u32,
            searches: usage == TableUse::Search,
            padding: [0; 3],
        })
    }

    fn assign_with<Job: Relocatable>(
        &mut self,
        target: &View,
        source: &Expr,
        kernel: Kernel,
        job: impl FnOnce(Reloc) -> Job,
    ) -> Result<()> {
        let values = self.evaluated(self.formula(source), Format::F32, source.len())?;
        self.tables.add(kernel, &job(values.address), source.len().div_ceil(SPAN));
        self.assign(self.operand(target), values.into())
    }
}
