//! Orthonormalisation in f64, where no f32 column's norm can overflow or underflow. Modified
//! Gram-Schmidt takes the matrices that are too thin or too close to dependent for Cholesky QR.

use super::cholesky;
use super::memory::Workspace;
use super::simd::{LANES, kernel};
use super::tensor::{Core, Tensor};
use crate::random;

/// A column that keeps less than this share of its norm is dependent. The share is below f32
/// rounding.
const DEPENDENT: f64 = 1e-8;
/// A column that keeps less than this share has had the basis's own errors magnified, which
/// would compound from column to column. A second sweep removes them.
const CANCELLED: f64 = 0.25;
/// Fewer columns are cheap to transpose, and would leave most of Cholesky QR's lanes idle.
const FEWEST_CHOLESKY_COLUMNS: usize = 4;

/// `transposed` is `target` with each matrix transposed, so that columns are runs of elements.
pub unsafe fn orthonormalize(
    core: &Core,
    space: &mut Workspace,
    [target, transposed]: [&Tensor; 2],
    shape @ [rows, columns]: [usize; 2],
    epsilon: f64,
) {
    for start in (0..target.len).step_by(rows * columns) {
        let is_done = columns >= FEWEST_CHOLESKY_COLUMNS
            && cholesky::try_orthonormalize(core, space, (target, start), shape, epsilon);
        if !is_done {
            gram_schmidt(core, space, (transposed, start), shape, epsilon);
        }
    }
}

unsafe fn gram_schmidt(
    core: &Core,
    space: &mut Workspace,
    (transposed, start): (&Tensor, usize),
    [rows, columns]: [usize; 2],
    epsilon: f64,
) {
    let size = rows * columns;
    let wide = space.reserve::<f64>(size + columns + size.div_ceil(2));
    let narrow = wide.add(size + columns).cast::<f32>();
    let (matrix, lengths) = std::slice::from_raw_parts_mut(wide, size + columns).split_at_mut(size);
    let values = std::slice::from_raw_parts(transposed.load(core, start, size, narrow), size);
    matrix.iter_mut().zip(values).for_each(|(wide, &value)| *wide = value.into());

    sweep(core.level, matrix, rows, epsilon, lengths);

    let results = std::slice::from_raw_parts_mut(narrow, size);
    for ((results, column), length) in
        results.chunks_mut(rows).zip(matrix.chunks(rows)).zip(&*lengths)
    {
        results
            .iter_mut()
            .zip(column)
            .for_each(|(result, value)| *result = (value * length) as f32);
    }
    transposed.store(core, start, size, narrow);
}

#[inline(always)]
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    let mut total = sums[0];
    for (a, b) in a_rest.iter().zip(b_rest) {
        total = a.mul_add(*b, total);
    }
    total
}

/// Returns the norm of what is left, unless too little is.
#[inline(always)]
fn project_out(basis: &[f64], column: &mut [f64]) -> Option<f64> {
    let before = dot(column, column).sqrt();
    let mut after = before;
    for _ in 0..if basis.is_empty() { 0 } else { 2 } {
        for unit in basis.chunks(column.len()) {
            let overlap = dot(unit, column);
            for (value, unit) in column.iter_mut().zip(unit) {
                *value = unit.mul_add(-overlap, *value);
            }
        }
        after = dot(column, column).sqrt();
        if after >= CANCELLED * before {
            break;
        }
    }
    // A non-finite column must stay so, for the overflow to be seen.
    (after > DEPENDENT * before || !after.is_finite()).then_some(after)
}

kernel! {
    /// Leaves unit columns, and in `lengths` what `epsilon` shortens each to.
    unsafe fn sweep<L>(matrix: &mut [f64], rows: usize, epsilon: f64, lengths: &mut [f64]) {
        for (index, length) in lengths.iter_mut().enumerate() {
            let (basis, rest) = matrix.split_at_mut(index * rows);
            let column = &mut rest[..rows];
            let mut attempt = 0;
            let norm = loop {
                if let Some(norm) = project_out(basis, column) {
                    break norm;
                }
                attempt += 1;
                let stream = random::bits(index as u64, attempt);
                for (value, row) in column.iter_mut().zip(0..) {
                    *value = f64::from(random::unit(random::bits(stream, row))) - 0.5;
                }
            };
            *length = if attempt == 0 { norm / (norm + epsilon) } else { 1.0 };
            let factor = norm.recip();
            for value in column {
                *value *= factor;
            }
        }
    }
}
