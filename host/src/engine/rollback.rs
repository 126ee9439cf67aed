//! Undoes steps exactly, for a front end that can tell which results may be thrown away.

use std::collections::{BTreeMap, BTreeSet};

use super::Reducer;
use crate::guards::faults;
use crate::job::norm_schedule::NormSchedule;
use crate::job::state::{Owner, Slot, SlotKey, Unowned};
use crate::runtime::Runtime;
use crate::{Error, Result, text};

/// A job between two steps. It is in main memory, since a GPU has none to spare during backward.
pub struct Savepoint {
    slots: BTreeMap<SlotKey, (Slot, Vec<u8>)>,
    layouts: BTreeMap<usize, u64>,
    metrics: BTreeMap<String, f64>,
    step: u64,
    schedule: NormSchedule,
    is_suspect: bool,
    working_hooks: usize,
}

impl Reducer {
    /// A copy of this rank's state, between steps.
    #[doc(hidden)]
    pub fn savepoint(&mut self) -> Result<Savepoint> {
        self.wait_until_idle()?;
        let Runtime { job, router, lanes, comm } = &mut self.rt;
        let backend = &mut lanes.lane_or_abort(comm)?.backend;
        let copy = |(key, slot): (&SlotKey, &Slot)| {
            let mut bytes = zeros(slot.spec.bytes())?;
            // SAFETY: the slot has this size, and no task is running.
            unsafe { backend.copy_out(slot.address(), &mut bytes) }?;
            Ok((key.clone(), (slot.in_memory(Box::new(Unowned(0))), bytes)))
        };
        Ok(Savepoint {
            slots: job.state.slots().chain(&job.state.payouts).map(copy).collect::<Result<_>>()?,
            layouts: job.state.layouts.clone(),
            metrics: job.metrics.clone(),
            step: job.steps.next(),
            schedule: self.guards.norm_schedule,
            is_suspect: comm.suspects_state(),
            working_hooks: router.hooks.working().count(),
        })
    }

    /// Undoes the steps since. It waits for no other rank, and all must do it before their next step.
    /// No swap or load may have come between.
    ///
    /// With `only`, just those parameters' slots go back. Slots stay where they are if they can,
    /// and so do the recordings that have their addresses.
    #[doc(hidden)]
    pub fn roll_back(&mut self, to: &Savepoint, only: Option<&[usize]>) -> Result<()> {
        self.wait_until_idle()?;
        let Runtime { job, router, lanes, comm } = &mut self.rt;
        if router.hooks.working().count() != to.working_hooks {
            // A hook has fallen back since, and its residual is being paid out.
            return Ok(());
        }
        let owners = only.map(|all| BTreeSet::from_iter(all.iter().copied().map(Owner::Parameter)));
        let goes_back =
            |key: &SlotKey| owners.as_ref().is_none_or(|owners| owners.contains(&key.0));
        let (state, backend) = (&mut job.state, &mut lanes.lane_or_abort(comm)?.backend);
        let had = |key: &SlotKey, slot: &Slot| {
            to.slots.get(key).is_some_and(|old| old.0.spec == slot.spec)
        };
        state.drop_where(|key, slot| goes_back(key) && !had(key, slot));
        // They are in no recording, so they can all be made anew.
        state.payouts.retain(|key, _| !goes_back(key));
        let restored = to.slots.iter().filter(|(key, _)| goes_back(key)).try_for_each(|entry| {
            let (key, (old, bytes)) = entry;
            match state.get_mut(key) {
                Some(slot) => slot.become_like(old),
                None => state.insert(key.clone(), old.in_memory(backend.allocate(bytes.len())?)),
            }
            state.may_hold_inherited |= old.is_inherited;
            // SAFETY: the slot has this size, and no task is running.
            let fill = |slot: &Slot| unsafe { backend.copy_in(slot.address(), bytes) };
            state.get(key.0, &key.1).map_or(Ok(()), fill)
        });
        comm.or_abort(restored)?;
        if only.is_none() {
            job.state.layouts.clone_from(&to.layouts);
            job.metrics.clone_from(&to.metrics);
            job.steps.restart_at(to.step);
            self.guards.norm_schedule = to.schedule;
            comm.set_suspects_state(to.is_suspect);
        }
        Ok(())
    }

    fn wait_until_idle(&mut self) -> Result<()> {
        self.check_idle()?;
        self.wait_for_device()?;
        faults::collect(&mut self.rt, true);
        Ok(())
    }
}

fn zeros(size: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(size).map_err(|()| {
        Error::OutOfMemory(format!(
            "main memory has no room for {} more, to copy the hook's state before a backward pass that may be thrown away; run such a pass without gradient sync",
            text::bytes(size as f64)
        ))
    })
}
