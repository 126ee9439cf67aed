//! A finished plan. It holds no address and none of a hook's numbers: those are its bindings.

use super::{
    Binder, Bindings, Buffers, Collective, Op, Operands, Overwrite, Pass, Pattern, Recorded, Slot,
    flags,
};
use crate::DType;

/// One call to the transport. For all-reduce and broadcast, `send` is `receive`.
#[derive(Clone, Debug, Hash)]
#[doc(hidden)]
pub struct Message<Address = usize> {
    pub pattern: Pattern,
    pub dtype: DType,
    pub send: Address,
    pub send_bytes: usize,
    pub receive: Address,
    pub receive_bytes: usize,
    /// The parts of those two that carry the host's flags.
    pub control_bytes: [usize; 2],
}

/// A message as a plan has it.
pub type Exchange = Message<Slot>;

impl<Address: Copy> Message<Address> {
    pub(crate) fn map<T>(&self, mut convert: impl FnMut(Address) -> T) -> Message<T> {
        let &Self { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes } =
            self;
        let (send, receive) = (convert(send), convert(receive));
        Message { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes }
    }
}

#[derive(Debug, Hash)]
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

#[derive(Debug, Hash)]
pub struct Plan {
    pub ops: Vec<Op>,
    pub operands: Operands,
    pub stages: Vec<Stage>,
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

    /// What it was built from, to build it another way.
    pub fn into_recorded(mut self, bindings: Bindings) -> Recorded {
        self.ops.truncate(self.recorded);
        self.ops.iter_mut().for_each(|op| op.visit_mut(|view, _| bindings.restore(view)));
        Recorded { ops: self.ops, arguments: bindings.arguments }
    }

    /// The hook's collectives, in program order.
    pub fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.ops
            .iter()
            .filter_map(|op| if let Op::Collective(call) = op { Some(call) } else { None })
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        let stages = self.stages.iter();
        stages.filter_map(|stage| if let Stage::Exchange(sent) = stage { Some(sent) } else { None })
    }
}
