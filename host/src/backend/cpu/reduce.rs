//! Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
//! overflow or underflow.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::convert::Stored;
use super::elementwise::{Evaluator, Program, TILE, is_wide};
use super::lookahead::Lookahead;
use super::scalar::Real;
use super::simd::{LANES, Lanes, kernel};
use super::tensor::{Binder, Tensor};
use crate::plan::{Binary, Expr, LONGEST_FUSED_ROW, Reduction, Term, Unary};

/// Rows that are absorbed at once, with their totals in registers.
const ROWS_AT_ONCE: usize = 4;

/// Terms in a source that is still worth repeating for each row of a short sum.
const SHORT_SOURCE: usize = 32;

pub struct Reduce {
    target: Tensor,
    source: Program,
    reduction: Reduction,
    /// It takes the magnitude of each of the source's values, which saves storing them first.
    of_magnitudes: bool,
    length: usize,
    pub inner: usize,
}

/// A sum of one or two rows as a formula. One f32 addition rounds as f64 and then f32 would.
pub fn unrolled_sum(source: &Expr, length: usize, inner: usize, binder: Binder) -> Option<Expr> {
    if inner == 1 || length > 2 || source.terms.len() > SHORT_SOURCE || is_wide(source, binder) {
        return None;
    }
    let shape = &source.shape;
    let is_summed = |&axis: &usize| {
        shape[axis] == length && shape[axis + 1..].iter().product::<usize>() == inner
    };
    let axis = (0..shape.len()).find(is_summed)?;
    let mut sum = Expr::constant(0.0, shape.clone());
    sum.shape[axis] = 1;
    for index in 0..length {
        let mut row = Expr { shape: sum.shape.clone(), terms: source.terms.clone() };
        for view in row.views_mut() {
            *view = view.slice(axis, index, 1, 1).ok()?;
        }
        sum = sum.binary(Binary::Add, row);
    }
    Some(sum)
}

impl Reduce {
    pub fn new(
        target: Tensor,
        source: &Expr,
        reduction: Reduction,
        [length, inner]: [usize; 2],
        binder: Binder,
    ) -> Self {
        let of_magnitudes = source.terms.last() == Some(&Term::Unary(Unary::Abs))
            && matches!(reduction, Reduction::Sum | Reduction::Max)
            && inner == 1
            && !is_wide(source, binder);
        let terms = &source.terms[..source.terms.len() - usize::from(of_magnitudes)];
        let source = Program::of_terms(terms, source.len(), binder);
        Self { target, source, reduction, of_magnitudes, length, inner }
    }

    /// How many loops advance a lookahead, for each element of its walk.
    pub fn loops(&self) -> usize {
        let formulas = usize::from(self.source.as_tensor().is_none());
        if self.inner == 1 { formulas + 1 } else { formulas * self.length }
    }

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
            total = merge(self.reduction, total, self.fold_values(evaluator, values, count));
        }
        total
    }

    unsafe fn fold_values(
        &self,
        evaluator: &mut Evaluator,
        values: *const f32,
        count: usize,
    ) -> f64 {
        let (level, values) = (evaluator.core.level, std::slice::from_raw_parts(values, count));
        fold(level, self.reduction, self.of_magnitudes, values, &mut evaluator.lookahead)
    }

    pub unsafe fn finish(&self, evaluator: &Evaluator, parts: impl Iterator<Item = f64>) {
        let total = parts.fold(self.identity(), |total, part| merge(self.reduction, total, part));
        self.store(evaluator, 0, total);
    }

    /// Reduces whole rows, for `inner` = 1.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, range: Range<usize>) {
        let is_peak = self.of_magnitudes && self.reduction == Reduction::Max;
        if !(is_peak && self.length <= TILE && self.length.is_multiple_of(LANES)) {
            return self.row_by_row(evaluator, range);
        }
        let mut spare = MaybeUninit::<[f32; LONGEST_FUSED_ROW]>::uninit();
        let step = self.length * LANES.min(LONGEST_FUSED_ROW / self.length);
        for start in range.clone().step_by(step) {
            let count = step.min(range.end - start);
            // The peaks show any non-finite input, so that needs no check of its own.
            let values = match self.source.as_tensor().and_then(|tensor| tensor.direct(start)) {
                Some(values) => values,
                None => evaluator.values(&self.source, start, count, spare.as_mut_ptr().cast()),
            };
            let (level, values) = (evaluator.core.level, std::slice::from_raw_parts(values, count));
            match finite_peaks(level, values, self.length, &mut evaluator.lookahead) {
                Some(peaks) => {
                    let (row, rows) = (start / self.length, count / self.length);
                    self.target.store(&evaluator.core, row, rows, peaks.as_ptr());
                }
                None => self.row_by_row(evaluator, start..start + count),
            }
        }
    }

    unsafe fn row_by_row(&self, evaluator: &mut Evaluator, range: Range<usize>) {
        if self.source.is_wide || self.length > TILE {
            for start in range.step_by(self.length) {
                let total = self.fold(evaluator, start..start + self.length, self.identity());
                self.store(evaluator, start / self.length, total);
            }
            return;
        }
        let step = TILE - TILE % self.length;
        for start in range.clone().step_by(step) {
            let count = step.min(range.end - start);
            let values = evaluator.tile(&self.source, start, count, std::ptr::null(), None);
            for (at, row) in (0..count).step_by(self.length).zip(start / self.length..) {
                let total = self.fold_values(evaluator, values.add(at), self.length);
                self.store(evaluator, row, merge(self.reduction, self.identity(), total));
            }
        }
    }

    /// Reduces an axis that is not the last, for these results, a tile of them at a time.
    pub unsafe fn columns(&self, evaluator: &mut Evaluator, results: Range<usize>) {
        let mut totals = MaybeUninit::<[f64; TILE]>::uninit();
        let (totals, mut first) = (totals.as_mut_ptr().cast::<f64>(), results.start);
        while first < results.end {
            let (outer, column) = (first / self.inner, first % self.inner);
            let count = TILE.min(self.inner - column).min(results.end - first);
            let start = outer * self.length * self.inner + column;
            if self.source.is_wide || !self.target.dtype.is_float() {
                (0..count).for_each(|at| totals.add(at).write(self.identity()));
                let totals = std::slice::from_raw_parts_mut(totals, count);
                self.exact_columns(evaluator, start, totals);
                self.target.store_wide(&evaluator.core, first, totals);
            } else {
                self.float_columns(evaluator, start, totals, first..first + count);
            }
            first += count;
        }
    }

    /// For integers, which f32 may not hold. `start` is the first row's place in the source.
    unsafe fn exact_columns(&self, evaluator: &mut Evaluator, start: usize, totals: &mut [f64]) {
        for start in (start..).step_by(self.inner).take(self.length) {
            evaluator.for_each(&self.source, start, totals.len(), |_, index, value| {
                totals[index - start] = absorb(self.reduction, totals[index - start], value);
            });
        }
        totals.iter_mut().for_each(|total| *total = result(self.reduction, *total));
    }

    unsafe fn float_columns(
        &self,
        evaluator: &mut Evaluator,
        start: usize,
        totals: *mut f64,
        results: Range<usize>,
    ) {
        #[repr(align(64))]
        struct Tiles([MaybeUninit<f32>; ROWS_AT_ONCE * TILE]);
        let mut tiles = Tiles([MaybeUninit::uninit(); _]);
        let (tiles, count) = (tiles.0.as_mut_ptr().cast::<f32>(), results.len());
        let target = self.target.direct(results.start).unwrap_or(tiles);
        for first in (0..self.length).step_by(ROWS_AT_ONCE) {
            let mut rows = [std::ptr::null(); ROWS_AT_ONCE];
            let rows = &mut rows[..ROWS_AT_ONCE.min(self.length - first)];
            for (index, row) in rows.iter_mut().enumerate() {
                let start = start + (first + index) * self.inner;
                *row = evaluator.values(&self.source, start, count, tiles.add(index * TILE));
            }
            let target = (first + rows.len() == self.length).then_some(target);
            let columns = Columns { rows, count, totals, is_first: first == 0, target };
            absorb_columns(evaluator.core.level, self.reduction, columns);
        }
        self.target.store(&evaluator.core, results.start, count, target);
    }

    unsafe fn store(&self, evaluator: &Evaluator, index: usize, total: f64) {
        self.target.set(&evaluator.core, index, result(self.reduction, total));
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
fn result(reduction: Reduction, total: f64) -> f64 {
    if reduction == Reduction::Norm { total.sqrt() } else { total }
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
fn sum(values: &[f32], ahead: &mut Lookahead, term: impl Fn(f32) -> f64) -> f64 {
    let mut totals = [0.0; 2 * LANES];
    let (pairs, rest) = values.as_chunks::<{ 2 * LANES }>();
    for (index, pair) in pairs.iter().enumerate() {
        ahead.before_reading(pair, index);
        for lane in 0..2 * LANES {
            totals[lane] += term(pair[lane]);
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            totals[lane] += totals[lane + half];
        }
    }
    let mut total = totals[0];
    for &value in rest {
        total += term(value);
    }
    total
}

/// `values` must not be empty. Extremes are exact in f32.
#[inline(always)]
unsafe fn extreme<L: Lanes>(op: Binary, values: &[f32], ahead: &mut Lookahead) -> f32 {
    const WIDE: usize = 4;
    let mut vectors = [L::splat(values[0]); WIDE];
    let (blocks, rest) = values.as_chunks::<{ WIDE * LANES }>();
    for (index, block) in blocks.iter().enumerate() {
        ahead.before_reading(block, index);
        for index in 0..WIDE {
            vectors[index] = vectors[index].binary(op, L::load(block.as_ptr().add(index * LANES)));
        }
    }
    let mut lanes = vectors[0].binary(op, vectors[1]).binary(op, vectors[2].binary(op, vectors[3]));
    lanes = lanes.binary(op, lanes.swap::<8>());
    lanes = lanes.binary(op, lanes.swap::<4>());
    lanes = lanes.binary(op, lanes.swap::<2>());
    let mut result = lanes.binary(op, lanes.swap::<1>()).to_array()[0];
    for &value in rest {
        result = result.binary(op, value);
    }
    result
}

/// Magnitudes are ordered as integers are, which is quicker, and puts NaN on top.
#[inline(always)]
unsafe fn largest_magnitude<L: Lanes>(values: &[f32], ahead: &mut Lookahead) -> f32 {
    const WIDE: usize = 4;
    let mut peaks = [L::splat(0.0); WIDE];
    let (blocks, rest) = values.as_chunks::<{ WIDE * LANES }>();
    for (index, block) in blocks.iter().enumerate() {
        ahead.before_reading(block, index);
        for index in 0..WIDE {
            peaks[index] = peaks[index].peak(L::load(block.as_ptr().add(index * LANES)));
        }
    }
    let mut peak = peaks[0].peak(peaks[1]).peak(peaks[2].peak(peaks[3]));
    for part in rest.chunks(LANES) {
        peak = peak.peak(f32::load(part.as_ptr(), part.len()));
    }
    f32::from_bits(peak.to_array().map(f32::to_bits).into_iter().fold(0, u32::max))
}

#[inline(always)]
fn absorb_each_as(reduction: Reduction, totals: &mut [f64], values: &[f32]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = absorb(reduction, *total, value.into());
    }
}

/// Some rows of a reduction along the columns.
#[derive(Clone, Copy)]
struct Columns<'a> {
    rows: &'a [*const f32],
    count: usize,
    /// Those of earlier rows, unless these are the first. It has room for whole vectors.
    totals: *mut f64,
    is_first: bool,
    /// Where the results go, if these rows are the last.
    target: Option<*mut f32>,
}

#[inline(always)]
unsafe fn absorb_lanes<L: Lanes>(reduction: Reduction, columns: Columns, at: usize, lanes: usize) {
    let kept = columns.totals.add(at).cast::<[f64; LANES]>();
    let mut totals = if columns.is_first { [identity(reduction); LANES] } else { *kept };
    for row in columns.rows {
        absorb_each_as(reduction, &mut totals, &f32::load::<L>(row.add(at), lanes).to_array());
    }
    let Some(target) = columns.target else { return kept.write(totals) };
    let mut results = [0.0; LANES];
    for lane in 0..LANES {
        results[lane] = result(reduction, totals[lane]) as f32;
    }
    f32::store(L::from_array(results), target.add(at), lanes);
}

#[inline(always)]
unsafe fn absorb_columns_as<L: Lanes>(reduction: Reduction, columns: Columns) {
    let whole = columns.count - columns.count % LANES;
    for at in (0..whole).step_by(LANES) {
        absorb_lanes::<L>(reduction, columns, at, LANES);
    }
    if whole < columns.count {
        absorb_lanes::<L>(reduction, columns, whole, columns.count - whole);
    }
}

kernel! {
    unsafe fn fold<L>(
        reduction: Reduction,
        of_magnitudes: bool,
        values: &[f32],
        ahead: &mut Lookahead,
    ) -> f64 {
        match reduction {
            Reduction::Min => extreme::<L>(Binary::Min, values, ahead).into(),
            Reduction::Max if of_magnitudes => largest_magnitude::<L>(values, ahead).into(),
            Reduction::Max => extreme::<L>(Binary::Max, values, ahead).into(),
            Reduction::Sum if of_magnitudes => sum(values, ahead, |x| x.abs().into()),
            Reduction::Sum => sum(values, ahead, f64::from),
            Reduction::Norm => sum(values, ahead, |x| f64::from(x) * f64::from(x)),
        }
    }

    /// The largest magnitude in each of up to 16 rows of whole vectors, if all are finite.
    unsafe fn finite_peaks<L>(values: &[f32], length: usize, ahead: &mut Lookahead) -> Option<[f32; LANES]> {
        let (mut peaks, mut at) = ([L::splat(0.0); LANES], 0);
        for peak in &mut peaks[..values.len() / length] {
            let end = at + length;
            while end - at >= 4 * LANES {
                let block = &*values.as_ptr().add(at).cast::<[f32; 4 * LANES]>();
                ahead.before_reading(block, at / block.len());
                for vector in block.as_chunks::<LANES>().0 {
                    *peak = peak.peak(L::from_array(*vector));
                }
                at += block.len();
            }
            while at < end {
                *peak = peak.peak(L::load(values.as_ptr().add(at)));
                at += LANES;
            }
        }
        for half in [8, 4, 2, 1] {
            for index in 0..half {
                peaks[index] = peaks[2 * index].pair_peaks(peaks[2 * index + 1]);
            }
        }
        if peaks[0].at_least(f32::INFINITY.to_bits()) == 0 { Some(peaks[0].to_array()) } else { None }
    }

    unsafe fn absorb_columns<L>(reduction: Reduction, columns: Columns) {
        match reduction {
            Reduction::Sum => absorb_columns_as::<L>(Reduction::Sum, columns),
            Reduction::Min => absorb_columns_as::<L>(Reduction::Min, columns),
            Reduction::Max => absorb_columns_as::<L>(Reduction::Max, columns),
            Reduction::Norm => absorb_columns_as::<L>(Reduction::Norm, columns),
        }
    }
}
