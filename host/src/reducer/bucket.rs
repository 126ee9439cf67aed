use std::marker::PhantomData;
use std::ops::Range;

use xxhash_rust::xxh3::Xxh3Default;

use crate::{DType, Error, Float, Parameter, Result, text};

/// Gradients that are reduced together, in place.
#[derive(Debug)]
pub struct Bucket<'a> {
    pub(super) parameters: &'a [usize],
    pub(super) address: usize,
    pub(super) dtype: DType,
    pub(super) len: usize,
    pub(super) loss_scale: Option<f32>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Bucket<'a> {
    /// `gradients` holds those of `parameters`, which are indices into the reducer's list, one
    /// after another. Each is in its parameter's memory order.
    pub fn new<T: Float>(parameters: &'a [usize], gradients: &'a mut [T]) -> Self {
        let (address, len) = (gradients.as_mut_ptr() as usize, gradients.len());
        Self { parameters, address, dtype: T::DTYPE, len, loss_scale: None, borrow: PhantomData }
    }

    /// Says that the gradients are multiplied by `scale`, which must be the same on all ranks.
    /// The hook sees them without it, and the result has it again.
    pub fn with_loss_scale(self, scale: f32) -> Self {
        Self { loss_scale: Some(scale), ..self }
    }

    pub(super) fn check(&self, model: &[Parameter]) -> Result<()> {
        let refuse = |problem: String| Err(Error::Usage(problem));
        let mut sorted = self.parameters.to_vec();
        sorted.sort_unstable();
        if let Some(index) = sorted.last().filter(|&&index| index >= model.len()) {
            return refuse(format!(
                "a bucket names parameter {index}, and the model has {}",
                model.len()
            ));
        }
        let name = |index: usize| text::printable(model[index].name());
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return refuse(format!("a bucket names the parameter `{}` twice", name(pair[0])));
        }
        if let Some(&index) = sorted.iter().find(|&&index| model[index].dtype() != self.dtype) {
            return refuse(format!(
                "the parameter `{}` is {}, and its bucket is {}",
                name(index),
                model[index].dtype(),
                self.dtype
            ));
        }
        let needed: usize = sorted.iter().map(|&index| model[index].numel()).sum();
        if needed != self.len {
            return refuse(format!(
                "a bucket has {} elements, and its parameters have {needed}",
                self.len
            ));
        }
        match self.loss_scale {
            Some(scale) if !(scale.is_normal() && scale > 0.0) => {
                refuse(format!("the loss scale must be a positive number, and is {scale}"))
            }
            _ => Ok(()),
        }
    }

    /// A digest of its parameters, and the same in words. The bucket must be checked.
    pub(super) fn layout(&self, model: &[Parameter]) -> (u64, String) {
        let mut digest = Xxh3Default::new();
        for &index in self.parameters {
            digest.update(model[index].name().as_bytes());
            digest.update(&[0xff]);
        }
        let digest = digest.digest();
        let words = match *self.parameters {
            [] => "an empty bucket".into(),
            [only] => format!("a bucket of `{}`", model[only].name()),
            [first, .., last] => format!(
                "a bucket of {} parameters from `{}` to `{}` (layout {:04x})",
                self.parameters.len(),
                model[first].name(),
                model[last].name(),
                digest as u16
            ),
        };
        (digest, words)
    }
}

/// Cuts a model into runs of parameters of one dtype. Each run ends as soon as it has `bytes`.
pub fn bucket_ranges(parameters: &[Parameter], bytes: usize) -> Vec<Range<usize>> {
    let (mut ranges, mut start, mut filled) = (Vec::new(), 0, 0);
    for (index, parameter) in parameters.iter().enumerate() {
        filled += parameter.numel() * parameter.dtype().size();
        if filled >= bytes
            || parameters.get(index + 1).is_none_or(|next| next.dtype() != parameter.dtype())
        {
            ranges.push(start..index + 1);
            (start, filled) = (index + 1, 0);
        }
    }
    ranges
}
