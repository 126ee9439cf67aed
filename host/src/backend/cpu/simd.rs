//! Vectors of 16 floats on each instruction set, and run-time dispatch between them.
//!
//! The width is the same everywhere, and multiply-add is always fused, so a kernel gives the
//! same bits on every machine. Ranks on different processors then keep identical replicas.

use half::{bf16, f16};

use super::scalar::{Real, magnitude};
use crate::plan::{Binary, Unary};

pub const LANES: usize = 16;
/// The f64 that take the room of a vector.
pub const DOUBLES: usize = LANES / 2;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(pub(super) Set);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Set {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    /// The slowest first.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut levels = vec![Self(Set::Portable)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                levels.push(Self(Set::Avx2));
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                    levels.push(Self(Set::Avx512));
                }
            }
        }
        levels
    }

    /// The fastest, or the one that `GRADHOOK_SIMD` names if this processor has it.
    pub fn best() -> crate::Result<Self> {
        const NAMES: [&str; 3] = ["portable", "avx2", "avx512"];
        let given = std::env::var_os("GRADHOOK_SIMD").unwrap_or_default();
        let wanted = given.to_string_lossy().trim().to_lowercase();
        if !wanted.is_empty() && !NAMES.contains(&&*wanted) {
            return Err(crate::Error::Config(format!(
                "GRADHOOK_SIMD is {given:?}; choose from {}, or unset it",
                crate::text::list(NAMES)
            )));
        }
        let levels = Self::available();
        let named = levels.iter().find(|level| level.name() == wanted);
        Ok(*named.or(levels.last()).unwrap_or(&Self(Set::Portable)))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Set::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "avx512",
        }
    }
}

/// # Safety
///
/// The processor must have the implementation's instruction set, and pointers must be valid
/// for the lanes that a method touches.
pub trait Lanes: Copy {
    /// How many of these fit in the register file.
    const REGISTERS: usize;

    unsafe fn from_array(values: [f32; LANES]) -> Self;
    unsafe fn to_array(self) -> [f32; LANES];
    /// `self * factor + addend`, rounded once.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// `factor * values + addend`, rounded once.
    #[inline(always)]
    unsafe fn mul_add_f64(
        factor: f64,
        values: [f64; DOUBLES],
        addend: [f64; DOUBLES],
    ) -> [f64; DOUBLES] {
        std::array::from_fn(|lane| factor.mul_add(values[lane], addend[lane]))
    }

    #[inline(always)]
    unsafe fn to_f64(self) -> [[f64; DOUBLES]; 2] {
        let values = self.to_array();
        [0, DOUBLES].map(|half| std::array::from_fn(|lane| values[half + lane].into()))
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self::from_array([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(source: *const f32) -> Self {
        source.cast::<Self>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        target.cast::<Self>().write_unaligned(self);
    }

    #[inline(always)]
    unsafe fn unary(self, op: Unary) -> Self {
        Self::from_array(self.to_array().map(|x| x.unary(op)))
    }

    #[inline(always)]
    unsafe fn binary(self, op: Binary, other: Self) -> Self {
        let (x, y) = (self.to_array(), other.to_array());
        Self::from_array(std::array::from_fn(|lane| x[lane].binary(op, y[lane])))
    }

    #[inline(always)]
    unsafe fn select(self, yes: Self, no: Self) -> Self {
        let (x, yes, no) = (self.to_array(), yes.to_array(), no.to_array());
        Self::from_array(std::array::from_fn(|lane| x[lane].select(yes[lane], no[lane])))
    }

    #[inline(always)]
    unsafe fn times(self, factor: f32) -> Self {
        self.binary(Binary::Multiply, Self::splat(factor))
    }

    /// The larger of `self`, which is a magnitude, and the magnitude of `other`.
    #[inline(always)]
    unsafe fn peak(self, other: Self) -> Self {
        let (x, y) = (self.to_array(), other.to_array());
        Self::from_array(std::array::from_fn(|lane| {
            f32::from_bits(x[lane].to_bits().max(magnitude(y[lane])))
        }))
    }

    /// Like [`Self::peak`], but the largest may end up in any lane, which can save a register.
    #[inline(always)]
    unsafe fn peak_anywhere(self, other: Self) -> Self {
        self.peak(other)
    }

    /// The larger of each two neighbours, first in `self` and then in `other`. All are magnitudes.
    #[inline(always)]
    unsafe fn pair_peaks(self, other: Self) -> Self {
        let both = [self.to_array(), other.to_array()];
        let bits = |lane: usize| both.as_flattened()[lane].to_bits();
        Self::from_array(std::array::from_fn(|lane| {
            f32::from_bits(bits(2 * lane).max(bits(2 * lane + 1)))
        }))
    }

    /// Zeroes the lanes that [`Self::at_least`] finds.
    #[inline(always)]
    unsafe fn zero_from(self, bits: u32) -> Self {
        Self::from_array(self.to_array().map(|x| if magnitude(x) < bits { x } else { 0.0 }))
    }

    /// The first `count` lanes, and zeros.
    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        let mut values = [0.0; LANES];
        source.copy_to_nonoverlapping(values.as_mut_ptr(), count);
        Self::from_array(values)
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        target.copy_from_nonoverlapping(self.to_array().as_ptr(), count);
    }

    /// Stores 16 elements of 2 or 4 bytes, to a multiple of their size, without fetching the
    /// line into the cache. [`fence`] must follow before the memory is used.
    #[inline(always)]
    unsafe fn bypass_cache<T: Copy>(values: [T; LANES], target: *mut [T; LANES]) {
        target.write(values);
    }

    /// Stores a few floats around the cache. Part of a line that went through it would wait for
    /// the rest to be fetched, and hold up all later stores.
    #[inline(always)]
    unsafe fn bypass_cache_with_few(values: &[f32], target: *mut f32) {
        target.copy_from_nonoverlapping(values.as_ptr(), values.len());
    }

    /// Adds the upper half to the lower until one lane is left.
    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let mut values = self.to_array();
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                values[lane] += values[lane + half];
            }
        }
        values[0]
    }

    /// A bit for each lane whose magnitude, as an integer, is at least `bits`, which is not 0.
    #[inline(always)]
    unsafe fn at_least(self, bits: u32) -> u32 {
        let reaches = |value: f32| u32::from(magnitude(value) >= bits);
        self.to_array().into_iter().rev().fold(0, |mask, value| mask << 1 | reaches(value))
    }

    #[inline(always)]
    unsafe fn from_f16(values: [f16; LANES]) -> Self {
        Self::from_array(values.map(f16::to_f32))
    }

    #[inline(always)]
    unsafe fn to_f16(self) -> [f16; LANES] {
        self.to_array().map(f16::from_f32)
    }

    #[inline(always)]
    unsafe fn from_bf16(values: [bf16; LANES]) -> Self {
        Self::from_array(values.map(bf16::to_f32))
    }

    #[inline(always)]
    unsafe fn to_bf16(self) -> [bf16; LANES] {
        self.to_array().map(bf16::from_f32)
    }

    #[inline(always)]
    unsafe fn from_i8(values: [i8; LANES]) -> Self {
        Self::from_array(values.map(f32::from))
    }

    /// Truncates and saturates, and makes NaN 0.
    #[inline(always)]
    unsafe fn to_i8(self) -> [i8; LANES] {
        self.to_array().map(|x| saturate(x, -128.0, 127.0) as i8)
    }

    #[inline(always)]
    unsafe fn from_u8(values: [u8; LANES]) -> Self {
        Self::from_array(values.map(f32::from))
    }

    #[inline(always)]
    unsafe fn to_u8(self) -> [u8; LANES] {
        self.to_array().map(|x| saturate(x, 0.0, 255.0) as u8)
    }

    /// The lowest eight of each lane's bits.
    #[inline(always)]
    unsafe fn lowest_bytes(self) -> [u8; LANES] {
        let (values, mut bytes) = (self.to_array(), [0; LANES]);
        for lane in 0..LANES {
            bytes[lane] = values[lane].to_bits() as u8;
        }
        bytes
    }

    /// -1 in each lane whose bit is set, and 1 in the others.
    #[inline(always)]
    unsafe fn signs(bits: u16) -> Self {
        Self::from_array(std::array::from_fn(|lane| if bits >> lane & 1 == 0 { 1.0 } else { -1.0 }))
    }

    /// The lanes at `positions`, which truncate and saturate. NaN gives the first.
    #[inline(always)]
    unsafe fn permute(self, positions: Self) -> Self {
        let values = self.to_array();
        Self::from_array(positions.to_array().map(|at| values[(at as usize).min(LANES - 1)]))
    }

    /// Exchanges each lane with the one `DISTANCE` away, which is a power of two.
    #[inline(always)]
    unsafe fn swap<const DISTANCE: usize>(self) -> Self {
        let values = self.to_array();
        Self::from_array(std::array::from_fn(|lane| values[lane ^ DISTANCE]))
    }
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

/// Plain arrays, which the compiler vectorises for the target's baseline, such as NEON.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable([f32; LANES]);

impl Lanes for Portable {
    const REGISTERS: usize = 8;

    #[inline(always)]
    unsafe fn from_array(values: [f32; LANES]) -> Self {
        Self(values)
    }

    #[inline(always)]
    unsafe fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
    }
}

/// Bytes in a cache line.
pub const LINE: usize = 64;
/// How far ahead of a stream to ask for memory. The processor's own prefetcher stops at
/// each page, and whenever the ops of a fused pass take turns.
pub const PREFETCH_BYTES: usize = 4096;

/// Asks for the memory `bytes` past `pointer`, which need not exist.
#[inline(always)]
pub fn prefetch<T>(pointer: *const T, bytes: usize) {
    let _address = pointer.cast::<i8>().wrapping_add(bytes);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address, std::arch::x86_64::_MM_HINT_T1);
    }
}

/// Orders this thread's stores around the cache before whatever it does next.
pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Compiles a kernel once per instruction set. It gains a first argument, the [`Level`].
macro_rules! kernel {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis unsafe fn $name:ident<$lanes:ident>($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$attribute])*
        $visibility unsafe fn $name(level: $crate::backend::cpu::Level, $($argument: $type),*) $(-> $result)? {
            use $crate::backend::cpu::simd;

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            unsafe fn generic<$lanes: simd::Lanes>($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2($($argument: $type),*) $(-> $result)? {
                generic::<$crate::backend::cpu::x86::Avx2>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
            unsafe fn avx512($($argument: $type),*) $(-> $result)? {
                generic::<$crate::backend::cpu::x86::Avx512>($($argument),*)
            }

            #[inline(never)]
            unsafe fn portable($($argument: $type),*) $(-> $result)? {
                generic::<simd::Portable>($($argument),*)
            }

            match level.0 {
                simd::Set::Portable => portable($($argument),*),
                #[cfg(target_arch = "x86_64")]
                simd::Set::Avx2 => avx2($($argument),*),
                #[cfg(target_arch = "x86_64")]
                simd::Set::Avx512 => avx512($($argument),*),
            }
        }
    )*};
}

pub(super) use kernel;
