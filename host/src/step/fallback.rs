//! Undoes the buckets that a hook has failed in, so that the host can average in its place.

use std::collections::{BTreeMap, BTreeSet};

use super::{Dispatcher, Script};
use crate::backend::{Arena, Backend, Memory};
use crate::job::pace::Pace;
use crate::job::state::{Owner, RESIDUAL, Slot, State};
use crate::{Error, Result};

/// Copies from before the buckets that have not been delivered.
#[derive(Default)]
pub struct Backups {
    arena: Arena,
    is_in_use: bool,
    /// With the metrics. It is needed only if another hook or a payout could go on after a failure.
    state: Option<(State, BTreeMap<String, f64>)>,
}

/// Memory that the arena owns.
struct Borrowed(usize);

impl Memory for Borrowed {
    fn address(&self) -> usize {
        self.0
    }
}

impl Backups {
    pub fn forget(&mut self) {
        (self.is_in_use, self.state) = (false, None);
    }

    /// # Safety
    ///
    /// The memory must be live, and no task may be using it.
    unsafe fn copy(
        &mut self,
        backend: &mut dyn Backend,
        from: usize,
        bytes: usize,
    ) -> Result<usize> {
        if !std::mem::replace(&mut self.is_in_use, true) {
            self.arena.reset(backend)?;
        }
        let copy = self.arena.allocate(backend, bytes)?;
        // SAFETY: the caller vouches for the source, and the copy is new and as large.
        unsafe { backend.copy(copy, from, bytes) }.map(|()| copy)
    }
}

impl Dispatcher {
    /// Copies a bucket that is about to be reduced in place, if that may have to be undone.
    pub(super) fn back_up(&mut self, index: usize) -> Result<()> {
        if !self.router.may_fall_back() {
            return Ok(());
        }
        let outlasts_failure = self.router.hooks.working().count() > 1 || self.may_pay_out();
        let (backend, backups) = (&mut *self.group.lane()?.backend, &mut self.backups);
        if index == 0 && outlasts_failure {
            let state = self.job.state.copy(|slot| {
                // SAFETY: the slot is the job's own, and no task has started.
                let copy = unsafe { backups.copy(backend, slot.address(), slot.spec.bytes()) }?;
                Ok(Box::new(Borrowed(copy)))
            })?;
            backups.state = Some((state, self.job.metrics.clone()));
        }
        let arrival = &mut self.arrivals[index];
        if let bytes @ 1.. = arrival.bucket.bytes() {
            // SAFETY: the bucket is live, and no task has it yet.
            arrival.backup = Some(unsafe { backups.copy(backend, arrival.bucket.address, bytes) }?);
        }
        Ok(())
    }

    /// `error` is one that all ranks have.
    pub(super) fn may_fall_back(&mut self, error: &Error) -> bool {
        matches!(error, Error::Hook(_) | Error::OutOfMemory(_))
            && self.router.may_fall_back()
            && !self.was_refused()
            && self.group.lanes.finish().is_ok()
    }

    /// Puts every undelivered bucket back as it came. Ranks hear of a failure at different
    /// buckets, so all start again from the first.
    pub(super) fn fall_back(&mut self, error: &Error) -> Result<()> {
        let sound = self.sound_residuals(error);
        self.group.restart();
        let culprits = self.pool_culprits()?;
        let of_ranks = self.group.control.share(Ok(sound))??.into_iter();
        let sound = of_ranks.reduce(|common, own| &common & &own).unwrap_or_default();
        let lane = self.group.lane()?;
        for arrival in &mut self.arrivals {
            if let Some(backup) = arrival.backup.take() {
                // SAFETY: both are live and of this size, and no batch is running.
                unsafe {
                    lane.backend.copy(arrival.bucket.address, backup, arrival.bucket.bytes())
                }?;
            }
        }
        lane.wait()?;
        let restored = self.restore_state();
        let restored = restored.and(self.router.fall_back(&mut self.job, &culprits, &sound, error));
        self.group.control(true).has_bad_index = false;
        (self.recorded, self.backups, self.group.script) =
            (0, Backups::default(), Script::default());
        self.job.pace = Pace::default();
        let position = self.position("a fallback");
        restored.map_err(|error| self.group.fail(&position, error))
    }

    /// The parameters whose residual on this rank is, once the state is restored, exactly what is
    /// owed from before the undelivered buckets.
    fn sound_residuals(&self, error: &Error) -> BTreeSet<usize> {
        let copy = self.backups.state.as_ref().map(|(state, _)| state);
        let begun = if self.group.has_run && copy.is_none() { self.recorded + 1 } else { 0 };
        let changed = self.arrivals.iter().take(begun).flat_map(|each| &*each.bucket.parameters);
        let changed = BTreeSet::from_iter(changed);
        let is_sound = |index: &usize| {
            let residual = copy.unwrap_or(&self.job.state).get(Owner::Parameter(*index), RESIDUAL);
            let route = self.router.hooks.route_of(&self.job, *index);
            let conserves = route.is_some_and(|route| route.guest.claims.conserves);
            residual.is_some_and(|slot| slot.is_inherited || conserves && !changed.contains(index))
        };
        // Plain averaging may need the memory that the residuals have.
        let has_room = !matches!(error, Error::OutOfMemory(_));
        (0..self.job.parameters.len()).filter(|index| has_room && is_sound(index)).collect()
    }

    fn restore_state(&mut self) -> Result<()> {
        let Some((state, metrics)) = self.backups.state.take() else { return Ok(()) };
        // The live state goes first, to make room.
        (self.job.state, self.job.metrics) = (State::default(), metrics);
        let lane = self.group.lane()?;
        self.job.state = state.copy(|slot| duplicate(slot, &mut *lane.backend))?;
        lane.wait()
    }

    /// The routes that any rank has seen fail.
    fn pool_culprits(&mut self) -> Result<BTreeSet<usize>> {
        let mut culprits = BTreeSet::from_iter(self.router.culprit.take());
        if self.router.hooks.working().count() > 1 {
            let in_node = self.node.as_mut().map(|node| &mut node.control);
            for control in [&mut self.group.control].into_iter().chain(in_node) {
                culprits = control.share(Ok(culprits))??.into_iter().flatten().collect();
            }
        }
        Ok(culprits)
    }
}

fn duplicate(slot: &Slot, backend: &mut dyn Backend) -> Result<Box<dyn Memory>> {
    let memory = backend.allocate(slot.spec.bytes())?;
    // SAFETY: both are live and of this size, and no batch is running.
    unsafe { backend.copy(memory.address(), slot.address(), slot.spec.bytes()) }?;
    Ok(memory)
}
