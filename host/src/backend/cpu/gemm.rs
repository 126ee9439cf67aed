//! Products of f32 matrices in memory.
//!
//! These are written by hand for two reasons. Hooks multiply very skinny matrices, a strip
//! at a time inside a fused pass, where a library's packing would cost more than the product.
//! And each result here sums its terms in one order on every processor.

use super::convert::Stored;
use super::simd::{LANES, Lanes, kernel, prefetch};

/// Terms that are summed at a time, so that a vector's width of `b` stays in L1 for all rows.
const DEPTH: usize = 128;
/// From this many rows, a vector's width takes long enough to fetch the next one meanwhile.
const TALL: usize = 16;

/// An n x k matrix `a`, a k x m one `b`, and their product `c`. Strides count elements.
#[derive(Clone, Copy)]
pub struct Operands {
    pub a: *const f32,
    pub a_stride: usize,
    /// From one column of `a` to the next.
    pub a_step: usize,
    pub b: *const f32,
    pub b_stride: usize,
    /// From one vector's width of `b` to the next, which is more than 16 once it is [`pack`]ed.
    pub b_panel: usize,
    pub c: *mut f32,
    pub c_stride: usize,
    pub n: usize,
    pub k: usize,
    pub m: usize,
}

impl Operands {
    pub fn row_major(a: *const f32, b: *const f32, c: *mut f32, [n, k, m]: [usize; 3]) -> Self {
        Self { a, a_stride: k, a_step: 1, b, b_stride: m, b_panel: LANES, c, c_stride: m, n, k, m }
    }

    pub fn with_packed_b(self) -> Self {
        Self { b_stride: LANES, b_panel: self.k * LANES, ..self }
    }

    /// The rows from `first` on, `spacing` apart.
    #[inline(always)]
    pub unsafe fn rows(self, first: usize, spacing: usize) -> Self {
        let (a, c) = (self.a.add(first * self.a_stride), self.c.add(first * self.c_stride));
        Self { a, a_stride: spacing * self.a_stride, c, c_stride: spacing * self.c_stride, ..self }
    }

    /// The columns from `first` on, where `b` holds its matrix transposed.
    #[inline(always)]
    pub unsafe fn columns(self, first: usize) -> Self {
        Self { b: self.b.add(first * self.k), c: self.c.add(first), m: self.m - first, ..self }
    }
}

/// Runs `$call` down the rows from `$row` on, in blocks of the given heights.
macro_rules! down_the_rows {
    ($n:expr, [$($height:literal)*], $row:ident = $first:expr, $rows:ident => $call:expr) => {{
        let mut $row = $first;
        $(while $n - $row >= $height {
            const $rows: usize = $height;
            $call;
            $row += $height;
        })*
    }};
}

/// Adds the products for the first rows, in the `WIDE` vectors from `column` on, to `sums`.
#[inline(always)]
pub unsafe fn add_products<L: Lanes, const ROWS: usize, const WIDE: usize>(
    o: Operands,
    column: usize,
    lanes: usize,
    sums: &mut [[L; WIDE]; ROWS],
) {
    let (mut a, mut b) = (o.a, o.b.add(column / LANES * o.b_panel));
    for _ in 0..o.k {
        let mut terms = [L::splat(0.0); WIDE];
        for j in 0..WIDE {
            terms[j] = f32::load(b.add(j * o.b_panel), lanes);
        }
        for i in 0..ROWS {
            let factor = L::splat(*a.add(i * o.a_stride));
            for j in 0..WIDE {
                sums[i][j] = factor.mul_add(terms[j], sums[i][j]);
            }
        }
        (a, b) = (a.wrapping_add(o.a_step), b.wrapping_add(o.b_stride));
    }
}

/// A block of `c` that is `WIDE` vectors across, or else the columns that fill no vector.
#[inline(always)]
unsafe fn block<L: Lanes, const ROWS: usize, const WIDE: usize, const PARTIAL: bool>(
    o: Operands,
    (row, column): (usize, usize),
    add: bool,
) {
    let (o, lanes) = (o.rows(row, 1), if PARTIAL { o.m % LANES } else { LANES });
    let c = o.c.add(column);
    let mut sums = [[L::splat(0.0); WIDE]; ROWS];
    if add {
        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j] = f32::load(c.add(i * o.c_stride + j * LANES), lanes);
            }
        }
    }
    add_products(o, column, lanes, &mut sums);
    for i in 0..ROWS {
        for j in 0..WIDE {
            f32::store(sums[i][j], c.add(i * o.c_stride + j * LANES), lanes);
        }
    }
}

#[inline(always)]
unsafe fn blocks<L: Lanes>(o: Operands, add: bool) {
    let mut column = 0;
    if L::REGISTERS >= 32 {
        while o.m - column >= 4 * LANES {
            down_the_rows!(o.n, [4 2 1], row = 0, ROWS => block::<L, ROWS, 4, false>(o, (row, column), add));
            column += 4 * LANES;
        }
        if o.m - column >= 2 * LANES {
            down_the_rows!(o.n, [8 4 1], row = 0, ROWS => block::<L, ROWS, 2, false>(o, (row, column), add));
            column += 2 * LANES;
        }
    }
    // Six rows hide a multiply-add's latency best, but two left over would lose that gain.
    let in_sixes = (o.n / 6).saturating_sub(usize::from(o.n % 6 == 2)) * 6;
    while o.m - column >= LANES {
        if o.n >= TALL && o.b_stride > 4 * LANES {
            // These are more streams than the processor follows by itself.
            let ahead = (column + 2 * LANES) * size_of::<f32>();
            (0..o.k).for_each(|row| prefetch(o.b.add(row * o.b_stride), ahead));
            (0..o.n).for_each(|row| prefetch(o.c.add(row * o.c_stride), ahead));
        }
        down_the_rows!(in_sixes, [6], row = 0, ROWS => block::<L, ROWS, 1, false>(o, (row, column), add));
        down_the_rows!(o.n, [4 2 1], row = in_sixes, ROWS => block::<L, ROWS, 1, false>(o, (row, column), add));
        column += LANES;
    }
    if column < o.m {
        down_the_rows!(o.n, [4 1], row = 0, ROWS => block::<L, ROWS, 1, true>(o, (row, column), add));
    }
}

/// Gives the dot products their left operand.
pub trait Left<L> {
    /// `lanes` elements of `a`, and zeros.
    unsafe fn load(&mut self, a: *const f32, lanes: usize) -> L;
}

struct InMemory;

impl<L: Lanes> Left<L> for InMemory {
    #[inline(always)]
    unsafe fn load(&mut self, a: *const f32, lanes: usize) -> L {
        f32::load(a, lanes)
    }
}

/// The first rows and columns of `c`, where `o.b` holds b transposed.
#[inline(always)]
pub unsafe fn dot_block<L: Lanes, const ROWS: usize, const COLUMNS: usize>(
    o: Operands,
    left: &mut impl Left<L>,
) {
    let mut sums = [[L::splat(0.0); COLUMNS]; ROWS];
    let whole = o.k - o.k % LANES;
    for depth in (0..whole).step_by(LANES) {
        dot_step(o, left, depth, LANES, &mut sums);
    }
    if whole < o.k {
        dot_step(o, left, whole, o.k % LANES, &mut sums);
    }
    for i in 0..ROWS {
        for j in 0..COLUMNS {
            *o.c.add(i * o.c_stride + j) = sums[i][j].sum();
        }
    }
}

#[inline(always)]
unsafe fn dot_step<L: Lanes, const ROWS: usize, const COLUMNS: usize>(
    o: Operands,
    left: &mut impl Left<L>,
    depth: usize,
    lanes: usize,
    sums: &mut [[L; COLUMNS]; ROWS],
) {
    for i in 0..ROWS {
        let a = left.load(o.a.add(i * o.a_stride + depth), lanes);
        for j in 0..COLUMNS {
            sums[i][j] = a.mul_add(f32::load(o.b.add(j * o.k + depth), lanes), sums[i][j]);
        }
    }
}

kernel! {
    /// `c = a b`, or with `add`, `c += a b`. It suits a wide `c`.
    pub unsafe fn multiply<L>(o: Operands, add: bool) {
        for depth in (0..o.k).step_by(DEPTH) {
            let (a, b) = (o.a.add(depth * o.a_step), o.b.add(depth * o.b_stride));
            blocks::<L>(Operands { a, b, k: DEPTH.min(o.k - depth), ..o }, add || depth > 0);
        }
    }

    /// `c = a b`, where `o.b` holds b transposed. It suits a narrow `c`.
    pub unsafe fn multiply_by_transposed<L>(o: Operands) {
        down_the_rows!(o.m, [4 2 1], column = 0, COLUMNS => {
            let o = o.columns(column);
            if L::REGISTERS >= 32 || COLUMNS == 1 {
                down_the_rows!(o.n, [4 1], row = 0, ROWS => dot_block::<L, ROWS, COLUMNS>(o.rows(row, 1), &mut InMemory));
            } else {
                down_the_rows!(o.n, [1], row = 0, ROWS => dot_block::<L, ROWS, COLUMNS>(o.rows(row, 1), &mut InMemory));
            }
        });
    }

    /// Puts each vector's width of a k x m matrix together, so that a product reads it as one
    /// stream. `packed` needs room for m to be rounded up to a multiple of 16.
    pub unsafe fn pack<L>(b: *const f32, k: usize, m: usize, packed: *mut f32) {
        for column in (0..m).step_by(LANES) {
            for row in 0..k {
                let values = f32::load::<L>(b.add(row * m + column), LANES.min(m - column));
                values.store(packed.add(column * k + row * LANES));
            }
        }
    }
}
