//! Sums, extremes and norms. Blocks that share a result leave parts, which a later job reduces.

use bytemuck::NoUninit;

use super::Lowering;
use super::elementwise::{Formula, Leaf};
use super::pass::{Axis, PassJob, Sink, Step};
use super::tensor::{Format, Grid, Operand};
use crate::plan::Reduction;

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
pub enum Merge {
    #[default]
    Sum,
    Least,
    Greatest,
}

pub struct Fold {
    pub axis: Axis,
    target: Operand,
    merge: Merge,
    squares: bool,
    takes_root: bool,
}

/// Reduces the middle axis of `source` seen as `[_, length, inner]`.
pub fn step(target: Operand, source: Formula, reduction: Reduction, sizes: [usize; 2]) -> Step {
    let merge = match reduction {
        Reduction::Sum | Reduction::Norm => Merge::Sum,
        Reduction::Min => Merge::Least,
        Reduction::Max => Merge::Greatest,
    };
    let is_norm = reduction == Reduction::Norm;
    Fold { axis: Axis::All, target, merge, squares: is_norm, takes_root: is_norm }.of(source, sizes)
}

impl Fold {
    fn of(self, source: Formula, [length, inner]: [usize; 2]) -> Step {
        let results = self.target.len();
        let (axis, grid) = match (results, inner) {
            (1, _) => (Axis::All, None),
            (_, 1) => (Axis::Rows, Some(Grid::new(1, results, length))),
            _ => (Axis::Columns, Some(Grid::new(results / inner, length, inner))),
        };
        Step { source, sink: Sink::Fold(Self { axis, ..self }), len: results * length, grid }
    }
}

impl Lowering<'_> {
    /// Tells the job where its results go, and returns what is then left to do.
    pub(super) fn direct_fold(
        &mut self,
        job: &mut PassJob,
        fold: Fold,
        parts: usize,
    ) -> Option<Step> {
        let results = fold.target.len();
        (job.merge, job.squares, job.part_len) = (fold.merge, fold.squares, results);
        if parts == 1 {
            (job.result, job.takes_root) = (fold.target.describe(self.tables), fold.takes_root);
            return None;
        }
        let partial = self.temporary(Format::F64, parts * results);
        job.result = partial.describe(self.tables);
        Some(Fold { squares: false, ..fold }.of(Leaf::Tensor(partial).into(), [parts, results]))
    }
}
