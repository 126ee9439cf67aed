use std::ops::Range;

use super::tensor::{Core, Tensor};
use crate::plan::Distribution;
use crate::random;

pub unsafe fn fill(
    core: &Core,
    target: &Tensor,
    distribution: Distribution,
    stream: u64,
    range: Range<usize>,
) {
    for index in range {
        let bits = random::bits(stream, index as u64);
        let value = match distribution {
            Distribution::Uniform { low, high } => {
                low + (high - low) * f64::from(random::unit(bits))
            }
            Distribution::Normal { mean, deviation } => {
                mean + deviation * f64::from(random::normal(bits))
            }
            Distribution::Integers { low, count } => {
                (low + random::below(bits, count) as i64) as f64
            }
        };
        target.set(core, index, value);
    }
}
