//! Separates what a plan does from what may change while the work stays the same.

use std::ops::Index;

use smallvec::SmallVec;

use super::flags::Watch;
use super::{BufferId, Buffers, Placement, View};
use crate::DType;

/// The widest load or store of any backend, in bytes.
pub const VECTOR_BYTES: usize = 16;

/// The numbers that a hook gave, which its ops refer to by position.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    /// Constants, uploads and the parameters of distributions.
    pub numbers: Vec<f64>,
    pub random_streams: Vec<u64>,
}

/// A position among the addresses of a plan's bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddressIndex(pub usize);

/// What a plan knows of the memory behind a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// For the address of the view's first element. Views in one pass that start at the same
    /// address have the same slot.
    pub slot: AddressIndex,
    /// A power of two that divides that address, up to [`VECTOR_BYTES`].
    pub alignment: u8,
    pub dtype: DType,
    /// Memory holds the values times the loss scale, which loads and stores undo and redo.
    pub scaled: bool,
    pub watch: Watch,
    /// Its number among the pass's scratch tensors that have no memory. The pass makes and uses
    /// each of their elements in turn, and a backend keeps them where it likes.
    pub transient: Option<u8>,
}

/// A plan's views all have the offset 0, and name one of these in place of a buffer.
#[derive(Clone, Debug, Default, Hash)]
pub struct Operands(Vec<Operand>);

impl Index<&View> for Operands {
    type Output = Operand;

    fn index(&self, view: &View) -> &Operand {
        &self.0[view.buffer.0]
    }
}

/// All that an executable needs to run. Those of any plan with the same hash will do.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    pub addresses: Vec<usize>,
    pub arguments: Arguments,
    /// The address of the bucket's status words.
    pub control: usize,
    /// Each operand's buffer and offset.
    origins: Vec<(BufferId, usize)>,
}

impl Arguments {
    pub fn has_numbers_of(&self, other: &Self) -> bool {
        let bits = bytemuck::cast_slice::<f64, u64>;
        bits(&self.numbers) == bits(&other.numbers)
    }
}

impl Bindings {
    pub fn address(&self, slot: AddressIndex) -> usize {
        self.addresses[slot.0]
    }

    /// The same with real addresses.
    pub fn placed(&self, placement: &Placement, arguments: Arguments) -> Self {
        let addresses = self.addresses.iter().map(|&address| placement.resolve(address)).collect();
        Self { addresses, arguments, control: placement.control, origins: Vec::new() }
    }

    /// Points a plan's view at its buffer again.
    pub(super) fn restore(&self, view: &mut View) {
        (view.buffer, view.offset) = self.origins[view.buffer.0];
    }
}

/// Turns views of buffers into views of operands.
#[derive(Default)]
pub struct Binder {
    pub operands: Operands,
    pub bindings: Bindings,
    /// The operands of the current pass.
    recent: SmallVec<[usize; 8]>,
}

impl Binder {
    pub(super) fn with_capacity(operands: usize) -> Self {
        let mut binder = Self::default();
        binder.operands.0.reserve(operands);
        binder.bindings.origins.reserve(operands);
        binder.bindings.addresses.reserve(operands);
        binder
    }

    pub fn begin_pass(&mut self) {
        self.recent.clear();
    }

    pub(super) fn slot(&mut self, address: usize) -> AddressIndex {
        self.bindings.addresses.push(address);
        AddressIndex(self.bindings.addresses.len() - 1)
    }

    pub fn bind(&mut self, view: &mut View, buffers: &Buffers) {
        let origin = (view.buffer, view.offset);
        let known = self.recent.iter().copied().find(|&at| self.bindings.origins[at] == origin);
        let index = known.unwrap_or_else(|| {
            // Only a view with no elements or a transient one can lack memory.
            let (buffer, address) = (&buffers[view.buffer], buffers.address(view).unwrap_or(0));
            let mut slots = self.recent.iter().map(|&at| self.operands.0[at].slot);
            let shared = slots.find(|&slot| self.bindings.address(slot) == address);
            let slot = shared.unwrap_or_else(|| self.slot(address));
            self.recent.push(self.operands.0.len());
            self.bindings.origins.push(origin);
            self.operands.0.push(Operand {
                slot,
                alignment: alignment(address) as u8,
                dtype: buffer.dtype,
                scaled: buffer.scaled,
                watch: Watch::over(buffer),
                transient: buffer.transient,
            });
            self.operands.0.len() - 1
        });
        (view.buffer, view.offset) = (BufferId(index), 0);
    }
}

/// The largest power of two that divides `bytes`, up to [`VECTOR_BYTES`].
pub(super) fn alignment(bytes: usize) -> usize {
    1 << (bytes | VECTOR_BYTES).trailing_zeros()
}
