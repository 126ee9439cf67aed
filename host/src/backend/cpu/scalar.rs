//! What each elementwise op means for one number. The vector forms must give the same bits.

use std::ops::{Add, Div, Mul, Sub};

use super::powers;
use crate::plan::{Binary, Unary};

pub trait Real:
    Copy
    + PartialOrd
    + From<u8>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn unary(self, op: Unary) -> Self;
    fn is_nan(self) -> bool;

    #[inline(always)]
    fn binary(self, op: Binary, y: Self) -> Self {
        let x = self;
        match op {
            Binary::Add => x + y,
            Binary::Subtract => x - y,
            Binary::Multiply => x * y,
            Binary::Divide => x / y,
            // NaN must spread, or an overflow could go unseen.
            Binary::Min => {
                if (x < y) | x.is_nan() {
                    x
                } else {
                    y
                }
            }
            Binary::Max => {
                if (x > y) | x.is_nan() {
                    x
                } else {
                    y
                }
            }
            Binary::Less => truth(x < y),
            Binary::LessOrEqual => truth(x <= y),
            Binary::Equal => truth(x == y),
            Binary::NotEqual => truth(x != y),
        }
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        if self == 0.into() { no } else { yes }
    }
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            #[inline(always)]
            fn unary(self, op: Unary) -> Self {
                match op {
                    Unary::Negate => -self,
                    Unary::Abs => self.abs(),
                    Unary::Sign if self.abs() > 0.0 => Self::copysign(1.0, self),
                    Unary::Sign => self,
                    Unary::Sqrt => self.sqrt(),
                    Unary::Round => self.round_ties_even(),
                    Unary::Floor => self.floor(),
                    Unary::IsFinite => truth(self.is_finite()),
                    Unary::Log2 => powers::log2(self.into()) as Self,
                    Unary::Exp2 => powers::exp2(self.into()) as Self,
                }
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                self.is_nan()
            }
        }
    )*};
}

reals!(f32, f64);

#[inline(always)]
fn truth<T: Real>(holds: bool) -> T {
    if holds { 1.into() } else { 0.into() }
}

/// Whether dividing by it is the same as multiplying by its reciprocal, which is faster.
pub fn has_exact_reciprocal(value: f32) -> bool {
    value.to_bits() << 9 == 0 && value.is_normal() && value.recip().is_normal()
}

pub const MAGNITUDE_BITS: u32 = 0x7fff_ffff;

/// As integers, these order magnitudes, with NaN on top.
#[inline(always)]
pub fn magnitude(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE_BITS
}
