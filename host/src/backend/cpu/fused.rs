//! A product and a sum of two tensors in one loop, as in a low-rank update of a residual.
//!
//! Taking turns on a strip would give the same bits, but memory would then idle during the
//! product, which is a quarter of the time.

use super::convert::{Stored, any_at_least};
use super::gemm::{self, Left, Operands};
use super::linear::{PlainSum, is_worth_bypassing};
use super::simd::{LANES, LINE, Lanes, kernel, prefetch};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::plan::{Binary, Flag, overflow_bits};

/// Rows that are far apart, and so each a stream that the processor fetches ahead in.
const STREAMS: usize = 4;
/// A shorter row that starts within a cache line has too few whole ones to store around the cache.
const SHORTEST_SHIFTED_ROW: usize = 32 * LANES;

impl PlainSum {
    /// Computes the part of the target that is `o.a`, and `o.c` from it. `o.b` is transposed.
    pub unsafe fn then_multiply(&self, core: &Core, o: Operands) {
        let places = self.seen_from(&self.target);
        let (done, is_x_bad) = sum_and_multiply(core.level, o, places, self.x.input_limit());
        if done < o.m {
            gemm::multiply_by_transposed(core.level, o.columns(done));
        }
        if is_x_bad {
            core.raise(Flag::BadInput);
        }
        // A sum that overflows spoils its row's products, so the loop need not watch for it.
        let limit = overflow_bits(DType::F32);
        let has_any = |values, count| any_at_least(core.level, values, count, limit);
        self.target.note_overflow(core, has_any(o.c, o.n * o.m) && has_any(o.a, o.n * o.k));
    }

    /// Computes the part of x that is `o.c`, and the target from it.
    pub unsafe fn after_multiplying(&self, core: &Core, o: Operands) {
        // Rows that start within a line need `b` from any column on, which a packed one can't give.
        let can_shift = o.b_panel == LANES && o.m >= SHORTEST_SHIFTED_ROW;
        let fills_lines = o.m.is_multiple_of(LANES) && (can_shift || o.c.align_offset(LINE) == 0);
        let bypasses_cache = fills_lines && is_worth_bypassing(&self.x);
        let [x, target] = multiply_and_sum(core.level, o, self.seen_from(&self.x), bypasses_cache);
        self.x.note_overflow(core, x);
        self.target.note_overflow(core, target);
    }

    fn seen_from(&self, origin: &Tensor) -> Places {
        let offset =
            |tensor: &Tensor| (tensor.pointer(0) as usize).wrapping_sub(origin.pointer(0) as usize);
        Places {
            x: offset(&self.x),
            y: offset(&self.y),
            target: offset(&self.target),
            factors: self.factors,
        }
    }
}

/// The bytes from an element of the product's matrix to the same element of each tensor.
#[derive(Clone, Copy)]
struct Places {
    x: usize,
    y: usize,
    target: usize,
    factors: [f32; 2],
}

#[inline(always)]
fn beside(element: *const f32, bytes: usize) -> *mut f32 {
    (element as usize).wrapping_add(bytes) as *mut f32
}

impl Places {
    /// Stores and returns the sum for `lanes` elements of the product's matrix.
    #[inline(always)]
    unsafe fn add<L: Lanes>(self, x: L, element: *const f32, lanes: usize) -> L {
        let y = f32::load::<L>(beside(element, self.y), lanes);
        let sum = x.times(self.factors[0]).binary(Binary::Add, y.times(self.factors[1]));
        f32::store(sum, beside(element, self.target), lanes);
        sum
    }
}

/// A sum as the left operand of a product.
struct Summing<L> {
    places: Places,
    /// An x whose magnitude has at least these bits is loaded as 0.
    x_limit: u32,
    x_peak: L,
}

impl<L: Lanes> Left<L> for Summing<L> {
    #[inline(always)]
    unsafe fn load(&mut self, a: *const f32, lanes: usize) -> L {
        let x = f32::load::<L>(beside(a, self.places.x), lanes);
        self.x_peak = self.x_peak.peak_anywhere(x);
        self.places.add(x.zero_from(self.x_limit), a, lanes)
    }
}

/// A sum that takes a product as its x, with the largest magnitudes so far.
struct Updating<L> {
    places: Places,
    x_peak: L,
    target_peak: L,
}

#[inline(always)]
unsafe fn dot_rows<L: Lanes, const ROWS: usize, const COLUMNS: usize>(
    o: Operands,
    sum: &mut Summing<L>,
) -> usize {
    let spacing = o.n / ROWS;
    for row in 0..spacing {
        gemm::dot_block::<L, ROWS, COLUMNS>(o.rows(row, spacing), sum);
    }
    for row in ROWS * spacing..o.n {
        gemm::dot_block::<L, 1, COLUMNS>(o.rows(row, 1), sum);
    }
    COLUMNS
}

#[inline(always)]
unsafe fn update_block<L: Lanes, const ROWS: usize>(
    o: Operands,
    (column, lanes): (usize, usize),
    bypasses_cache: bool,
    sum: &mut Updating<L>,
) {
    let mut products = [[L::splat(0.0)]; ROWS];
    gemm::add_products(o, column, lanes, &mut products);
    for i in 0..ROWS {
        let (x, place) = (products[i][0], o.c.add(i * o.c_stride + column));
        sum.x_peak = sum.x_peak.peak_anywhere(x);
        if bypasses_cache {
            L::bypass_cache(x.to_array(), place.cast());
        } else {
            f32::store(x, place, lanes);
        }
        sum.target_peak = sum.target_peak.peak_anywhere(sum.places.add(x, place, lanes));
    }
}

#[inline(always)]
unsafe fn update_rows<L: Lanes, const ROWS: usize>(
    mut o: Operands,
    bypasses_cache: bool,
    sum: &mut Updating<L>,
) {
    let head = o.c.align_offset(LINE);
    if bypasses_cache && head > 0 {
        // Lines that two rows share go through the cache, where a miss would hold up later stores.
        for i in 0..ROWS {
            prefetch(o.c.add(i * o.c_stride), o.m * size_of::<f32>());
        }
        update_block::<L, ROWS>(o, (0, head), false, sum);
        o = Operands { b: o.b.add(head), c: o.c.add(head), m: o.m - head, ..o };
    }
    let whole = o.m - o.m % LANES;
    for column in (0..whole).step_by(LANES) {
        update_block::<L, ROWS>(o, (column, LANES), bypasses_cache, sum);
    }
    if whole < o.m {
        update_block::<L, ROWS>(o, (whole, o.m % LANES), false, sum);
    }
}

kernel! {
    /// Returns how many columns it multiplied by, which is as many as the registers hold, and
    /// whether an x reached its limit.
    unsafe fn sum_and_multiply<L>(o: Operands, places: Places, x_limit: u32) -> (usize, bool) {
        let mut sum = Summing { places, x_limit, x_peak: L::splat(0.0) };
        let done = match (o.m, L::REGISTERS >= 32) {
            (1, _) => dot_rows::<L, STREAMS, 1>(o, &mut sum),
            (2 | 3, true) => dot_rows::<L, STREAMS, 2>(o, &mut sum),
            (2 | 3, false) => dot_rows::<L, 2, 2>(o, &mut sum),
            (_, true) => dot_rows::<L, STREAMS, 4>(o, &mut sum),
            (_, false) => dot_rows::<L, 1, 4>(o, &mut sum),
        };
        (done, sum.x_peak.at_least(x_limit) != 0)
    }

    /// Returns whether x overflowed, and whether the target did.
    unsafe fn multiply_and_sum<L>(o: Operands, places: Places, bypasses_cache: bool) -> [bool; 2] {
        let mut sum = Updating { places, x_peak: L::splat(0.0), target_peak: L::splat(0.0) };
        let spacing = o.n / STREAMS;
        for row in 0..spacing {
            update_rows::<L, STREAMS>(o.rows(row, spacing), bypasses_cache, &mut sum);
        }
        for row in STREAMS * spacing..o.n {
            update_rows::<L, 1>(o.rows(row, 1), bypasses_cache, &mut sum);
        }
        let limit = overflow_bits(DType::F32);
        [sum.x_peak.at_least(limit) != 0, sum.target_peak.at_least(limit) != 0]
    }
}
