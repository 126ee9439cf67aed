//! Top-k and compaction.

use bytemuck::NoUninit;

use super::formula::Formula;
use super::tensor::{Format, Operand, Tensor};
use super::{Lowering, last_axis};
use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::backend::cuda::kernel::{Kernel, THREADS, WARP, WARPS};
use crate::plan::{Expr, View};

/// These are as in kernels/selection.cu.
pub const SPAN: usize = WARP * THREADS;
pub const DIGITS_BYTES: usize = 32816;
const LONGEST_IN_WARP: usize = 16 * WARP;
const TALLY_BYTES: usize = 16;

/// Up to here, one block's walks over a row in the cache cost less than a long row's launches.
const LONGEST_IN_BLOCK: usize = 4 * SPAN;

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
enum Stage {
    #[default]
    FirstDigit,
    SecondDigit,
    ThirdDigit,
    CountKept,
    WriteKept,
}
without_relocs!(Stage);

relocatable! {
    struct SelectionJob {
        source: Reloc,
        row_stride: usize,
        indices: Tensor,
        results: Tensor,
        threshold: Tensor,
        rows: usize,
        length: usize,
        capacity: usize,
        digits: Reloc,
        tallies: Reloc,
        groups: Reloc,
        marks: Reloc,
        row_blocks: u32,
        stage: Stage,
        is_top_k: bool,
        padding: [u8; 2],
    }
}
const _: () = assert!(size_of::<SelectionJob>() == 248);

/// A selection that has its memory, and no jobs yet.
pub struct Selection {
    job: SelectionJob,
    /// Plain f32 rows.
    pub source: Operand,
    /// What must first be stored there.
    pub values: Option<Formula>,
}

impl Selection {
    /// For top-k in long rows: the rows' length, and the first row's histogram.
    pub fn first_digits(&self) -> Option<(usize, Reloc)> {
        let SelectionJob { length, digits, is_top_k, .. } = self.job;
        (is_top_k && length > LONGEST_IN_BLOCK).then_some((length, digits))
    }
}

impl Lowering<'_> {
    pub(super) fn top_k(&mut self, source: &Expr, indices: &View, values: &View) -> Result<()> {
        let selection = self.selection(source, indices, values, true);
        self.select(selection, false)
    }

    pub(super) fn compact(
        &mut self,
        source: &Expr,
        indices: &View,
        count: &View,
        threshold: &Expr,
    ) -> Result<()> {
        let mut selection = self.selection(source, indices, count, false);
        selection.job.threshold = self.elements(threshold, false)?.describe(&mut self.tables);
        self.select(selection, false)
    }

    /// `results` gets top-k's values, or compaction's counts.
    pub(super) fn selection(
        &mut self,
        expr: &Expr,
        indices: &View,
        results: &View,
        is_top_k: bool,
    ) -> Selection {
        let length = expr.shape.last().copied().unwrap_or(1);
        let (rows, formula) = (results.len() / last_axis(results), self.formula(expr));
        let in_place =
            formula.as_operand().filter(|operand| operand.is_plain()).and_then(|operand| {
                let [row_stride, across] = operand.strides_on([rows, length])?;
                (across == 1 || length <= 1).then(|| (operand.clone(), row_stride))
            });
        let values = in_place.is_none().then_some(formula);
        let (source, row_stride) =
            in_place.unwrap_or_else(|| (self.temporary(Format::F32, expr.len()), length));
        let mut job = SelectionJob {
            source: source.address,
            row_stride,
            indices: self.operand(indices).describe(&mut self.tables),
            results: self.operand(results).describe(&mut self.tables),
            rows,
            length,
            capacity: last_axis(indices),
            is_top_k,
            ..SelectionJob::default()
        };
        if length > LONGEST_IN_BLOCK {
            let row_blocks = length.div_ceil(SPAN);
            job.row_blocks = row_blocks as u32;
            job.digits = self.tables.zeros(if is_top_k { rows * DIGITS_BYTES } else { 0 });
            job.groups = self.tables.zeros(rows * row_blocks.div_ceil(THREADS) * TALLY_BYTES);
            job.tallies = self.temporary(Format::I32, rows * row_blocks).address;
            job.marks = self.temporary(Format::I32, rows * row_blocks * THREADS).address;
        }
        Selection { job, source, values }
    }

    pub(super) fn select(&mut self, selection: Selection, has_first_digits: bool) -> Result<()> {
        let Selection { job, source, values } = selection;
        if let Some(values) = values {
            self.assign(source, values)?;
        }
        let stages: &[Stage] = match job.length {
            length if length <= LONGEST_IN_WARP => {
                self.tables.add(Kernel::SelectInWarp, &job, job.rows.div_ceil(WARPS));
                &[]
            }
            ..=LONGEST_IN_BLOCK => {
                self.tables.add(Kernel::SelectInBlock, &job, job.rows);
                &[]
            }
            _ if !job.is_top_k => &[Stage::CountKept, Stage::WriteKept],
            _ => {
                use Stage::*;
                let all = &[FirstDigit, SecondDigit, ThirdDigit, CountKept, WriteKept];
                &all[usize::from(has_first_digits)..]
            }
        };
        for &stage in stages {
            let kernel = match stage {
                Stage::FirstDigit | Stage::SecondDigit => Kernel::SelectWalk,
                Stage::CountKept if !job.is_top_k => Kernel::SelectWalk,
                _ => Kernel::SelectMarked,
            };
            let blocks = job.rows * job.row_blocks as usize;
            self.tables.add(kernel, &SelectionJob { stage, ..job }, blocks);
        }
        Ok(())
    }
}
