//! Top-k and compaction.

use bytemuck::NoUninit;

use super::elementwise::Leaf;
use super::tensor::{Format, Grid, Operand, Tensor};
use super::{Lowering, last_axis};
use crate::Result;
use crate::backend::cuda::kernel::{Kernel, SIDE, THREADS, TILE};
use crate::plan::{Expr, View};

const DIGITS: usize = 3;
const BINS: usize = 2048;
/// The stages of a long row are numbered from 0, and these two follow those for the digits.
const COUNT_KEPT: u8 = DIGITS as u8;
const WRITE_KEPT: u8 = COUNT_KEPT + 1;
const ALL_STAGES: u8 = WRITE_KEPT + 1;

/// Up to here, one block's walks over a row cost less than the launches for a long row.
const SHORT_ROW: usize = 8 * TILE;
const LEAST_SPAN: usize = 4 * TILE;
/// Each block reads the counts of all the others in its row.
const MOST_BLOCKS_IN_A_ROW: usize = 2048;

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct SelectionJob {
    source: Tensor,
    indices: Tensor,
    results: Tensor,
    threshold: Tensor,
    length: usize,
    capacity: usize,
    span: usize,
    histograms: usize,
    counts: usize,
    row_blocks: u32,
    stage: u8,
    is_top_k: bool,
    padding: [u8; 2],
}
const _: () = assert!(size_of::<SelectionJob>() == 240);

impl Lowering<'_> {
    /// With a threshold, `results` gets compaction's counts, and without one top-k's values.
    pub(super) fn select(
        &mut self,
        source: &Expr,
        indices: &View,
        results: &View,
        threshold: Option<&Expr>,
    ) -> Result<()> {
        let length = source.shape.last().copied().unwrap_or(1);
        let rows = results.len() / last_axis(results);
        let grid = Grid { matrices: rows, len: length, columns: SIDE * THREADS };
        let mut job = SelectionJob {
            source: self.as_floats(source)?.describe_on(grid, self.tables),
            indices: self.operand(indices).describe(self.tables),
            results: self.operand(results).describe(self.tables),
            length,
            capacity: last_axis(indices),
            span: SHORT_ROW,
            row_blocks: 1,
            stage: ALL_STAGES,
            is_top_k: threshold.is_none(),
            ..SelectionJob::default()
        };
        if let Some(threshold) = threshold {
            job.threshold = self.elements(threshold, false)?.describe(self.tables);
        }
        if length <= SHORT_ROW {
            self.tables.add(Kernel::Select, &job, rows);
            return Ok(());
        }

        job.span = LEAST_SPAN.max(length.div_ceil(MOST_BLOCKS_IN_A_ROW).next_multiple_of(TILE));
        job.row_blocks = length.div_ceil(job.span) as u32;
        let blocks = rows * job.row_blocks as usize;
        job.counts = self.temporary(Format::I64, blocks).address;
        if job.is_top_k {
            // Each bin is a u64. Zeroing it as two f32 shares a launch with most other passes.
            let zeros = Leaf::Constant(0.0).into();
            job.histograms = self.evaluated(zeros, Format::F32, 2 * rows * DIGITS * BINS)?.address;
        }
        for stage in if job.is_top_k { 0 } else { COUNT_KEPT }..=WRITE_KEPT {
            self.tables.add(Kernel::Select, &SelectionJob { stage, ..job }, blocks);
        }
        Ok(())
    }

    /// The expression's values in a format that an f32 holds.
    fn as_floats(&mut self, expr: &Expr) -> Result<Operand> {
        let formula = self.formula(expr);
        match formula.as_leaf() {
            Some(Leaf::Tensor(operand)) if !operand.format.is_wide() => Ok(operand.clone()),
            _ => self.evaluated(formula, Format::F32, expr.len()),
        }
    }
}
