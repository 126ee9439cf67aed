//! A hook's state. It lives in the host, so it outlasts the guest and any bucket layout.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backend::Memory;
use crate::error::require;
use crate::limits::Limit;
use crate::plan::{Buffer, BufferId, Kind, Recorder, Shape, View, element_count};
use crate::{DType, Result, text};

pub const RESIDUAL: &str = "residual";
/// A residual that the host has taken, to add it to results. No hook can claim this name.
pub const PAYOUT: &str = "<payout>";
const LONGEST_NAME: usize = 128;
/// What a slot costs beyond its elements, so that the limit on bytes also bounds their number.
const OVERHEAD_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Owner {
    /// By its index in the model.
    Parameter(usize),
    Model,
    /// By the digest of its parameters.
    Layout(u64),
    /// The model as a rule's hook sees it, by the digest of its parameters.
    Rule(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Residual,
    PerRank,
    Shared,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlotSpec {
    pub role: Role,
    pub dtype: DType,
    pub shape: Shape,
}

pub struct Slot {
    pub spec: SlotSpec,
    /// It counts toward this route's limit, and goes when that falls back.
    pub route: usize,
    /// It comes from another hook or other options, and this hook has not claimed it yet.
    pub is_inherited: bool,
    /// It is an inherited residual that all ranks have made the same.
    pub is_mean: bool,
    /// The steps within which the host adds a payout to the results.
    pub shares_left: u64,
    /// The user has chosen those steps, for a payout or a residual that may become one.
    pub has_equal_shares: bool,
    /// As last measured after a step that was applied, or 0.
    pub usual_norm: f64,
    /// The steps in which it had grown by then, at least. A seldom used parameter's slot is young.
    pub age: u64,
    memory: Box<dyn Memory>,
    /// The last bucket to claim it, by serial number, and its buffer there.
    claim: Option<(u64, BufferId)>,
}

/// What takes some state over, compared with what has left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateReuse {
    Same,
    /// A hook of the same name, with other code, options or parameters.
    SameName,
    AnotherHook,
}

pub type SlotKey = (Owner, String);

/// An address whose memory is owned elsewhere, or is not there at all.
pub struct Unowned(pub usize);

impl Memory for Unowned {
    fn address(&self) -> usize {
        self.0
    }
}

impl SlotSpec {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    fn cost(&self) -> usize {
        self.bytes() + OVERHEAD_BYTES
    }
}

impl Slot {
    pub fn new(
        spec: SlotSpec,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Memory>>,
    ) -> Result<Self> {
        Ok(Self {
            memory: allocate(spec.bytes())?,
            spec,
            route: 0,
            is_inherited: false,
            is_mean: false,
            shares_left: 1,
            has_equal_shares: false,
            usual_norm: 0.0,
            age: 0,
            claim: None,
        })
    }

    /// The same slot in other memory.
    pub fn in_memory(&self, memory: Box<dyn Memory>) -> Self {
        Self { spec: self.spec.clone(), memory, claim: None, ..*self }
    }

    /// Takes all but the memory from a slot of the same form.
    pub fn become_like(&mut self, other: &Self) {
        let memory = std::mem::replace(&mut self.memory, Box::new(Unowned(0)));
        *self = other.in_memory(memory);
    }

    /// Whether it holds what this rank alone still owes.
    pub fn is_own_residual(&self) -> bool {
        self.spec.role == Role::Residual && !self.is_mean
    }

    pub fn address(&self) -> usize {
        self.memory.address()
    }

    pub fn buffer(&self) -> Buffer {
        let kind =
            if self.spec.role == Role::Shared { Kind::SharedState } else { Kind::PerRankState };
        Buffer::new(kind, self.spec.dtype, self.spec.len()).at(self.address())
    }
}

#[derive(Default)]
pub struct State {
    slots: BTreeMap<SlotKey, Slot>,
    /// They are no hook's, and outlast all. Each one's `usual_norm` is that of its results.
    pub payouts: BTreeMap<SlotKey, Slot>,
    /// By route.
    bytes: BTreeMap<usize, usize>,
    /// The layout that each parameter was last in.
    pub layouts: BTreeMap<usize, u64>,
    /// Counts the slots that are gone, whose addresses a kept recording may have.
    pub removals: u64,
    /// A hook has claimed a parameter's slot outside that parameter's bucket.
    pub is_claimed_across_buckets: bool,
    /// False spares a steady step from looking for inherited slots.
    pub may_hold_inherited: bool,
    /// The names of inherited slots that were dropped, and have not been reported.
    pub dropped: Vec<String>,
}

impl State {
    /// Returns the slot's view in the bucket numbered `serial`, and whether the slot is new.
    pub fn claim(
        &mut self,
        key: SlotKey,
        spec: SlotSpec,
        route: usize,
        serial: u64,
        recorder: &mut Recorder,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Memory>>,
    ) -> Result<(View, bool)> {
        element_count(&spec.shape)?;
        if let Some(slot) = self.slots.get_mut(&key) {
            let claimed = slot.claim.filter(|&(bucket, _)| bucket == serial);
            if slot.spec == spec {
                let id = claimed.map_or_else(|| recorder.attach(slot.buffer()), |(_, id)| id);
                (slot.claim, slot.is_inherited, slot.is_mean) = (Some((serial, id)), false, false);
                return Ok((View::contiguous(id, 0, &spec.shape), false));
            }
            require!(
                claimed.is_none(),
                "the slot `{}` was already claimed in this bucket, as {:?}",
                key.1,
                slot.spec
            );
            self.dropped.extend(slot.is_inherited.then(|| key.1.clone()));
            self.remove(&key);
        }

        require!(
            is_slot_name(&key.1),
            "a slot's name is 1 to {LONGEST_NAME} letters, digits, `_`, `-` or `.`, not `{}`",
            text::printable(&key.1)
        );
        let held = self.bytes.get(&route).unwrap_or(&0);
        recorder.meter.reach(Limit::StateBytes, (held + spec.cost()) as f64)?;
        recorder.meter.charge(Limit::Work, spec.len() as f64)?;
        let mut slot = Slot::new(spec, allocate)?;
        slot.route = route;
        let id = recorder.attach(slot.buffer());
        slot.claim = Some((serial, id));
        let view = View::contiguous(id, 0, &slot.spec.shape);
        self.insert(key, slot);
        Ok((view, true))
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.payouts.is_empty()
    }

    /// It grows whenever a slot comes or goes.
    pub fn slot_changes(&self) -> u64 {
        2 * self.removals + self.slots.len() as u64
    }

    /// Replaces each own residual by that of `other`, if it has one.
    pub fn take_residuals_from(&mut self, other: &mut Self) {
        for (key, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.is_own_residual()) {
            if let Some(own) = other.slots.get_mut(key).filter(|own| own.spec == slot.spec) {
                std::mem::swap(&mut slot.memory, &mut own.memory);
            }
        }
    }

    pub fn get(&self, owner: Owner, name: &str) -> Option<&Slot> {
        (if name == PAYOUT { &self.payouts } else { &self.slots }).get(&(owner, name.to_owned()))
    }

    pub fn get_mut(&mut self, key: &SlotKey) -> Option<&mut Slot> {
        self.slots.get_mut(key)
    }

    pub fn residual_mut(&mut self, parameter: usize) -> Option<&mut Slot> {
        self.get_mut(&(Owner::Parameter(parameter), RESIDUAL.into()))
    }

    /// Lets steady steps stop looking for inherited slots, once there are none.
    pub fn recount_inherited(&mut self) {
        self.may_hold_inherited = self.slots.values().any(|slot| slot.is_inherited);
    }

    pub fn slots(&self) -> impl Iterator<Item = (&SlotKey, &Slot)> {
        self.slots.iter()
    }

    pub fn insert(&mut self, key: SlotKey, slot: Slot) {
        if key.1 == PAYOUT {
            return drop(self.payouts.insert(key, slot));
        }
        self.remove(&key);
        *self.bytes.entry(slot.route).or_default() += slot.spec.cost();
        self.may_hold_inherited |= slot.is_inherited;
        self.slots.insert(key, slot);
    }

    pub fn remove(&mut self, key: &SlotKey) -> Option<Slot> {
        let slot = self.slots.remove(key)?;
        self.removals += 1;
        *self.bytes.entry(slot.route).or_default() -= slot.spec.cost();
        Some(slot)
    }

    /// Returns the names of the slots that it drops.
    pub fn drop_where(&mut self, drops: impl Fn(&SlotKey, &Slot) -> bool) -> Vec<String> {
        let keys: Vec<SlotKey> = self
            .slots()
            .filter(|(key, slot)| drops(key, slot))
            .map(|(key, _)| key.clone())
            .collect();
        keys.into_iter().filter_map(|key| self.remove(&key).map(|_| key.1)).collect()
    }

    /// Passes each owner's state on to a route. Only the residual means the same to a hook of
    /// another name.
    pub fn hand_over(&mut self, reuse_of: impl Fn(Owner) -> (usize, StateReuse)) {
        let dropped = self.drop_where(|&(owner, _), slot| {
            reuse_of(owner).1 == StateReuse::AnotherHook && slot.spec.role != Role::Residual
        });
        self.dropped.extend(dropped);
        self.bytes.clear();
        for (&(owner, _), slot) in &mut self.slots {
            let (route, reuse) = reuse_of(owner);
            (slot.route, slot.is_inherited) =
                (route, slot.is_inherited || reuse != StateReuse::Same);
            self.may_hold_inherited |= slot.is_inherited;
            *self.bytes.entry(route).or_default() += slot.spec.cost();
        }
    }

    /// The same state in other memory, which `duplicate` fills.
    pub fn copy(
        &self,
        mut duplicate: impl FnMut(&Slot) -> Result<Box<dyn Memory>>,
    ) -> Result<Self> {
        let mut copy =
            |(key, slot): (&SlotKey, &Slot)| Ok((key.clone(), slot.in_memory(duplicate(slot)?)));
        Ok(Self {
            slots: self.slots().map(&mut copy).collect::<Result<_>>()?,
            payouts: self.payouts.iter().map(copy).collect::<Result<_>>()?,
            bytes: self.bytes.clone(),
            layouts: self.layouts.clone(),
            dropped: self.dropped.clone(),
            ..*self
        })
    }

    /// Drops the state of layouts that these parameters have left.
    pub fn enter_layout(&mut self, layout: u64, parameters: &[usize]) {
        let left =
            parameters.iter().filter_map(|&parameter| self.layouts.insert(parameter, layout));
        let mut left: Vec<u64> = left.filter(|&old| old != layout).collect();
        left.dedup();
        for old in left {
            let range = (Owner::Layout(old), String::new())..(Owner::Layout(old), char::MAX.into());
            let keys: Vec<SlotKey> = self.slots.range(range).map(|(key, _)| key.clone()).collect();
            keys.iter().for_each(|key| drop(self.remove(key)));
        }
    }
}

pub fn is_slot_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain)
}
