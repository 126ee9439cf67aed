use std::fmt;
use std::ops::Range;

use crate::Expr;
use crate::host::{ops, tensors};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// An 8-bit float with 3 bits of mantissa, up to 448. Casts to it saturate, and make infinity
    /// NaN. It can't be state, and takes any collective but an all-reduce.
    F8E4M3 = 7,
    /// The same with 2 bits of mantissa, up to 57,344.
    F8E5M2 = 8,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    pub(crate) fn from_code(code: u32) -> Self {
        use DType::*;
        let known = [F32, F16, BF16, I32, I64, I8, U8, F8E4M3, F8E5M2];
        match known.get(code as usize) {
            Some(&dtype) => dtype,
            None => crate::fail("the host gave a dtype that is newer than this hook's SDK"),
        }
    }
}

/// A view of host memory. Copies of it, and views made from it, share that memory.
///
/// It is valid until the [`Hook`](crate::Hook) method that got it returns. Arithmetic on it
/// builds an [`Expr`]; `+=`, `-=`, `*=` and `/=` write to it. It prints as
/// `Tensor(shape=[3, 4], dtype=F32)`.
#[derive(Clone, Copy)]
pub struct Tensor(pub(crate) u64);

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor(shape={:?}, dtype={:?})", self.shape(), self.dtype())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Tensor {
    /// Scratch memory, which lasts until the bucket is done.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        Self(tensors::scratch(dtype as u32, &widen(shape)))
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<usize> {
        narrow(
            (0..tensors::axis_count(self.0)).map(|axis| tensors::axis_size(self.0, axis)).collect(),
        )
    }

    /// How many elements it has.
    pub fn numel(self) -> usize {
        self.shape().iter().product()
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        DType::from_code(tensors::dtype_of(self.0))
    }

    /// The same elements in another shape. Where the strides don't allow that, as after
    /// [`permute`](Self::permute), copy first with [`cast`](Self::cast).
    pub fn reshape(self, shape: &[usize]) -> Self {
        Self(tensors::reshape(self.0, &widen(shape)))
    }

    /// The same elements along one axis.
    pub fn flatten(self) -> Self {
        self.reshape(&[self.numel()])
    }

    /// A range of one axis.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.stride(axis, range, 1)
    }

    /// Every `step`-th position in a range of one axis.
    pub fn stride(self, axis: usize, range: Range<usize>, step: usize) -> Self {
        let count = range.len().div_ceil(step.max(1));
        Self(tensors::slice(self.0, axis as u32, range.start as u64, count as u64, step as u64))
    }

    /// Reorders the axes: axis `i` of the result is `axes[i]` of this tensor.
    pub fn permute(self, axes: &[usize]) -> Self {
        let axes: Vec<u32> = axes.iter().map(|&axis| axis as u32).collect();
        Self(tensors::permute(self.0, &axes))
    }

    /// Swaps the last two axes.
    pub fn t(self) -> Self {
        let mut axes: Vec<usize> = (0..self.shape().len()).collect();
        if let [.., rows, columns] = &mut axes[..] {
            std::mem::swap(rows, columns);
        }
        self.permute(&axes)
    }

    /// Repeats axes of size 1, and adds axes in front. The result is read-only.
    pub fn broadcast_to(self, shape: &[usize]) -> Self {
        Self(tensors::broadcast(self.0, &widen(shape)))
    }

    /// Overwrites this tensor with `source`, broadcast to its shape and cast to its dtype.
    /// Casts to integers truncate and saturate.
    pub fn assign(self, source: impl Into<Expr>) {
        ops::assign(self.0, &source.into().0);
    }

    /// A contiguous copy in scratch memory.
    pub fn cast(self, dtype: DType) -> Self {
        Expr::from(self).cast(dtype)
    }

    /// Makes the columns of each matrix orthonormal, in place, dividing each by its norm
    /// plus `epsilon`. A zero or dependent column becomes a fixed direction that is
    /// orthogonal to the others, so the result always has full rank.
    pub fn orthonormalize(self, epsilon: f64) {
        ops::orthonormalize(self.0, epsilon);
    }
}

pub(crate) fn widen(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&size| size as u64).collect()
}

pub(crate) fn narrow(shape: Vec<u64>) -> Vec<usize> {
    let total = shape.iter().fold(1u64, |total, &size| total.saturating_mul(size));
    if shape.iter().chain([&total]).any(|&size| usize::try_from(size).is_err()) {
        crate::fail(
            "a tensor has 2^32 elements or more, which is too many for this SDK; exclude it",
        );
    }
    shape.into_iter().map(|size| size as usize).collect()
}
