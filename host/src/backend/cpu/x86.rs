//! [`Lanes`] on AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use super::simd::{LANES, Lanes, MAGNITUDE_BITS};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Avx2(__m256, __m256);

#[inline(always)]
unsafe fn first_lanes(count: usize) -> (__m256i, __m256i) {
    let count = _mm256_set1_epi32(count as i32);
    (
        _mm256_cmpgt_epi32(count, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)),
        _mm256_cmpgt_epi32(count, _mm256_setr_epi32(8, 9, 10, 11, 12, 13, 14, 15)),
    )
}

#[inline(always)]
unsafe fn half_at_least(half: __m256, bits: u32) -> u32 {
    let magnitude =
        _mm256_and_si256(_mm256_castps_si256(half), _mm256_set1_epi32(MAGNITUDE_BITS as i32));
    let reaches = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32((bits - 1) as i32));
    _mm256_movemask_ps(_mm256_castsi256_ps(reaches)) as u32
}

impl Lanes for Avx2 {
    const REGISTERS: usize = 8;

    #[inline(always)]
    unsafe fn from_array(values: [f32; LANES]) -> Self {
        transmute(values)
    }

    #[inline(always)]
    unsafe fn to_array(self) -> [f32; LANES] {
        transmute(self)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(
            _mm256_fmadd_ps(self.0, factor.0, addend.0),
            _mm256_fmadd_ps(self.1, factor.1, addend.1),
        )
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value), _mm256_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        let (low, high) = first_lanes(count);
        Self(_mm256_maskload_ps(source, low), _mm256_maskload_ps(source.wrapping_add(8), high))
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        let (low, high) = first_lanes(count);
        _mm256_maskstore_ps(target, low, self.0);
        _mm256_maskstore_ps(target.wrapping_add(8), high, self.1);
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let eight = _mm256_add_ps(self.0, self.1);
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn at_least(self, bits: u32) -> u32 {
        half_at_least(self.0, bits) | half_at_least(self.1, bits) << 8
    }

    #[inline(always)]
    unsafe fn from_f16(values: [f16; LANES]) -> Self {
        let [low, high]: [__m128i; 2] = transmute(values);
        Self(_mm256_cvtph_ps(low), _mm256_cvtph_ps(high))
    }

    #[inline(always)]
    unsafe fn to_f16(self) -> [f16; LANES] {
        transmute([
            _mm256_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT),
            _mm256_cvtps_ph(self.1, _MM_FROUND_TO_NEAREST_INT),
        ])
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(__m512);

impl Lanes for Avx512 {
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn from_array(values: [f32; LANES]) -> Self {
        transmute(values)
    }

    #[inline(always)]
    unsafe fn to_array(self) -> [f32; LANES] {
        transmute(self)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        Self(_mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, source))
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        _mm512_mask_storeu_ps(target, ((1u32 << count) - 1) as u16, self.0);
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        Avx2(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps(self.0, 1)).sum()
    }

    #[inline(always)]
    unsafe fn at_least(self, bits: u32) -> u32 {
        let magnitude =
            _mm512_and_si512(_mm512_castps_si512(self.0), _mm512_set1_epi32(MAGNITUDE_BITS as i32));
        _mm512_cmpge_epu32_mask(magnitude, _mm512_set1_epi32(bits as i32)).into()
    }

    #[inline(always)]
    unsafe fn from_f16(values: [f16; LANES]) -> Self {
        Self(_mm512_cvtph_ps(transmute::<[f16; LANES], __m256i>(values)))
    }

    #[inline(always)]
    unsafe fn to_f16(self) -> [f16; LANES] {
        transmute(_mm512_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT))
    }
}
