use std::fmt;

use half::{bf16, f16};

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
}

impl DType {
    /// In the order of their codes in the hook interface.
    pub(crate) const ALL: [Self; 7] =
        [Self::F32, Self::F16, Self::BF16, Self::I32, Self::I64, Self::I8, Self::U8];

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 | Self::U8 => 1,
        }
    }

    /// Whether it is f32, f16 or bf16.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether it can hold indices. Such values don't all fit in an f32.
    pub(crate) fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["f32", "f16", "bf16", "i32", "i64", "i8", "u8"][*self as usize])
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
