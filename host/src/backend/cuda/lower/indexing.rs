//! Gather and scatter.

use bytemuck::NoUninit;

use super::formula::Node;
use super::tensor::{Format, Operand, Tensor};
use super::{Lowering, last_axis};
use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::backend::cuda::kernel::{Kernel, THREADS, WARP, WARPS};
use crate::plan::{Dim, Expr, View};

/// These are as in kernels/indexing.cu.
const CHUNK: usize = 8 * THREADS;
const MOST_BINS: usize = 4 * THREADS;
const TERM_BYTES: usize = 16;

/// A warp takes a row's terms sooner than two launches could sort this many.
const SHORT_ROW: usize = 8 * WARP;
/// So many rows keep as many warps busy as bins would.
const MANY_ROWS: usize = MOST_BINS / 4;

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
enum Method {
    #[default]
    AnyOrder,
    ByRow,
    SortChunks,
    ByBin,
}
without_relocs!(Method);

relocatable! {
    struct IndexingJob {
        indices: Tensor,
        values: Tensor,
        indexed: Tensor,
        len: usize,
        per_row: usize,
        row_length: usize,
        terms: Reloc,
        starts: Reloc,
        bins: u32,
        method: Method,
        adds: bool,
        is_wide: bool,
        padding: u8,
    }
}
const _: () = assert!(size_of::<IndexingJob>() == 216);

impl Lowering<'_> {
    pub(super) fn gather(&mut self, target: &View, source: &View, indices: &View) {
        let job = self.indexing(indices, &self.operand(target), source);
        self.tables.add(Kernel::Gather, &job, job.len.div_ceil(THREADS));
    }

    pub(super) fn scatter(
        &mut self,
        target: &View,
        indices: &View,
        values: &Expr,
        adds: bool,
    ) -> Result<()> {
        if indices.len() == 0 {
            return Ok(());
        }
        let is_wide = self.operand(target).format.is_wide() || self.formula(values).is_wide();
        let values = self.elements(values, is_wide)?;
        let mut job = IndexingJob { adds, is_wide, ..self.indexing(indices, &values, target) };
        let rows = job.len / job.per_row;
        let warps = if !adds && values.dims.iter().all(|dim| dim.stride == 0) {
            job.len.div_ceil(WARP)
        } else if job.per_row <= SHORT_ROW || rows >= MANY_ROWS {
            job.method = Method::ByRow;
            rows
        } else {
            let chunks = job.len.div_ceil(CHUNK);
            let bins = (job.len / WARP).next_power_of_two().min(MOST_BINS);
            job.terms = self.tables.workspace(job.len * TERM_BYTES);
            job.starts = self.temporary(Format::U16, chunks * (bins + 1)).address;
            (job.method, job.bins) = (Method::SortChunks, bins as u32);
            self.tables.add(Kernel::Scatter, &job, chunks);
            job.method = Method::ByBin;
            bins
        };
        self.tables.add(Kernel::Scatter, &job, warps.div_ceil(WARPS));
        Ok(())
    }

    fn indexing(&mut self, indices: &View, values: &Operand, indexed: &View) -> IndexingJob {
        IndexingJob {
            indices: self.operand(indices).describe(&mut self.tables),
            values: values.describe(&mut self.tables),
            indexed: self.operand(indexed).describe(&mut self.tables),
            len: indices.len(),
            per_row: last_axis(indices),
            row_length: last_axis(indexed),
            ..IndexingJob::default()
        }
    }

    /// The expression's values, for a kernel that takes an element at a time. Unless `is_wide`,
    /// that must round them to f32.
    pub(super) fn elements(&mut self, expr: &Expr, is_wide: bool) -> Result<Operand> {
        let formula = self.formula(expr);
        match &formula.0[..] {
            [Node::Load(operand)] => Ok(operand.clone()),
            &[Node::Number(number)] => {
                let one = Operand::contiguous(self.tables.put(&[number]), Format::F64, 1);
                Ok(one.seen_as(&[Dim { size: expr.len(), stride: 0 }]))
            }
            _ => {
                let is_wide = is_wide || formula.is_wide();
                self.evaluated(formula, if is_wide { Format::F64 } else { Format::F32 }, expr.len())
            }
        }
    }
}
