//! Knows each slot's usual norm, and learns of steps that the trainer has not applied in full.

use super::Dispatcher;
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::job::state::{Key, Role};
use crate::{Error, Level, Result, text};

impl Dispatcher {
    /// The trainer has thrown the last step's result away.
    pub fn discard_step(&mut self) -> Result<()> {
        self.check_idle()?;
        if self.job.steps.is_under_way {
            self.deliver(true)?;
        }
        (self.group.control.suspects_state, self.job.upkeep.spike_halvings) = (true, 0);
        self.settle_state()
    }

    /// The trainer has multiplied the last step's result by `factor`. No other rank takes part.
    pub fn note_clipping(&mut self, factor: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&factor) {
            return Err(Error::Usage(format!(
                "the factor of clipping is what the gradients were multiplied by, from 0 to 1, and is {factor}"
            )));
        }
        if !self.is_stateless {
            *self.suspicion() |= factor == 0.0 || self.job.upkeep.note_clipping(factor);
        }
        Ok(())
    }

    /// Between steps and after a barrier, does what the next step would start with.
    pub fn settle_state(&mut self) -> Result<()> {
        let _mode = crate::float_mode::standard();
        if self.job.steps.is_under_way {
            return Ok(());
        }
        let position = self.position("a step to take back");
        let settled = self.remove_spikes(&position);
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
        self.remove_spikes(position)?;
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
}
