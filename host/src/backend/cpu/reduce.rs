//! Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
//! overflow or underflow.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::convert::Stored;
use super::decoding::{self, Scaled};
use super::elementwise::{Evaluator, Program, TILE, is_wide};
use super::lookahead::{INTERVAL, Lookahead};
use super::scalar::Real;
use super::scales::{SPAN, Spare, Stretch};
use super::simd::{DOUBLES, LANES, Lanes, kernel};
use super::tensor::{Binder, Tensor};
use crate::DType;
use crate::plan::{
    Binary, Each, Expr, LONGEST_FUSED_ROW, LONGEST_TILE_SIDE, Reduction, Term, Unary,
};

/// Rows that are absorbed at once, with their totals in registers.
const ROWS_AT_ONCE: usize = SPAN / TILE;
const SHORT_ROWS_AT_ONCE: usize = SPAN / LONGEST_TILE_SIDE;

const ROWS_IN_A_STRETCH: usize = 32;

/// Terms in a source that is still worth repeating for each row of a short sum.
const SHORT_SOURCE: usize = 32;

pub struct Reduce {
    target: Tensor,
    source: Program,
    /// The source, if it is floats times scales that the reduction's own loop can apply: those of
    /// the columns along a row, or those of the rows down a column.
    scaled: Option<Box<Scaled>>,
    /// The source of a sum over ranks' codes, which is added up as it is decoded.
    summed: Option<Box<decoding::Term>>,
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
    // A transient tensor exists only a strip at a time, and so has no slices.
    if source.views().any(|view| binder.operands[view].transient.is_some()) {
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
        let mut reduce = Self {
            target,
            source,
            scaled: None,
            summed: None,
            reduction,
            of_magnitudes,
            length,
            inner,
        };
        let fits = |Scaled { scales, .. }: &Scaled| match inner {
            1 => reduce.takes_peaks() && scales.are_only(Each::Column, length),
            _ => inner <= LONGEST_TILE_SIDE && scales.are_only(Each::Row, inner),
        };
        let term = reduce.source.as_term();
        if reduction == Reduction::Sum && inner > LONGEST_TILE_SIDE && !reduce.is_exact() {
            reduce.summed = term.map(Box::new);
        } else {
            reduce.scaled = term.and_then(decoding::Term::into_scaled).filter(fits).map(Box::new);
        }
        reduce
    }

    /// Whether it has integers, which f32 may not hold.
    fn is_exact(&self) -> bool {
        self.source.is_wide || !self.target.dtype.is_float()
    }

    /// Whether it finds the largest magnitudes of short rows of whole vectors.
    fn takes_peaks(&self) -> bool {
        let is_peak = self.of_magnitudes && self.reduction == Reduction::Max;
        is_peak && self.length <= TILE && self.length.is_multiple_of(LANES)
    }

    /// How many loops advance a lookahead, for each element of its walk.
    pub fn loops(&self) -> usize {
        let formulas =
            if self.scaled.is_some() || self.summed.is_some() { 0 } else { self.source.loops() };
        (formulas + 1) * if self.inner == 1 { 1 } else { self.length }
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
            let (level, values) = (evaluator.core.level, std::slice::from_raw_parts(values, count));
            total =
                merge(self.reduction, total, fold(level, self, values, &mut evaluator.lookahead));
        }
        total
    }

    pub unsafe fn finish(&self, evaluator: &Evaluator, parts: impl Iterator<Item = f64>) {
        let total = parts.fold(self.identity(), |total, part| merge(self.reduction, total, part));
        self.store(evaluator, 0, total);
    }

    /// Whether it can share a loop with the op that copies `source` to `copy`.
    pub fn can_follow_copy(&self, copy: &Tensor, source: &Tensor) -> bool {
        let has_rows = source.is_contiguous() || source.run() == (self.length, 1);
        let is_plain = |tensor: &Tensor| tensor.dtype == DType::F32 && tensor.scale == 1.0;
        (self.reduction, self.of_magnitudes) == (Reduction::Sum, true)
            && self.length <= TILE
            && self.length.is_multiple_of(2 * LANES)
            && self.source.as_tensor().is_some_and(|summed| summed.coincides_with(copy))
            && has_rows
            && is_plain(source)
            && is_plain(copy)
            && copy.on_overflow.is_none()
    }

    /// Does both for whole rows, so that the sums don't wait for memory after the copy has. Returns
    /// false, with the work to be done again, unless all values were finite.
    pub unsafe fn copy_and_sum(
        &self,
        evaluator: &mut Evaluator,
        [copy, source]: [&Tensor; 2],
        range: Range<usize>,
    ) -> bool {
        let (mut totals, mut start) = ([0.0; LONGEST_TILE_SIDE], range.start);
        let pitch = source.pitch().map_or(self.length, |bytes| bytes / size_of::<f32>());
        while start < range.end {
            let even = if source.is_contiguous() { usize::MAX } else { source.in_even_runs(start) };
            let totals =
                &mut totals[..LONGEST_TILE_SIDE.min(even.min(range.end - start) / self.length)];
            let ends = [source, copy].map(|tensor| tensor.pointer(start).cast());
            copy_and_sum_rows(
                evaluator.core.level,
                ends,
                [self.length, pitch],
                totals,
                &mut evaluator.lookahead,
            );
            if !totals.iter().fold(true, |are_finite, total| are_finite & total.is_finite()) {
                return false;
            }
            self.target.store_wide(&evaluator.core, start / self.length, totals);
            start += totals.len() * self.length;
        }
        true
    }

    /// Reduces whole rows, for `inner` = 1.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, range: Range<usize>) {
        if !self.takes_peaks() {
            return self.row_by_row(evaluator, range);
        }
        let (mut spare, mut scales, mut start) = (Stretch::new(), Spare::uninit(), range.start);
        while start < range.end {
            let reach = self.scaled.as_ref().map_or(SPAN, |scaled| scaled.scales.reach(start));
            let rows = ROWS_IN_A_STRETCH.min(reach.min(range.end - start) / self.length);
            let (count, mut columns) = (rows * self.length, std::ptr::null());
            // The peaks show any non-finite input, so that needs no check of its own.
            let values = match (&self.scaled, self.source.as_tensor().and_then(|x| x.direct(start)))
            {
                (Some(scaled), _) => {
                    columns =
                        scaled.scales.load(&evaluator.core, start, count, &mut scales).columns;
                    scaled.floats.pointer(start).cast()
                }
                (_, Some(values)) => values,
                _ => evaluator.values(&self.source, start, count, spare.floats()),
            };
            let (level, values) = (evaluator.core.level, std::slice::from_raw_parts(values, count));
            match finite_peaks(level, values, columns, self.length, &mut evaluator.lookahead) {
                Some(peaks) => {
                    self.target.store(&evaluator.core, start / self.length, rows, peaks.as_ptr())
                }
                None => self.row_by_row(evaluator, start..start + count),
            }
            start += count;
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
        let (mut spare, mut totals) = (Stretch::new(), [0.0; ROWS_IN_A_STRETCH]);
        let step = self.length * ROWS_IN_A_STRETCH.min(SPAN / self.length);
        for start in range.clone().step_by(step) {
            let count = step.min(range.end - start);
            let values = evaluator.values(&self.source, start, count, spare.floats());
            let (level, values) = (evaluator.core.level, std::slice::from_raw_parts(values, count));
            let totals = &mut totals[..count / self.length];
            fold_rows(level, self, values, totals, &mut evaluator.lookahead);
            self.target.store_wide(&evaluator.core, start / self.length, totals);
        }
    }

    /// Reduces an axis that is not the last, for these results, a tile of them at a time.
    pub unsafe fn columns(&self, evaluator: &mut Evaluator, results: Range<usize>) {
        if let Some(term) = &self.summed {
            return self.sum_of_codes(evaluator, term, results);
        }
        let mut totals = MaybeUninit::<[f64; TILE]>::uninit();
        let (totals, mut first) = (totals.as_mut_ptr().cast::<f64>(), results.start);
        while first < results.end {
            let (outer, column) = (first / self.inner, first % self.inner);
            let count = TILE.min(self.inner - column).min(results.end - first);
            let start = outer * self.length * self.inner + column;
            if self.is_exact() {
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

    unsafe fn sum_of_codes(
        &self,
        evaluator: &mut Evaluator,
        term: &decoding::Term,
        results: Range<usize>,
    ) {
        /// The totals then fill half of L1.
        const AT_ONCE: usize = 2 * TILE;
        #[repr(align(64))]
        struct Totals([f64; AT_ONCE + LANES]);
        let (Totals(totals), mut floats) = (&mut Totals([0.0; _]), Stretch::new());
        let (Evaluator { core, lookahead, .. }, mut first) = (evaluator, results.start);
        while first < results.end {
            let (outer, column) = (first / self.inner, first % self.inner);
            let count = AT_ONCE.min(self.inner - column).min(results.end - first);
            for row in outer * self.length..(outer + 1) * self.length {
                term.add_to(
                    (core, lookahead),
                    (row * self.inner + column, count),
                    totals.as_mut_ptr(),
                );
            }
            let values = self.target.direct(first).unwrap_or(floats.floats());
            take_totals(core.level, &mut totals[..count], values);
            self.target.store(core, first, count, values);
            first += count;
        }
    }

    /// `start` is the first row's place in the source.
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
        let (mut tiles, mut spare) = (Stretch::new(), Spare::uninit());
        let (tiles, count) = (tiles.floats(), results.len());
        let target = self.target.direct(results.start).unwrap_or(tiles);
        // Short rows follow each other in the source, and so are computed in one go.
        let are_short = count == self.inner && count <= LONGEST_TILE_SIDE;
        let at_once = if are_short { SHORT_ROWS_AT_ONCE } else { ROWS_AT_ONCE };
        for first in (0..self.length).step_by(at_once) {
            let mut rows = [std::ptr::null(); SHORT_ROWS_AT_ONCE];
            let rows = &mut rows[..at_once.min(self.length - first)];
            let start = start + first * self.inner;
            let (len, mut factors) = (rows.len() * count, &[1.0; SHORT_ROWS_AT_ONCE][..]);
            let all = are_short.then(|| match &self.scaled {
                Some(scaled) => {
                    let scales = scaled.scales.load(&evaluator.core, start, len, &mut spare).scales;
                    factors = std::slice::from_raw_parts(scales, rows.len());
                    scaled.floats.pointer(start).cast_const().cast()
                }
                None => evaluator.values(&self.source, start, len, tiles),
            });
            for (index, row) in rows.iter_mut().enumerate() {
                let at = index * self.inner;
                *row = match all {
                    Some(all) => all.add(at),
                    None => {
                        evaluator.values(&self.source, start + at, count, tiles.add(index * TILE))
                    }
                };
            }
            let target = (first + rows.len() == self.length).then_some(target);
            let columns = Columns { rows, factors, count, totals, is_first: first == 0, target };
            absorb_columns(evaluator.core.level, self.reduction, columns, &mut evaluator.lookahead);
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

/// Twice a vector's lanes of totals, so that one addition need not wait for the last. `copy` gets
/// the values that fill those.
#[inline(always)]
unsafe fn sum<L: Lanes, const OF_MAGNITUDES: bool, const OF_SQUARES: bool>(
    values: &[f32],
    copy: Option<*mut f32>,
    ahead: &mut Lookahead,
) -> f64 {
    // The compiler would make vectors of two from a plain loop, to suit the end of it.
    let term = |x: f64| if OF_SQUARES { x * x } else { x };
    let mut totals = [[[0.0; DOUBLES]; 2]; 2];
    let (pairs, rest) = values.as_chunks::<{ 2 * LANES }>();
    for (index, pair) in pairs.iter().enumerate() {
        ahead.before_reading(pair, index);
        for vector in 0..2 {
            let x = L::load(pair.as_ptr().add(vector * LANES));
            if let Some(copy) = copy {
                x.store(copy.add((2 * index + vector) * LANES));
            }
            let mut halves = if OF_MAGNITUDES { x.unary(Unary::Abs) } else { x }.to_f64();
            halves.as_flattened_mut().iter_mut().for_each(|x| *x = term(*x));
            totals[vector][0] = L::mul_add_f64(1.0, halves[0], totals[vector][0]);
            totals[vector][1] = L::mul_add_f64(1.0, halves[1], totals[vector][1]);
        }
    }
    let low = L::mul_add_f64(1.0, totals[0][0], totals[1][0]);
    let mut totals = L::mul_add_f64(1.0, low, L::mul_add_f64(1.0, totals[0][1], totals[1][1]));
    for half in [4, 2, 1] {
        for lane in 0..half {
            totals[lane] += totals[lane + half];
        }
    }
    let rest = rest.iter().map(|&x| term(if OF_MAGNITUDES { x.abs() } else { x }.into()));
    rest.fold(totals[0], |total, term| total + term)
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

/// For up to 16 rows.
#[inline(always)]
unsafe fn peaks_of<L: Lanes, const HAS_COLUMNS: bool>(
    values: &[f32],
    columns: *const f32,
    length: usize,
    ahead: &mut Lookahead,
) -> L {
    let (mut peaks, mut at) = ([L::splat(0.0); LANES], 0);
    for result in &mut peaks[..values.len() / length] {
        let (first, mut peak) = (at, L::splat(0.0));
        macro_rules! take_vector {
            () => {{
                let mut vector = L::load(values.as_ptr().add(at));
                if HAS_COLUMNS {
                    vector = vector.binary(Binary::Multiply, L::load(columns.add(at - first)));
                }
                (peak, at) = (peak.peak(vector), at + LANES);
            }};
        }
        while first + length - at >= 4 * LANES {
            let block = &*values.as_ptr().add(at).cast::<[f32; 4 * LANES]>();
            ahead.before_reading(block, at / block.len());
            for _ in 0..4 {
                take_vector!();
            }
        }
        while at < first + length {
            take_vector!();
        }
        *result = peak;
    }
    for half in [8, 4, 2, 1] {
        for index in 0..half {
            peaks[index] = peaks[2 * index].pair_peaks(peaks[2 * index + 1]);
        }
    }
    peaks[0]
}

#[inline(always)]
unsafe fn total_of<L: Lanes>(reduce: &Reduce, values: &[f32], ahead: &mut Lookahead) -> f64 {
    match reduce.reduction {
        Reduction::Min => extreme::<L>(Binary::Min, values, ahead).into(),
        Reduction::Max if reduce.of_magnitudes => largest_magnitude::<L>(values, ahead).into(),
        Reduction::Max => extreme::<L>(Binary::Max, values, ahead).into(),
        Reduction::Sum if reduce.of_magnitudes => sum::<L, true, false>(values, None, ahead),
        Reduction::Sum => sum::<L, false, false>(values, None, ahead),
        Reduction::Norm => sum::<L, false, true>(values, None, ahead),
    }
}

#[inline(always)]
fn absorb_each_as(reduction: Reduction, totals: &mut [f64; DOUBLES], values: [f64; DOUBLES]) {
    for lane in 0..DOUBLES {
        totals[lane] = absorb(reduction, totals[lane], values[lane]);
    }
}

/// Some rows of a reduction along the columns.
#[derive(Clone, Copy)]
struct Columns<'a> {
    rows: &'a [*const f32],
    /// At least one for each row.
    factors: &'a [f32],
    count: usize,
    /// Those of earlier rows, unless these are the first. It has room for whole vectors.
    totals: *mut f64,
    is_first: bool,
    /// Where the results go, if these rows are the last.
    target: Option<*mut f32>,
}

/// Several vectors at once, since each one's additions wait for each other.
#[inline(always)]
unsafe fn absorb_lanes<L: Lanes, const VECTORS: usize>(
    reduction: Reduction,
    columns: Columns,
    at: usize,
    lanes: usize,
) {
    let kept = columns.totals.add(at).cast::<[[[f64; DOUBLES]; 2]; VECTORS]>();
    let mut totals =
        if columns.is_first { [[[identity(reduction); DOUBLES]; 2]; VECTORS] } else { *kept };
    for (row, &factor) in columns.rows.iter().zip(columns.factors) {
        for vector in 0..VECTORS {
            let values = f32::load::<L>(row.add(at + vector * LANES), lanes).times(factor).to_f64();
            for half in 0..2 {
                absorb_each_as(reduction, &mut totals[vector][half], values[half]);
            }
        }
    }
    let Some(target) = columns.target else { return kept.write(totals) };
    for vector in 0..VECTORS {
        let mut results = [0.0; LANES];
        for lane in 0..LANES {
            results[lane] = result(reduction, totals[vector].as_flattened()[lane]) as f32;
        }
        f32::store(L::from_array(results), target.add(at + vector * LANES), lanes);
    }
}

#[inline(always)]
unsafe fn absorb_columns_as<L: Lanes>(
    reduction: Reduction,
    columns: Columns,
    ahead: &mut Lookahead,
) {
    let (mut at, mut asked) = (0, 0);
    while columns.count - at >= 2 * LANES {
        while asked <= at * columns.rows.len() {
            ahead.advance();
            asked += INTERVAL;
        }
        absorb_lanes::<L, 2>(reduction, columns, at, LANES);
        at += 2 * LANES;
    }
    for at in (at..columns.count).step_by(LANES) {
        absorb_lanes::<L, 1>(reduction, columns, at, LANES.min(columns.count - at));
    }
}

kernel! {
    unsafe fn fold<L>(reduce: &Reduce, values: &[f32], ahead: &mut Lookahead) -> f64 {
        total_of::<L>(reduce, values, ahead)
    }

    unsafe fn fold_rows<L>(reduce: &Reduce, values: &[f32], results: &mut [f64], ahead: &mut Lookahead) {
        if reduce.of_magnitudes && reduce.reduction == Reduction::Sum {
            // A tile's rows are too short to decide this for each.
            for (row, total) in values.chunks_exact(reduce.length).zip(results) {
                *total = sum::<L, true, false>(row, None, ahead);
            }
            return;
        }
        for (row, total) in values.chunks_exact(reduce.length).zip(&mut *results) {
            *total = merge(reduce.reduction, reduce.identity(), total_of::<L>(reduce, row, ahead));
        }
        if reduce.reduction == Reduction::Norm {
            results.iter_mut().for_each(|total| *total = total.sqrt());
        }
    }

    /// The largest magnitude in each row of whole vectors, if all are finite. `columns` may have a
    /// factor for each of a row's elements.
    unsafe fn finite_peaks<L>(
        values: &[f32],
        columns: *const f32,
        length: usize,
        ahead: &mut Lookahead,
    ) -> Option<[f32; ROWS_IN_A_STRETCH]> {
        let (mut all, mut largest) = ([0.0; ROWS_IN_A_STRETCH], L::splat(0.0));
        for (index, rows) in values.chunks(LANES * length).enumerate() {
            let peaks = match columns.is_null() {
                true => peaks_of::<L, false>(rows, columns, length, ahead),
                false => peaks_of::<L, true>(rows, columns, length, ahead),
            };
            peaks.store(all.as_mut_ptr().add(index * LANES));
            largest = largest.peak(peaks);
        }
        (largest.at_least(f32::INFINITY.to_bits()) == 0).then_some(all)
    }

    /// Takes a source and a target, and the source's width and pitch.
    unsafe fn copy_and_sum_rows<L>(ends: [*mut f32; 2], sizes: [usize; 2], totals: &mut [f64], ahead: &mut Lookahead) {
        let ([source, target], [width, pitch]) = (ends, sizes);
        for (row, total) in totals.iter_mut().enumerate() {
            let values = std::slice::from_raw_parts(source.add(row * pitch), width);
            *total = sum::<L, true, false>(values, Some(target.add(row * width)), ahead);
        }
    }

    /// Leaves zeros.
    unsafe fn take_totals<L>(totals: &mut [f64], values: *mut f32) {
        for (at, total) in totals.iter_mut().enumerate() {
            *values.add(at) = std::mem::take(total) as f32;
        }
    }

    unsafe fn absorb_columns<L>(reduction: Reduction, columns: Columns, ahead: &mut Lookahead) {
        match reduction {
            Reduction::Sum => absorb_columns_as::<L>(Reduction::Sum, columns, ahead),
            Reduction::Min => absorb_columns_as::<L>(Reduction::Min, columns, ahead),
            Reduction::Max => absorb_columns_as::<L>(Reduction::Max, columns, ahead),
            Reduction::Norm => absorb_columns_as::<L>(Reduction::Norm, columns, ahead),
        }
    }
}
