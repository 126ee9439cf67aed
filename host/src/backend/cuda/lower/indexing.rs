//! Gather and scatter.

use bytemuck::NoUninit;

use super::elementwise::Leaf;
use super::tensor::{Format, Operand, Tensor};
use super::{Lowering, last_axis};
use crate::Result;
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::plan::{Dim, Expr, View};

/// About how many of a scatter's indices each block applies.
const INDICES_PER_BLOCK: usize = 2 * THREADS;
/// The kernel's hash has 8 bits.
const MOST_OWNERS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct IndexingJob {
    indices: Tensor,
    values: Tensor,
    indexed: Tensor,
    len: usize,
    per_row: usize,
    row_length: usize,
    span: usize,
    owners: u32,
    adds: bool,
    padding: [u8; 3],
}
const _: () = assert!(size_of::<IndexingJob>() == 184);

impl Lowering<'_> {
    pub(super) fn gather(&mut self, target: &View, source: &View, indices: &View) {
        let job = self.indexing(indices, &self.operand(target), source);
        self.tables.add(Kernel::Gather, &job, job.len.div_ceil(job.span));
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
        let values = self.elements(values, self.buffers.dtype(target).is_index())?;
        let job = self.indexing(indices, &values, target);
        let span = job.per_row * (INDICES_PER_BLOCK / job.per_row).max(1);
        let owners = (span / INDICES_PER_BLOCK).next_power_of_two().min(MOST_OWNERS);
        let job = IndexingJob { span, owners: owners as u32, adds, ..job };
        self.tables.add(Kernel::Scatter, &job, job.len.div_ceil(span) * owners);
        Ok(())
    }

    fn indexing(&mut self, indices: &View, values: &Operand, indexed: &View) -> IndexingJob {
        IndexingJob {
            indices: self.operand(indices).describe(self.tables),
            values: values.describe(self.tables),
            indexed: self.operand(indexed).describe(self.tables),
            len: indices.len(),
            per_row: last_axis(indices),
            row_length: last_axis(indexed),
            span: THREADS,
            owners: 1,
            adds: false,
            padding: [0; 3],
        }
    }

    /// The expression's values, for a kernel that takes an element at a time.
    pub(super) fn elements(&mut self, expr: &Expr, has_wide_target: bool) -> Result<Operand> {
        let formula = self.formula(expr);
        let is_wide = has_wide_target || formula.is_wide();
        match formula.as_leaf() {
            Some(Leaf::Tensor(operand)) => Ok(operand.clone()),
            Some(&Leaf::Constant(value)) => {
                let value = if is_wide { value } else { f64::from(value as f32) };
                let mut constant = self.constants(&[value]);
                constant.dims[0] = Dim { size: expr.len(), stride: 0 };
                Ok(constant)
            }
            _ => {
                self.evaluated(formula, if is_wide { Format::F64 } else { Format::F32 }, expr.len())
            }
        }
    }
}
