//! Jobs for the map skeleton.

use super::body::Body;
use super::grid::{Grid, Tiling};
use super::{FusedStep, Start};
use crate::backend::cuda::generate::{MapKind, Skeleton};
use crate::backend::cuda::kernel::{THREADS, WARP};
use crate::backend::cuda::lower::Lowering;
use crate::backend::cuda::lower::tables::KernelJob;

/// A thread has this many loads of 16 bytes in flight for each operand.
pub const QUADS: usize = 4;
/// A loop of over this many turns keeps its loads in flight across turns, and not across quads.
const SHORT_LOOP: usize = 8;

/// A block takes `rounds` times `quads` for each thread. A thread's quads lie along one row, or
/// down one column where that leaves fewer threads idle or a product needs it.
pub fn map_tiling(grid: Grid, quads: usize, rounds: usize, kind: MapKind) -> (Skeleton, Tiling) {
    tiling_that(false, grid, quads, rounds, kind)
}

fn tiling_that(
    prefers_down: bool,
    grid: Grid,
    quads: usize,
    rounds: usize,
    kind: MapKind,
) -> (Skeleton, Tiling) {
    let Grid { rows, columns, .. } = grid;
    let tiled = |(goes_across, width): (bool, usize)| {
        let (height, breadth) = match goes_across {
            true => (THREADS / width, 4 * width * quads * rounds),
            false => (THREADS / width * quads * rounds, 4 * width),
        };
        let (row_blocks, column_blocks) = (rows.div_ceil(height), columns.div_ceil(breadth));
        let span = if goes_across { breadth } else { height };
        let skeleton = Skeleton::Map { goes_across, quads: quads as u8, kind };
        (skeleton, Tiling { row_blocks, column_blocks, width, span, thin: 0 })
    };
    let has_product = matches!(kind, MapKind::Product(_));
    if rows == 1 && !has_product {
        return tiled((true, THREADS));
    }
    // Under a quarter of a warp would fetch only part of each cache line, and packing needs pairs.
    let narrowest = columns.div_ceil(4).next_power_of_two().clamp(2, WARP / 4);
    let widths = (narrowest.ilog2()..=THREADS.ilog2()).map(|bits| 1 << bits);
    let ways = widths.flat_map(|width| [(!has_product, width), (false, width)]);
    // A squarer window loads fewer of a product's factors.
    let preferred = if has_product { WARP } else { THREADS };
    let cost = |&(goes_across, width): &(bool, usize)| {
        let (_, Tiling { row_blocks, column_blocks, .. }) = tiled((goes_across, width));
        (row_blocks * column_blocks, goes_across == prefers_down, width.abs_diff(preferred))
    };
    tiled(ways.min_by_key(cost).unwrap_or((false, narrowest)))
}

impl Lowering<'_> {
    pub(super) fn map(&mut self, steps: &[FusedStep], columns: Option<usize>) -> KernelJob {
        let grid = Grid::fit(steps, columns, None);
        let has_long_loop = steps.iter().any(|step| {
            matches!(&step.start, Start::Loop(looped) if looped.is_of_parts || looped.turns > SHORT_LOOP)
        });
        let quads = if has_long_loop { 1 } else { QUADS };
        let is_by_column = |[.., down, across]: [usize; 4]| down == 0 && across > 0;
        let mut strides =
            steps.iter().flat_map(FusedStep::operands).map(|x| x.strides_on(grid.shape()));
        // A thread then loads a column's values once for all its quads.
        let prefers_down = strides.any(|strides| strides.is_some_and(is_by_column));
        let (skeleton, tiling) = tiling_that(prefers_down, grid, quads, 1, MapKind::Plain);
        Body::new(&mut self.tables, grid).finish(steps, skeleton, tiling)
    }
}
