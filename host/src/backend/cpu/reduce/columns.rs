//! Reductions along any other axis: down a tile's columns, or over ranks.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Reduce, absorb, identity, result};
use crate::backend::cpu::convert::Stored;
use crate::backend::cpu::decoding;
use crate::backend::cpu::elementwise::{Evaluator, TILE};
use crate::backend::cpu::lookahead::{INTERVAL, Lookahead};
use crate::backend::cpu::scales::{SPAN, Spare, Stretch};
use crate::backend::cpu::simd::{DOUBLES, LANES, Lanes, kernel};
use crate::plan::{LONGEST_TILE_SIDE, Reduction};

/// Rows that are absorbed at once, with their totals in registers.
const ROWS_AT_ONCE: usize = SPAN / TILE;
const SHORT_ROWS_AT_ONCE: usize = SPAN / LONGEST_TILE_SIDE;

impl Reduce {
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
