use std::ops::Range;

use super::simd::kernel;
use super::tensor::{Core, Tensor};
use crate::plan::Law;
use crate::random;

#[derive(Clone)]
pub struct Random {
    pub target: Tensor,
    pub law: Law,
    /// An offset and a factor.
    pub parameters: [f64; 2],
    pub stream: u64,
}

/// A dither from some element on.
#[derive(Clone, Copy)]
pub struct Dither {
    stream: u64,
    position: u32,
}

impl Random {
    pub fn dither_from(&self, index: usize) -> Dither {
        let position = (self.parameters[0].to_bits() as u32).wrapping_add(index as u32);
        Dither { stream: self.stream, position }
    }

    pub unsafe fn fill(&self, core: &Core, range: Range<usize>) {
        let &Self { ref target, law, parameters: [offset, factor], stream } = self;
        if let (Law::Dither, Some(values)) = (law, target.direct(range.start)) {
            return fill_dither(core.level, self.dither_from(range.start), values, range.len());
        }
        for index in range {
            let bits = random::bits(stream, index as u64);
            let value = match law {
                Law::Uniform => offset + factor * f64::from(random::unit(bits)),
                Law::Normal => offset + factor * f64::from(random::normal(bits)),
                Law::Integers => {
                    (offset.to_bits() as i64 + random::below(bits, factor.to_bits()) as i64) as f64
                }
                Law::Dither => random::dither(stream, self.dither_from(index).position).into(),
            };
            target.set(core, index, value);
        }
    }
}

impl Dither {
    /// Several vectors at once, since each one's steps wait for each other.
    #[inline(always)]
    pub fn values<const COUNT: usize>(self, at: usize) -> [f32; COUNT] {
        let (first, mut values) = (self.position.wrapping_add(at as u32), [0.0; COUNT]);
        for lane in 0..COUNT {
            values[lane] = random::dither(self.stream, first.wrapping_add(lane as u32));
        }
        values
    }
}

kernel! {
    unsafe fn fill_dither<L>(dither: Dither, values: *mut f32, count: usize) {
        for at in 0..count {
            *values.add(at) = random::dither(dither.stream, dither.position.wrapping_add(at as u32));
        }
    }
}
