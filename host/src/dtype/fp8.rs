//! The 8-bit floats. Finite values round to the nearest, with ties to even, and saturate. All
//! others become NaN, so that an overflow before the cast is still seen.

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
const F32_MANTISSA: u32 = f32::MANTISSA_DIGITS - 1;
const F32_BIAS: u32 = 127;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Fp8<const MANTISSA: u32>(pub u8);

pub type E4M3 = Fp8<3>;
pub type E5M2 = Fp8<2>;

// The conversions have no branch that the compiler can't turn into a select, so they vectorise.
impl<const MANTISSA: u32> Fp8<MANTISSA> {
    const BIAS: u32 = (1 << (6 - MANTISSA)) - 1;
    const DROPPED: u32 = F32_MANTISSA - MANTISSA;
    /// 448 or 57,344.
    const LARGEST: u32 = if MANTISSA == 3 { 0x7e } else { 0x7b };
    /// From its exponent to f32's, in place.
    const REBIAS: u32 = (F32_BIAS - Self::BIAS) << F32_MANTISSA;
    /// The f32 whose last bit is worth as much as that of a subnormal.
    const SUBNORMALS: f32 = f32::from_bits(Self::REBIAS + ((1 + Self::DROPPED) << F32_MANTISSA));

    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let bits = value.abs().to_bits();
        let subnormal = (value.abs() + Self::SUBNORMALS).to_bits() - Self::SUBNORMALS.to_bits();
        let half = (1 << (Self::DROPPED - 1)) - 1 + (bits >> Self::DROPPED & 1);
        let normal = (bits + half).wrapping_sub(Self::REBIAS) >> Self::DROPPED;
        let is_normal = bits >= Self::REBIAS + (1 << F32_MANTISSA);
        let code = if is_normal { normal.min(Self::LARGEST) } else { subnormal };
        let code = if value.is_finite() { code } else { NAN.into() };
        Self((code | value.to_bits() >> 24 & u32::from(SIGN)) as u8)
    }

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let code = u32::from(self.0 & !SIGN);
        let subnormal = f32::from_bits(Self::SUBNORMALS.to_bits() + code) - Self::SUBNORMALS;
        let normal = f32::from_bits((code << Self::DROPPED) + Self::REBIAS);
        let size = if code >> MANTISSA == 0 { subnormal } else { normal };
        let size = if code > Self::LARGEST { f32::NAN } else { size };
        f32::from_bits(size.to_bits() | u32::from(self.0 & SIGN) << 24)
    }
}
