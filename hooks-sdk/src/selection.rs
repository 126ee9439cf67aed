//! Each of these works on every row, along the last axis. An index of -1 stands for no element.

use crate::host::ops;
use crate::{DType, Expr, Tensor};

/// The elements that reach a threshold.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// The first of them that fit, in order, padded with -1.
    pub indices: Tensor,
    /// How many each row has, whether they fit or not.
    pub count: Tensor,
}

impl Tensor {
    /// Finds each row's non-zero elements whose magnitude is at least `threshold`.
    /// A `capacity` of 0 only counts them.
    pub fn select_above(self, threshold: impl Into<Expr>, capacity: usize) -> Selection {
        Expr::from(self).select_above(threshold, capacity)
    }

    /// The f32 values and the indices of each row's `k` elements of largest magnitude, in
    /// index order. Ties go to the lower index. Indices are i32 if that holds them.
    pub fn top_k(self, k: usize) -> (Tensor, Tensor) {
        Expr::from(self).top_k(k)
    }

    /// Each row's elements at `indices`, with 0 for an index of -1.
    pub fn gather(self, indices: Tensor) -> Tensor {
        let target = Tensor::zeros(self.dtype(), &indices.shape());
        ops::gather(target.0, self.0, indices.0);
        target
    }

    /// Sets each row's elements at `indices`. The last of equal indices wins, and -1 is skipped.
    pub fn scatter(self, indices: Tensor, values: impl Into<Expr>) {
        ops::scatter(self.0, indices.0, &values.into().0, 0);
    }

    /// Adds to each row's elements at `indices`, in order. An index of -1 is skipped.
    pub fn scatter_add(self, indices: Tensor, values: impl Into<Expr>) {
        ops::scatter(self.0, indices.0, &values.into().0, 1);
    }

    /// Packs each row as unsigned fields of 1 to 16 `bits`, lowest bit first. A row of n fields
    /// becomes ceil(n bits / 8) u8. Values saturate.
    pub fn pack(self, bits: u32) -> Tensor {
        Expr::from(self).pack(bits)
    }

    /// The `count` fields that [`pack`](Self::pack) wrote to each row, as `dtype`.
    pub fn unpack(self, bits: u32, count: usize, dtype: DType) -> Tensor {
        let fields = rows_like(&self.shape(), dtype, count);
        ops::unpack(fields.0, self.0, bits);
        fields
    }
}

impl Expr {
    /// [`Tensor::select_above`] for a formula, which is never stored.
    pub fn select_above(self, threshold: impl Into<Expr>, capacity: usize) -> Selection {
        let shape = self.shape();
        let indices = rows_like(&shape, index_dtype(&shape), capacity);
        let count = rows_like(&shape, DType::I64, 1);
        self.select_above_into(threshold, indices, count);
        Selection { indices, count }
    }

    /// [`select_above`](Self::select_above) into tensors that exist already.
    pub fn select_above_into(self, threshold: impl Into<Expr>, indices: Tensor, count: Tensor) {
        ops::compact(indices.0, count.0, &self.0, &threshold.into().0);
    }

    /// [`Tensor::top_k`] for a formula, which is never stored.
    pub fn top_k(self, k: usize) -> (Tensor, Tensor) {
        let shape = self.shape();
        let values = rows_like(&shape, DType::F32, k);
        let indices = rows_like(&shape, index_dtype(&shape), k);
        self.top_k_into(values, indices);
        (values, indices)
    }

    /// [`top_k`](Self::top_k) into tensors that exist already, whose last axis is k.
    pub fn top_k_into(self, values: Tensor, indices: Tensor) {
        ops::top_k(values.0, indices.0, &self.0);
    }

    /// [`Tensor::pack`] for a formula, which is never stored.
    pub fn pack(self, bits: u32) -> Tensor {
        let shape = self.shape();
        let row_bits = shape.last().map_or(0, |&count| count as u64) * u64::from(bits.min(16));
        let packed = rows_like(&shape, DType::U8, row_bits.div_ceil(8) as usize);
        ops::pack(packed.0, &self.0, bits);
        packed
    }
}

fn rows_like(shape: &[usize], dtype: DType, length: usize) -> Tensor {
    let rows = &shape[..shape.len().saturating_sub(1)];
    Tensor::zeros(dtype, &[rows, &[length]].concat())
}

fn index_dtype(shape: &[usize]) -> DType {
    match shape.last() {
        Some(&length) if i32::try_from(length).is_err() => DType::I64,
        _ => DType::I32,
    }
}
