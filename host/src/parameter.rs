use wildmatch::WildMatch;

use crate::{DType, Error, Result, text};

/// The levels that `torch.compile` and activation checkpointing add to `named_parameters()`.
const WRAPPERS: [&str; 2] = ["_orig_mod", "_checkpoint_wrapped_module"];

/// A model parameter whose gradient is averaged.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Parameter {
    name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    aliases: Vec<String>,
    shape: Vec<usize>,
    dtype: DType,
    strides: Vec<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<Shard>,
    /// How the shard is cut along other axes too, as an expert's may be.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_cuts: Vec<Shard>,
    /// Which part of a tensor-parallel layer it is, in words. Other jobs have the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub tensor_part: Option<String>,
}

/// Experts are cut by expert parallelism, tensor parallelism and FSDP.
pub const MOST_CUT_AXES: usize = 3;

/// Where a rank's part lies in a parameter that is cut along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Shard {
    /// That axis.
    pub axis: usize,
    /// The part's first index along it.
    pub start: usize,
    /// The whole parameter's size along it.
    pub whole_size: usize,
}

impl Parameter {
    /// A parameter in row-major order.
    pub fn new(name: impl Into<String>, shape: &[usize], dtype: DType) -> Self {
        Self {
            name: name.into(),
            aliases: Vec::new(),
            shape: shape.to_vec(),
            dtype,
            strides: row_major(shape),
            shard: None,
            other_cuts: Vec::new(),
            tensor_part: None,
        }
    }

    /// Gives it another memory order, such as channels-last. Strides count elements, and
    /// must leave no gaps.
    pub fn with_strides(self, strides: &[usize]) -> Self {
        Self { strides: strides.to_vec(), ..self }
    }

    /// Gives a tied parameter its other names. Exclusions, rules and checkpoints may use any of
    /// them, and hooks and reports have the first.
    pub fn with_aliases(self, aliases: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { aliases: aliases.into_iter().map(Into::into).collect(), ..self }
    }

    /// Its name in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its logical shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype of its gradient.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many elements it has.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    /// A test of whether any of a parameter's names fits the pattern, wrappers' levels aside.
    pub(crate) fn matcher(pattern: &str) -> impl Fn(&Self) -> bool + use<> {
        let pattern = WildMatch::new(&without_wrappers(pattern));
        move |parameter| parameter.names().any(|name| pattern.matches(&without_wrappers(name)))
    }

    /// Each call cuts another axis.
    #[doc(hidden)]
    pub fn with_shard(mut self, shard: Shard) -> Self {
        match self.shard {
            None => self.shard = Some(shard),
            Some(_) => self.other_cuts.push(shard),
        }
        self
    }

    pub(crate) fn cuts(&self) -> impl Iterator<Item = &Shard> {
        self.shard.iter().chain(&self.other_cuts)
    }

    pub(crate) fn shard(&self) -> Option<Shard> {
        self.shard
    }

    pub(crate) fn is_empty_shard(&self) -> bool {
        self.shard.is_some() && self.numel() == 0
    }

    /// Unlike a shard's own shape, it is the same on all ranks.
    pub(crate) fn whole_shape(&self) -> Vec<usize> {
        self.whole_sizes().collect()
    }

    pub(crate) fn whole_numel(&self) -> usize {
        self.whole_sizes().product()
    }

    fn whole_sizes(&self) -> impl Iterator<Item = usize> {
        self.shape.iter().enumerate().map(|(axis, &size)| {
            self.cuts().find(|cut| cut.axis == axis).map_or(size, |cut| cut.whole_size)
        })
    }

    /// Its strides, with 0 for axes whose stride has no effect.
    pub(crate) fn effective_strides(&self) -> Vec<usize> {
        let effective = |(&size, &stride)| if size > 1 && self.numel() > 0 { stride } else { 0 };
        self.shape.iter().zip(&self.strides).map(effective).collect()
    }

    /// Its axes, outermost in memory first. Axes of size 1 keep their place.
    pub(crate) fn memory_order(&self) -> Vec<usize> {
        let strides = self.effective_strides();
        let places: Vec<usize> = (0..strides.len()).filter(|&axis| strides[axis] > 0).collect();
        let mut sorted = places.clone();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        for (place, axis) in places.into_iter().zip(sorted) {
            order[place] = axis;
        }
        order
    }

    /// The shape that hooks see, in which the gradient is contiguous.
    pub(crate) fn memory_shape(&self) -> Vec<usize> {
        self.memory_order().into_iter().map(|axis| self.shape[axis]).collect()
    }

    /// Puts a tensor of its size from memory order into row-major order.
    pub(crate) fn to_logical(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.reorder(bytes, |logical, memory| (memory, logical))
    }

    /// The reverse of [`Self::to_logical`].
    pub(crate) fn to_memory(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.reorder(bytes, |logical, memory| (logical, memory))
    }

    fn reorder(&self, source: Vec<u8>, from_and_to: fn(usize, usize) -> (usize, usize)) -> Vec<u8> {
        if self.memory_order().is_sorted() {
            return source;
        }
        let (width, mut target) = (source.len() / self.numel(), vec![0; source.len()]);
        for logical in 0..self.numel() {
            let step =
                |(rest, offset), (&size, &stride)| (rest / size, offset + rest % size * stride);
            let (_, memory): (usize, usize) =
                self.shape.iter().zip(&self.strides).rev().fold((logical, 0), step);
            let (from, to) = from_and_to(logical, memory);
            target[to * width..][..width].copy_from_slice(&source[from * width..][..width]);
        }
        target
    }

    pub(crate) fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let refuse = |problem: String| {
            Err(Error::Usage(format!("parameter `{}` {problem}", text::printable(&self.name))))
        };
        if !self.dtype.is_float() {
            return refuse(format!("is {}; gradients must be f32, f16 or bf16", self.dtype));
        }
        if crate::plan::element_count(&self.whole_shape()).is_err() {
            return refuse(format!("has the shape {:?}, which is too large", self.shape));
        }
        if self.cuts().count() > MOST_CUT_AXES {
            return refuse(format!(
                "is split along over {MOST_CUT_AXES} axes; shard it along fewer"
            ));
        }
        let is_dense = self.strides.len() == self.shape.len() && {
            let expected = row_major(&self.memory_shape());
            let fits = |(axis, stride)| self.shape[axis] == 1 || self.strides[axis] == stride;
            self.numel() == 0 || self.memory_order().into_iter().zip(expected).all(fits)
        };
        if !is_dense {
            let Self { shape, strides, .. } = self;
            return refuse(format!(
                "has the strides {strides:?}, which don't tile its shape {shape:?}; make it contiguous"
            ));
        }
        Ok(())
    }
}

pub(crate) fn without_wrappers(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|level| !WRAPPERS.contains(level))).join(".")
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_see_axes_in_memory_order() {
        let weight = Parameter::new("w", &[8, 3, 5, 7], DType::F32).with_strides(&[105, 1, 21, 3]);
        assert_eq!(weight.check(), Ok(()));
        assert_eq!(weight.memory_shape(), [8, 5, 7, 3]);
        let pointwise = Parameter::new("w", &[8, 3, 1, 1], DType::F32).with_strides(&[3, 1, 3, 3]);
        assert_eq!(pointwise.memory_shape(), [8, 3, 1, 1]);
    }

    #[test]
    fn strides_with_gaps_are_refused() {
        for strides in [&[8, 2][..], &[0, 1], &[4]] {
            let error = Parameter::new("w", &[3, 4], DType::F32).with_strides(strides).check();
            assert!(error.unwrap_err().to_string().contains("make it contiguous"));
        }
    }
}
