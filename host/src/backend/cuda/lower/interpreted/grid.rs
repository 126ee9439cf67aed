//! How the interpreter sees a job's elements.

use crate::backend::cuda::kernel::THREADS;
use crate::backend::cuda::lower::Tables;
use crate::backend::cuda::lower::tensor::{Operand, Tensor};

/// A thread's patch has this many rows and columns, as in kernels/tile.cu.
pub const SIDE: usize = 4;
/// The elements that a block takes at a time.
pub const TILE: usize = THREADS * SIDE * SIDE;

/// A job's elements, as a stack of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub matrices: usize,
    /// Of one matrix, whose last row may be short.
    pub len: usize,
    pub columns: usize,
}

impl Grid {
    pub fn new(matrices: usize, rows: usize, columns: usize) -> Self {
        Self { matrices, len: rows * columns, columns }
    }

    pub fn rows(self) -> usize {
        self.len.div_ceil(self.columns)
    }
}

impl Operand {
    /// For kernels that take a patch of `grid` at a time.
    pub fn describe_on(&self, grid: Grid, tables: &mut Tables) -> Tensor {
        let mut tensor = self.describe(tables);
        if let Some(strides) = self.strides_in(grid) {
            ([tensor.row_stride, tensor.column_stride], tensor.is_tiled) = (strides, true);
        }
        tensor
    }

    /// The strides down and across each of the grid's matrices, if two will do.
    fn strides_in(&self, grid: Grid) -> Option<[usize; 2]> {
        let Grid { len, columns, .. } = grid;
        match self.dims[..] {
            [.., last] if last.size.is_multiple_of(len) => {
                Some([columns * last.stride, last.stride])
            }
            [.., outer, last] if last.size == columns && len.is_multiple_of(columns) => {
                outer.size.is_multiple_of(len / columns).then_some([outer.stride, last.stride])
            }
            _ => None,
        }
    }
}
