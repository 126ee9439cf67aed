//! Keeps a step that the trainer doesn't apply from harming later ones, with no copy of the state.
//! Each slot's usual norm is known. After such a step, slots that have jumped are cleared.

use std::collections::BTreeSet;

use super::Dispatcher;
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::job::state::{Key, Owner, Role};
use crate::{Error, Level, Result, text};

impl Dispatcher {
    /// The trainer has thrown the last step's result away.
    pub fn discard_step(&mut self) -> Result<()> {
        self.check_idle()?;
        if self.job.steps.is_under_way {
            self.deliver(true)?;
        }
        self.group.control.suspects_state = true;
        self.settle_state()
    }

    /// Between steps and after a barrier, does what the next step would start with.
    pub fn settle_state(&mut self) -> Result<()> {
        let _mode = crate::float_mode::standard();
        if self.job.steps.is_under_way {
            return Ok(());
        }
        let position = self.position("a step to take back");
        let settled = self.clear_spikes(&position);
        self.group.restart();
        self.conclude(&position, settled).inspect(|()| self.report_lost_state())
    }

    /// Learns of non-finite steps. Unless it `waits`, only of those that the device has finished.
    pub fn note_faults(&mut self, waits: bool) {
        let (has_state, mut is_void, mut has_overflowed) = (!self.is_stateless, false, false);
        for lane in self.group.lanes.at_home() {
            let faults = lane.backend.take_faults(waits && has_state);
            is_void |= faults.is_void;
            self.group.control.has_lost_state |= faults.has_lost_state;
            has_overflowed |= faults.has_overflowed;
        }
        *self.suspicion() |= is_void && has_state;
        if has_overflowed && has_state {
            let message = format!(
                "the hook {} overflowed, which zeroed the state of that bucket on all ranks, the residual included; look for a huge gradient or a division by zero",
                self.router.hooks.name()
            );
            (self.job.logger)(Level::Warning, &message);
        }
    }

    /// Whether the last step was not applied, and the state has not been looked at since.
    pub fn suspects_state(&mut self) -> bool {
        self.group.control.suspects_state || *self.suspicion()
    }

    pub fn set_suspects_state(&mut self, suspects: bool) {
        self.group.control.suspects_state = false;
        *self.suspicion() = suspects;
    }

    /// A node's ranks take it up together, when they next meet.
    fn suspicion(&mut self) -> &mut bool {
        let alone = &mut self.group.control.suspects_state;
        self.node.as_mut().map_or(alone, |node| &mut node.has_void_step)
    }

    pub(super) fn note_faults_of_last_step(&mut self, is_scaled: bool) {
        // A trainer that skips a step has waited for it, unless a fused optimizer does so for its
        // scaler on the GPU. So only then, or to measure, is there a reason to wait here.
        self.note_faults(is_scaled || self.job.upkeep.is_measurement_due());
    }

    /// Comes before the step's first bucket. An error is one that all ranks have.
    pub(super) fn tend_state(&mut self, position: &Position, is_scaled: bool) -> Result<()> {
        self.note_faults_of_last_step(is_scaled);
        self.clear_spikes(position)?;
        if self.router.starts_to_compress(&self.job) {
            self.job.upkeep.restart();
        }
        if self.job.upkeep.is_measurement_due() && !self.group.control.suspects_state {
            let elapsed = self.job.upkeep.note_measurement();
            for (key, norm) in self.measure(position, |_| true)? {
                let Some(slot) = self.job.state.get_mut(&key) else { continue };
                slot.age = if slot.usual_norm > 0.0 { slot.age.saturating_add(elapsed) } else { 1 };
                // A linear hook's residuals fall back to their mean from time to time, and regrow.
                let is_linear = self.router.hooks.routes[slot.route].guest.claims.is_linear;
                let regrows = is_linear && slot.spec.role == Role::Residual;
                let floor = if regrows { slot.usual_norm } else { 0.0 };
                slot.usual_norm = if norm.is_finite() { norm.max(floor) } else { floor };
            }
        }
        Ok(())
    }

    /// The norms of some of the float slots. No task may be using them.
    pub(super) fn measure(
        &mut self,
        position: &Position,
        is_wanted: impl Fn(&Key) -> bool,
    ) -> Result<Vec<(Key, f64)>> {
        let slots = self
            .job
            .state
            .slots()
            .filter(|(key, slot)| slot.spec.dtype.is_float() && is_wanted(key));
        let (keys, buffers): (Vec<_>, Vec<_>) =
            slots.map(|(key, slot)| (key.clone(), slot.buffer())).unzip();
        // SAFETY: the slots are the job's own, and idle.
        let norms = self
            .group
            .begin()
            .and_then(|lane| unsafe { lane.norms(buffers.into_iter(), LossScale::Value(1.0)) });
        let norms = norms.map_err(|error| self.group.fail(position, error))?;
        Ok(keys.into_iter().zip(norms).collect())
    }

    pub(super) fn report_lost_state(&mut self) {
        let ranks = std::mem::take(&mut self.group.control.ranks_that_lost_state);
        if !ranks.is_empty() {
            let message = format!(
                "the hook {} overflowed after its last collective on {}, which zeroed the state of that bucket there, the residual included; look for a huge gradient or a division by zero",
                self.router.hooks.name(),
                text::ranks(&Vec::from_iter(ranks))
            );
            (self.job.logger)(Level::Warning, &message);
        }
    }

    fn clear_spikes(&mut self, position: &Position) -> Result<()> {
        if !self.group.control.suspects_state || !self.group.control(false).all_inspect(position)? {
            return Ok(());
        }
        // Ranks that have only heard of the step must not find it again later.
        self.note_faults(true);
        self.group.control.suspects_state = false;
        let upkeep = self.job.upkeep;
        self.job.upkeep.discard_step();
        let mut own = Vec::new();
        for (key, norm) in self.measure(position, |_| true)? {
            let Some(slot) = self.job.state.get(key.0, &key.1) else { continue };
            // A shared scalar is a hook's note to itself, which it may rewrite only now and then.
            let is_note = slot.spec.role == Role::Shared && slot.spec.len() == 1;
            let allowed = upkeep.allowed_growth(slot.age) * slot.usual_norm;
            if !is_note && (norm > allowed || norm.is_nan()) {
                own.push((key, slot.usual_norm > 0.0));
            }
        }
        let doomed: BTreeSet<(Key, bool)> = self.group.pool(position, own)?;

        // A slot that had been empty holds only the last few steps, and says nothing of a spike.
        let jumped = doomed.iter().filter(|(_, had_norm)| *had_norm).map(|((owner, _), _)| *owner);
        let mut owners: BTreeSet<Owner> = jumped.collect();
        // An owner's slots go together, as a spike may show in one and hide in another.
        let members = self
            .job
            .state
            .layouts
            .iter()
            .filter(|&(_, &layout)| owners.contains(&Owner::Layout(layout)));
        owners.extend(Vec::from_iter(members.map(|(&index, _)| Owner::Parameter(index))));
        let is_doomed =
            |key: &Key| owners.contains(&key.0) || doomed.contains(&(key.clone(), false));
        let slots = self
            .job
            .state
            .slots()
            .filter(|(key, slot)| slot.spec.dtype.is_float() && is_doomed(key));
        // SAFETY: the slots are the job's own, and idle.
        let cleared = self
            .group
            .begin()
            .and_then(|lane| unsafe { lane.clear(slots.map(|(_, slot)| slot.buffer())) });
        cleared.map_err(|error: Error| self.group.fail(position, error))?;
        if !owners.is_empty() {
            // What was cleared regrows as quickly as new state does.
            self.job.upkeep.restart();
        }
        self.report_spikes(&owners);
        Ok(())
    }

    fn report_spikes(&self, owners: &BTreeSet<Owner>) {
        let name = |owner: &Owner| match *owner {
            Owner::Parameter(index) => {
                self.job.parameters.get(index).map(|found| format!("`{}`", found.name()))
            }
            Owner::Model | Owner::Rule(_) => Some("the model".into()),
            Owner::Layout(_) => None,
        };
        let mut names = owners.iter().filter_map(name);
        let Some(first) = names.next() else { return };
        let others = match names.count() as u64 {
            0 => String::new(),
            count => format!(" and {}", text::count(count, "other")),
        };
        let message = format!(
            "step {} was not applied, but had left a spike in the hook's state, so the state of {first}{others} was cleared on all ranks, the residual included",
            self.job.step().saturating_sub(1)
        );
        (self.job.logger)(Level::Warning, &text::printable(&message));
    }
}
