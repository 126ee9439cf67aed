//! A bucket's gradients in memory, as bytes of any dtype.

use half::{bf16, f16};

use crate::{Bucket, DType, Parameter};

pub struct Flat {
    parameters: Vec<usize>,
    dtype: DType,
    /// Where each parameter's bytes end.
    ends: Vec<usize>,
    /// Words of u32 align any gradient dtype.
    words: Vec<u32>,
}

impl Flat {
    /// `parameters` are indices into `model`, and have one dtype.
    pub fn new(model: &[Parameter], parameters: Vec<usize>) -> Self {
        let dtype = parameters.first().map_or(DType::F32, |&index| model[index].dtype());
        let advance = |end: &mut usize, &index: &usize| {
            *end += model[index].numel() * dtype.size();
            Some(*end)
        };
        let ends: Vec<usize> = parameters.iter().scan(0, advance).collect();
        let words = vec![0; ends.last().map_or(0, |end| end.div_ceil(size_of::<u32>()))];
        Self { parameters, dtype, ends, words }
    }

    /// Copies in the gradient that `gradient` gives for each parameter's index.
    pub fn fill<'a>(&mut self, gradient: impl Fn(usize) -> &'a [u8]) -> Bucket<'_> {
        let (bytes, mut start) = (bytemuck::cast_slice_mut::<_, u8>(&mut self.words), 0);
        for (&index, &end) in self.parameters.iter().zip(&self.ends) {
            bytes[start..end].copy_from_slice(gradient(index));
            start = end;
        }
        let (parameters, bytes) = (&self.parameters, &mut bytes[..start]);
        match self.dtype {
            DType::F16 => Bucket::new::<f16>(parameters, bytemuck::cast_slice_mut(bytes)),
            DType::BF16 => Bucket::new::<bf16>(parameters, bytemuck::cast_slice_mut(bytes)),
            _ => Bucket::new::<f32>(parameters, bytemuck::cast_slice_mut(bytes)),
        }
    }

    /// The bytes of each parameter that is in `buckets`, in the model's order.
    pub fn by_parameter(buckets: &[Self]) -> Vec<&[u8]> {
        let mut parts = Vec::new();
        for bucket in buckets {
            let (bytes, mut start) = (bytemuck::cast_slice::<_, u8>(&bucket.words), 0);
            for (&index, &end) in bucket.parameters.iter().zip(&bucket.ends) {
                parts.push((index, &bytes[start..end]));
                start = end;
            }
        }
        parts.sort_unstable_by_key(|&(index, _)| index);
        parts.into_iter().map(|(_, bytes)| bytes).collect()
    }
}
