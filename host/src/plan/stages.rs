//! A finished plan. It holds no address and none of a hook's numbers: those are its bindings.

use std::ops::Range;

use super::{
    AddressIndex, Binder, Bindings, Buffers, Collective, Op, Operands, Overwrite, Pass, flags,
};
use crate::message::Message;

/// A message as a plan has it.
pub type Exchange = Message<AddressIndex>;

#[derive(Clone, Debug, Hash)]
pub enum Stage {
    /// Its ops see the flags that earlier stages have raised.
    Compute(Vec<Pass>),
    Exchange(Exchange),
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Packing {
    pub world_size: usize,
    /// Whether these are the bucket's last ops, whose last message carries the flags.
    pub is_final: bool,
    /// A message per collective. This depends on nothing but the order of the calls, so it
    /// works when ranks do different local work between the same collectives.
    pub one_by_one: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct Plan {
    pub ops: Vec<Op>,
    pub operands: Operands,
    pub stages: Vec<Stage>,
    /// The positions of the stages that are exchanges.
    pub(super) exchange_stages: Vec<usize>,
    /// These follow the last stage.
    pub overwrites: Vec<Overwrite>,
    pub packing: Packing,
    /// How many of the ops were recorded. The rest move data in and out of messages.
    pub(super) recorded: usize,
    /// Equal on two ranks if their messages have the same contents in the same places.
    pub digest: u64,
}

impl Plan {
    /// Replaces the buffers in its ops, which all have their memory now, by operands.
    pub(super) fn bind(&mut self, buffers: &Buffers, binder: &mut Binder) {
        for stage in &self.stages {
            let Stage::Compute(passes) = stage else { continue };
            for pass in passes {
                binder.begin_pass();
                for &index in &pass.ops {
                    self.ops[index].visit_mut(|view, _| binder.bind(view, buffers));
                }
            }
        }
        for op in self.ops.iter_mut().filter(|op| matches!(op, Op::Collective(_))) {
            binder.begin_pass();
            op.visit_mut(|view, _| binder.bind(view, buffers));
        }
        if self.packing.is_final {
            self.overwrites = flags::overwrites(buffers, binder);
        }
        self.operands = std::mem::take(&mut binder.operands);
    }

    /// The ops that it was built from, to build it another way.
    pub fn recorded_ops(&self, bindings: &Bindings) -> Vec<Op> {
        let mut ops = self.ops[..self.recorded].to_vec();
        ops.iter_mut().for_each(|op| op.visit_mut(|view, _| bindings.restore(view)));
        ops
    }

    /// The hook's collectives, in program order.
    pub fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.ops
            .iter()
            .filter_map(|op| if let Op::Collective(call) = op { Some(call) } else { None })
    }

    pub fn exchange_count(&self) -> usize {
        self.exchange_stages.len()
    }

    /// The one that follows the segment with this number.
    pub fn exchange(&self, segment: usize) -> Option<&Exchange> {
        match &self.stages[*self.exchange_stages.get(segment)?] {
            Stage::Exchange(exchange) => Some(exchange),
            Stage::Compute(_) => None,
        }
    }

    /// The stages between two exchanges. There is one more segment than there are exchanges.
    pub fn segment(&self, segment: usize) -> Range<usize> {
        let start = segment.checked_sub(1).map_or(0, |before| self.exchange_stages[before] + 1);
        start..self.exchange_stages.get(segment).map_or(self.stages.len(), |&end| end)
    }
}
