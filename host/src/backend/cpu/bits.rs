//! Packs fields of 1 to 16 bits into rows of bytes, lowest bit first.
//!
//! Eight fields always fill a whole number of bytes, so each group of eight stands alone.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::convert::{self, Stored};
use super::elementwise::{Evaluator, Program, TILE};
use super::simd::{LANES, kernel};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::plan::Binary;

pub const GROUP: usize = 8;

/// Each byte's bits, as a byte each.
const SPREAD: [[u8; 8]; 256] = {
    let (mut table, mut index) = ([[0; 8]; 256], 0);
    while index < 256 * 8 {
        table[index / 8][index % 8] = ((index / 8) >> (index % 8)) as u8 & 1;
        index += 1;
    }
    table
};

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
        let (mut spare, mut bytes) = (MaybeUninit::<[f32; TILE]>::uninit(), [0; 2 * TILE + 16]);
        self.tiles(range, |start, count, first_byte, byte_count| {
            let values = std::slice::from_raw_parts(
                evaluator.values(source, start, count, spare.as_mut_ptr().cast()),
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
        let (mut values, mut bytes) = (MaybeUninit::<[f32; TILE]>::uninit(), [0; 2 * TILE + 16]);
        let values = values.as_mut_ptr().cast::<f32>();
        self.tiles(range, |start, count, first_byte, byte_count| {
            if source.is_contiguous() {
                source.pointer(first_byte).copy_to_nonoverlapping(bytes.as_mut_ptr(), byte_count);
            } else {
                (0..byte_count).for_each(|at| bytes[at] = *source.pointer(first_byte + at));
            }
            if self.bits > 1 {
                unpack(core.level, &bytes, self.bits, values, count);
            } else if target.dtype.size() == 1 && target.is_contiguous() {
                return spread(&bytes, target.pointer(start), count);
            } else {
                let mut fields = [0; TILE];
                spread(&bytes, fields.as_mut_ptr(), count);
                convert::widen(core.level, DType::U8, fields.as_ptr(), 1, values, count);
            }
            target.store(core, start, count, values);
        });
    }
}

/// Stores each of the first `count` bits as a byte.
unsafe fn spread(bytes: &[u8], fields: *mut u8, count: usize) {
    let whole = count / GROUP;
    for (group, &byte) in bytes[..whole].iter().enumerate() {
        fields.cast::<[u8; GROUP]>().add(group).write(SPREAD[usize::from(byte)]);
    }
    for at in whole * GROUP..count {
        fields.add(at).write(SPREAD[usize::from(bytes[whole])][at % GROUP]);
    }
}

kernel! {
    /// `bytes` must have 16 to spare.
    unsafe fn pack<L>(values: &[f32], bits: usize, bytes: &mut [u8]) {
        if bits == 1 {
            for (values, bytes) in values.chunks(LANES).zip(bytes.as_chunks_mut::<2>().0) {
                let values = f32::load(values.as_ptr(), values.len());
                let is_set = L::splat(1.0).binary(Binary::LessOrEqual, values);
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

    /// `bytes` must have 16 to spare, and `values` room for whole groups.
    unsafe fn unpack<L>(bytes: &[u8], bits: usize, values: *mut f32, count: usize) {
        let largest = ((1u32 << bits) - 1) as u16;
        for group in 0..count.div_ceil(GROUP) {
            let mut word = [0; 16];
            word.copy_from_slice(&bytes[group * bits..][..16]);
            let mut word = u128::from_le_bytes(word);
            for at in 0..GROUP {
                values.add(group * GROUP + at).write(f32::from(word as u16 & largest));
                word >>= bits;
            }
        }
    }
}
