use std::ops::Range;

use super::simd::{LANES, kernel};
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

/// A dither, or signs, from some element on.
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
        if let Some(values) = target.direct(range.start).filter(|_| law.fuses()) {
            let fill = if law == Law::Dither { fill_dither } else { fill_signs };
            return fill(core.level, self.dither_from(range.start), values, range.len());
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
                Law::Signs => random::sign(stream, self.dither_from(index).position).into(),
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

    unsafe fn fill_signs<L>(from: Dither, values: *mut f32, count: usize) {
        const WORD: usize = u32::BITS as usize;
        let position = |at: usize| from.position.wrapping_add(at as u32);
        let first = count.min(from.position.wrapping_neg() as usize % WORD);
        let last = count - (count - first) % WORD;
        for at in (0..first).chain(last..count) {
            *values.add(at) = random::sign(from.stream, position(at));
        }
        for at in (first..last).step_by(WORD) {
            let word = random::sign_word(from.stream, position(at) / u32::BITS);
            for half in [0, LANES] {
                L::signs((word >> half) as u16).store(values.add(at + half));
            }
        }
    }
}
