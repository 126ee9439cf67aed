//! Sums, extremes and norms. Blocks that share a result leave parts, which a later job reduces.

use super::grid::Grid;
use super::pass::{Axis, InterpretedStep, PassJob, Sink};
use crate::backend::cuda::code::without_relocs;
use crate::backend::cuda::generate::Merge;
use crate::backend::cuda::lower::Lowering;
use crate::backend::cuda::lower::formula::Formula;
use crate::backend::cuda::lower::tensor::{Format, Operand};
use crate::plan::Reduction;

without_relocs!(Merge);

pub struct Fold {
    pub axis: Axis,
    target: Operand,
    merge: Merge,
    squares: bool,
    takes_root: bool,
}

/// Reduces the middle axis of `source` seen as `[_, length, inner]`.
pub fn step(
    target: Operand,
    source: Formula,
    reduction: Reduction,
    sizes: [usize; 2],
) -> InterpretedStep {
    let merge = reduction.into();
    let is_norm = reduction == Reduction::Norm;
    Fold { axis: Axis::All, target, merge, squares: is_norm, takes_root: is_norm }.of(source, sizes)
}

impl Fold {
    fn of(self, source: Formula, [length, inner]: [usize; 2]) -> InterpretedStep {
        let results = self.target.len();
        let (axis, grid) = match (results, inner) {
            (1, _) => (Axis::All, None),
            (_, 1) => (Axis::Rows, Some(Grid::new(1, results, length))),
            _ => (Axis::Columns, Some(Grid::new(results / inner, length, inner))),
        };
        let (sink, len) = (Sink::Fold(Self { axis, ..self }), results * length);
        InterpretedStep { source, given: None, sink, len, grid }
    }
}

impl Lowering<'_> {
    /// Tells the job where its results go, and returns what is then left to do.
    pub(super) fn direct_fold(
        &mut self,
        job: &mut PassJob,
        fold: Fold,
        parts: usize,
    ) -> Option<InterpretedStep> {
        let results = fold.target.len();
        (job.merge, job.squares, job.part_len) = (fold.merge, fold.squares, results);
        if parts == 1 {
            (job.result, job.takes_root) =
                (fold.target.describe(&mut self.tables), fold.takes_root);
            return None;
        }
        let partial = self.temporary(Format::F64, parts * results);
        job.result = partial.describe(&mut self.tables);
        Some(Fold { squares: false, ..fold }.of(partial.into(), [parts, results]))
    }
}
