//! A hook and the parameters that it gets. The host averages the others, and all of them once the
//! hook has failed.

mod handover;
mod load;
mod payout;
mod replay;

use std::ops::Range;
use std::sync::Arc;

pub use load::{Loaded, load_hook};

use crate::backend::Memory;
use crate::checkpoint::Identity;
use crate::error::require;
use crate::executor::{Compiled, Task};
use crate::job::Job;
use crate::job::bucket::layout_digest;
use crate::job::state::State;
use crate::limits::{Meter, Scale};
use crate::plan::{Arguments, Gradient, Recorder, virtual_bucket};
use crate::sandbox::{Host, Recording};
use crate::{Bucket, Error, Kernels, Level, OnFailure, Result, text};
use payout::Payout;
use replay::{Conditions, Key, Replay, Replays};

/// Makes a bucket's task.
pub trait Planner: Host {
    fn kernels(&mut self) -> Result<Kernels>;

    /// From the recorder's last ops.
    fn plan(&mut self, recorder: &mut Recorder) -> Result<Task>;

    fn bind(&mut self, compiled: Arc<Compiled>, arguments: Arguments) -> Result<Task>;
}

pub struct Prepared {
    pub task: Task,
    /// State that the task is the last to use.
    pub retired: Vec<Box<dyn Memory>>,
    /// Later buckets may use the same state, so it must finish before they start.
    pub shares_state: bool,
    /// The next step is likely to replay it.
    pub is_kept: bool,
    pub is_replayed: bool,
}

pub struct Route {
    pub hook: Loaded,
    /// The hook has failed, and the host averages in its place.
    pub has_fallen_back: bool,
    /// Some state is from another hook or other options, and this hook has not had its first step.
    is_taking_over: bool,
    has_begun: bool,
    /// The hook is owed a call to `begin_step`.
    begins_step: bool,
    /// That call has said that this step is unlike the others.
    is_step_unusual: bool,
    /// The trainer has changed a value that it may read, and may well do so in every step.
    has_new_values: bool,
    /// The epoch and the count of changed values, when the step began.
    told: (u64, u64),
    replays: Replays,
    pub payout: Payout,
    visible_elements: usize,
}

/// A bucket's gradients, by who reduces them. Each has its index in the model.
#[derive(Default)]
struct Shares {
    for_hook: Vec<(usize, Gradient)>,
    for_host: Vec<(usize, Gradient)>,
}

impl Route {
    pub fn new(hook: Loaded, job: &Job) -> Self {
        Self {
            hook,
            has_fallen_back: false,
            is_taking_over: false,
            has_begun: false,
            begins_step: false,
            is_step_unusual: false,
            has_new_values: false,
            told: (0, 0),
            replays: Replays::default(),
            payout: Payout::default(),
            visible_elements: job.visible.iter().map(|&index| job.parameters[index].numel()).sum(),
        }
    }

    /// Starts afresh on state that `earlier` has left in the job.
    pub fn take_over(&mut self, job: &mut Job, earlier: &Identity) {
        self.replays.clear();
        (self.has_fallen_back, self.payout) = Default::default();
        handover::report_dropped(job);
        self.is_taking_over =
            handover::begin(job, earlier, &self.hook.identity) || job.state.may_hold_inherited;
    }

    pub fn begin_step(&mut self, job: &Job) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.warn_of_warm_up(job);
        }
        (self.begins_step, self.has_new_values) = (true, false);
        self.replays.begin_step();
    }

    pub fn end_step(&mut self, job: &mut Job) {
        if std::mem::take(&mut self.is_taking_over) {
            handover::drop_unclaimed(job);
        }
    }

    /// Users mistake a hook that waits for one that doesn't work.
    fn warn_of_warm_up(&self, job: &Job) {
        let (start, name) =
            (self.hook.guest.claims.first_compressed_step, &self.hook.identity.name);
        if job.step() < start {
            let message = format!(
                "the hook {name} sends whole gradients until step {start}, and the job is at step {}; `gradhook inspect` lists the option that sets this",
                job.step()
            );
            (job.logger)(Level::Warning, &message);
        }
    }

    pub fn may_fall_back(&self) -> bool {
        self.hook.config.on_failure == OnFailure::Dense && !self.has_fallen_back
    }

    /// No task may be left to run.
    pub fn fall_back(&mut self, job: &mut Job, error: &Error) {
        (self.has_fallen_back, self.is_step_unusual, job.state) = (true, false, State::default());
        self.replays.clear();
        let message = format!(
            "{error}\nGradients are averaged exactly from here on, and the hook's residual was dropped."
        );
        (job.logger)(Level::Warning, &message);
    }

    pub fn promises_to_repeat(&self) -> bool {
        self.hook.guest.claims.repeats || self.has_fallen_back
    }

    /// Whether this step replays what it can. At each `check_every`, the hook records again.
    pub fn may_replay(&self, job: &Job) -> bool {
        self.promises_to_repeat() && !self.is_comparison_step(job)
    }

    /// Changes whenever the kept recordings are dropped.
    pub fn era(&self) -> u64 {
        self.replays.era
    }

    /// Whether ranks compare this step's results.
    pub fn is_check_due(&self, job: &Job) -> bool {
        let is_first =
            job.step() == self.hook.guest.claims.first_compressed_step || self.is_taking_over;
        let checks = self.hook.config.check_every > 0 && !self.has_fallen_back;
        checks && job.world_size > 1 && (is_first || self.is_comparison_step(job))
    }

    /// The addresses of the results that are the hook's.
    pub fn results(job: &Job, bucket: &Bucket, used: &[bool]) -> Vec<Range<usize>> {
        let present = bucket.spans(&job.parameters, bucket.address).zip(used);
        let hooks = present.filter(|&((index, _), &used)| used && job.is_visible(index));
        hooks.map(|((_, span), _)| span).collect()
    }

    /// The first half of a bucket, after which it is known which recordings still hold.
    pub fn enter(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        used: &[bool],
        follows_script: bool,
        planner: &mut dyn Planner,
    ) -> Result<Recording> {
        let present = bucket.parameters.iter().zip(used).filter(|(_, used)| **used);
        let present: Vec<usize> = present.map(|(&index, _)| index).collect();
        job.layout = layout_digest(&present, &job.parameters);
        job.state.enter_layout(job.layout, &present);

        job.buckets += 1;
        let mut recording = Recording::new(Recorder::new(self.meter(job, bucket)), job.buckets);
        let guest = &mut self.hook.guest;
        let begins_step = std::mem::take(&mut self.begins_step);
        self.is_step_unusual &= !begins_step;
        if begins_step && !self.has_fallen_back {
            recording = guest.begin_step(job, recording, planner)?;
            self.is_step_unusual = recording.has_tensor_calls;
            // It runs in every step, so a replay need not repeat what it does.
            recording.effects.metrics.clear();
            recording.needs_guest = false;
            if self.is_step_unusual {
                self.replays.clear();
            }
        }
        let conditions = Conditions {
            epoch: job.epoch,
            value_changes: if guest.reads_values() { job.value_changes } else { 0 },
            slot_removals: job.state.removals,
            is_compressing: job.step() >= guest.claims.first_compressed_step,
            kernels: planner.kernels()?,
        };
        // Ranks that follow a script can't tell each other of a change, so it waits for its end.
        if !follows_script {
            let earlier = self.replays.expect(conditions);
            self.has_new_values |= earlier.value_changes != conditions.value_changes;
        }
        // The hook may have seen the old ones in `begin_step`, and act on them for this step only.
        let told = (job.epoch, job.value_changes);
        if begins_step {
            self.told = told;
        }
        self.is_step_unusual |= told != self.told && !follows_script;
        Ok(recording)
    }

    /// The second half: replays the bucket, or has the hook record it.
    pub fn prepare(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        used: &[bool],
        recording: Recording,
        planner: &mut dyn Planner,
    ) -> Result<Prepared> {
        let key =
            (self.promises_to_repeat() && !self.is_step_unusual).then(|| Key::new(bucket, used));
        let earlier = key.as_ref().and_then(|key| self.replays.take(key));
        let (mut prepared, replay) = match earlier {
            Some(replay) if self.may_replay(job) => {
                let shares_state = replay.effects.shares_state;
                if shares_state {
                    planner.finish_earlier_buckets()?;
                }
                let task = planner.bind(replay.compiled.clone(), replay.advance(job))?;
                job.stats.replays += 1;
                (
                    Prepared {
                        task,
                        retired: Vec::new(),
                        shares_state,
                        is_kept: false,
                        is_replayed: true,
                    },
                    Some(replay),
                )
            }
            earlier => self.record(job, bucket, used, recording, earlier, planner)?,
        };
        if let Some((key, replay)) = key.zip(replay) {
            self.replays.keep(key, replay);
            prepared.is_kept = !self.has_new_values;
        }
        Ok(prepared)
    }

    fn record(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        used: &[bool],
        mut recording: Recording,
        earlier: Option<Replay>,
        planner: &mut dyn Planner,
    ) -> Result<(Prepared, Option<Replay>)> {
        let Shares { for_hook, for_host } =
            self.share_out(job, &mut recording.recorder, bucket, used);
        if !for_hook.is_empty() {
            recording = self.hook.guest.reduce(job, recording, planner, &for_hook)?;
        }
        let Recording { mut recorder, effects, needs_guest, .. } = recording;
        recorder.meter = Meter::unlimited();
        for (index, gradient) in &for_hook {
            let name = || text::printable(job.parameters[*index].name());
            require!(recorder.has_output(gradient), "it wrote no output for `{}`", name());
        }
        for (_, gradient) in &for_host {
            recorder.average_exactly(gradient, job.world_size)?;
        }
        let mut shares = Vec::new();
        for gradient in for_hook.iter().chain(&for_host) {
            shares.extend(self.payout.pay(job, gradient, &mut recorder, planner)?);
        }
        let task = planner.plan(&mut recorder)?;

        let (shares_state, is_repeatable) =
            (effects.shares_state, !needs_guest && shares.is_empty());
        let replay = self.promises_to_repeat().then(|| Replay {
            compiled: task.compiled.clone(),
            arguments: task.bindings.arguments.clone(),
            effects,
        });
        let pair = earlier.as_ref().zip(replay.as_ref());
        if let Some(difference) = pair.and_then(|(earlier, later)| earlier.difference(later)) {
            return Err(Error::Hook(format!(
                "it promised to repeat its calls, and has now made them with {difference}, so the steps since the last check may have run stale ones; call `calls_change` in `begin_step` when they do, or drop the claim `repeats`"
            )));
        }
        let retired = shares.into_iter().filter_map(|share| share.retired).collect();
        let prepared = Prepared { task, retired, shares_state, is_kept: false, is_replayed: false };
        Ok((prepared, replay.filter(|_| is_repeatable)))
    }

    fn is_comparison_step(&self, job: &Job) -> bool {
        let every = self.hook.config.check_every;
        every > 0 && job.step().is_multiple_of(every) && !self.has_fallen_back
    }

    fn meter(&self, job: &Job, bucket: &Bucket) -> Meter {
        let scale = Scale {
            world_size: job.world_size,
            model_parameters: job.visible.len(),
            model_elements: self.visible_elements,
            bucket_elements: bucket.len,
        };
        Meter::new(&self.hook.config.limits, scale)
    }

    fn share_out(
        &self,
        job: &Job,
        recorder: &mut Recorder,
        bucket: &Bucket,
        used: &[bool],
    ) -> Shares {
        let (mut shares, is_scaled) = (Shares::default(), bucket.loss_scale.is_some());
        let spans = bucket.spans(&job.parameters, virtual_bucket(bucket.address));
        for ((index, span), _) in spans.zip(used).filter(|(_, used)| **used) {
            let shape = job.parameters[index].memory_shape();
            let gradient = recorder.gradient(span.start, bucket.dtype, &shape, is_scaled);
            match job.is_visible(index) && !self.has_fallen_back {
                true => shares.for_hook.push((index, gradient)),
                false => shares.for_host.push((index, gradient)),
            }
        }
        shares
    }
}
