//! [`Lanes`] on AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::scalar::{MAGNITUDE_BITS, Real};
use super::simd::{DOUBLES, LANES, Lanes};
use crate::plan::{Binary, Unary};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
const DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

/// For the ops that have no instruction. A unary one ignores `y`.
#[cold]
#[inline(never)]
fn lane_by_lane(op: impl Fn(f32, f32) -> f32, x: &mut [f32], y: &[f32]) {
    x.iter_mut().zip(y).for_each(|(x, &y)| *x = op(*x, y));
}

/// The ops on one register. Both widths have the same ones, under different names.
macro_rules! register_ops {
    ($float:ty, $int:ty; $($name:ident = $intrinsic:ident),*) => {
        use super::*;
        use std::arch::x86_64::{$($intrinsic as $name),*};

        #[inline(always)]
        pub unsafe fn magnitude(x: $float) -> $int {
            as_int(and(x, as_float(splat_int(MAGNITUDE_BITS as i32))))
        }

        #[inline(always)]
        unsafe fn truth<const PREDICATE: i32>(x: $float, y: $float) -> $float {
            choose::<PREDICATE>(x, y, splat(1.0), splat(0.0))
        }

        #[inline(always)]
        unsafe fn by_lane(op: impl Fn(f32, f32) -> f32, x: $float, y: $float) -> $float {
            type Floats = [f32; size_of::<$float>() / size_of::<f32>()];
            let (mut x, y) = (transmute::<$float, Floats>(x), transmute::<$float, Floats>(y));
            lane_by_lane(op, &mut x, &y);
            transmute::<Floats, $float>(x)
        }

        #[inline(always)]
        pub unsafe fn unary(op: Unary, x: $float) -> $float {
            let abs = as_float(magnitude(x));
            match op {
                Unary::Negate => xor(x, splat(-0.0)),
                Unary::Abs => abs,
                Unary::Sign => choose::<_CMP_GT_OQ>(abs, splat(0.0), xor(xor(x, abs), splat(1.0)), x),
                Unary::Sqrt => sqrt(x),
                Unary::Round => round::<NEAREST>(x),
                Unary::Floor => round::<DOWN>(x),
                Unary::IsFinite => truth::<_CMP_LT_OQ>(abs, splat(f32::INFINITY)),
                _ => by_lane(move |x, _| x.unary(op), x, x),
            }
        }

        #[inline(always)]
        pub unsafe fn binary(op: Binary, x: $float, y: $float) -> $float {
            match op {
                Binary::Add => add(x, y),
                Binary::Subtract => subtract(x, y),
                Binary::Multiply => multiply(x, y),
                Binary::Divide => divide(x, y),
                // The instructions give y if either is NaN.
                Binary::Min => choose::<_CMP_UNORD_Q>(x, x, x, min(x, y)),
                Binary::Max => choose::<_CMP_UNORD_Q>(x, x, x, max(x, y)),
                Binary::Less => truth::<_CMP_LT_OQ>(x, y),
                Binary::LessOrEqual => truth::<_CMP_LE_OQ>(x, y),
                Binary::Equal => truth::<_CMP_EQ_OQ>(x, y),
                Binary::NotEqual => truth::<_CMP_NEQ_UQ>(x, y),
                #[allow(unreachable_patterns, reason = "a new op needs no vector form")]
                _ => by_lane(move |x, y| x.binary(op, y), x, y),
            }
        }

        #[inline(always)]
        pub unsafe fn select(x: $float, yes: $float, no: $float) -> $float {
            choose::<_CMP_EQ_OQ>(x, splat(0.0), no, yes)
        }

        #[inline(always)]
        pub unsafe fn peak(peak: $float, x: $float) -> $float {
            as_float(max_int(as_int(peak), magnitude(x)))
        }

        /// Truncates what is at most `high`. NaN gives 0, and what is below i32's range its least.
        #[inline(always)]
        pub unsafe fn truncate_up_to(x: $float, high: f32) -> $int {
            truncate(choose::<_CMP_UNORD_Q>(x, x, splat(0.0), min(x, splat(high))))
        }

        /// `max` gives its second argument for NaN.
        #[inline(always)]
        pub unsafe fn lane_numbers(x: $float) -> $int {
            truncate(min(max(x, splat(0.0)), splat((LANES - 1) as f32)))
        }

        /// Each lane's bf16, in its low half.
        #[inline(always)]
        pub unsafe fn round_to_bf16(x: $float) -> $int {
            let is_odd = as_int(and(as_float(shift_right::<16>(as_int(x))), as_float(splat_int(1))));
            let rounded = as_float(add_int(as_int(x), add_int(is_odd, splat_int(0x7fff))));
            shift_right::<16>(as_int(choose::<_CMP_UNORD_Q>(x, x, splat(f32::NAN), rounded)))
        }
    };
}

mod ymm {
    register_ops!(__m256, __m256i;
        splat = _mm256_set1_ps, splat_int = _mm256_set1_epi32, as_int = _mm256_castps_si256,
        as_float = _mm256_castsi256_ps, and = _mm256_and_ps, xor = _mm256_xor_ps,
        add = _mm256_add_ps, subtract = _mm256_sub_ps, multiply = _mm256_mul_ps,
        divide = _mm256_div_ps, min = _mm256_min_ps, max = _mm256_max_ps, sqrt = _mm256_sqrt_ps,
        round = _mm256_round_ps, add_int = _mm256_add_epi32, max_int = _mm256_max_epi32,
        shift_right = _mm256_srli_epi32, truncate = _mm256_cvttps_epi32
    );

    #[inline(always)]
    unsafe fn choose<const PREDICATE: i32>(
        x: __m256,
        y: __m256,
        yes: __m256,
        no: __m256,
    ) -> __m256 {
        _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<PREDICATE>(x, y))
    }

    #[inline(always)]
    pub unsafe fn at_least(x: __m256, bits: u32) -> __m256 {
        as_float(_mm256_cmpgt_epi32(magnitude(x), splat_int((bits - 1) as i32)))
    }

    #[inline(always)]
    pub unsafe fn pair_peaks(x: __m256, y: __m256) -> __m256 {
        let (even, odd) =
            (_mm256_shuffle_ps(x, y, 0b10_00_10_00), _mm256_shuffle_ps(x, y, 0b11_01_11_01));
        // Shuffles work within 128-bit halves, so the middle quarters come out swapped.
        as_float(_mm256_permute4x64_epi64(max_int(as_int(even), as_int(odd)), 0b11_01_10_00))
    }

    #[inline(always)]
    pub unsafe fn first_lanes(count: i32) -> __m256i {
        _mm256_cmpgt_epi32(splat_int(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
}

mod zmm {
    register_ops!(__m512, __m512i;
        splat = _mm512_set1_ps, splat_int = _mm512_set1_epi32, as_int = _mm512_castps_si512,
        as_float = _mm512_castsi512_ps, and = _mm512_and_ps, xor = _mm512_xor_ps,
        add = _mm512_add_ps, subtract = _mm512_sub_ps, multiply = _mm512_mul_ps,
        divide = _mm512_div_ps, min = _mm512_min_ps, max = _mm512_max_ps, sqrt = _mm512_sqrt_ps,
        round = _mm512_roundscale_ps, add_int = _mm512_add_epi32, max_int = _mm512_max_epi32,
        shift_right = _mm512_srli_epi32, truncate = _mm512_cvttps_epi32
    );

    #[inline(always)]
    unsafe fn choose<const PREDICATE: i32>(
        x: __m512,
        y: __m512,
        yes: __m512,
        no: __m512,
    ) -> __m512 {
        _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<PREDICATE>(x, y), no, yes)
    }
}

/// The methods of [`Lanes`] that treat each register of `$type` alike.
macro_rules! per_register {
    ($ops:ident, $fmadd:ident, $splat:ident, $($register:tt)*) => {
        #[inline(always)]
        unsafe fn from_array(values: [f32; LANES]) -> Self {
            transmute(values)
        }

        #[inline(always)]
        unsafe fn to_array(self) -> [f32; LANES] {
            transmute(self)
        }

        #[inline(always)]
        unsafe fn bypass_cache_with_few(values: &[f32], target: *mut f32) {
            if (target.addr() | size_of_val(values)).is_multiple_of(size_of::<__m128>()) {
                for at in (0..values.len()).step_by(4) {
                    _mm_stream_ps(target.add(at), _mm_loadu_ps(values.as_ptr().add(at)));
                }
            } else {
                for (at, value) in values.iter().enumerate() {
                    _mm_stream_si32(target.add(at).cast(), value.to_bits() as i32);
                }
            }
        }

        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            Self { $($register: $splat(value)),* }
        }

        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self($($fmadd(self.$register, factor.$register, addend.$register)),*)
        }

        #[inline(always)]
        unsafe fn unary(self, op: Unary) -> Self {
            Self($($ops::unary(op, self.$register)),*)
        }

        #[inline(always)]
        unsafe fn binary(self, op: Binary, other: Self) -> Self {
            Self($($ops::binary(op, self.$register, other.$register)),*)
        }

        #[inline(always)]
        unsafe fn select(self, yes: Self, no: Self) -> Self {
            Self($($ops::select(self.$register, yes.$register, no.$register)),*)
        }

        #[inline(always)]
        unsafe fn peak(self, other: Self) -> Self {
            Self($($ops::peak(self.$register, other.$register)),*)
        }
    };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Avx2(__m256, __m256);

impl Lanes for Avx2 {
    const REGISTERS: usize = 8;

    per_register!(ymm, _mm256_fmadd_ps, _mm256_set1_ps, 0 1);

    #[inline(always)]
    unsafe fn to_f64(self) -> [[f64; DOUBLES]; 2] {
        let [a, b, c, d]: [__m128; 4] = transmute(self);
        transmute([_mm256_cvtps_pd(a), _mm256_cvtps_pd(b), _mm256_cvtps_pd(c), _mm256_cvtps_pd(d)])
    }

    #[inline(always)]
    unsafe fn mul_add_f64(
        factor: f64,
        values: [f64; DOUBLES],
        addend: [f64; DOUBLES],
    ) -> [f64; DOUBLES] {
        let [values, addend]: [[__m256d; 2]; 2] = transmute([values, addend]);
        let factor = _mm256_set1_pd(factor);
        transmute([
            _mm256_fmadd_pd(factor, values[0], addend[0]),
            _mm256_fmadd_pd(factor, values[1], addend[1]),
        ])
    }

    #[inline(always)]
    unsafe fn peak_anywhere(self, other: Self) -> Self {
        Self(ymm::peak(ymm::peak(self.0, other.0), other.1), self.1)
    }

    #[inline(always)]
    unsafe fn pair_peaks(self, other: Self) -> Self {
        Self(ymm::pair_peaks(self.0, self.1), ymm::pair_peaks(other.0, other.1))
    }

    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        let (low, high) = (ymm::first_lanes(count as i32), ymm::first_lanes(count as i32 - 8));
        Self(_mm256_maskload_ps(source, low), _mm256_maskload_ps(source.wrapping_add(8), high))
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        _mm256_maskstore_ps(target, ymm::first_lanes(count as i32), self.0);
        _mm256_maskstore_ps(target.wrapping_add(8), ymm::first_lanes(count as i32 - 8), self.1);
    }

    #[inline(always)]
    unsafe fn bypass_cache<T: Copy>(values: [T; LANES], target: *mut [T; LANES]) {
        for half in 0..size_of_val(&values) / size_of::<__m256i>() {
            let values = values.as_ptr().cast::<__m256i>().add(half).read_unaligned();
            _mm256_stream_si256(target.cast::<__m256i>().add(half), values);
        }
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
        (_mm256_movemask_ps(ymm::at_least(self.0, bits))
            | _mm256_movemask_ps(ymm::at_least(self.1, bits)) << 8) as u32
    }

    #[inline(always)]
    unsafe fn zero_from(self, bits: u32) -> Self {
        Self(
            _mm256_andnot_ps(ymm::at_least(self.0, bits), self.0),
            _mm256_andnot_ps(ymm::at_least(self.1, bits), self.1),
        )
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

    #[inline(always)]
    unsafe fn from_bf16(values: [bf16; LANES]) -> Self {
        let [low, high]: [__m128i; 2] = transmute(values);
        transmute([
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(low), 16),
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(high), 16),
        ])
    }

    #[inline(always)]
    unsafe fn to_bf16(self) -> [bf16; LANES] {
        // Packing works within 128-bit halves, so the middle quarters come out swapped.
        let packed = _mm256_packus_epi32(ymm::round_to_bf16(self.0), ymm::round_to_bf16(self.1));
        transmute(_mm256_permute4x64_epi64(packed, 0b11_01_10_00))
    }

    #[inline(always)]
    unsafe fn from_i8(values: [i8; LANES]) -> Self {
        let (low, high) = (values.as_ptr().cast(), values.as_ptr().add(8).cast());
        Self(
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(low))),
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(high))),
        )
    }

    #[inline(always)]
    unsafe fn to_i8(self) -> [i8; LANES] {
        let [low, high] = self.to_i16(127.0);
        transmute(_mm_packs_epi16(low, high))
    }

    #[inline(always)]
    unsafe fn from_u8(values: [u8; LANES]) -> Self {
        let (low, high) = (values.as_ptr().cast(), values.as_ptr().add(8).cast());
        Self(
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(low))),
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(high))),
        )
    }

    #[inline(always)]
    unsafe fn to_u8(self) -> [u8; LANES] {
        let [low, high] = self.to_i16(255.0);
        transmute(_mm_packus_epi16(low, high))
    }

    #[inline(always)]
    unsafe fn signs(bits: u16) -> Self {
        let shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
        let low = _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(bits.into()), shifts));
        let high =
            _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32((bits >> 8).into()), shifts));
        let (plus, minus) = (_mm256_set1_ps(1.0), _mm256_set1_ps(-1.0));
        Self(_mm256_blendv_ps(plus, minus, low), _mm256_blendv_ps(plus, minus, high))
    }

    #[inline(always)]
    unsafe fn permute(self, positions: Self) -> Self {
        Self(self.lanes_at(positions.0), self.lanes_at(positions.1))
    }
}

impl Avx2 {
    #[inline(always)]
    unsafe fn lanes_at(self, positions: __m256) -> __m256 {
        let at = ymm::lane_numbers(positions);
        let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(at));
        _mm256_blendv_ps(
            _mm256_permutevar8x32_ps(self.0, at),
            _mm256_permutevar8x32_ps(self.1, at),
            is_high,
        )
    }

    #[inline(always)]
    unsafe fn to_i16(self, high: f32) -> [__m128i; 2] {
        let packed = _mm256_packs_epi32(
            ymm::truncate_up_to(self.0, high),
            ymm::truncate_up_to(self.1, high),
        );
        transmute(_mm256_permute4x64_epi64(packed, 0b11_01_10_00))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(__m512);

impl Lanes for Avx512 {
    const REGISTERS: usize = 32;

    per_register!(zmm, _mm512_fmadd_ps, _mm512_set1_ps, 0);

    #[inline(always)]
    unsafe fn to_f64(self) -> [[f64; DOUBLES]; 2] {
        let [low, high]: [__m256; 2] = transmute(self);
        transmute([_mm512_cvtps_pd(low), _mm512_cvtps_pd(high)])
    }

    #[inline(always)]
    unsafe fn mul_add_f64(
        factor: f64,
        values: [f64; DOUBLES],
        addend: [f64; DOUBLES],
    ) -> [f64; DOUBLES] {
        let [values, addend]: [__m512d; 2] = transmute([values, addend]);
        transmute(_mm512_fmadd_pd(_mm512_set1_pd(factor), values, addend))
    }

    #[inline(always)]
    unsafe fn pair_peaks(self, other: Self) -> Self {
        let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
        let (x, y) = (_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
        let (even, odd) =
            (_mm512_permutex2var_epi32(x, even, y), _mm512_permutex2var_epi32(x, odd, y));
        Self(_mm512_castsi512_ps(_mm512_max_epi32(even, odd)))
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
    unsafe fn bypass_cache<T: Copy>(values: [T; LANES], target: *mut [T; LANES]) {
        if size_of_val(&values) == size_of::<Self>() {
            _mm512_stream_si512(target.cast(), values.as_ptr().cast::<__m512i>().read_unaligned());
        } else {
            Avx2::bypass_cache(values, target);
        }
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        Avx2(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps(self.0, 1)).sum()
    }

    #[inline(always)]
    unsafe fn at_least(self, bits: u32) -> u32 {
        _mm512_cmpge_epu32_mask(zmm::magnitude(self.0), _mm512_set1_epi32(bits as i32)).into()
    }

    #[inline(always)]
    unsafe fn zero_from(self, bits: u32) -> Self {
        Self(_mm512_maskz_mov_ps(
            _mm512_cmplt_epu32_mask(zmm::magnitude(self.0), _mm512_set1_epi32(bits as i32)),
            self.0,
        ))
    }

    #[inline(always)]
    unsafe fn from_f16(values: [f16; LANES]) -> Self {
        Self(_mm512_cvtph_ps(transmute::<[f16; LANES], __m256i>(values)))
    }

    #[inline(always)]
    unsafe fn to_f16(self) -> [f16; LANES] {
        transmute(_mm512_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT))
    }

    #[inline(always)]
    unsafe fn from_bf16(values: [bf16; LANES]) -> Self {
        transmute(_mm512_slli_epi32(
            _mm512_cvtepu16_epi32(transmute::<[bf16; LANES], __m256i>(values)),
            16,
        ))
    }

    #[inline(always)]
    unsafe fn to_bf16(self) -> [bf16; LANES] {
        transmute(_mm512_cvtepi32_epi16(zmm::round_to_bf16(self.0)))
    }

    #[inline(always)]
    unsafe fn from_i8(values: [i8; LANES]) -> Self {
        Self(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(transmute::<[i8; LANES], __m128i>(values))))
    }

    #[inline(always)]
    unsafe fn to_i8(self) -> [i8; LANES] {
        transmute(_mm512_cvtsepi32_epi8(zmm::truncate_up_to(self.0, 127.0)))
    }

    #[inline(always)]
    unsafe fn from_u8(values: [u8; LANES]) -> Self {
        Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(transmute::<[u8; LANES], __m128i>(values))))
    }

    #[inline(always)]
    unsafe fn to_u8(self) -> [u8; LANES] {
        let values = _mm512_max_epi32(zmm::truncate_up_to(self.0, 255.0), _mm512_setzero_si512());
        transmute(_mm512_cvtepi32_epi8(values))
    }

    #[inline(always)]
    unsafe fn lowest_bytes(self) -> [u8; LANES] {
        transmute(_mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)))
    }

    #[inline(always)]
    unsafe fn signs(bits: u16) -> Self {
        Self(_mm512_mask_blend_ps(bits, _mm512_set1_ps(1.0), _mm512_set1_ps(-1.0)))
    }

    #[inline(always)]
    unsafe fn permute(self, positions: Self) -> Self {
        Self(_mm512_permutexvar_ps(zmm::lane_numbers(positions.0), self.0))
    }

    #[inline(always)]
    unsafe fn swap<const DISTANCE: usize>(self) -> Self {
        let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let others = _mm512_xor_si512(lanes, _mm512_set1_epi32(DISTANCE as i32));
        Self(_mm512_permutexvar_ps(others, self.0))
    }
}
