//! The arithmetic of the local all-reduce.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Operator;
use crate::DType;
use crate::dtype::{E4M3, E5M2, Fp8};

const TILE: usize = 2048;

/// Combines a range of elements in rank order, and stores the result in every rank's buffer.
///
/// # Safety
///
/// Each address must be an aligned buffer of `dtype` that covers `range`, and nothing else
/// may use that range meanwhile.
pub unsafe fn combine(addresses: &[usize], range: Range<usize>, dtype: DType, operator: Operator) {
    let _mode = crate::float_mode::standard();
    macro_rules! as_type {
        ($type:ty) => {
            // SAFETY: passed on from the caller.
            unsafe { combine_as::<$type>(addresses, range, operator) }
        };
    }
    match dtype {
        DType::F32 => as_type!(f32),
        DType::F16 => as_type!(f16),
        DType::BF16 => as_type!(bf16),
        DType::I32 => as_type!(i32),
        DType::I64 => as_type!(i64),
        DType::I8 => as_type!(i8),
        DType::U8 => as_type!(u8),
        DType::F8E4M3 => as_type!(E4M3),
        DType::F8E5M2 => as_type!(E5M2),
    }
}

unsafe fn combine_as<T: Element>(addresses: &[usize], range: Range<usize>, operator: Operator) {
    let (mut totals, mut terms) = ([T::Total::default(); TILE], [T::Total::default(); TILE]);
    for start in range.clone().step_by(TILE) {
        let count = TILE.min(range.end - start);
        // SAFETY: the caller vouches for the range, and each slice is dropped before the next.
        let tile = |address: usize| unsafe {
            std::slice::from_raw_parts_mut((address as *mut T).add(start), count)
        };
        let (totals, terms) = (&mut totals[..count], &mut terms[..count]);
        T::widen(tile(addresses[0]), totals);
        for &address in &addresses[1..] {
            T::widen(tile(address), terms);
            let pairs = totals.iter_mut().zip(&*terms);
            match operator {
                Operator::Sum => pairs.for_each(|(total, &term)| *total = total.sum(term)),
                Operator::Max => pairs.for_each(|(total, &term)| *total = total.larger(term)),
            }
        }
        addresses.iter().for_each(|&address| T::narrow(totals, tile(address)));
    }
}

trait Total: Copy + Default {
    fn sum(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
}

trait Element: Sized {
    type Total: Total;
    fn widen(source: &[Self], target: &mut [Self::Total]);
    fn narrow(source: &[Self::Total], target: &mut [Self]);
}

impl<T: Total> Element for T {
    type Total = T;

    fn widen(source: &[T], target: &mut [T]) {
        target.copy_from_slice(source);
    }

    fn narrow(source: &[T], target: &mut [T]) {
        target.copy_from_slice(source);
    }
}

impl Total for f32 {
    fn sum(self, other: Self) -> Self {
        self + other
    }

    fn larger(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Total for $type {
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn larger(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

integers!(i32, i64, i8, u8);

macro_rules! halves {
    ($($type:ty),*) => {$(
        impl Element for $type {
            type Total = f32;

            fn widen(source: &[Self], target: &mut [f32]) {
                source.convert_to_f32_slice(target);
            }

            fn narrow(source: &[f32], target: &mut [Self]) {
                target.convert_from_f32_slice(source);
            }
        }
    )*};
}

halves!(f16, bf16);

impl<const MANTISSA: u32> Element for Fp8<MANTISSA> {
    type Total = f32;

    fn widen(source: &[Self], target: &mut [f32]) {
        target.iter_mut().zip(source).for_each(|(to, from)| *to = from.to_f32());
    }

    fn narrow(source: &[f32], target: &mut [Self]) {
        target.iter_mut().zip(source).for_each(|(to, &from)| *to = Self::from_f32(from));
    }
}
