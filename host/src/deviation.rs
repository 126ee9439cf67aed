//! The one measure of a hook's error: the norm of (result − exact mean) over that of the exact mean.

use std::ops::{Add, AddAssign};

use serde::{Deserialize, Serialize, Serializer};

use crate::Claims;

/// Squares add up over a parameter's shards, over parameters and over steps, which norms don't.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SquaredNorms {
    /// Of (result − exact mean).
    pub error: f64,
    /// Of the exact mean.
    pub exact: f64,
}

impl SquaredNorms {
    /// Of one element.
    pub fn new(error: f64, exact: f64) -> Self {
        Self { error: error * error, exact: exact * exact }
    }

    /// Takes the elements of a result and of the exact mean, or those of their sketches.
    pub fn between<T: Copy + Into<f64>>(result: &[T], exact: &[T]) -> Self {
        let of_pair = |(&own, &exact): (&T, &T)| Self::new(own.into() - exact.into(), exact.into());
        result.iter().zip(exact).map(of_pair).fold(Self::default(), Self::add)
    }

    /// False for a step that has overflowed, which a trainer skips.
    pub fn is_finite(self) -> bool {
        (self.error + self.exact).is_finite()
    }

    /// The error's norm as a share of the exact mean's.
    pub fn relative(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.exact).sqrt() }
    }
}

impl Add for SquaredNorms {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { error: self.error + other.error, exact: self.exact + other.exact }
    }
}

impl AddAssign for SquaredNorms {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// Why the distance from the mean says nothing about a hook with these claims.
pub(crate) fn why_no_error(claims: Claims) -> Option<&'static str> {
    if claims.applies_momentum {
        Some("the hook applies momentum, so its result is not meant to be the mean")
    } else {
        claims.rescales.then_some("the hook rescales, so its result is not meant to be the mean")
    }
}

/// Serializes errors by parameter as a map that keeps the model's order.
pub(crate) fn as_map<S: Serializer>(
    pairs: &[(String, f64)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, error)| (name, error)))
}
