//! What the package hands over, as plain Rust values.

use std::collections::BTreeMap;

use gradhook::frontend::{self, Tensor};
use gradhook::{Bucket, DType, Error, Parameter, Result, Snapshot};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::errors;

/// An argument of a collective call. An exception in its place, or a value that doesn't convert,
/// is this rank's reason to fail, which the call shares with all ranks.
pub fn or_error<'py, T: FromPyObjectOwned<'py>>(given: &Bound<'py, PyAny>) -> Result<T> {
    if given.is_instance_of::<PyException>() {
        return Err(errors::from_python(given));
    }
    given.extract::<T>().map_err(|error| errors::from_python(error.into().value(given.py())))
}

pub fn dtype(name: &str) -> Result<DType> {
    serde_json::from_value(name.into()).map_err(|error| Error::Usage(error.to_string()))
}

#[derive(FromPyObject)]
pub struct ParameterSpec {
    name: String,
    shape: Vec<usize>,
    dtype: String,
    strides: Option<Vec<usize>>,
}

impl ParameterSpec {
    pub fn to_parameter(&self) -> Result<Parameter> {
        let parameter = Parameter::new(&*self.name, &self.shape, dtype(&self.dtype)?);
        Ok(match &self.strides {
            Some(strides) => parameter.with_strides(strides),
            None => parameter,
        })
    }
}

#[derive(FromPyObject)]
pub struct BucketSpec {
    parameters: Vec<usize>,
    address: usize,
    dtype: String,
    length: usize,
    loss_scale: Option<f32>,
    loss_scale_address: Option<usize>,
    used: Option<Vec<bool>>,
    is_shadow: bool,
    cap_bytes: Option<usize>,
}

impl BucketSpec {
    /// # Safety
    ///
    /// The memory that it names must be live, and used by nothing else, as long as the bucket is.
    pub unsafe fn borrow(&self) -> Result<Bucket<'_>> {
        let dtype = dtype(&self.dtype)?;
        // SAFETY: the caller vouches for the memory.
        let mut bucket = unsafe { Bucket::at(&self.parameters, self.address, dtype, self.length) };
        if let Some(scale) = self.loss_scale {
            bucket = bucket.with_loss_scale(scale);
        }
        if let Some(address) = self.loss_scale_address {
            // SAFETY: as above.
            bucket = unsafe { bucket.with_loss_scale_at(address) };
        }
        if let Some(used) = &self.used {
            bucket = bucket.with_used(used);
        }
        if let Some(bytes) = self.cap_bytes {
            bucket = bucket.with_cap(bytes);
        }
        Ok(bucket.shadow(self.is_shadow))
    }
}

/// A snapshot's header, and each tensor's dtype, shape, address and size in bytes.
#[derive(FromPyObject)]
pub struct StateSpec(String, BTreeMap<String, (String, Vec<usize>, usize, usize)>);

impl StateSpec {
    /// # Safety
    ///
    /// The memory that it names must be live main memory.
    pub unsafe fn copy(self) -> Result<Snapshot> {
        let mut tensors = BTreeMap::new();
        for (key, (name, shape, address, size)) in self.1 {
            let bytes = match size {
                0 => Vec::new(),
                // SAFETY: the caller vouches for the memory.
                _ => unsafe { std::slice::from_raw_parts(address as *const u8, size) }.to_vec(),
            };
            tensors.insert(key, Tensor { dtype: dtype(&name)?, shape, bytes });
        }
        frontend::put_together(&self.0, tensors)
    }
}
