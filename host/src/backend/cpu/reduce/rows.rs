//! Reductions along the last axis.

use std::ops::Range;

use super::{Reduce, absorb, merge};
use crate::DType;
use crate::backend::cpu::convert::Stored;
use crate::backend::cpu::elementwise::{Evaluator, TILE};
use crate::backend::cpu::lookahead::Lookahead;
use crate::backend::cpu::scalar::Real;
use crate::backend::cpu::scales::{SPAN, Spare, Stretch};
use crate::backend::cpu::simd::{DOUBLES, LANES, Lanes, kernel};
use crate::backend::cpu::tensor::Tensor;
use crate::plan::{Binary, LONGEST_TILE_SIDE, Reduction, Unary};

const ROWS_IN_A_STRETCH: usize = 32;

impl Reduce {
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

    /// Whether it can share a loop with the op that copies `source` to `copy`.
    pub fn can_follow_copy(&self, copy: &Tensor, source: &Tensor) -> bool {
        let has_rows = source.is_contiguous() || source.run() == (self.length, 1);
        let is_plain = |tensor: &Tensor| tensor.dtype == DType::F32 && tensor.scale == 1.0;
        (self.reduction, self.of_magnitudes, self.factor) == (Reduction::Sum, true, 1.0)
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
        Reduction::Sum if reduce.of_magnitudes => {
            sum::<L, true, false>(values, None, ahead) * reduce.factor
        }
        Reduction::Sum => sum::<L, false, false>(values, None, ahead) * reduce.factor,
        Reduction::Norm => sum::<L, false, true>(values, None, ahead) * reduce.factor.powi(2),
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
                *total = sum::<L, true, false>(row, None, ahead) * reduce.factor;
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
}
