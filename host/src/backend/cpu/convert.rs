//! Converts runs of elements between their dtypes and floats.

use half::{bf16, f16};

use super::simd::{LANES, Lanes, PREFETCH_BYTES, kernel, prefetch};
use crate::DType;
use crate::dtype::{E4M3, E5M2, Fp8};

/// A type in memory, 16 at a time.
pub trait Stored: Copy + Default {
    unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> L;
    unsafe fn narrow<L: Lanes>(values: L) -> [Self; LANES];

    /// The first `count` lanes, and zeros.
    #[inline(always)]
    unsafe fn load<L: Lanes>(source: *const Self, count: usize) -> L {
        let mut values = [Self::default(); LANES];
        source.copy_to_nonoverlapping(values.as_mut_ptr(), count);
        Self::widen(values)
    }

    #[inline(always)]
    unsafe fn store<L: Lanes>(values: L, target: *mut Self, count: usize) {
        target.copy_from_nonoverlapping(Self::narrow(values).as_ptr(), count);
    }
}

impl Stored for f32 {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> L {
        L::from_array(values)
    }

    #[inline(always)]
    unsafe fn narrow<L: Lanes>(values: L) -> [Self; LANES] {
        values.to_array()
    }

    #[inline(always)]
    unsafe fn load<L: Lanes>(source: *const Self, count: usize) -> L {
        if count == LANES { L::load(source) } else { L::load_first(source, count) }
    }

    #[inline(always)]
    unsafe fn store<L: Lanes>(values: L, target: *mut Self, count: usize) {
        if count == LANES { values.store(target) } else { values.store_first(target, count) }
    }
}

macro_rules! narrow_types {
    ($($type:ty: $widen:ident $narrow:ident),*) => {$(
        impl Stored for $type {
            #[inline(always)]
            unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> L {
                L::$widen(values)
            }

            #[inline(always)]
            unsafe fn narrow<L: Lanes>(values: L) -> [Self; LANES] {
                values.$narrow()
            }
        }
    )*};
}

narrow_types!(f16: from_f16 to_f16, bf16: from_bf16 to_bf16, i8: from_i8 to_i8, u8: from_u8 to_u8);

impl<const MANTISSA: u32> Stored for Fp8<MANTISSA> {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(values: [Self; LANES]) -> L {
        let mut wide = [0.0; LANES];
        for lane in 0..LANES {
            wide[lane] = values[lane].to_f32();
        }
        L::from_array(wide)
    }

    #[inline(always)]
    unsafe fn narrow<L: Lanes>(values: L) -> [Self; LANES] {
        let (values, mut narrow) = (values.to_array(), [Self::default(); LANES]);
        for lane in 0..LANES {
            narrow[lane] = Self::from_f32(values[lane]);
        }
        narrow
    }
}

/// `target[i * strides.1] = convert(source[i * strides.0])`.
#[inline(always)]
unsafe fn convert_each<S: Copy, T>(
    source: *const u8,
    target: *mut u8,
    strides: (usize, usize),
    count: usize,
    convert: impl Fn(S) -> T,
) {
    /// Strided loads each miss the cache, and overlap only if asked for this many early.
    const AHEAD: usize = 32;
    let (source, target) = (source.cast::<S>(), target.cast::<T>());
    match strides {
        // These strides are constants here, so the compiler vectorises.
        (1, 1) => (0..count).for_each(|at| *target.add(at) = convert(*source.add(at))),
        (0, 1) => (0..count).for_each(|at| *target.add(at) = convert(*source)),
        (from, to) if from >= LANES => {
            for at in 0..count {
                prefetch(source.add(at * from), AHEAD * from * size_of::<S>());
                *target.add(at * to) = convert(*source.add(at * from));
            }
        }
        (from, to) => {
            (0..count).for_each(|at| *target.add(at * to) = convert(*source.add(at * from)))
        }
    }
}

#[inline(always)]
unsafe fn convert_vectors<L: Lanes, S: Stored, T: Stored>(
    source: *const u8,
    target: *mut u8,
    count: usize,
) {
    let (source, target, whole) = (source.cast::<S>(), target.cast::<T>(), count - count % LANES);
    for at in (0..whole).step_by(LANES) {
        prefetch(source.add(at), PREFETCH_BYTES);
        prefetch(target.add(at), PREFETCH_BYTES);
        T::store(S::load::<L>(source.add(at), LANES), target.add(at), LANES);
    }
    // A narrow type's partial vector goes through memory, and stalls. The two never overlap.
    if whole < count {
        let (at, lanes) = if whole > 0 { (count - LANES, LANES) } else { (0, count) };
        T::store(S::load::<L>(source.add(at), lanes), target.add(at), lanes);
    }
}

kernel! {
    pub unsafe fn widen<L>(dtype: DType, source: *const u8, stride: usize, target: *mut f32, count: usize) {
        let (target, strides) = (target.cast(), (stride, 1));
        match (dtype, stride) {
            (DType::F32, 1) => convert_vectors::<L, f32, f32>(source, target, count),
            (DType::F16, 1) => convert_vectors::<L, f16, f32>(source, target, count),
            (DType::BF16, 1) => convert_vectors::<L, bf16, f32>(source, target, count),
            (DType::I8, 1) => convert_vectors::<L, i8, f32>(source, target, count),
            (DType::U8, 1) => convert_vectors::<L, u8, f32>(source, target, count),
            (DType::F32, _) => convert_each(source, target, strides, count, |x: f32| x),
            (DType::F16, _) => convert_each(source, target, strides, count, f16::to_f32),
            (DType::BF16, _) => convert_each(source, target, strides, count, bf16::to_f32),
            (DType::I32, _) => convert_each(source, target, strides, count, |x: i32| x as f32),
            (DType::I64, _) => convert_each(source, target, strides, count, |x: i64| x as f32),
            (DType::I8, _) => convert_each(source, target, strides, count, |x: i8| f32::from(x)),
            (DType::U8, _) => convert_each(source, target, strides, count, |x: u8| f32::from(x)),
            (DType::F8E4M3, _) => convert_each(source, target, strides, count, E4M3::to_f32),
            (DType::F8E5M2, _) => convert_each(source, target, strides, count, E5M2::to_f32),
        }
    }

    pub unsafe fn narrow<L>(dtype: DType, source: *const f32, target: *mut u8, stride: usize, count: usize) {
        let (source, strides) = (source.cast(), (1, stride));
        match (dtype, stride) {
            (DType::F32, 1) => convert_vectors::<L, f32, f32>(source, target, count),
            (DType::F16, 1) => convert_vectors::<L, f32, f16>(source, target, count),
            (DType::BF16, 1) => convert_vectors::<L, f32, bf16>(source, target, count),
            (DType::I8, 1) => convert_vectors::<L, f32, i8>(source, target, count),
            (DType::U8, 1) => convert_vectors::<L, f32, u8>(source, target, count),
            (DType::F32, _) => convert_each(source, target, strides, count, |x: f32| x),
            (DType::F16, _) => convert_each(source, target, strides, count, f16::from_f32),
            (DType::BF16, _) => convert_each(source, target, strides, count, bf16::from_f32),
            (DType::I32, _) => convert_each(source, target, strides, count, |x: f32| x as i32),
            (DType::I64, _) => convert_each(source, target, strides, count, |x: f32| x as i64),
            (DType::I8, _) => convert_each(source, target, strides, count, |x: f32| x as i8),
            (DType::U8, _) => convert_each(source, target, strides, count, |x: f32| x as u8),
            (DType::F8E4M3, _) => convert_each(source, target, strides, count, E4M3::from_f32),
            (DType::F8E5M2, _) => convert_each(source, target, strides, count, E5M2::from_f32),
        }
    }

    /// Joins rows of `width` that start `pitch` apart. Returns whether all were finite.
    pub unsafe fn copy_finite_rows<L>(source: *const f32, sizes: [usize; 2], target: *mut f32, count: usize) -> bool {
        let ([width, pitch], mut peak) = (sizes, L::splat(0.0));
        let whole = width - width % LANES;
        for row in 0..count / width {
            let (source, target) = (source.add(row * pitch), target.add(row * width));
            for at in (0..whole).step_by(LANES) {
                let values = L::load(source.add(at));
                peak = peak.peak(values);
                values.store(target.add(at));
            }
            if whole < width {
                let values = L::load_first(source.add(whole), width - whole);
                peak = peak.peak(values);
                values.store_first(target.add(whole), width - whole);
            }
        }
        peak.at_least(f32::INFINITY.to_bits()) == 0
    }

    pub unsafe fn scale<L>(source: *const f32, factor: f32, target: *mut f32, count: usize) {
        for at in (0..count).step_by(LANES) {
            let lanes = LANES.min(count - at);
            f32::store(f32::load::<L>(source.add(at), lanes).times(factor), target.add(at), lanes);
        }
    }

    /// Whether any magnitude, as an integer, is at least `bits`.
    pub unsafe fn any_at_least<L>(source: *const f32, count: usize, bits: u32) -> bool {
        let whole = count - count % LANES;
        let mut peak = L::splat(0.0).peak(L::load_first(source.add(whole), count - whole));
        for at in (0..whole).step_by(LANES) {
            prefetch(source.add(at), PREFETCH_BYTES);
            peak = peak.peak(L::load(source.add(at)));
        }
        peak.at_least(bits) != 0
    }
}

#[inline(always)]
pub unsafe fn read_f64(dtype: DType, source: *const u8) -> f64 {
    match dtype {
        DType::F32 => source.cast::<f32>().read().into(),
        DType::F16 => source.cast::<f16>().read().into(),
        DType::BF16 => source.cast::<bf16>().read().into(),
        DType::I32 => source.cast::<i32>().read().into(),
        DType::I64 => source.cast::<i64>().read() as f64,
        DType::I8 => source.cast::<i8>().read().into(),
        DType::U8 => source.read().into(),
        DType::F8E4M3 => source.cast::<E4M3>().read().to_f32().into(),
        DType::F8E5M2 => source.cast::<E5M2>().read().to_f32().into(),
    }
}

/// Narrow floats are rounded by way of f32, as on every other path.
#[inline(always)]
pub unsafe fn write_f64(dtype: DType, target: *mut u8, value: f64) {
    match dtype {
        DType::F32 => target.cast::<f32>().write(value as f32),
        DType::F16 => target.cast::<f16>().write(f16::from_f32(value as f32)),
        DType::BF16 => target.cast::<bf16>().write(bf16::from_f32(value as f32)),
        DType::I32 => target.cast::<i32>().write(value as i32),
        DType::I64 => target.cast::<i64>().write(value as i64),
        DType::I8 => target.cast::<i8>().write(value as i8),
        DType::U8 => target.write(value as u8),
        DType::F8E4M3 => target.cast::<E4M3>().write(E4M3::from_f32(value as f32)),
        DType::F8E5M2 => target.cast::<E5M2>().write(E5M2::from_f32(value as f32)),
    }
}
