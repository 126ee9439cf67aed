//! Packs fields of 1 to 16 bits into rows of bytes, lowest bit first.
//!
//! Eight fields always fill a whole number of bytes, so each group of eight stands alone.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::convert::{self, Stored};
use super::elementwise::{Evaluator, Program};
use super::scales::SPAN;
use super::simd::{LANES, LINE, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::plan::Binary;

pub const GROUP: usize = 8;

/// A stretch of fields, each in a byte. A word has a group of them.
type Words = MaybeUninit<[u64; SPAN / GROUP]>;

/// A stretch of packed fields, and 16 bytes to spare.
type Bytes = MaybeUninit<[u8; 2 * SPAN + 16]>;

/// For each way to see a word as pairs, from bytes to halves, a 1 in the first of each pair.
const PAIRS: [u64; 3] = [0x0001_0001_0001_0001, 0x0000_0001_0000_0001, 1];

/// Rows of `fields` fields, each `bits` wide.
#[derive(Clone, Copy)]
pub struct Fields {
    fields: usize,
    bits: usize,
}

impl Fields {
    pub fn new(fields: usize, bits: u32) -> Self {
        // Rows of whole groups have no gaps, and so are quicker to take as one.
        let fields = if fields.is_multiple_of(GROUP) { usize::MAX / 16 } else { fields };
        Self { fields, bits: bits as usize }
    }

    /// Whether packing goes by way of the program's encoding.
    pub fn takes_codes(self) -> bool {
        self.bits <= 8
    }

    /// Calls `visit(first field, field count, first byte, byte count)` for each stretch of the range,
    /// which must start at a group.
    fn stretches(self, range: Range<usize>, mut visit: impl FnMut(usize, usize, usize, usize)) {
        let (row_bytes, mut first) = ((self.fields * self.bits).div_ceil(8), range.start);
        while first < range.end {
            let (row, start) = (first / self.fields, first % self.fields);
            let count = SPAN.min(self.fields - start).min(range.end - first);
            let first_byte = row * row_bytes + start * self.bits / 8;
            visit(first, count, first_byte, (count * self.bits).div_ceil(8));
            first += count;
        }
    }

    pub unsafe fn pack(
        self,
        evaluator: &mut Evaluator,
        target: &Tensor,
        source: &Program,
        range: Range<usize>,
    ) {
        let (mut spare, mut bytes) = (MaybeUninit::<[f32; SPAN]>::uninit(), Bytes::uninit());
        let bytes = bytes.as_mut_ptr().cast::<u8>();
        let (mut words, level) = (Words::uninit(), evaluator.core.level);
        let (fields, largest) = (words.as_mut_ptr().cast::<u8>(), ((1u32 << self.bits) - 1) as f32);
        self.stretches(range, |start, count, first_byte, byte_count| {
            if self.takes_codes()
                && evaluator.try_encode(source, (start, count), [0.0, largest], fields)
            {
                squeeze(level, fields, count, self.bits, bytes);
            } else {
                let values = evaluator.values(source, start, count, spare.as_mut_ptr().cast());
                let values = std::slice::from_raw_parts(values, count);
                if (2..=8).contains(&self.bits) {
                    saturate(level, values, largest, fields);
                    squeeze(level, fields, count, self.bits, bytes);
                } else {
                    pack(level, values, self.bits, bytes);
                }
            }
            target.set_bytes(first_byte, std::slice::from_raw_parts(bytes, byte_count));
        });
    }

    pub unsafe fn unpack(self, core: &Core, target: &Tensor, source: &Tensor, range: Range<usize>) {
        let (mut values, mut bytes) = (MaybeUninit::<[f32; SPAN]>::uninit(), Bytes::uninit());
        let bytes = bytes.as_mut_ptr().cast::<u8>();
        let (values, mut words) = (values.as_mut_ptr().cast::<f32>(), Words::uninit());
        let fits = target.dtype == DType::U8 || target.dtype == DType::I8 && self.bits < 8;
        self.stretches(range, |start, count, first_byte, byte_count| {
            // Then `spread` touches nothing past the end of either tensor.
            let is_exact = matches!(self.bits, 1 | 2 | 4) && count.is_multiple_of(GROUP);
            if is_exact
                && fits
                && source.is_one_run(first_byte, byte_count)
                && target.is_contiguous()
            {
                let (bytes, fields) = (source.pointer(first_byte), target.pointer(start));
                (0..byte_count).step_by(LINE).for_each(|at| prefetch(bytes, PREFETCH_BYTES + at));
                return spread(core.level, bytes, self.bits, fields, count);
            }
            source.get_bytes(first_byte, bytes, byte_count);
            bytes.add(byte_count).write_bytes(0, 16);
            if self.bits > 8 {
                unpack_wide(bytes, self.bits, values, count);
            } else {
                let fields = words.as_mut_ptr().cast();
                spread(core.level, bytes, self.bits, fields, count);
                if fits && target.is_contiguous() {
                    return target.pointer(start).copy_from_nonoverlapping(fields, count);
                }
                convert::widen(core.level, DType::U8, fields, 1, values, count);
            }
            target.store(core, start, count, values);
        });
    }
}

/// Moves a word's eight fields from a byte each to its lowest bits.
#[inline(always)]
fn squeeze_word(mut word: u64, bits: usize) -> u64 {
    for level in 0..3 {
        let firsts = PAIRS[level] * ((1 << (8 << level)) - 1);
        word = word & firsts | (word & !firsts) >> ((8 - bits) << level);
    }
    word
}

/// The reverse, which ignores the higher bits.
#[inline(always)]
fn spread_word(mut word: u64, bits: usize) -> u64 {
    for level in [2, 1, 0] {
        let firsts = PAIRS[level] * ((1 << (bits << level)) - 1);
        word = word & firsts | (word >> (bits << level) & firsts) << (8 << level);
    }
    word
}

/// With a constant `BYTES` that is a power of two, this and the next loop vectorise.
#[inline(always)]
unsafe fn squeeze_to<const BYTES: usize>(
    words: *const u64,
    bits: usize,
    bytes: *mut u8,
    groups: usize,
) {
    for group in 0..groups {
        let word = squeeze_word(u64::from_le(*words.add(group)), bits).to_le_bytes();
        bytes.add(group * bits).copy_from_nonoverlapping(word.as_ptr(), BYTES);
    }
}

#[inline(always)]
unsafe fn spread_from<const BYTES: usize>(
    bytes: *const u8,
    bits: usize,
    words: *mut u64,
    groups: usize,
) {
    for group in 0..groups {
        let mut word = [0; 8];
        bytes.add(group * bits).copy_to_nonoverlapping(word.as_mut_ptr(), BYTES);
        words.add(group).write_unaligned(spread_word(u64::from_le_bytes(word), bits).to_le());
    }
}

/// For fields of over 8 bits. `bytes` must have 16 to spare, and `values` room for whole groups.
unsafe fn unpack_wide(bytes: *const u8, bits: usize, values: *mut f32, count: usize) {
    let largest = ((1u32 << bits) - 1) as u16;
    for group in 0..count.div_ceil(GROUP) {
        let mut word = u128::from_le_bytes(*bytes.add(group * bits).cast());
        for at in 0..GROUP {
            values.add(group * GROUP + at).write(f32::from(word as u16 & largest));
            word >>= bits;
        }
    }
}

kernel! {
    /// For fields of one bit, or of over 8. `bytes` must have 16 to spare.
    unsafe fn pack<L>(values: &[f32], bits: usize, bytes: *mut u8) {
        if bits == 1 {
            for (index, values) in values.chunks(LANES).enumerate() {
                let values = f32::load(values.as_ptr(), values.len());
                let is_set = L::splat(1.0).binary(Binary::LessOrEqual, values);
                *bytes.add(2 * index).cast() = (is_set.at_least(1) as u16).to_le_bytes();
            }
            return;
        }
        let largest = ((1u32 << bits) - 1) as u16;
        for (group, values) in values.chunks(GROUP).enumerate() {
            let mut word = 0u128;
            for &value in values.iter().rev() {
                word = word << bits | u128::from((value as u16).min(largest));
            }
            *bytes.add(group * bits).cast() = word.to_le_bytes();
        }
    }

    /// Gives each value a byte. `fields` must have room for whole vectors.
    unsafe fn saturate<L>(values: &[f32], largest: f32, fields: *mut u8) {
        let (vectors, rest) = values.as_chunks::<LANES>();
        for (index, vector) in vectors.iter().enumerate() {
            let vector = L::from_array(*vector).binary(Binary::Min, L::splat(largest));
            u8::store(vector, fields.add(index * LANES), LANES);
        }
        let rest = L::load_first(rest.as_ptr(), rest.len()).binary(Binary::Min, L::splat(largest));
        u8::store(rest, fields.add(vectors.len() * LANES), values.len() % LANES);
    }

    /// Packs fields of up to 8 bits from [`Words`]. `bytes` must have 8 to spare.
    unsafe fn squeeze<L>(fields: *mut u8, count: usize, bits: usize, bytes: *mut u8) {
        let (words, groups) = (fields.cast(), count.div_ceil(GROUP));
        (count..groups * GROUP).for_each(|at| *fields.add(at) = 0);
        match bits {
            2 => squeeze_to::<2>(words, 2, bytes, groups),
            4 => {
                for at in 0..groups * GROUP / 2 {
                    let pair = u16::from_le(*fields.cast::<u16>().add(at));
                    *bytes.add(at) = (pair | pair >> 4) as u8;
                }
            }
            _ => squeeze_to::<8>(words, bits, bytes, groups),
        }
    }

    /// The reverse, for whole groups. Unless `bits` is 1, 2 or 4, `bytes` must have 8 to spare.
    unsafe fn spread<L>(bytes: *const u8, bits: usize, fields: *mut u8, count: usize) {
        let (words, groups) = (fields.cast(), count.div_ceil(GROUP));
        match bits {
            1 => spread_from::<1>(bytes, 1, words, groups),
            2 => spread_from::<2>(bytes, 2, words, groups),
            4 => {
                for at in 0..groups * GROUP / 2 {
                    let byte = u16::from(*bytes.add(at));
                    fields.cast::<u16>().add(at).write_unaligned(((byte | byte << 4) & 0x0f0f).to_le());
                }
            }
            _ => spread_from::<8>(bytes, bits, words, groups),
        }
    }
}
