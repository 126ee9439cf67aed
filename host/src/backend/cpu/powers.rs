//! `log2` and `exp2`, in plain f64 arithmetic. A library's would give other bits on other machines,
//! and `kernels/scalar.cu` takes the same steps. Powers of two are exact.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

const MANTISSA: u32 = f64::MANTISSA_DIGITS - 1;

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << MANTISSA)
}

#[inline(never)]
pub fn log2(x: f64) -> f64 {
    if !(x > 0.0 && x.is_finite()) {
        return if x == 0.0 {
            f64::NEG_INFINITY
        } else if x > 0.0 {
            x
        } else {
            f64::NAN
        };
    }
    let lift = if x < f64::MIN_POSITIVE { 64 } else { 0 };
    let bits = (x * power_of_two(lift)).to_bits() as i64;
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i64) >> MANTISSA;
    let near_one = f64::from_bits((bits - (exponent << MANTISSA)) as u64);
    // The logarithm is 2 artanh s.
    let s = (near_one - 1.0) / (near_one + 1.0);
    let series = (0..11).rev().fold(0.0, |sum, k| sum * (s * s) + 1.0 / f64::from(2 * k + 1));
    (exponent - lift) as f64 + 2.0 * LOG2_E * s * series
}

#[inline(never)]
pub fn exp2(x: f64) -> f64 {
    // Beyond these, the result is 0 or infinite.
    let x = x.clamp(-1100.0, 1100.0);
    let whole = x.round_ties_even();
    let t = (x - whole) * LN_2;
    let series = (1..14).rev().fold(1.0, |sum, k| 1.0 + sum * t * (1.0 / f64::from(k)));
    let half = whole as i64 / 2;
    series * power_of_two(half) * power_of_two(whole as i64 - half)
}
