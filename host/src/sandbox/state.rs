//! A hook's state. It lives in the host, so it outlasts the guest and any bucket layout.

use std::collections::BTreeMap;

use crate::backend::{Backend, Memory};
use crate::error::require;
use crate::limits::Limit;
use crate::plan::{Buffer, BufferId, Kind, Recorder, Shape, View, element_count};
use crate::{DType, Result, text};

const LONGEST_NAME: usize = 128;
/// What a slot costs beyond its elements, so that the limit on bytes also bounds their number.
const OVERHEAD_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// By its index in the model.
    Parameter(usize),
    Model,
    /// By the digest of its parameters.
    Layout(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Residual,
    PerRank,
    Shared,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub role: Role,
    pub dtype: DType,
    pub shape: Shape,
}

pub struct Slot {
    pub form: Form,
    memory: Box<dyn Memory>,
    /// The last bucket to claim it, by serial number, and its buffer there.
    claim: Option<(u64, BufferId)>,
}

impl Form {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn cost(&self) -> usize {
        self.len() * self.dtype.size() + OVERHEAD_BYTES
    }
}

impl Slot {
    pub fn buffer(&self) -> Buffer {
        let kind =
            if self.form.role == Role::Shared { Kind::SharedState } else { Kind::PerRankState };
        Buffer::new(kind, self.form.dtype, self.form.len()).at(self.memory.address())
    }
}

#[derive(Default)]
pub struct State {
    slots: BTreeMap<(Owner, String), Slot>,
    bytes: usize,
    /// The layout that each parameter was last in.
    layouts: BTreeMap<usize, u64>,
}

impl State {
    /// Returns the slot's view in the bucket numbered `serial`, and whether the slot is new.
    pub fn claim(
        &mut self,
        key: (Owner, String),
        form: Form,
        serial: u64,
        recorder: &mut Recorder,
        backend: &dyn Backend,
    ) -> Result<(View, bool)> {
        element_count(&form.shape)?;
        if let Some(slot) = self.slots.get_mut(&key) {
            let claimed = slot.claim.filter(|&(bucket, _)| bucket == serial);
            if slot.form == form {
                let id = claimed.map_or_else(|| recorder.attach(slot.buffer()), |(_, id)| id);
                slot.claim = Some((serial, id));
                return Ok((View::contiguous(id, 0, &form.shape), false));
            }
            require!(
                claimed.is_none(),
                "the slot `{}` was already claimed in this bucket, as {:?}",
                key.1,
                slot.form
            );
            self.bytes -= slot.form.cost();
            self.slots.remove(&key);
        }

        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        require!(
            (1..=LONGEST_NAME).contains(&key.1.len()) && key.1.chars().all(is_plain),
            "a slot's name is 1 to {LONGEST_NAME} letters, digits, `_`, `-` or `.`, not `{}`",
            text::printable(&key.1)
        );
        recorder.meter.reach(Limit::StateBytes, (self.bytes + form.cost()) as f64)?;
        recorder.meter.charge(Limit::Work, form.len() as f64)?;
        let mut slot =
            Slot { memory: backend.allocate(form.len() * form.dtype.size())?, form, claim: None };
        let id = recorder.attach(slot.buffer());
        slot.claim = Some((serial, id));
        let view = View::contiguous(id, 0, &slot.form.shape);
        self.bytes += slot.form.cost();
        self.slots.insert(key, slot);
        Ok((view, true))
    }

    pub fn get(&self, owner: Owner, name: &str) -> Option<&Slot> {
        self.slots.get(&(owner, name.to_owned()))
    }

    /// Drops the state of layouts that these parameters have left.
    pub fn enter_layout(&mut self, layout: u64, parameters: &[usize]) {
        let left =
            parameters.iter().filter_map(|&parameter| self.layouts.insert(parameter, layout));
        let mut left: Vec<u64> = left.filter(|&old| old != layout).collect();
        left.dedup();
        for old in left {
            let range = (Owner::Layout(old), String::new())..(Owner::Layout(old), char::MAX.into());
            self.bytes -= self
                .slots
                .extract_if(range, |_, _| true)
                .map(|(_, slot)| slot.form.cost())
                .sum::<usize>();
        }
    }
}
