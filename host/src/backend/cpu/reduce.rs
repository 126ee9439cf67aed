//! Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
//! overflow or underflow.

use std::ops::Range;

use super::elementwise::{Evaluator, Program, TILE};
use super::simd::{LANES, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::Tensor;
use crate::plan::Reduction;

pub struct Reduce {
    pub target: Tensor,
    pub source: Program,
    pub reduction: Reduction,
    pub length: usize,
    pub inner: usize,
}

impl Reduce {
    /// Whether chunks each give a part of one result, and not results of their own.
    pub fn has_parts(&self) -> bool {
        self.target.len == 1 && self.inner == 1
    }

    pub fn identity(&self) -> f64 {
        identity(self.reduction)
    }

    /// Folds some of the source into `total`.
    pub unsafe fn fold(
        &self,
        evaluator: &mut Evaluator,
        range: Range<usize>,
        mut total: f64,
    ) -> f64 {
        if self.source.is_wide {
            evaluator.for_each(&self.source, range.start, range.len(), |_, _, value| {
                total = absorb(self.reduction, total, value)
            });
            return total;
        }
        for start in range.clone().step_by(TILE) {
            let count = TILE.min(range.end - start);
            let values = evaluator.tile(&self.source, start, count, std::ptr::null(), None);
            total = merge(
                self.reduction,
                total,
                fold(evaluator.core.level, self.reduction, values, count),
            );
        }
        total
    }

    pub unsafe fn finish(&self, evaluator: &Evaluator, parts: impl Iterator<Item = f64>) {
        let total = parts.fold(self.identity(), |total, part| merge(self.reduction, total, part));
        self.store(evaluator, 0, total);
    }

    /// Reduces whole rows, for `inner` = 1.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, range: Range<usize>) {
        for start in range.step_by(self.length) {
            let total = self.fold(evaluator, start..start + self.length, self.identity());
            self.store(evaluator, start / self.length, total);
        }
    }

    /// Reduces an axis that is not the last, a tile of results at a time.
    pub unsafe fn columns(&self, evaluator: &mut Evaluator) {
        let mut totals = [0.0; TILE];
        for outer in 0..self.target.len / self.inner {
            for column in (0..self.inner).step_by(TILE) {
                let totals = &mut totals[..TILE.min(self.inner - column)];
                totals.fill(self.identity());
                for row in 0..self.length {
                    let start = (outer * self.length + row) * self.inner + column;
                    if self.source.is_wide {
                        evaluator.for_each(&self.source, start, totals.len(), |_, index, value| {
                            totals[index - start] =
                                absorb(self.reduction, totals[index - start], value);
                        });
                    } else {
                        let values = evaluator.tile(
                            &self.source,
                            start,
                            totals.len(),
                            std::ptr::null(),
                            None,
                        );
                        absorb_each(evaluator.core.level, self.reduction, totals, values);
                    }
                }
                for (at, &total) in totals.iter().enumerate() {
                    self.store(evaluator, outer * self.inner + column + at, total);
                }
            }
        }
    }

    unsafe fn store(&self, evaluator: &Evaluator, index: usize, total: f64) {
        let value = if self.reduction == Reduction::Norm { total.sqrt() } else { total };
        self.target.set(&evaluator.core, index, value);
    }
}

#[inline(always)]
fn identity(reduction: Reduction) -> f64 {
    match reduction {
        Reduction::Sum | Reduction::Norm => 0.0,
        Reduction::Min => f64::INFINITY,
        Reduction::Max => f64::NEG_INFINITY,
    }
}

#[inline(always)]
fn absorb(reduction: Reduction, total: f64, value: f64) -> f64 {
    merge(reduction, total, if reduction == Reduction::Norm { value * value } else { value })
}

#[inline(always)]
fn merge(reduction: Reduction, total: f64, part: f64) -> f64 {
    match reduction {
        Reduction::Sum | Reduction::Norm => total + part,
        Reduction::Min => {
            if (part < total) | part.is_nan() {
                part
            } else {
                total
            }
        }
        Reduction::Max => {
            if (part > total) | part.is_nan() {
                part
            } else {
                total
            }
        }
    }
}

#[inline(always)]
fn fold_as(reduction: Reduction, values: &[f32]) -> f64 {
    let mut totals = [identity(reduction); LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        prefetch(vector.as_ptr(), PREFETCH_BYTES);
        absorb_each_as(reduction, &mut totals, vector);
    }
    let mut total = identity(reduction);
    for part in totals {
        total = merge(reduction, total, part);
    }
    for &value in rest {
        total = absorb(reduction, total, value.into());
    }
    total
}

#[inline(always)]
fn absorb_each_as(reduction: Reduction, totals: &mut [f64], values: &[f32]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = absorb(reduction, *total, value.into());
    }
}

/// Calls a function with the reduction as a constant, so that its loop has no branch.
macro_rules! specialise {
    ($function:ident($reduction:expr, $($argument:expr),*)) => {
        match $reduction {
            Reduction::Sum => $function(Reduction::Sum, $($argument),*),
            Reduction::Min => $function(Reduction::Min, $($argument),*),
            Reduction::Max => $function(Reduction::Max, $($argument),*),
            Reduction::Norm => $function(Reduction::Norm, $($argument),*),
        }
    };
}

kernel! {
    unsafe fn fold<L>(reduction: Reduction, values: *const f32, count: usize) -> f64 {
        specialise!(fold_as(reduction, std::slice::from_raw_parts(values, count)))
    }

    unsafe fn absorb_each<L>(reduction: Reduction, totals: &mut [f64], values: *const f32) {
        let values = std::slice::from_raw_parts(values, totals.len());
        specialise!(absorb_each_as(reduction, totals, values));
    }
}
