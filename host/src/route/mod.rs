//! Gives each parameter to its hook. The host averages those that have none, or whose hook has failed.

mod bursts;
mod dry_run;
mod handover;
mod hooks;
mod load;
mod planner;
mod record;
mod replay;

use std::collections::BTreeSet;

pub use bursts::{changing_hooks, sending_more, warming_up};
pub use dry_run::dry_run;
pub use handover::needing_mean_residual;
pub use hooks::{Hooks, Route};
pub use load::{load_hooks, reload_hooks};
pub use planner::Planner;

use crate::checkpoint::Identity;
use crate::executor::{StepSignature, Task};
use crate::job::Job;
use crate::plan::{Attribution, Recorder};
use crate::sandbox::{Host, Recording};
use crate::{Bucket, Error, Level, OnFailure, Result};
use replay::{Conditions, ReplayKey, Replays};

pub struct Router {
    pub hooks: Hooks,
    /// The route whose hook has failed on this rank, if that is known.
    pub culprit: Option<usize>,
    /// The last step's, or an empty one if its recordings are gone.
    pub last_signature: StepSignature,
    /// For each route, the digest of its parameters in this bucket.
    layouts: Vec<u64>,
    progress: Progress,
    replays: Replays,
}

#[derive(Default)]
struct Progress {
    /// Some state is from another hook or other options, and this hook has not had its first step.
    is_taking_over: bool,
    /// This is the first step after a load or a swap.
    has_restarted: bool,
    has_begun: bool,
    /// The hook has missed this step's first buckets.
    has_joined_late: bool,
    /// Each hook is owed a call to `begin_step`.
    begins_step: bool,
    /// That call has said that this step is unlike the others.
    is_step_unusual: bool,
    /// The trainer has changed a value that it may read, and may well do so in every step.
    has_new_values: bool,
    /// The epoch and the count of changed values, when the step began.
    first_inputs: (u64, u64),
}

impl Router {
    pub fn new(hooks: Hooks) -> Self {
        let (culprit, last_signature, layouts, progress, replays) = Default::default();
        Self { hooks, culprit, last_signature, layouts, progress, replays }
    }

    /// Starts afresh on state that `earlier` has left in the job. Returns whether the hooks differ.
    pub fn take_over(&mut self, job: &mut Job, earlier: &Identity) -> bool {
        (self.progress.has_restarted, self.last_signature) = (true, StepSignature::default());
        self.replays.clear();
        self.hooks.routes.iter_mut().for_each(|route| route.has_fallen_back = false);
        job.recent = Default::default();
        handover::report_dropped(job);
        let differ = handover::begin(job, earlier, &self.hooks.identity);
        self.progress.is_taking_over = differ || job.state.may_hold_inherited;
        differ
    }

    /// After a load. A hook may remember in its own memory what it has read from the old state.
    pub fn restart_hooks(&mut self, job: &mut Job) -> Result<()> {
        if self.progress.has_begun { self.hooks.restart(job) } else { Ok(()) }
    }

    pub fn begin_step(&mut self, job: &Job) {
        if !std::mem::replace(&mut self.progress.has_begun, true) {
            self.hooks.warn_of_warm_ups(job);
        }
        (self.progress.begins_step, self.progress.has_new_values) = (true, false);
        self.replays.begin_step();
    }

    /// After a load or a swap, which may have come in the middle of a streamed step.
    pub fn continue_step(&mut self, job: &Job) {
        self.progress.has_joined_late = job.steps.is_under_way;
        if job.steps.is_under_way {
            self.begin_step(job);
        }
    }

    pub fn end_step(&mut self, job: &mut Job) {
        self.progress.has_restarted = false;
        let has_seen_all = !std::mem::take(&mut self.progress.has_joined_late);
        if has_seen_all && std::mem::take(&mut self.progress.is_taking_over) {
            handover::drop_unclaimed(job);
        }
    }

    pub fn may_fall_back(&self) -> bool {
        self.hooks.config.on_failure == OnFailure::Dense && !self.hooks.have_fallen_back()
    }

    /// Has the host average for the `culprits`, or for all routes if none is known. No task may be
    /// left to run. The other hooks start afresh, and get the buckets again.
    pub fn fall_back(
        &mut self,
        job: &mut Job,
        culprits: &BTreeSet<usize>,
        sound: &BTreeSet<usize>,
        error: &Error,
    ) -> Result<()> {
        for (number, route) in self.hooks.routes.iter_mut().enumerate() {
            route.has_fallen_back |= culprits.is_empty() || culprits.contains(&number);
        }
        let fate = handover::abandon_state(job, &self.hooks, sound);
        self.progress.begins_step = true;
        self.progress.is_step_unusual &= !self.hooks.have_fallen_back();
        self.replays.clear();
        let which =
            if self.hooks.have_fallen_back() { "Gradients" } else { "That hook's gradients" };
        let message = format!(
            "{error}\n{which} are averaged exactly from here on, and the hook's residual {fate}."
        );
        (job.logger)(Level::Warning, &message);
        self.hooks.restart(job)
    }

    pub fn promises_to_repeat(&self) -> bool {
        self.hooks.working().all(|claims| claims.repeats)
    }

    /// Whether a hook starts to compress in this step.
    pub fn starts_to_compress(&self, job: &Job) -> bool {
        self.hooks.working().any(|claims| claims.first_compressed_step == job.step())
    }

    /// Whether this step's layers are measured.
    pub fn is_measuring(&self, job: &Job) -> bool {
        let every = self.hooks.config.measure_every;
        every > 0 && (job.step() + 1).is_multiple_of(every)
    }

    /// Whether this step replays what it can. At each `check_every`, the hook records again.
    pub fn may_replay(&self, job: &Job) -> bool {
        self.promises_to_repeat() && !self.is_comparison_step(job)
    }

    /// Changes whenever the kept recordings are dropped.
    pub fn cache_generation(&self) -> u64 {
        self.replays.generation
    }

    /// Whether ranks compare this step's results.
    pub fn is_check_due(&self, job: &Job) -> bool {
        let is_first = self.starts_to_compress(job) || self.progress.has_restarted;
        let checks = self.hooks.config.check_every > 0 && !self.hooks.have_fallen_back();
        let has_replicas =
            job.world_size > 1 || (job.topology.is_exact() && job.topology.world_size() > 1);
        checks && has_replicas && (is_first || self.is_comparison_step(job))
    }

    /// The first half of a bucket, after which it is known which recordings still hold.
    pub fn enter(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        planner: &mut Planner,
    ) -> Result<Recording> {
        self.enter_layouts(job, bucket);
        job.buckets += 1;
        let mut recorder = Recorder::new(self.hooks.meter(0, job, bucket.len));
        // A replay may be the one that is measured.
        let may_be_measured = self.promises_to_repeat() && self.hooks.config.measure_every > 0;
        if may_be_measured || self.is_measuring(job) {
            recorder.attribution = Some(Attribution::new(job.rank, job.world_size));
        }
        let mut recording = Recording::new(recorder, job.buckets);
        let begins_step = std::mem::take(&mut self.progress.begins_step);
        self.progress.is_step_unusual &= !begins_step;
        if begins_step && !self.hooks.have_fallen_back() {
            recording = self.record_beginning(job, bucket, recording, planner)?;
            self.progress.is_step_unusual = recording.has_tensor_calls;
            // It runs in every step, so a replay need not repeat what it does.
            recording.effects.metrics.clear();
            recording.needs_guest = false;
            if self.progress.is_step_unusual {
                self.replays.clear();
            }
        }
        let conditions = Conditions {
            epoch: job.epoch,
            value_changes: if self.hooks.reads_values() { job.value_changes } else { 0 },
            slot_removals: job.state.removals,
            compressing: self
                .hooks
                .working()
                .filter(|claims| job.step() >= claims.first_compressed_step)
                .count(),
            kernels: planner.lane()?.backend.kernels(),
        };
        // Ranks that have agreed on the step can't tell each other of a change, so it waits.
        let is_agreed = planner.comm.is_step_agreed;
        if !is_agreed {
            let earlier = self.replays.expect(conditions);
            self.progress.has_new_values |= earlier.value_changes != conditions.value_changes;
        }
        // The hook may have seen the old ones in `begin_step`, and act on them for this step only.
        let inputs = (job.epoch, job.value_changes);
        if begins_step {
            self.progress.first_inputs = inputs;
        }
        self.progress.is_step_unusual |= inputs != self.progress.first_inputs && !is_agreed;
        Ok(recording)
    }

    /// The second half: replays the bucket, or has the hook record it.
    pub fn prepare(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        recording: Recording,
        planner: &mut Planner,
    ) -> Result<Task> {
        let key = (self.promises_to_repeat() && !self.progress.is_step_unusual)
            .then(|| ReplayKey::new(bucket));
        let earlier = key.as_ref().and_then(|key| self.replays.take(key));
        let (mut task, replay) = match earlier {
            Some(replay) if self.may_replay(job) => {
                if replay.effects.shares_state {
                    planner.finish_earlier_buckets()?;
                }
                let mut task = planner.bind(replay.compiled.clone(), replay.advance(job))?;
                (task.shares_state, task.bytes) =
                    (replay.effects.shares_state, replay.bytes.clone());
                job.stats.replays += 1;
                (task, Some(replay))
            }
            earlier => {
                // A recording can fail or differ on one rank. What calls for one is the same on all.
                planner.comm.is_step_agreed = false;
                self.record(job, bucket, recording, earlier, planner)?
            }
        };
        if let Some((key, replay)) = key.zip(replay) {
            self.replays.keep(key, replay);
            task.cache_generation =
                (!self.progress.has_new_values).then_some(self.replays.generation);
        }
        Ok(task)
    }

    fn is_comparison_step(&self, job: &Job) -> bool {
        let every = self.hooks.config.check_every;
        every > 0 && job.step().is_multiple_of(every) && !self.hooks.have_fallen_back()
    }

    /// An excluded parameter counts toward the layout of the config's own hook.
    fn enter_layouts(&mut self, job: &mut Job, bucket: &Bucket) {
        self.layouts.clear();
        for (route, scope) in job.scopes.all.iter().enumerate() {
            let is_routes = |&index: &usize| job.scopes.route_of(index).unwrap_or(0) == route;
            let present = Vec::from_iter(bucket.active_parameters().filter(is_routes));
            self.layouts.push(scope.layout(&present, &job.parameters));
            job.state.enter_layout(self.layouts[route], &present);
        }
    }
}
