//! Products of f32 matrices in memory.
//!
//! These are written by hand for two reasons. Hooks multiply very skinny matrices, a strip
//! at a time inside a fused pass, where a library's packing would cost more than the product.
//! And each result here sums its terms in one order on every processor.

use super::simd::{LANES, Lanes, kernel};

/// Row-major operands. Term i of each sum is column `i * step` of `a` and row `i * step` of `b`.
#[derive(Clone, Copy)]
pub struct Operands {
    pub a: *const f32,
    pub a_stride: usize,
    pub step: usize,
    pub b: *const f32,
    pub c: *mut f32,
    pub n: usize,
    pub k: usize,
    pub m: usize,
}

/// Runs `$call` down all the rows, in blocks of the given heights.
macro_rules! down_the_rows {
    ($n:expr, [$($height:literal)*], $row:ident, $rows:ident => $call:expr) => {{
        let mut $row = 0;
        $(while $n - $row >= $height {
            const $rows: usize = $height;
            $call;
            $row += $height;
        })*
    }};
}

/// A block of `c` that is `WIDE` vectors across, of which the last has `last` lanes.
#[inline(always)]
unsafe fn block<L: Lanes, const ROWS: usize, const WIDE: usize, const PARTIAL: bool>(
    o: Operands,
    (row, column): (usize, usize),
    add: bool,
) {
    let (a, b, c) = (o.a.add(row * o.a_stride), o.b.add(column), o.c.add(row * o.m + column));
    let lanes = o.m - column;
    let mut sums = [[L::splat(0.0); WIDE]; ROWS];
    if add {
        for (i, sums) in sums.iter_mut().enumerate() {
            for (j, sum) in sums.iter_mut().enumerate() {
                *sum = load::<L, PARTIAL>(c.add(i * o.m + j * LANES), lanes);
            }
        }
    }
    for depth in 0..o.k {
        let depth = depth * o.step;
        let mut terms = [L::splat(0.0); WIDE];
        for (j, term) in terms.iter_mut().enumerate() {
            *term = load::<L, PARTIAL>(b.add(depth * o.m + j * LANES), lanes);
        }
        for (i, sums) in sums.iter_mut().enumerate() {
            let factor = L::splat(*a.add(i * o.a_stride + depth));
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = factor.mul_add(term, *sum);
            }
        }
    }
    for (i, sums) in sums.into_iter().enumerate() {
        for (j, sum) in sums.into_iter().enumerate() {
            let target = c.add(i * o.m + j * LANES);

            if PARTIAL { sum.store_first(target, lanes) } else { sum.store(target) }
        }
    }
}

#[inline(always)]
unsafe fn load<L: Lanes, const PARTIAL: bool>(source: *const f32, lanes: usize) -> L {
    if PARTIAL { L::load_first(source, lanes) } else { L::load(source) }
}

#[inline(always)]
unsafe fn dot_block<L: Lanes, const ROWS: usize, const COLUMNS: usize>(
    o: Operands,
    row: usize,
    column: usize,
) {
    let (a, b) = (o.a.add(row * o.a_stride), o.b.add(column * o.k));
    let mut sums = [[L::splat(0.0); COLUMNS]; ROWS];
    let whole = o.k - o.k % LANES;
    for depth in (0..whole).step_by(LANES) {
        dot_step::<L, ROWS, COLUMNS, false>(o, a.add(depth), b.add(depth), &mut sums);
    }
    if whole < o.k {
        dot_step::<L, ROWS, COLUMNS, true>(o, a.add(whole), b.add(whole), &mut sums);
    }
    for (i, sums) in sums.into_iter().enumerate() {
        for (j, sum) in sums.into_iter().enumerate() {
            *o.c.add((row + i) * o.m + column + j) = sum.sum();
        }
    }
}

#[inline(always)]
unsafe fn dot_step<L: Lanes, const ROWS: usize, const COLUMNS: usize, const PARTIAL: bool>(
    o: Operands,
    a: *const f32,
    b: *const f32,
    sums: &mut [[L; COLUMNS]; ROWS],
) {
    for (i, sums) in sums.iter_mut().enumerate() {
        let left = load::<L, PARTIAL>(a.add(i * o.a_stride), o.k % LANES);
        for (j, sum) in sums.iter_mut().enumerate() {
            *sum = left.mul_add(load::<L, PARTIAL>(b.add(j * o.k), o.k % LANES), *sum);
        }
    }
}

kernel! {
    /// `c = a b`, or with `add`, `c += a b`. It suits a wide `c`.
    pub unsafe fn multiply<L>(o: Operands, add: bool) {
        let mut column = 0;
        if L::REGISTERS >= 32 {
            while o.m - column >= 4 * LANES {
                down_the_rows!(o.n, [4 2 1], row, ROWS => block::<L, ROWS, 4, false>(o, (row, column), add));
                column += 4 * LANES;
            }
            if o.m - column >= 2 * LANES {
                down_the_rows!(o.n, [8 4 1], row, ROWS => block::<L, ROWS, 2, false>(o, (row, column), add));
                column += 2 * LANES;
            }
        }
        while o.m - column >= LANES {
            down_the_rows!(o.n, [4 2 1], row, ROWS => block::<L, ROWS, 1, false>(o, (row, column), add));
            column += LANES;
        }
        if column < o.m {
            down_the_rows!(o.n, [4 1], row, ROWS => block::<L, ROWS, 1, true>(o, (row, column), add));
        }
    }

    /// `c = a b`, where `o.b` holds b transposed. It suits a narrow `c`.
    pub unsafe fn multiply_by_transposed<L>(o: Operands) {
        down_the_rows!(o.m, [4 2 1], column, COLUMNS => {
            if L::REGISTERS >= 32 || COLUMNS == 1 {
                down_the_rows!(o.n, [4 1], row, ROWS => dot_block::<L, ROWS, COLUMNS>(o, row, column));
            } else {
                down_the_rows!(o.n, [1], row, ROWS => dot_block::<L, ROWS, COLUMNS>(o, row, column));
            }
        });
    }
}
