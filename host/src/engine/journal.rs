//! Undoes a step that has not been committed, so that a rank can go on in another group.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::{Arena, Backend};
use crate::guards::Guards;
use crate::job::norm_schedule::NormSchedule;
use crate::job::state::{Owner, Slot, SlotKey, State, Unowned};
use crate::job::steps::Steps;
use crate::runtime::Runtime;
use crate::{Bucket, Result};

/// What a reducer keeps a copy of the state for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Undo {
    /// A step that fails once its work has begun spoils the state.
    #[default]
    Nothing,
    /// The step under way.
    Step,
    /// All since the caller's last [`commit`](super::Reducer::commit).
    UntilCommit,
}

#[derive(Default)]
pub struct Journal {
    /// For the copies, so that a steady step allocates none.
    arena: Arena,
    open: Option<Entry>,
    /// The state holds part of a step that has failed.
    pub is_spoilt: bool,
}

/// The job as it was last committed.
struct Entry {
    steps: Steps,
    metrics: BTreeMap<String, f64>,
    schedule: NormSchedule,
    is_suspect: bool,
    /// See [`State::slot_changes`].
    slot_changes: u64,
    copy: Option<StateCopy>,
    /// Some bucket has a parameter that the copy lacks.
    is_incomplete: bool,
    has_run: bool,
}

/// The slots of some parameters, and all that belong to none. A streamed step thus copies only a
/// fragment's state.
#[derive(Default)]
struct StateCopy {
    parameters: BTreeSet<usize>,
    slots: Vec<(SlotKey, Slot)>,
    layouts: BTreeMap<usize, u64>,
}

impl StateCopy {
    fn covers(&self, (owner, _): &SlotKey) -> bool {
        !matches!(owner, Owner::Parameter(index) if !self.parameters.contains(index))
    }

    fn restore(self, state: &mut State, backend: &mut dyn Backend) -> Result<()> {
        state.drop_where(|key, _| self.covers(key));
        state.payouts.retain(|key, _| !self.covers(key));
        state.layouts = self.layouts;
        for (key, copy) in self.slots {
            let slot = copy.in_memory(backend.allocate(copy.spec.bytes())?);
            // SAFETY: the arena has not been reset since, and the slot is new.
            unsafe { copy_slot(&slot, &copy, backend) }?;
            state.insert(key, slot);
        }
        Ok(())
    }
}

impl Journal {
    /// Copies the state that these buckets may change. No task may be running.
    pub fn copy_for(&mut self, rt: &mut Runtime, guards: &Guards, all: &[Bucket]) -> Result<()> {
        let entry = self.open.get_or_insert_with(|| Entry::new(rt, guards));
        let Runtime { job, lanes, .. } = rt;
        let (Some(lane), state) = (lanes.idle().next(), &job.state) else { return Ok(()) };
        let is_first = entry.copy.is_none();
        if is_first {
            self.arena.reset(&*lane.backend)?;
        }
        let mut wanted: BTreeSet<usize> = match state.is_claimed_across_buckets {
            true => (0..job.parameters.len()).collect(),
            false => all.iter().flat_map(|bucket| bucket.parameters.iter().copied()).collect(),
        };
        wanted.retain(|index| entry.copy.iter().all(|copy| !copy.parameters.contains(index)));
        let is_wanted = |((owner, _), _): &(&SlotKey, &Slot)| match owner {
            Owner::Parameter(index) => wanted.contains(index),
            _ => is_first,
        };
        let mut slots = Vec::new();
        for (key, slot) in state.slots().chain(&state.payouts).filter(is_wanted) {
            let address = self.arena.allocate(&*lane.backend, slot.spec.bytes())?;
            let copy = slot.in_memory(Box::new(Unowned(address)));
            // SAFETY: the copy is new, and no task is running.
            unsafe { copy_slot(&copy, slot, &mut *lane.backend) }?;
            slots.push((key.clone(), copy));
        }
        let new = || StateCopy { layouts: state.layouts.clone(), ..StateCopy::default() };
        let copy = entry.copy.get_or_insert_with(new);
        copy.parameters.extend(wanted);
        copy.slots.extend(slots);
        Ok(())
    }

    /// Before a step takes the bucket.
    pub fn note_bucket(&mut self, rt: &Runtime, guards: &Guards, bucket: &Bucket) {
        let entry = self.open.get_or_insert_with(|| Entry::new(rt, guards));
        let has_all = |copy: &StateCopy| {
            bucket.parameters.iter().all(|index| copy.parameters.contains(index))
        };
        entry.is_incomplete |= !entry.copy.as_ref().is_some_and(has_all);
    }

    /// Ops may have changed the state.
    pub fn note_work(&mut self) {
        self.open.iter_mut().for_each(|entry| entry.has_run = true);
    }

    /// The job can no longer go back.
    pub fn close(&mut self) {
        self.open = None;
    }

    /// Goes back to the last commit. No task may be running.
    pub fn undo(&mut self, rt: &mut Runtime, guards: &mut Guards) {
        let Some(entry) = self.open.take() else { return };
        let Runtime { job, lanes, comm, .. } = rt;
        (job.steps, job.metrics, guards.norm_schedule) =
            (entry.steps, entry.metrics, entry.schedule);
        comm.set_suspects_state(entry.is_suspect);
        if !entry.has_run && entry.slot_changes == job.state.slot_changes() {
            return;
        }
        let (state, everything) = (&mut job.state, job.parameters.len());
        let suffices = |copy: &StateCopy| {
            !entry.is_incomplete
                && (copy.parameters.len() == everything || !state.is_claimed_across_buckets)
        };
        let usable = entry.copy.filter(suffices).zip(lanes.idle().next());
        let restored = usable.map(|(copy, lane)| copy.restore(state, &mut *lane.backend));
        self.is_spoilt |= restored != Some(Ok(()));
    }
}

impl Entry {
    fn new(Runtime { job, comm, .. }: &Runtime, guards: &Guards) -> Self {
        Self {
            steps: job.steps.clone(),
            metrics: job.metrics.clone(),
            schedule: guards.norm_schedule,
            is_suspect: comm.suspects_state(),
            slot_changes: job.state.slot_changes(),
            copy: None,
            is_incomplete: false,
            has_run: false,
        }
    }
}

/// # Safety
///
/// Both must be live and of one form, and no task may be running.
unsafe fn copy_slot(to: &Slot, from: &Slot, backend: &mut dyn Backend) -> Result<()> {
    match from.spec.bytes() {
        0 => Ok(()),
        // SAFETY: the caller vouches for both.
        bytes => unsafe { backend.copy(to.address(), from.address(), bytes) },
    }
}
