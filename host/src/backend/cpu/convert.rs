//! Converts runs of elements between their dtypes and floats.

use half::{bf16, f16};

use super::simd::{LANES, Lanes, MAGNITUDE_BITS, PREFETCH_BYTES, kernel, prefetch};
use crate::DType;

/// The magnitude bits of the smallest f32 that `dtype` stores as non-finite.
pub fn overflow_bits(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 65520f32.to_bits(),
        DType::BF16 => 0x7f7f_8000,
        _ => f32::INFINITY.to_bits(),
    }
}

/// A stored type, 16 at a time.
pub trait Stored: Copy + Default {
    unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> [f32; LANES];
    unsafe fn narrow<L: Lanes>(values: [f32; LANES]) -> [Self; LANES];
}

/// `array::map`, but certain to inline, so that it takes on the caller's instruction set.
#[inline(always)]
pub fn each<T: Copy, U: Copy + Default>(
    values: [T; LANES],
    convert: impl Fn(T) -> U,
) -> [U; LANES] {
    let mut results = [U::default(); LANES];
    for lane in 0..LANES {
        results[lane] = convert(values[lane]);
    }
    results
}

macro_rules! stored {
    ($($type:ty: $widen:expr, $narrow:expr;)*) => {$(
        impl Stored for $type {
            #[inline(always)]
            unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> [f32; LANES] {
                each(values, $widen)
            }

            #[inline(always)]
            unsafe fn narrow<L: Lanes>(values: [f32; LANES]) -> [Self; LANES] {
                each(values, $narrow)
            }
        }
    )*};
}

stored! {
    f32: |x| x, |x| x;
    bf16: |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16), round_to_bf16;
    i32: |x| x as f32, |x| x as i32;
    i64: |x| x as f32, |x| x as i64;
    i8: f32::from, |x| saturate(x, -128.0, 127.0) as i8;
    u8: f32::from, |x| saturate(x, 0.0, 255.0) as u8;
}

impl Stored for f16 {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> [f32; LANES] {
        L::from_f16(values).to_array()
    }

    #[inline(always)]
    unsafe fn narrow<L: Lanes>(values: [f32; LANES]) -> [Self; LANES] {
        L::from_array(values).to_f16()
    }
}

/// `bf16::from_f32` without its branches.
#[inline(always)]
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
}

/// An `as` cast that vectorises.
#[inline(always)]
fn saturate(value: f32, low: f32, high: f32) -> i32 {
    let value = if value.is_nan() { 0.0 } else { value };
    let value = if value < low { low } else { value };
    let value = if value > high { high } else { value };
    // SAFETY: it is now a number in range.
    unsafe { value.to_int_unchecked() }
}

/// Runs `$body` with `$type` as the Rust type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $type:ident => $body:expr) => {
        with_type!($dtype, $type => $body; F32 f32, F16 f16, BF16 bf16, I32 i32, I64 i64, I8 i8, U8 u8)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $type = $rust;
                $body
            })*
        }
    };
}

/// The first `count` of 16 elements that are `stride` apart, and zeros.
#[inline(always)]
pub unsafe fn collect<T: Stored>(source: *const T, stride: usize, count: usize) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, value) in values.iter_mut().enumerate().take(count) {
        *value = source.add(lane * stride).read();
    }
    values
}

#[inline(always)]
pub unsafe fn spread<T: Stored>(values: [T; LANES], target: *mut T, stride: usize, count: usize) {
    for (lane, value) in values.into_iter().enumerate().take(count) {
        target.add(lane * stride).write(value);
    }
}

#[inline(always)]
unsafe fn widen_as<L: Lanes, T: Stored>(
    source: *const T,
    stride: usize,
    target: *mut f32,
    count: usize,
) {
    if stride == 0 {
        let value = T::widen::<L>([source.read(); LANES])[0];
        return std::slice::from_raw_parts_mut(target, count).fill(value);
    }
    let whole = if stride == 1 { count - count % LANES } else { 0 };
    for at in (0..whole).step_by(LANES) {
        prefetch(source.add(at), PREFETCH_BYTES);
        let values = T::widen::<L>(source.add(at).cast::<[T; LANES]>().read());
        L::from_array(values).store(target.add(at));
    }
    for at in (whole..count).step_by(LANES) {
        let lanes = LANES.min(count - at);
        let values = T::widen::<L>(collect(source.add(at * stride), stride, lanes));
        L::from_array(values).store_first(target.add(at), lanes);
    }
}

#[inline(always)]
unsafe fn narrow_as<L: Lanes, T: Stored>(
    source: *const f32,
    target: *mut T,
    stride: usize,
    count: usize,
) {
    let whole = if stride == 1 { count - count % LANES } else { 0 };
    for at in (0..whole).step_by(LANES) {
        prefetch(target.add(at), PREFETCH_BYTES);
        target
            .add(at)
            .cast::<[T; LANES]>()
            .write(T::narrow::<L>(L::load(source.add(at)).to_array()));
    }
    for at in (whole..count).step_by(LANES) {
        let lanes = LANES.min(count - at);
        let values = T::narrow::<L>(L::load_first(source.add(at), lanes).to_array());
        spread(values, target.add(at * stride), stride, lanes);
    }
}

kernel! {
    /// `count` must not be 0.
    pub unsafe fn widen<L>(dtype: DType, source: *const u8, stride: usize, target: *mut f32, count: usize) {
        with_type!(dtype, T => widen_as::<L, T>(source.cast(), stride, target, count));
    }

    pub unsafe fn narrow<L>(dtype: DType, source: *const f32, target: *mut u8, stride: usize, count: usize) {
        with_type!(dtype, T => narrow_as::<L, T>(source, target.cast(), stride, count));
    }

    /// Whether any magnitude, as an integer, is at least `bits`.
    pub unsafe fn any_at_least<L>(source: *const f32, count: usize, bits: u32) -> bool {
        let whole = count - count % LANES;
        let mut found = L::load_first(source.add(whole), count - whole).at_least(bits);
        for at in (0..whole).step_by(LANES) {
            prefetch(source.add(at), PREFETCH_BYTES);
            found |= L::load(source.add(at)).at_least(bits);
        }
        found != 0
    }
}

pub fn magnitude(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE_BITS
}

pub unsafe fn read_f64(dtype: DType, source: *const u8) -> f64 {
    match dtype {
        DType::F32 => source.cast::<f32>().read().into(),
        DType::F16 => source.cast::<f16>().read().into(),
        DType::BF16 => source.cast::<bf16>().read().into(),
        DType::I32 => source.cast::<i32>().read().into(),
        DType::I64 => source.cast::<i64>().read() as f64,
        DType::I8 => source.cast::<i8>().read().into(),
        DType::U8 => source.read().into(),
    }
}

/// Narrow floats are rounded by way of f32, as on every other path.
pub unsafe fn write_f64(dtype: DType, target: *mut u8, value: f64) {
    match dtype {
        DType::F32 => target.cast::<f32>().write(value as f32),
        DType::F16 => target.cast::<f16>().write(f16::from_f32(value as f32)),
        DType::BF16 => target.cast::<bf16>().write(round_to_bf16(value as f32)),
        DType::I32 => target.cast::<i32>().write(value as i32),
        DType::I64 => target.cast::<i64>().write(value as i64),
        DType::I8 => target.cast::<i8>().write(value as i8),
        DType::U8 => target.write(value as u8),
    }
}
