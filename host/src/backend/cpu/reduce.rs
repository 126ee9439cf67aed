//! Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
//! overflow or underflow.

use std::ops::Range;

use super::elementwise::{Evaluator, Program, TILE};
use super::scalar::Real;
use super::simd::{LANES, Lanes, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::Tensor;
use crate::plan::{Binary, LONGEST_FUSED_ROW, Reduction};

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
        self.target.len == 1 && self.length > LONGEST_FUSED_ROW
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
        if self.source.is_wide || self.length > TILE {
            for start in range.step_by(self.length) {
                let total = self.fold(evaluator, start..start + self.length, self.identity());
                self.store(evaluator, start / self.length, total);
            }
            return;
        }
        let (level, step) = (evaluator.core.level, TILE - TILE % self.length);
        for start in range.clone().step_by(step) {
            let count = step.min(range.end - start);
            let values = evaluator.tile(&self.source, start, count, std::ptr::null(), None);
            for (at, row) in (0..count).step_by(self.length).zip(start / self.length..) {
                let total = fold(level, self.reduction, values.add(at), self.length);
                self.store(evaluator, row, merge(self.reduction, self.identity(), total));
            }
        }
    }

    /// Reduces an axis that is not the last, for these results, a tile of them at a time.
    pub unsafe fn columns(&self, evaluator: &mut Evaluator, results: Range<usize>) {
        let (mut totals, mut first) = ([0.0; TILE], results.start);
        while first < results.end {
            let (outer, column) = (first / self.inner, first % self.inner);
            let totals = &mut totals[..TILE.min(self.inner - column).min(results.end - first)];
            totals.fill(self.identity());
            for row in 0..self.length {
                let start = (outer * self.length + row) * self.inner + column;
                if self.source.is_wide {
                    evaluator.for_each(&self.source, start, totals.len(), |_, index, value| {
                        totals[index - start] =
                            absorb(self.reduction, totals[index - start], value);
                    });
                } else {
                    let values =
                        evaluator.tile(&self.source, start, totals.len(), std::ptr::null(), None);
                    absorb_each(evaluator.core.level, self.reduction, totals, values);
                }
            }
            if self.reduction == Reduction::Norm {
                totals.iter_mut().for_each(|total| *total = total.sqrt());
            }
            self.target.store_wide(&evaluator.core, first, totals);
            first += totals.len();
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

/// Twice a vector's lanes of totals, so that one addition need not wait for the last.
#[inline(always)]
fn sum(reduction: Reduction, values: &[f32]) -> f64 {
    let mut totals = [0.0; 2 * LANES];
    let (pairs, rest) = values.as_chunks::<{ 2 * LANES }>();
    for pair in pairs {
        prefetch(pair.as_ptr(), PREFETCH_BYTES);
        prefetch(&raw const pair[LANES], PREFETCH_BYTES);
        absorb_each_as(reduction, &mut totals, pair);
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            totals[lane] += totals[lane + half];
        }
    }
    let mut total = totals[0];
    for &value in rest {
        total = absorb(reduction, total, value.into());
    }
    total
}

/// `values` must not be empty. Extremes are exact in f32.
#[inline(always)]
unsafe fn extreme<L: Lanes>(op: Binary, values: &[f32]) -> f32 {
    const WIDE: usize = 4;
    let mut vectors = [L::splat(values[0]); WIDE];
    let (blocks, rest) = values.as_chunks::<{ WIDE * LANES }>();
    for block in blocks {
        for index in 0..WIDE {
            let source = block.as_ptr().add(index * LANES);
            prefetch(source, PREFETCH_BYTES);
            vectors[index] = vectors[index].binary(op, L::load(source));
        }
    }
    let mut lanes =
        vectors[0].binary(op, vectors[1]).binary(op, vectors[2].binary(op, vectors[3])).to_array();
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = lanes[lane].binary(op, lanes[lane + half]);
        }
    }
    let mut result = lanes[0];
    for &value in rest {
        result = result.binary(op, value);
    }
    result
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
        let values = std::slice::from_raw_parts(values, count);
        match reduction {
            Reduction::Min => extreme::<L>(Binary::Min, values).into(),
            Reduction::Max => extreme::<L>(Binary::Max, values).into(),
            Reduction::Sum => sum(Reduction::Sum, values),
            Reduction::Norm => sum(Reduction::Norm, values),
        }
    }

    unsafe fn absorb_each<L>(reduction: Reduction, totals: &mut [f64], values: *const f32) {
        let values = std::slice::from_raw_parts(values, totals.len());
        specialise!(absorb_each_as(reduction, totals, values));
    }
}
