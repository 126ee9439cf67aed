mod fp8;

use std::fmt;

use half::{bf16, f16};

pub(crate) use fp8::{E4M3, E5M2, Fp8};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// bfloat16.
    BF16 = 2,
    /// 32-bit integer.
    I32 = 3,
    /// 64-bit integer.
    I64 = 4,
    /// Signed byte.
    I8 = 5,
    /// Unsigned byte.
    U8 = 6,
    /// An 8-bit float with 3 bits of mantissa, up to 448. Only a hook's scratch memory has it.
    F8E4M3 = 7,
    /// The same with 2 bits of mantissa, up to 57,344.
    F8E5M2 = 8,
}

impl DType {
    /// In the order of their codes in the hook interface.
    pub(crate) const ALL: [Self; 9] = {
        use DType::*;
        [F32, F16, BF16, I32, I64, I8, U8, F8E4M3, F8E5M2]
    };

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
        }
    }

    /// Whether it is f32, f16 or bf16.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Such values can't be state, or be summed by an all-reduce.
    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether it can hold indices. Such values don't all fit in an f32.
    pub(crate) fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl DType {
    pub(crate) fn to_safetensors(self) -> safetensors::Dtype {
        use safetensors::Dtype::*;
        [F32, F16, BF16, I32, I64, I8, U8, F8_E4M3, F8_E5M2][self as usize]
    }

    pub(crate) fn from_safetensors(stored: safetensors::Dtype) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| !dtype.is_fp8() && dtype.to_safetensors() == stored)
    }

    /// The elements in little-endian bytes of a float dtype.
    pub(crate) fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.size()).map(move |bytes| match (self, bytes) {
            (Self::F16, &[a, b]) => f16::from_le_bytes([a, b]).to_f32(),
            (Self::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f32(),
            (_, bytes) => bytemuck::pod_read_unaligned(bytes),
        })
    }

    /// The elements in little-endian bytes of any dtype that state can have.
    pub(crate) fn widen(self, bytes: &[u8]) -> Vec<f64> {
        let integer = |bytes: &[u8]| match self {
            Self::I64 => bytemuck::pod_read_unaligned::<i64>(bytes) as f64,
            Self::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            Self::I8 => bytes[0].cast_signed().into(),
            _ => bytes[0].into(),
        };
        match self.is_float() {
            true => self.decode(bytes).map(f64::from).collect(),
            false => bytes.chunks_exact(self.size()).map(integer).collect(),
        }
    }

    /// The reverse of [`Self::decode`].
    pub(crate) fn encode(self, values: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            ["f32", "f16", "bf16", "i32", "i64", "i8", "u8", "f8e4m3", "f8e5m2"][*self as usize],
        )
    }
}

/// A Rust type that gradients can have: `f32`, [`half::f16`] or [`half::bf16`].
pub trait Float: bytemuck::Pod + sealed::Sealed {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! floats {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Float for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

floats!(f32: F32, f16: F16, bf16: BF16);
