//! A product that is stored in a large matrix, or subtracted from it, straight from the registers.
//! The next strip's memory arrives meanwhile.

use super::convert::Stored;
use super::gemm::{Operands, add_products};
use super::simd::{LANES, LINE, Lanes, kernel, prefetch};
use crate::plan::Binary;

struct Progress<L> {
    /// The next line to ask for.
    ahead: *const u8,
    peak: L,
}

#[inline(always)]
unsafe fn block<L: Lanes, const ROWS: usize, const WIDE: usize, const SUBTRACTS: bool>(
    o: Operands,
    (column, lanes): (usize, usize),
    progress: &mut Progress<L>,
) {
    let mut sums = [[L::splat(0.0); WIDE]; ROWS];
    // All of a block's requests at once would fill the queue, and stall it.
    for part in 0..ROWS {
        for _ in 0..WIDE {
            prefetch(progress.ahead, 0);
            progress.ahead = progress.ahead.wrapping_add(LINE);
        }
        let (first, end) = (part * o.k / ROWS, (part + 1) * o.k / ROWS);
        let (a, b) = (o.a.add(first), o.b.add(first * o.b_stride));
        add_products(Operands { a, b, k: end - first, ..o }, column, lanes, &mut sums);
    }
    for i in 0..ROWS {
        for j in 0..WIDE {
            let (place, mut value) = (o.c.add(i * o.c_stride + column + j * LANES), sums[i][j]);
            if SUBTRACTS {
                value = f32::load::<L>(place, lanes).binary(Binary::Subtract, value);
            }
            progress.peak = progress.peak.peak_anywhere(value);
            f32::store(value, place, lanes);
        }
    }
}

#[inline(always)]
unsafe fn columns<L: Lanes, const WIDE: usize, const SUBTRACTS: bool>(
    o: Operands,
    place: (usize, usize),
    progress: &mut Progress<L>,
) {
    let whole = o.n - o.n % 6;
    for row in (0..whole).step_by(6) {
        block::<L, 6, WIDE, SUBTRACTS>(o.rows(row, 1), place, progress);
    }
    for row in whole..o.n {
        block::<L, 1, WIDE, SUBTRACTS>(o.rows(row, 1), place, progress);
    }
}

#[inline(always)]
unsafe fn blocks<L: Lanes, const SUBTRACTS: bool>(o: Operands) -> bool {
    let ahead = o.c.wrapping_add(o.n * o.c_stride).cast();
    let (mut progress, mut column) = (Progress { ahead, peak: L::splat(0.0) }, 0);
    while L::REGISTERS >= 32 && o.m - column >= 4 * LANES {
        columns::<L, 4, SUBTRACTS>(o, (column, LANES), &mut progress);
        column += 4 * LANES;
    }
    while o.m - column >= LANES {
        columns::<L, 1, SUBTRACTS>(o, (column, LANES), &mut progress);
        column += LANES;
    }
    if column < o.m {
        columns::<L, 1, SUBTRACTS>(o, (column, o.m - column), &mut progress);
    }
    progress.peak.at_least(f32::INFINITY.to_bits()) != 0
}

kernel! {
    /// `c = a b`, or `c -= a b`, with the bits of [`super::gemm::multiply`]. Returns whether any
    /// result is not finite.
    pub unsafe fn update<L>(o: Operands, subtracts: bool) -> bool {
        if subtracts { blocks::<L, true>(o) } else { blocks::<L, false>(o) }
    }
}
