use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use xxhash_rust::xxh3::Xxh3Default;

use crate::backend::LossScale;
use crate::plan::{Buffer, Kind};
use crate::{DType, Error, Float, Parameter, Result, text};

/// Gradients that are reduced together, in place.
#[derive(Debug)]
pub struct Bucket<'a> {
    pub(crate) parameters: Cow<'a, [usize]>,
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) loss_scale: Option<LossScale>,
    /// False for main memory, whatever the reducer's device.
    pub(crate) is_on_device: bool,
    /// For each parameter, whether this rank computed a gradient for it.
    pub(crate) used: Option<Cow<'a, [bool]>>,
    /// The caller throws away the result of a parameter that no rank used.
    pub(crate) discards_unused: bool,
    /// Some rank may leave it out by mistake, so ranks must agree on every group.
    pub(crate) may_be_skipped: bool,
    /// This rank has run out of data, as under DDP's `join`, and discards the result.
    pub(crate) has_joined: bool,
    /// The later buckets don't wait with it.
    pub(crate) ends_group: bool,
    /// In a step, whether each parameter is of this rank's share, and any rank used it.
    pub(crate) active: Vec<bool>,
    /// In a step, its [`layout_digest`].
    pub(crate) layout: u64,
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
            parameters: parameters.into(),
            address,
            dtype,
            len,
            loss_scale: None,
            is_on_device: true,
            used: None,
            has_joined: false,
            discards_unused: false,
            may_be_skipped: false,
            ends_group: false,
            active: Vec::new(),
            layout: 0,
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
        Self { used: Some(used.into()), ..self }
    }

    /// Says whether the result of a parameter that no rank used may be anything, and whether a
    /// rank may leave out a bucket of such parameters.
    #[doc(hidden)]
    pub fn unused(self, discards_unused: bool, may_be_skipped: bool) -> Self {
        Self { discards_unused, may_be_skipped, ..self }
    }

    /// Says that this rank only takes part so that the others can go on.
    #[doc(hidden)]
    pub fn joined(self, has_joined: bool) -> Self {
        Self { has_joined, ..self }
    }

    /// The same bucket, which no longer shows that it borrows its gradients.
    ///
    /// # Safety
    ///
    /// They must be live, and used by nothing else, until they are reduced.
    #[doc(hidden)]
    pub unsafe fn into_owned(self) -> Bucket<'static> {
        Bucket {
            parameters: self.parameters.into_owned().into(),
            address: self.address,
            dtype: self.dtype,
            len: self.len,
            loss_scale: self.loss_scale,
            is_on_device: self.is_on_device,
            used: self.used.map(|used| used.into_owned().into()),
            discards_unused: self.discards_unused,
            may_be_skipped: self.may_be_skipped,
            has_joined: self.has_joined,
            ends_group: self.ends_group,
            active: self.active,
            layout: self.layout,
            borrow: PhantomData,
        }
    }

    /// False if it could have been filled to `bytes` in some order. The bucket must be checked.
    pub(crate) fn is_larger_than_any_that_ends_at(
        &self,
        model: &[Parameter],
        bytes: usize,
    ) -> bool {
        let largest = self.parameters.iter().map(|&index| model[index].whole_numel()).max();
        self.whole_bytes(model) - largest.unwrap_or(0) * self.dtype.size() >= bytes.max(1)
    }

    /// Runs of whole parameters that end once they have `bytes`. The bucket must be checked.
    pub(crate) fn cut(self, model: &[Parameter], bytes: usize) -> Vec<Self> {
        if self.parameters.is_empty() {
            return vec![self];
        }
        let mut address = self.address;
        let cut = |range: Range<usize>| {
            let parameters = self.parameters[range.clone()].to_vec();
            let len = parameters.iter().map(|&index| model[index].numel()).sum();
            let used = self.used.as_ref().map(|all| all[range].to_vec().into());
            let (parameters, active) = (parameters.into(), Vec::new());
            let piece = Self { parameters, address, len, used, active, ..self };
            address += piece.bytes();
            piece
        };
        runs(self.parameters.iter().map(|&index| &model[index]), bytes)
            .into_iter()
            .map(cut)
            .collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    pub(crate) fn scale(&self) -> LossScale {
        self.loss_scale.unwrap_or(LossScale::Value(1.0))
    }

    /// Those of `all`, which has an item for each parameter, whose parameters are active.
    pub(crate) fn only_active<T>(&self, all: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        all.zip(&self.active).filter_map(|(item, &is_active)| is_active.then_some(item))
    }

    pub(crate) fn active_parameters(&self) -> impl Iterator<Item = usize> {
        self.only_active(self.parameters.iter().copied())
    }

    /// With all shards of its parameters, so that every rank cuts alike. It must be checked.
    pub(crate) fn whole_bytes(&self, model: &[Parameter]) -> usize {
        self.parameters.iter().map(|&index| model[index].whole_numel() * self.dtype.size()).sum()
    }

    /// Sets its parameters' entries in a list of the whole model's.
    pub(crate) fn mark_used(&self, mask: &mut [bool]) {
        for (place, &index) in self.parameters.iter().enumerate() {
            mask[index] = self.used.as_ref().is_none_or(|used| used[place]);
        }
    }

    /// Each parameter's index and addresses, if the bucket is at `start`. It must be checked.
    pub(crate) fn spans(
        &self,
        model: &[Parameter],
        start: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.parameters.iter().scan(start, |next, &index| {
            let start = *next;
            *next += model[index].numel() * self.dtype.size();
            Some((index, start..*next))
        })
    }

    /// Each parameter's gradient, for the host's own ops. It must be checked.
    pub(crate) fn buffers(&self, model: &[Parameter]) -> impl Iterator<Item = Buffer> {
        self.spans(model, self.address).map(|(_, span)| {
            let buffer = Buffer::new(Kind::Scratch, self.dtype, span.len() / self.dtype.size());
            buffer.at(span.start).scaled(self.loss_scale.is_some())
        })
    }

    pub(crate) fn check(&self, model: &[Parameter]) -> Result<()> {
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
        if self.used.as_ref().is_some_and(|used| used.len() != self.parameters.len()) {
            return refuse("a bucket's `used` needs one entry for each of its parameters".into());
        }
        match self.loss_scale {
            // A scaler's goes on halving as long as steps overflow, and may reach 0.
            Some(LossScale::Value(scale)) if !(scale.is_finite() && scale >= 0.0) => {
                refuse(format!("the loss scale must be finite and not negative, and is {scale}"))
            }
            _ => Ok(()),
        }
    }
}

/// A digest of some parameters' names. Checkpoints hold it.
pub fn layout_digest(parameters: &[usize], model: &[Parameter]) -> u64 {
    let mut digest = Xxh3Default::new();
    for &index in parameters {
        digest.update(model[index].name().as_bytes());
        digest.update(&[0xff]);
    }
    digest.digest()
}

/// Cuts a model into runs of parameters of one dtype. Each run ends as soon as it has `bytes`.
pub fn bucket_ranges(parameters: &[Parameter], bytes: usize) -> Vec<Range<usize>> {
    runs(parameters.iter(), bytes)
}

fn runs<'a>(parameters: impl Iterator<Item = &'a Parameter>, bytes: usize) -> Vec<Range<usize>> {
    let (mut ranges, mut start, mut filled) = (Vec::new(), 0, 0);
    let mut parameters = parameters.enumerate().peekable();
    while let Some((index, parameter)) = parameters.next() {
        filled += parameter.whole_numel() * parameter.dtype().size();
        if filled >= bytes
            || parameters.peek().is_none_or(|(_, next)| next.dtype() != parameter.dtype())
        {
            ranges.push(start..index + 1);
            (start, filled) = (index + 1, 0);
        }
    }
    ranges
}
