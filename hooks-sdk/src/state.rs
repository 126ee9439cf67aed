use crate::host::tensors;
use crate::tensor::widen;
use crate::{DType, Tensor};

const RESIDUAL: u32 = 0;
const PER_RANK: u32 = 1;
const SHARED: u32 = 2;

/// The owner of state slots: a parameter, a bucket's layout or the whole model.
///
/// A slot lives in the host and lasts between steps. It starts as zeros, and again when its
/// dtype or shape changes. If the hook's arithmetic overflows, the host zeroes the float
/// slots that the bucket wrote, so a hook must be able to go on from zeros.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    code: u32,
    parameter: u32,
}

/// A state slot that a hook has claimed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Slot {
    /// Its contents.
    pub tensor: Tensor,
    /// Whether this claim created it.
    pub is_new: bool,
}

impl Slot {
    /// The slot's tensor, after `initialize` has run on it if it is new.
    pub fn or_init(self, initialize: impl FnOnce(Tensor)) -> Tensor {
        if self.is_new {
            initialize(self.tensor);
        }
        self.tensor
    }
}

impl Scope {
    /// The slots that belong to the whole model.
    pub const MODEL: Self = Self { code: 1, parameter: 0 };
    pub(crate) const LAYOUT: Self = Self { code: 2, parameter: 0 };

    pub(crate) fn parameter(parameter: u32) -> Self {
        Self { code: 0, parameter }
    }

    /// Claims a slot whose contents differ between ranks.
    pub fn per_rank(self, name: &str, dtype: DType, shape: &[usize]) -> Slot {
        self.claim(name, PER_RANK, dtype, shape)
    }

    /// Claims a slot that the hook keeps the same on all ranks.
    pub fn shared(self, name: &str, dtype: DType, shape: &[usize]) -> Slot {
        self.claim(name, SHARED, dtype, shape)
    }

    pub(crate) fn residual(self, shape: &[usize]) -> Tensor {
        self.claim("residual", RESIDUAL, DType::F32, shape).tensor
    }

    fn claim(self, name: &str, role: u32, dtype: DType, shape: &[usize]) -> Slot {
        let slot =
            tensors::state(self.code, self.parameter, name, role, dtype as u32, &widen(shape));
        Slot { tensor: Tensor(slot.tensor), is_new: slot.is_new }
    }
}
