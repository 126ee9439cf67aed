//! Gram-Schmidt, with a block for each matrix.

use bytemuck::NoUninit;

use super::tensor::{Format, Tensor};
use super::{Lowering, last_axis};
use crate::backend::cuda::kernel::{Kernel, WARP};
use crate::plan::View;

const MOST_THREADS: usize = 1024;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct OrthonormalizeJob {
    target: Tensor,
    wide: usize,
    rows: usize,
    columns: usize,
    epsilon: f64,
}
const _: () = assert!(size_of::<OrthonormalizeJob>() == 80);

impl Lowering<'_> {
    pub(super) fn orthonormalize(&mut self, target: &View, epsilon: f64) {
        let (rows, columns) = (target.dims[target.dims.len() - 2].size, last_axis(target));
        let job = OrthonormalizeJob {
            target: self.operand(target).describe(self.tables),
            wide: self.temporary(Format::F64, target.len()).address,
            rows,
            columns,
            epsilon,
        };
        let threads = rows.next_multiple_of(WARP).min(MOST_THREADS);
        let matrices = target.len() / (rows * columns);
        self.tables.add_with_threads(Kernel::Orthonormalize, &job, matrices, threads);
    }
}
