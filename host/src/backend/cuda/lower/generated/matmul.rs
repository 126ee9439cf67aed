//! Matrix products. A job walks the largest operand once, and the other two are its factors or its
//! sums. Up to a thin width of 4 those stay in registers, and beyond it they go through tiles.

use super::body::Body;
use super::elementwise::{QUADS, map_tiling};
use super::grid::{Grid, Tiling};
use super::reduce::{Fold, Loop};
use super::{FusedStep, Sink, Start};
use crate::Result;
use crate::backend::cuda::generate::{MapKind, Merge, Skeleton, Tile};
use crate::backend::cuda::kernel::{THREADS, WARP};
use crate::backend::cuda::lower::formula::Formula;
use crate::backend::cuda::lower::tables::KernelJob;
use crate::backend::cuda::lower::tensor::{Format, Operand};
use crate::backend::cuda::lower::{Lowering, NOT_WORTH_A_LAUNCH, transposed};
use crate::backend::cuda::too_large;
use crate::plan::{Expr, Matmul, Streamed, Watch};

const THIN: usize = 4;
/// The most of the thin axis that one walk serves.
const WIDEST: usize = 256;
/// One thread adds up the parts of a sum.
const MOST_PARTS: usize = 128;
/// Blocks share a summed axis in runs of at least this, and of this many times the thin width. So
/// the parts stay small beside the walked operand.
const LEAST_SPAN: usize = 256;
const LEAST_SPAN_IN_WIDTHS: usize = 8;
/// Up to this thin width a product mostly waits for memory, so tensor cores would gain little.
const WIDEST_WITHOUT_TENSOR_CORES: usize = 32;
/// Kernels count along a window's side in 32 bits.
const LONGEST_SPAN: usize = 1 << 30;
/// A job with this many blocks fills a GPU without sharing its sums.
const ENOUGH_BLOCKS: usize = 256;

/// Plain f32 matrices, whose rows run along the walked operand's side and columns along the thin axis.
struct Factor {
    operand: Operand,
    /// The same matrices transposed, if their rows then run along memory.
    transposed: Option<Operand>,
}

/// A product whose result is the largest operand.
pub struct Outer {
    grid: Grid,
    factors: [Factor; 2],
    depth: usize,
    may_differ: bool,
}

/// A product that sums along the rows or the columns of the largest operand. Its target has a row
/// for each of those.
pub struct Sums {
    grid: Grid,
    along_rows: bool,
    thin: usize,
    factor: Factor,
    target: Operand,
    epilogue: Formula,
    may_differ: bool,
}

impl Factor {
    /// Lends it to a skeleton that can take either form, and returns whether that is the transpose.
    fn lend_for_tiles(&self, body: &mut Body, grid: Grid) -> bool {
        match &self.transposed {
            Some(transposed) => body.lend(transposed, grid.with(grid.columns, grid.rows)),
            None => body.lend(&self.operand, grid),
        }
        self.transposed.is_some()
    }
}

impl Sums {
    pub fn has_thin_blocks(&self) -> bool {
        self.thin > WIDEST
    }

    fn tile(&self) -> Tile {
        let may_use_tensor_cores = self.may_differ && self.thin > WIDEST_WITHOUT_TENSOR_CORES;
        // Those need a depth of 16, and at least 32 x 32 sums for each warp.
        let (height, width, depth, squares) = match self.thin {
            ..=32 => (128, 32, 32, [1, 1]),
            33..=64 if may_use_tensor_cores => (128, 64, 16, [1, 2]),
            33..=64 => (64, 64, 16, [1, 1]),
            65..=128 if may_use_tensor_cores || self.along_rows => (64, 128, 16, [1, 2]),
            65..=128 => (128, 128, 8, [2, 2]),
            _ => (64, WIDEST, 16, [2, 2]),
        };
        Tile { height, width, depth, squares, may_use_tensor_cores }
    }

    /// `loads` is how many operands the body walks.
    fn tiling(&self, loads: usize) -> (Skeleton, Tiling) {
        let (&Self { grid, along_rows, thin, .. }, mut width) = (self, 0);
        let (lines, depth) = self.lines_and_depth();
        let (skeleton, lines_to_a_block, least_span) = if thin > THIN {
            let (tile, has_thin_blocks) = (self.tile(), self.has_thin_blocks());
            let is_transposed = self.factor.transposed.is_some();
            let skeleton = Skeleton::TiledSums { tile, along_rows, has_thin_blocks, is_transposed };
            (skeleton, tile.height, LEAST_SPAN.max(LEAST_SPAN_IN_WIDTHS * thin))
        } else if along_rows {
            // A thread takes about three steps along its rows.
            width = depth.div_ceil(3 * 4).next_power_of_two().clamp(WARP, THREADS);
            (Skeleton::ThinRows { thin: thin as u8 }, 4 * THREADS / width, 32 * THREADS)
        } else {
            let quads = if loads <= 1 { 8 } else { 4 };
            (Skeleton::ThinColumns { thin: thin as u8, quads }, 4 * WARP, LEAST_SPAN)
        };
        let line_blocks = lines.div_ceil(lines_to_a_block);
        let is_shared = grid.matrices() * line_blocks <= ENOUGH_BLOCKS;
        let span = if is_shared { depth.div_ceil(MOST_PARTS).max(least_span) } else { depth };
        let span = span.next_multiple_of(64).min(LONGEST_SPAN);
        let (row_blocks, column_blocks) = match along_rows {
            true => (line_blocks, depth.div_ceil(span)),
            false => (depth.div_ceil(span), line_blocks),
        };
        (skeleton, Tiling { row_blocks, column_blocks, width, span, thin })
    }

    fn lines_and_depth(&self) -> (usize, usize) {
        let Grid { rows, columns, .. } = self.grid;
        if self.along_rows { (rows, columns) } else { (columns, rows) }
    }
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, matmul: &Matmul) -> Result<FusedStep> {
        let &Matmul { ref target, ref a, ref b, ref epilogue, streamed, may_differ } = matmul;
        let [n, k, m] = matmul.sizes();
        // A plan never streams a stack of right operands, though these kernels can.
        let is_large_stack =
            b.len() > NOT_WORTH_A_LAUNCH && b.views().any(|view| view.distinct_len() == b.len());
        let streamed = match streamed {
            Streamed::Target if k > n && is_large_stack => Streamed::B,
            other => other,
        };
        let (walked, thin, factor, target, epilogue) = match streamed {
            Streamed::A => (a, m, self.matrices_of(b)?, target.clone(), self.formula(epilogue)),
            Streamed::B => {
                let (factor, mut target) = (self.matrices_of(&transposed(a))?, target.clone());
                target.transpose();
                (b, n, factor, target, self.formula(&transposed(epilogue)))
            }
            Streamed::Target if k > LONGEST_SPAN => return Err(too_large()),
            Streamed::Target => {
                let factors = [self.matrices_of(a)?, self.matrices_of(&transposed(b))?];
                let grid = Grid::of_matrices(&epilogue.shape);
                let outer = Outer { grid, factors, depth: k, may_differ };
                let step = FusedStep::store(self.operand(target), self.formula(epilogue));
                return Ok(FusedStep { start: Start::Outer(Box::new(outer)), ..step });
            }
        };
        if thin > LONGEST_SPAN {
            return Err(too_large());
        }
        let (grid, along_rows) = (Grid::of_matrices(&walked.shape), streamed == Streamed::A);
        let target = self.operand(&target);
        let sums = Sums { grid, along_rows, thin, factor, target, epilogue, may_differ };
        Ok(FusedStep::new(walked.len(), self.formula(walked), Sink::Sums(Box::new(sums))))
    }

    fn matrices_of(&mut self, expr: &Expr) -> Result<Factor> {
        let (operand, mut axes) = self.factor(expr)?;
        let is_column_major = matches!(axes.dims[..], [.., rows, columns]
            if rows.stride == 1 && rows.size > 1 && columns.stride != 1);
        axes.transpose();
        Ok(Factor { transposed: is_column_major.then(|| operand.seen_as(&axes.dims)), operand })
    }

    /// For steps of which one has a product.
    pub(super) fn product_job(&mut self, mut steps: Vec<FusedStep>) -> Result<()> {
        for step in &steps {
            if let Start::Outer(outer) = &step.start {
                let job = self.outer_job(outer, &steps);
                self.tables.add_generated(job);
            }
        }
        for position in 0..steps.len() {
            let Sink::Sums(sums) = &steps[position].sink else { continue };
            let Some(parts) = self.sums_job(sums, &steps) else { break };
            let Sink::Sums(sums) = steps.swap_remove(position).sink else { break };
            let start = Start::Loop(Box::new(parts));
            return self.generate(vec![FusedStep {
                start,
                ..FusedStep::store(sums.target, sums.epilogue)
            }]);
        }
        Ok(())
    }

    fn outer_job(&mut self, outer: &Outer, steps: &[FusedStep]) -> KernelJob {
        let &Outer { grid, ref factors, depth, may_differ } = outer;
        let mut body = Body::new(&mut self.tables, grid);
        let grids = [grid.rows, grid.columns].map(|side| grid.with(side, depth));
        if depth <= THIN {
            (0..2).for_each(|side| body.lend(&factors[side].operand, grids[side]));
            let (skeleton, tiling) = map_tiling(grid, QUADS, 1, MapKind::Product(depth as u8));
            return body.finish(steps, skeleton, tiling);
        }
        let across = if grid.columns <= 64 { 1 } else { 2 };
        let may_use_tensor_cores = may_differ && depth > WIDEST_WITHOUT_TENSOR_CORES && across == 2;
        let (width, squares) = (64 * across, [1, across]);
        let tile = Tile { height: 64, width, depth: 16, squares, may_use_tensor_cores };
        let are_transposed =
            [0, 1].map(|side| factors[side].lend_for_tiles(&mut body, grids[side]));
        let tiling = Tiling {
            row_blocks: grid.rows.div_ceil(tile.height),
            column_blocks: grid.columns.div_ceil(tile.width),
            thin: depth,
            ..Tiling::default()
        };
        body.finish(steps, Skeleton::TiledOuter { tile, are_transposed }, tiling)
    }

    /// Returns the parts that are left to add, unless the sums went straight to their target.
    fn sums_job(&mut self, sums: &Sums, steps: &[FusedStep]) -> Option<Loop> {
        let (&Sums { grid, along_rows, thin, .. }, target) = (sums, &sums.target);
        let loads = steps.iter().flat_map(FusedStep::operands).count();
        let ((skeleton, tiling), (lines, depth)) = (sums.tiling(loads), sums.lines_and_depth());
        let turns = if along_rows { tiling.column_blocks } else { tiling.row_blocks };
        let is_direct = turns == 1
            && sums.epilogue.is_just_given()
            && target.is_plain()
            && target.watch == Watch::Nothing;
        let parts = (!is_direct).then(|| {
            let all = self.temporary(Format::F32, turns * target.len());
            Operand {
                turn: target.len(),
                ..Operand::contiguous(all.address, all.format, target.len())
            }
        });

        let mut body = Body::new(&mut self.tables, grid);
        if thin > THIN {
            sums.factor.lend_for_tiles(&mut body, grid.with(depth, thin));
        } else {
            body.lend(&sums.factor.operand, grid.with(depth, thin));
        }
        body.lend(parts.as_ref().unwrap_or(target), grid.with(lines, thin));
        let job = body.finish(steps, skeleton, tiling);
        self.tables.add_generated(KernelJob {
            blocks: job.blocks.saturating_mul(thin.div_ceil(WIDEST)),
            ..job
        });
        let fold = Fold { merge: Merge::Sum, squares: false, takes_root: false };
        parts.map(|parts| Loop { source: parts.into(), turns, fold, is_of_parts: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::backend::cuda::lower;
    use crate::limits::Meter;
    use crate::plan::{Packing, Plan, Recorder, Token};

    /// Those for both projections of some matrices, which nothing then uses.
    fn skeletons(stack: &[usize], rank: usize) -> Vec<Skeleton> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let shape = |rows, columns| [stack, &[rows, columns]].concat();
        let mut matrix = recorder.scratch(DType::F32, &shape(512, 768)).unwrap();
        for side in [768, 512] {
            let factor = recorder.scratch(DType::F32, &shape(side, rank)).unwrap();
            let product = vec![Token::Tensor(matrix.clone()), Token::Tensor(factor), Token::Matmul];
            recorder.evaluate(product).unwrap();
            matrix.transpose();
        }
        let packing = Packing { world_size: 1, is_final: true, one_by_one: false };
        let ops = recorder.take_final().ops;
        let (plan, _) = Plan::build(ops, &mut recorder.buffers, packing, &mut 0).unwrap();
        let all = lower::plan(&plan, true).unwrap().1.keys.into_iter().map(|key| key.skeleton);
        all.filter(|skeleton| !matches!(skeleton, Skeleton::Map { .. })).collect()
    }

    #[test]
    fn a_stack_of_matrices_is_projected_as_a_single_one_is() {
        for rank in [4, 16, 64, 256] {
            let single = skeletons(&[], rank);
            assert_eq!((single.len(), skeletons(&[8], rank)), (2, single), "rank {rank}");
        }
    }
}
