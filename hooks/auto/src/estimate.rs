//! Estimates how soon each rung would reach a loss: the steps that it needs, times a step's time.

use gradhook_sdk::{Optimizer, StepTimings, Timings};

use crate::ladder::{LADDER, LOCAL_STEPS, is_low_rank};

/// A milder rung is preferred unless a harsher one is this much sooner.
const WORTH_A_HARSHER_RUNG: f64 = 1.04;
/// Until a step has been timed, it is taken to be at least this long, in seconds and in copies of
/// the gradient. Too long a guess only starts on a milder rung, whose exchange is then that short.
const FIRST_GUESS: (f64, f64) = (0.25, 300.0);
/// Local steps are advised if they are this much sooner, and save this many seconds in a step.
const WORTH_LOCAL_STEPS: (f64, f64) = (1.1, 0.005);

pub struct Estimate {
    timings: Timings,
    optimizer: Option<Optimizer>,
    /// The part of a step that no rung changes.
    fixed_seconds: f64,
    /// What no rung shrinks, such as vectors and excluded parameters.
    fixed_bytes: f64,
    /// The current rung's work that runs beside backward, and the share of its work that doesn't.
    hidden_seconds: f64,
    exposed_share: f64,
}

impl Estimate {
    /// The timed steps, if there are any, ran on the rung `current`.
    pub fn new(timings: Timings, optimizer: Option<Optimizer>, current: usize) -> Self {
        let mut estimate = Self {
            timings,
            optimizer,
            fixed_seconds: FIRST_GUESS.0.max(FIRST_GUESS.1 * timings.copy_seconds),
            fixed_bytes: 0.0,
            hidden_seconds: 0.0,
            exposed_share: 1.0,
        };
        if let Some(StepTimings { step_seconds, wait_seconds, link_bytes, .. }) = timings.steps {
            estimate.fixed_bytes = (link_bytes - estimate.bytes(current)).max(0.0);
            // Waiting that the link and the arithmetic don't explain is for slower ranks.
            let work = estimate.work_seconds(current).max(f64::MIN_POSITIVE);
            let exposed = wait_seconds.min(work).min(step_seconds).max(0.0);
            estimate.fixed_seconds = step_seconds - exposed;
            (estimate.hidden_seconds, estimate.exposed_share) = (work - exposed, exposed / work);
        }
        estimate
    }

    /// The mildest rung that is about as soon as any.
    pub fn choice(&self) -> usize {
        let enough = WORTH_A_HARSHER_RUNG * self.soonest();
        (0..LADDER.len()).find(|&rung| self.time_to_loss(rung) <= enough).unwrap_or(0)
    }

    /// How many times later than the soonest rung this one reaches a loss.
    pub fn lateness(&self, rung: usize) -> f64 {
        self.time_to_loss(rung) / self.soonest()
    }

    pub fn step_seconds(&self, rung: usize) -> f64 {
        self.fixed_seconds + self.wait_seconds(rung)
    }

    /// How many times sooner than any rung local steps would be, if that is worth a word.
    pub fn gain_of_local_steps(&self) -> Option<f64> {
        let local = self.fixed_seconds * LOCAL_STEPS.under(self.optimizer);
        let (gain, saved) = (self.soonest() / local, self.soonest() - local);
        let is_worth_it = gain > WORTH_LOCAL_STEPS.0 && saved > WORTH_LOCAL_STEPS.1;
        (is_worth_it && !self.takes_local_steps()).then_some(gain)
    }

    fn takes_local_steps(&self) -> bool {
        self.optimizer == Some(Optimizer::Outer)
    }

    fn soonest(&self) -> f64 {
        (0..LADDER.len()).map(|rung| self.time_to_loss(rung)).fold(f64::INFINITY, f64::min)
    }

    /// For each step that the exact mean would need.
    fn time_to_loss(&self, rung: usize) -> f64 {
        // A residual would delay a part of the change by whole rounds, which outer momentum forbids.
        if self.takes_local_steps() && is_low_rank(rung) {
            return f64::INFINITY;
        }
        LADDER[rung].steps.under(self.optimizer) * self.step_seconds(rung)
    }

    /// More work is taken to hide no better, and less work to hide no larger a share. Both favour
    /// the current rung, so what is measured after a change doesn't undo it.
    fn wait_seconds(&self, rung: usize) -> f64 {
        let work = self.work_seconds(rung);
        (work - self.hidden_seconds).max(work * self.exposed_share)
    }

    fn work_seconds(&self, rung: usize) -> f64 {
        let Timings { link_rate, link_latency, copy_seconds, .. } = self.timings;
        let sending = self.bytes(rung) / link_rate.max(1.0);
        sending + LADDER[rung].exchanges * link_latency + LADDER[rung].copies * copy_seconds
    }

    fn bytes(&self, rung: usize) -> f64 {
        let share = (LADDER[rung].bits / (8.0 * self.timings.element_bytes)).min(1.0);
        self.fixed_bytes + share * self.timings.dense_link_bytes
    }
}
