//! How a generated kernel sees a job's elements: as a stack of matrices, with two axes to the stack.

use smallvec::SmallVec;

use super::{FusedStep, Packed};
use crate::backend::cuda::lower::tensor::Operand;

/// Each matrix takes a block at least, which smaller ones would leave mostly idle.
const SMALLEST_MATRIX: usize = 512;

#[derive(Clone, Copy)]
pub struct Grid {
    pub stack: [usize; 2],
    pub rows: usize,
    pub columns: usize,
}

/// How a grid is shared out. It depends on shapes alone, so every GPU adds in the same order.
/// With the grid, these are the fields of `Grid` in skeletons/operands.cu.
#[derive(Clone, Copy, Default)]
pub struct Tiling {
    pub row_blocks: usize,
    pub column_blocks: usize,
    /// Threads along a row: a power of two.
    pub width: usize,
    pub span: usize,
    pub thin: usize,
}

impl Grid {
    /// For a shape that ends with a matrix's two axes.
    pub fn of_matrices(shape: &[usize]) -> Self {
        let (stack, matrix) = shape.split_at(shape.len() - 2);
        let inner = stack.iter().copied().rfind(|&size| size > 1).unwrap_or(1);
        let outer = stack.iter().product::<usize>() / inner;
        Self { stack: [outer, inner], rows: matrix[0], columns: matrix[1] }
    }

    /// One on which as many operands as possible have plain strides. The length of a row, or of
    /// a matrix, may be given.
    pub fn fit(steps: &[FusedStep], columns: Option<usize>, matrix: Option<usize>) -> Self {
        let (len, mut cuts) = (steps[0].len, SmallVec::<[usize; 8]>::new());
        for step in steps {
            cuts.extend(step.operands().flat_map(ends_of_axes));
            for Packed { bytes, bits, fields } in step.packed() {
                let row = (fields * usize::from(*bits)).div_ceil(8);
                let rows = ends_of_axes(bytes).filter(|end| end.is_multiple_of(row));
                cuts.extend(rows.map(|end| end / row * fields));
            }
        }
        let next = |after: usize, least: usize, within: usize| {
            let fits = |cut: &usize| cut.is_multiple_of(after) && within.is_multiple_of(*cut);
            let later = cuts.iter().copied().filter(|&cut| cut > after && cut >= least);
            later.filter(fits).min().unwrap_or(within)
        };
        let columns = columns.unwrap_or_else(|| next(1, 0, matrix.unwrap_or(len)));
        let matrix = matrix.unwrap_or_else(|| next(columns, SMALLEST_MATRIX, len));
        let run = next(matrix, 0, len);
        Self { stack: [len / run, run / matrix], rows: matrix / columns, columns }
    }

    pub fn matrices(self) -> usize {
        self.stack[0] * self.stack[1]
    }

    /// The same stack of other matrices.
    pub fn with(self, rows: usize, columns: usize) -> Self {
        Self { rows, columns, ..self }
    }

    pub fn shape(self) -> [usize; 4] {
        [self.stack[0], self.stack[1], self.rows, self.columns]
    }
}

/// After how many elements each of its axes but the outermost starts again.
fn ends_of_axes(operand: &Operand) -> impl Iterator<Item = usize> {
    let sizes = operand.dims[1..].iter().rev().map(|dim| dim.size);
    sizes.scan(1, |run, size| Some(std::mem::replace(run, *run * size) * size))
}
