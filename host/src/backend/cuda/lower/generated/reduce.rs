//! Sums, extremes and norms. A short row or a small tile stays in registers, blocks share a long one and leave
//! parts, and a thread loops over any other axis.

use super::body::Body;
use super::elementwise::{QUADS, map_tiling};
use super::grid::{Grid, Tiling};
use super::{FusedStep, Sink, Start};
use crate::Result;
use crate::backend::cuda::generate::{MapKind, Merge, Skeleton};
use crate::backend::cuda::kernel::{THREADS, WARP};
use crate::backend::cuda::lower::Lowering;
use crate::backend::cuda::lower::formula::{Formula, Node};
use crate::backend::cuda::lower::selection::{DIGITS_BYTES, SPAN};
use crate::backend::cuda::lower::tables::KernelJob;
use crate::backend::cuda::lower::tensor::Format;
use crate::plan::{Expr, Reduction, View};

/// A thread may loop over an axis of this length, however few results there are.
const SHORT_AXIS: usize = 256;
/// With this many results, there are threads enough for a longer one.
const MANY_RESULTS: usize = 1 << 16;
/// As in skeletons/tiles.cu.
const TILE_ROWS_AT_ONCE: usize = THREADS / 8;

#[derive(Clone, Copy)]
pub struct Fold {
    pub merge: Merge,
    pub squares: bool,
    pub takes_root: bool,
}

impl From<Reduction> for Fold {
    fn from(reduction: Reduction) -> Self {
        let is_norm = reduction == Reduction::Norm;
        Self { merge: reduction.into(), squares: is_norm, takes_root: is_norm }
    }
}

/// Merges `turns` values of `source`, whose operands each move on by their `turn`.
pub struct Loop {
    pub source: Formula,
    pub turns: usize,
    pub fold: Fold,
    /// Whether it adds the parts of a product, which are summed in f32.
    pub is_of_parts: bool,
}

impl Lowering<'_> {
    /// Reduces the middle axis of `source` seen as `[_, length, inner]`.
    pub(super) fn reduction(
        &self,
        target: &View,
        source: &Expr,
        reduction: Reduction,
        [length, inner]: [usize; 2],
    ) -> FusedStep {
        let fold = Fold::from(reduction);
        let (target, mut formula) = (self.operand(target), self.formula(source));
        // Rows may come from earlier ops of the pass, whose stores a loop's loads would not see.
        if inner == 1 {
            return FusedStep::new(source.len(), formula, Sink::Rows { target, fold, length });
        }

        let ends_axis =
            |&axis: &usize| source.shape[axis..].iter().product::<usize>() == length * inner;
        let axis = (0..source.shape.len()).rfind(ends_axis).filter(|_| length > 1);
        let loops =
            length <= SHORT_AXIS || target.len() >= MANY_RESULTS && length <= u32::MAX as usize;
        for (operand, view) in formula.operands_mut().zip(source.views()) {
            let (Some(axis), mut dims) = (axis, view.dims.clone()) else { break };
            let reduced = dims.remove(axis);
            dims.extend((!loops).then_some(reduced));
            *operand = operand.seen_as(&dims);
            operand.turn = if loops { reduced.stride } else { 0 };
        }
        if !loops {
            return FusedStep::new(source.len(), formula, Sink::Rows { target, fold, length });
        }
        let looped = Loop { source: formula, turns: length, fold, is_of_parts: false };
        FusedStep {
            start: Start::Loop(Box::new(looped)),
            ..FusedStep::store(target, Node::Given.into())
        }
    }

    pub(super) fn lines(&mut self, steps: &[FusedStep], length: usize) -> KernelJob {
        let grid = Grid::fit(steps, Some(length), None);
        // Packing needs pairs of threads.
        let width = length.div_ceil(4 * QUADS).next_power_of_two().max(2);
        let row_blocks = grid.rows.div_ceil(THREADS / width);
        let tiling = Tiling { row_blocks, column_blocks: 1, width, ..Tiling::default() };
        let skeleton = Skeleton::Lines { spans_warps: width > WARP };
        Body::new(&mut self.tables, grid).finish(steps, skeleton, tiling)
    }

    pub(super) fn tiles(&mut self, steps: &[FusedStep], [height, width]: [usize; 2]) -> KernelJob {
        let grid = Grid::fit(steps, Some(width), Some(height * width));
        let tiling = Tiling { row_blocks: 1, column_blocks: 1, ..Tiling::default() };
        let skeleton = Skeleton::Tiles { rows: if height <= TILE_ROWS_AT_ONCE { 1 } else { 4 } };
        Body::new(&mut self.tables, grid).finish(steps, skeleton, tiling)
    }

    /// For steps of which one leaves something for each run of `length` elements.
    pub(super) fn map_to_parts(&mut self, steps: &[FusedStep], length: usize) -> Result<()> {
        let grid = Grid::fit(steps, None, Some(length));
        let tiled = |kind| map_tiling(grid, QUADS, SPAN / (4 * QUADS * THREADS), kind);
        for step in steps {
            match step.sink {
                Sink::FirstDigits { histograms, .. } => {
                    let (skeleton, tiling) = tiled(MapKind::FirstDigits);
                    let mut body = Body::new(&mut self.tables, grid);
                    body.lend_memory(histograms, DIGITS_BYTES / size_of::<u64>());
                    let job = body.finish(steps, skeleton, tiling);
                    self.tables.add_generated(job);
                }
                Sink::Rows { ref target, fold, .. } => {
                    let (skeleton, tiling) = tiled(MapKind::Fold(fold.merge));
                    let count = tiling.row_blocks * tiling.column_blocks;
                    let parts = self.temporary(Format::F64, grid.matrices() * count);
                    let mut body = Body::new(&mut self.tables, grid);
                    body.lend_memory(parts.address, count);
                    let job = body.finish(steps, skeleton, tiling);
                    self.tables.add_generated(job);

                    let (target, fold) = (target.clone(), Fold { squares: false, ..fold });
                    let sink = Sink::Rows { target, fold, length: count };
                    self.generate(vec![FusedStep::new(parts.len(), parts.into(), sink)])?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
