use std::marker::PhantomData;
use std::ops::Range;

use xxhash_rust::xxh3::Xxh3Default;

use crate::backend::LossScale;
use crate::{DType, Error, Float, Parameter, Result, text};

/// Gradients that are reduced together, in place.
#[derive(Debug)]
pub struct Bucket<'a> {
    pub(super) parameters: &'a [usize],
    pub(super) address: usize,
    pub(super) dtype: DType,
    pub(super) len: usize,
    pub(super) loss_scale: Option<LossScale>,
    /// False for main memory, whatever the reducer's device.
    pub(super) is_on_device: bool,
    /// For each parameter, whether this rank computed a gradient for it.
    pub(super) used: Option<&'a [bool]>,
    /// This rank has run out of data, and discards the result.
    pub(super) is_shadow: bool,
    /// The size at which the caller's usual buckets end.
    cap_bytes: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Bucket<'a> {
    /// `gradients` holds those of `parameters`, which are indices into the reducer's list, one
    /// after another. Each is in its parameter's memory order.
    pub fn new<T: Float>(parameters: &'a [usize], gradients: &'a mut [T]) -> Self {
        let (address, len) = (gradients.as_mut_ptr() as usize, gradients.len());
        // SAFETY: the slice is borrowed for as long as the bucket lives.
        let bucket = unsafe { Self::at(parameters, address, T::DTYPE, len) };
        Self { is_on_device: false, ..bucket }
    }

    /// Gradients that are already on the reducer's device.
    ///
    /// # Safety
    ///
    /// `address` must point to `len` elements there, that nothing else uses until they are reduced.
    #[doc(hidden)]
    pub unsafe fn at(parameters: &'a [usize], address: usize, dtype: DType, len: usize) -> Self {
        Self {
            parameters,
            address,
            dtype,
            len,
            loss_scale: None,
            is_on_device: true,
            used: None,
            is_shadow: false,
            cap_bytes: usize::MAX,
            borrow: PhantomData,
        }
    }

    /// Says that the gradients are multiplied by `scale`, which must be the same on all ranks.
    /// The hook sees them without it, and the result has it again.
    pub fn with_loss_scale(self, scale: f32) -> Self {
        Self { loss_scale: Some(LossScale::Value(scale)), ..self }
    }

    /// # Safety
    ///
    /// `address` must point to an f32 on the reducer's device, until the bucket is reduced.
    #[doc(hidden)]
    pub unsafe fn with_loss_scale_at(self, address: usize) -> Self {
        Self { loss_scale: Some(LossScale::At(address)), ..self }
    }

    /// Says for each parameter whether this rank computed a gradient for it, as all ranks then must.
    /// One that no rank used is left as it is, and its state waits for a later step.
    pub fn with_used(self, used: &'a [bool]) -> Self {
        Self { used: Some(used), ..self }
    }

    /// Says that this rank only takes part so that the others can go on.
    #[doc(hidden)]
    pub fn shadow(self, is_shadow: bool) -> Self {
        Self { is_shadow, ..self }
    }

    /// Says that the caller's usual buckets end once they have `bytes`, which must be the same on
    /// all ranks. [`Overlapped`](super::Overlapped) reduces a larger one in pieces of that size.
    #[doc(hidden)]
    pub fn with_cap(self, bytes: usize) -> Self {
        Self { cap_bytes: bytes, ..self }
    }

    /// Runs of whole parameters, each a bucket of its own, so that scratch memory follows the cap
    /// and not the model. A bucket that could have been filled to the cap in some order stays
    /// whole. So does a faulty one, to be refused.
    pub(super) fn pieces(self, model: &[Parameter]) -> Vec<Self> {
        let size = |&index: &usize| model.get(index).map_or(0, Parameter::numel);
        let largest = self.parameters.iter().map(size).max().unwrap_or(0);
        let rest = self.len.saturating_sub(largest).saturating_mul(self.dtype.size());
        if rest < self.cap_bytes.max(1) || self.check(model).is_err() {
            return vec![self];
        }
        let own: Vec<_> = self.parameters.iter().map(|&index| model[index].clone()).collect();
        let mut address = self.address;
        let cut = |range: Range<usize>| {
            let parameters = &self.parameters[range.clone()];
            let (len, used) = (parameters.iter().map(size).sum(), self.used.map(|all| &all[range]));
            let piece = Self { parameters, address, len, used, ..self };
            address += piece.bytes();
            piece
        };
        bucket_ranges(&own, self.cap_bytes).into_iter().map(cut).collect()
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Each parameter's index and address. The bucket must be checked.
    pub(super) fn places(&self, model: &[Parameter]) -> impl Iterator<Item = (usize, usize)> {
        self.parameters.iter().scan(self.address, |next, &index| {
            let address = *next;
            *next += model[index].numel() * self.dtype.size();
            Some((index, address))
        })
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
        if self.used.is_some_and(|used| used.len() != self.parameters.len()) {
            return refuse("a bucket's `used` needs one entry for each of its parameters".into());
        }
        match self.loss_scale {
            Some(LossScale::Value(scale)) if !(scale.is_normal() && scale > 0.0) => {
                refuse(format!("the loss scale must be a positive number, and is {scale}"))
            }
            _ => Ok(()),
        }
    }
}

/// A digest of some parameters' names, and the same in words.
pub fn layout(parameters: &[usize], model: &[Parameter]) -> (u64, String) {
    let mut digest = Xxh3Default::new();
    for &index in parameters {
        digest.update(model[index].name().as_bytes());
        digest.update(&[0xff]);
    }
    let digest = digest.digest();
    let words = match *parameters {
        [] => "an empty bucket".into(),
        [only] => format!("a bucket of `{}`", model[only].name()),
        [first, .., last] => format!(
            "a bucket of {} parameters from `{}` to `{}` (layout {:04x})",
            parameters.len(),
            model[first].name(),
            model[last].name(),
            digest as u16
        ),
    };
    (digest, words)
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
