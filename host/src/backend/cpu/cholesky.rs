//! Orthonormalisation as Cholesky QR in f64: G = A^T A = R^T R, and then A R^-1.
//!
//! That is Gram-Schmidt's result from two matrix products, which keep their sums in registers
//! and take A row by row, as it lies in memory.

use super::memory::Workspace;
use super::simd::{DOUBLES, Lanes, kernel};
use super::tensor::{Core, Tensor};

/// Rounding errors in G reach a result's column times the squared norm of its column of R^-1, with
/// A's columns scaled to unit length. Below this, they stay under f32's own.
const DOUBTFUL: f64 = 1e7;
/// Elements of A that are widened at a time, so that they stay in L1.
const BAND: usize = 2048;
/// A band's rows at least, so that adding its sums to G costs little beside computing them.
const FEWEST_ROWS: usize = 32;
/// The rows of a block of results.
const HEIGHT: usize = 4;
/// The columns of the widest block.
const WIDTH: usize = 2 * DOUBLES;

/// One matrix of a batch, and the memory to work on it.
struct Factorization<'a> {
    core: &'a Core,
    target: &'a Tensor,
    start: usize,
    rows: usize,
    columns: usize,
    /// From one row of `gram` or `inverse` to the next. Both are square, in whole blocks.
    stride: usize,
    gram: *mut f64,
    inverse: *mut f64,
    band_rows: usize,
    /// Rows of `band` and `results` are not padded. A block that overhangs one reaches into the
    /// next, and both have room for that after the last.
    band: *mut f64,
    results: *mut f64,
    narrow: *mut f32,
}

/// Takes the matrix that begins at element `start`. Returns false, with the matrix untouched, if it
/// is close to dependent or not finite.
pub unsafe fn try_orthonormalize(
    core: &Core,
    space: &mut Workspace,
    (target, start): (&Tensor, usize),
    [rows, columns]: [usize; 2],
    epsilon: f64,
) -> bool {
    let stride = columns.next_multiple_of(if columns > DOUBLES { WIDTH } else { DOUBLES });
    let band_rows = (BAND / columns).max(FEWEST_ROWS).min(rows).next_multiple_of(HEIGHT);
    let (square, room) = (stride * stride, (band_rows * columns + WIDTH).next_multiple_of(DOUBLES));
    let gram = space.reserve::<f64>(2 * square + 3 * room);
    gram.write_bytes(0, 2 * square + room);
    let (inverse, band) = (gram.add(square), gram.add(2 * square));
    let (results, narrow) = (band.add(room), band.add(2 * room).cast());
    let factorization = Factorization {
        core,
        target,
        start,
        rows,
        columns,
        stride,
        gram,
        inverse,
        band_rows,
        band,
        results,
        narrow,
    };
    factor_and_divide(core.level, &factorization, epsilon)
}

/// `HEIGHT` rows of `a` times `WIDE` vectors' columns of `b`. Each result sums its terms in order,
/// so a block's shape changes no bit.
#[inline(always)]
unsafe fn block<L: Lanes, const WIDE: usize>(
    (a, a_stride, a_step): (*const f64, usize, usize),
    (b, b_stride): (*const f64, usize),
    depth: usize,
) -> [[[f64; DOUBLES]; WIDE]; HEIGHT] {
    let mut sums = [[[0.0; DOUBLES]; WIDE]; HEIGHT];
    for k in 0..depth {
        for i in 0..HEIGHT {
            let factor = *a.add(i * a_stride + k * a_step);
            for j in 0..WIDE {
                sums[i][j] =
                    L::mul_add_f64(factor, *b.add(k * b_stride + j * DOUBLES).cast(), sums[i][j]);
            }
        }
    }
    sums
}

impl Factorization<'_> {
    /// Returns how many rows there are from `top` on, up to a band.
    #[inline(always)]
    unsafe fn load_band(&self, top: usize) -> usize {
        let rows = self.band_rows.min(self.rows - top);
        let (first, count) = (self.start + top * self.columns, rows * self.columns);
        let values = self.target.load(self.core, first, count, self.narrow);
        for at in 0..count {
            *self.band.add(at) = (*values.add(at)).into();
        }
        rows
    }

    /// Sums the blocks of G that meet its upper triangle.
    #[inline(always)]
    unsafe fn sum_gram<L: Lanes, const WIDE: usize>(&self) {
        let &Self { columns, stride, gram, band, .. } = self;
        for top in (0..self.rows).step_by(self.band_rows) {
            let rows = self.load_band(top);
            for column in (0..columns).step_by(WIDE * DOUBLES) {
                for row in (0..columns.min(column + WIDE * DOUBLES)).step_by(HEIGHT) {
                    let (a, b) = ((band.add(row).cast_const(), 1, columns), band.add(column));
                    let sums = block::<L, WIDE>(a, (b, columns), rows);
                    for i in 0..HEIGHT {
                        for j in 0..WIDE {
                            let total = gram.add((row + i) * stride + column + j * DOUBLES).cast();
                            *total = L::mul_add_f64(1.0, sums[i][j], *total);
                        }
                    }
                }
            }
        }
    }

    /// Fills `inverse` with R^-1, its columns shortened by `epsilon`, unless that is doubtful.
    #[inline(always)]
    unsafe fn invert<L: Lanes>(&self, epsilon: f64) -> bool {
        let &Self { columns, stride, gram, inverse, .. } = self;
        let squared_norms = std::slice::from_raw_parts_mut(self.results, columns);
        for k in 0..columns {
            squared_norms[k] = *gram.add(k * stride + k);
        }
        // Elimination leaves each pivot on the diagonal, and to its left that row of R^-T, scaled
        // to end in 1.
        for k in 0..columns {
            let line = gram.add(k * stride);
            let pivot = *line.add(k);
            let (norm, reciprocal) = (pivot.sqrt(), pivot.recip());
            let (scale, mut growth) = ((norm + epsilon).recip(), 0.0);
            for row in 0..=k {
                let value = if row < k { *line.add(row) } else { 1.0 };
                growth += squared_norms[row] * value * value;
                *inverse.add(row * stride + k) = value * scale;
            }
            // NaN fails this too, and so does a pivot that is not positive.
            let is_safe = growth < DOUBTFUL * pivot;
            if !is_safe {
                return false;
            }
            for row in k + 1..columns {
                let (cells, factor) = (gram.add(row * stride), -*line.add(row) * reciprocal);
                for at in (0..stride).step_by(DOUBLES) {
                    let cells = cells.add(at).cast();
                    *cells = L::mul_add_f64(factor, *line.add(at).cast(), *cells);
                }
                *cells.add(k) = factor;
            }
        }
        true
    }

    #[inline(always)]
    unsafe fn apply_inverse<L: Lanes, const WIDE: usize>(&self) {
        let &Self { columns, stride, inverse, band, results, .. } = self;
        for top in (0..self.rows).step_by(self.band_rows) {
            let rows = self.load_band(top);
            // From right to left and downwards, so that what overhangs a row is overwritten.
            for column in (0..columns).step_by(WIDE * DOUBLES).rev() {
                // The same at every level, as even a zero term can change the sign of a zero.
                let depth = columns.min((column + 1).next_multiple_of(WIDTH));
                for row in (0..rows).step_by(HEIGHT) {
                    let a = (band.add(row * columns).cast_const(), columns, 1);
                    let sums = block::<L, WIDE>(a, (inverse.add(column), stride), depth);
                    for i in 0..HEIGHT {
                        for j in 0..WIDE {
                            *results.add((row + i) * columns + column + j * DOUBLES).cast() =
                                sums[i][j];
                        }
                    }
                }
            }
            let (first, count) = (self.start + top * columns, rows * columns);
            let narrow = self.target.direct(first).unwrap_or(self.narrow);
            for at in 0..count {
                *narrow.add(at) = *results.add(at) as f32;
            }
            self.target.store(self.core, first, count, narrow);
        }
    }

    #[inline(always)]
    unsafe fn run<L: Lanes, const WIDE: usize>(&self, epsilon: f64) -> bool {
        self.sum_gram::<L, WIDE>();
        let is_safe = self.invert::<L>(epsilon);
        if is_safe {
            self.apply_inverse::<L, WIDE>();
        }
        is_safe
    }
}

kernel! {
    unsafe fn factor_and_divide<L>(factorization: &Factorization, epsilon: f64) -> bool {
        if L::REGISTERS >= 32 && factorization.columns > DOUBLES {
            factorization.run::<L, 2>(epsilon)
        } else {
            factorization.run::<L, 1>(epsilon)
        }
    }
}
