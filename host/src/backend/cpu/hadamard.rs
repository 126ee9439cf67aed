//! The Walsh-Hadamard transform of rows.

use std::ops::Range;

use super::convert::Stored;
use super::elementwise::{Evaluator, Program};
use super::lookahead::{INTERVAL, Lookahead};
use super::scales::SPAN;
use super::simd::{LANES, Lanes, kernel};
use super::tensor::Tensor;
use crate::plan::{Binary, LONGEST_FUSED_ROW, hadamard_factor};

/// Vectors that a sweep keeps in registers, and so takes through three rounds of sums.
const MOST_VECTORS: usize = 8;
const _: () = assert!(SPAN.is_multiple_of(LONGEST_FUSED_ROW), "a stretch must have whole rows");

/// `range` must have whole rows.
pub unsafe fn hadamard(
    evaluator: &mut Evaluator,
    target: &Tensor,
    source: &Program,
    length: usize,
    range: Range<usize>,
) {
    let factor = hadamard_factor(length);
    evaluator.assign_with(target, source, range, |evaluator, values, results, count| {
        let rows = Rows { values, results, count, length, factor };
        transform(evaluator.core.level, rows, &mut evaluator.lookahead);
    });
}

#[derive(Clone, Copy)]
struct Rows {
    values: *const f32,
    results: *mut f32,
    /// Of the elements in all rows.
    count: usize,
    length: usize,
    factor: f32,
}

/// Of two lanes `DISTANCE` apart, the first gets their sum and the second their difference.
#[inline(always)]
unsafe fn pair_lanes<L: Lanes, const DISTANCE: usize>(x: L, length: usize) -> L {
    let signs = std::array::from_fn(|lane| if lane & DISTANCE == 0 { 1.0 } else { -1.0 });
    if DISTANCE < length { x.mul_add(L::from_array(signs), x.swap::<DISTANCE>()) } else { x }
}

#[inline(always)]
unsafe fn within_vector<L: Lanes>(x: L, factor: f32, length: usize) -> L {
    let x = pair_lanes::<L, 2>(pair_lanes::<L, 1>(x.times(factor), length), length);
    pair_lanes::<L, 8>(pair_lanes::<L, 4>(x, length), length)
}

/// Transforms each `N` vectors that are `distance` elements apart. The first sweep also reads the
/// values, and pairs the lanes of each vector.
#[inline(always)]
unsafe fn sweep<L: Lanes, const N: usize, const IS_FIRST: bool>(
    rows: Rows,
    distance: usize,
    ahead: &mut Lookahead,
) {
    for group in (0..rows.count).step_by(N * distance) {
        if IS_FIRST && group.is_multiple_of(INTERVAL) {
            ahead.advance();
        }
        for first in (group..group + distance).step_by(LANES) {
            let mut vectors = [L::splat(0.0); N];
            for i in 0..N {
                let at = first + i * distance;
                vectors[i] = match IS_FIRST {
                    true => within_vector(L::load(rows.values.add(at)), rows.factor, LANES),
                    false => L::load(rows.results.add(at)),
                };
            }
            pair_vectors::<L, N, 1>(&mut vectors);
            pair_vectors::<L, N, 2>(&mut vectors);
            pair_vectors::<L, N, 4>(&mut vectors);
            for i in 0..N {
                vectors[i].store(rows.results.add(first + i * distance));
            }
        }
    }
}

#[inline(always)]
unsafe fn pair_vectors<L: Lanes, const N: usize, const DISTANCE: usize>(vectors: &mut [L; N]) {
    for i in 0..N {
        if i & DISTANCE != 0 {
            let (x, y) = (vectors[i - DISTANCE], vectors[i]);
            (vectors[i - DISTANCE], vectors[i]) =
                (x.binary(Binary::Add, y), x.binary(Binary::Subtract, y));
        }
    }
}

#[inline(always)]
unsafe fn widest_sweep<L: Lanes, const IS_FIRST: bool>(
    rows: Rows,
    distance: usize,
    ahead: &mut Lookahead,
) {
    match rows.length / distance {
        2 => sweep::<L, 2, IS_FIRST>(rows, distance, ahead),
        4 => sweep::<L, 4, IS_FIRST>(rows, distance, ahead),
        _ => sweep::<L, MOST_VECTORS, IS_FIRST>(rows, distance, ahead),
    }
}

kernel! {
    unsafe fn transform<L>(rows: Rows, ahead: &mut Lookahead) {
        if rows.length <= LANES {
            for at in (0..rows.count).step_by(LANES) {
                let lanes = LANES.min(rows.count - at);
                let x: L = f32::load(rows.values.add(at), lanes);
                f32::store(within_vector(x, rows.factor, rows.length), rows.results.add(at), lanes);
            }
            return;
        }
        widest_sweep::<L, true>(rows, LANES, ahead);
        let mut distance = LANES * MOST_VECTORS;
        while distance < rows.length {
            widest_sweep::<L, false>(rows, distance, ahead);
            distance *= MOST_VECTORS;
        }
    }
}
