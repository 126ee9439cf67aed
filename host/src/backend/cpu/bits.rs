//! Packs fields of 1 to 16 bits into rows of bytes, lowest bit first.
//!
//! Eight fields always fill a whole number of bytes, so each group of eight stands alone.

use std::ops::Range;

use super::elementwise::{Evaluator, Program, TILE};
use super::simd::{LANES, kernel};
use super::tensor::{Core, Tensor};
use crate::plan::Binary;

pub const GROUP: usize = 8;

/// Rows of `fields` fields, each `bits` wide.
#[derive(Clone, Copy)]
pub struct Fields {
    pub fields: usize,
    pub bits: usize,
}

impl Fields {
    /// Calls `visit(first field, field count, first byte, byte count)` for each tile of the range,
    /// which must start at a group.
    fn tiles(self, range: Range<usize>, mut visit: impl FnMut(usize, usize, usize, usize)) {
        let (row_bytes, mut first) = ((self.fields * self.bits).div_ceil(8), range.start);
        while first < range.end {
            let (row, start) = (first / self.fields, first % self.fields);
            let count = TILE.min(self.fields - start).min(range.end - first);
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
        let (mut spare, mut bytes) = ([0.0; TILE], [0; 2 * TILE + 16]);
        self.tiles(range, |start, count, first_byte, byte_count| {
            let values = std::slice::from_raw_parts(
                evaluator.values(source, start, count, spare.as_mut_ptr()),
                count,
            );
            pack(evaluator.core.level, values, self.bits, &mut bytes);
            if target.is_contiguous() {
                target.pointer(first_byte).copy_from_nonoverlapping(bytes.as_ptr(), byte_count);
            } else {
                (0..byte_count).for_each(|at| *target.pointer(first_byte + at) = bytes[at]);
            }
        });
    }

    pub unsafe fn unpack(self, core: &Core, target: &Tensor, source: &Tensor, range: Range<usize>) {
        let (mut values, mut bytes) = ([0.0; TILE], [0; 2 * TILE + 16]);
        self.tiles(range, |start, count, first_byte, byte_count| {
            if source.is_contiguous() {
                source.pointer(first_byte).copy_to_nonoverlapping(bytes.as_mut_ptr(), byte_count);
            } else {
                (0..byte_count).for_each(|at| bytes[at] = *source.pointer(first_byte + at));
            }
            unpack(core.level, &bytes, self.bits, &mut values[..count.next_multiple_of(LANES)]);
            target.store(core, start, count, values.as_ptr());
        });
    }
}

kernel! {
    /// `bytes` must have 16 to spare.
    unsafe fn pack<L>(values: &[f32], bits: usize, bytes: &mut [u8]) {
        if bits == 1 {
            for (values, bytes) in values.chunks(LANES).zip(bytes.as_chunks_mut::<2>().0) {
                let is_set = L::splat(1.0).binary(Binary::LessOrEqual, L::load_first(values.as_ptr(), values.len()));
                *bytes = (is_set.at_least(1) as u16).to_le_bytes();
            }
            return;
        }
        let largest = ((1u32 << bits) - 1) as u16;
        for (group, values) in values.chunks(GROUP).enumerate() {
            let mut word = 0u128;
            for &value in values.iter().rev() {
                word = word << bits | u128::from((value as u16).min(largest));
            }
            bytes[group * bits..][..16].copy_from_slice(&word.to_le_bytes());
        }
    }

    /// `bytes` must have 16 to spare, and `values` a multiple of 16 elements.
    unsafe fn unpack<L>(bytes: &[u8], bits: usize, values: &mut [f32]) {
        if bits == 1 {
            for (values, &bytes) in values.as_chunks_mut::<LANES>().0.iter_mut().zip(bytes.as_chunks::<2>().0) {
                let word = u32::from(u16::from_le_bytes(bytes));
                for (lane, value) in values.iter_mut().enumerate() {
                    *value = if word & 1 << lane == 0 { 0.0 } else { 1.0 };
                }
            }
            return;
        }
        let largest = ((1u32 << bits) - 1) as u16;
        for (group, values) in values.chunks_mut(GROUP).enumerate() {
            let mut word = [0; 16];
            word.copy_from_slice(&bytes[group * bits..][..16]);
            let mut word = u128::from_le_bytes(word);
            for value in values {
                *value = f32::from(word as u16 & largest);
                word >>= bits;
            }
        }
    }
}
