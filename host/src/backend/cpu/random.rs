use std::ops::Range;

use super::tensor::{Core, Tensor};
use crate::plan::Law;
use crate::random;

pub unsafe fn fill(
    core: &Core,
    target: &Tensor,
    (law, [offset, factor]): (Law, [f64; 2]),
    stream: u64,
    range: Range<usize>,
) {
    for index in range {
        let bits = random::bits(stream, index as u64);
        let value = match law {
            Law::Uniform => offset + factor * f64::from(random::unit(bits)),
            Law::Normal => offset + factor * f64::from(random::normal(bits)),
            Law::Integers => {
                (offset.to_bits() as i64 + random::below(bits, factor.to_bits()) as i64) as f64
            }
        };
        target.set(core, index, value);
    }
}
