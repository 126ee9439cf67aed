use crate::host::ops;
use crate::{DType, Tensor};

/// Returns the elements of small tensors, one tensor after another.
///
/// This is the only call that makes the host run what is recorded so far, and on a GPU it
/// waits for the device. Read for a whole bucket in one call.
pub fn read(tensors: impl IntoIterator<Item = Tensor>) -> Vec<f64> {
    let handles: Vec<u64> = tensors.into_iter().map(|tensor| tensor.0).collect();
    ops::read(&handles)
}

impl Tensor {
    /// A small scratch tensor that holds `values`, in row-major order.
    pub fn from_values(dtype: DType, shape: &[usize], values: &[f64]) -> Self {
        let tensor = Self::zeros(dtype, shape);
        tensor.upload(values);
        tensor
    }

    /// Overwrites a small tensor with `values`, in row-major order.
    pub fn upload(self, values: &[f64]) {
        ops::upload(self.0, values);
    }
}
