//! Takes each bucket from the caller through the sandbox to an agreed plan.

use xxhash_rust::xxh3::xxh3_64;

use super::agreed::{Agreed, ResultCheck};
use super::bucket::layout;
use super::recording::Recording;
use super::setup::Loaded;
use super::steps::Steps;
use super::{Bucket, handover};
use crate::agreement::{Lane, Place};
use crate::backend::LossScale;
use crate::error::require;
use crate::limits::{Meter, Scale};
use crate::plan::{Gradient, Recorder};
use crate::sandbox::state::State;
use crate::sandbox::{Job, Work};
use crate::{Error, Level, OnFailure, Result, text};

pub struct Director {
    pub hook: Loaded,
    pub steps: Steps,
    pub recording: Option<Recording>,
    /// The hook has failed, and the host averages in its place.
    pub has_fallen_back: bool,
    /// Some state is from another hook or other options, and this hook has not had its first step.
    pub is_taking_over: bool,
    /// The hook is owed a call to `begin_step`.
    begins_step: bool,
    buckets: u64,
    visible_elements: usize,
}

/// A bucket's gradients, by who reduces them. Each has its index in the model.
#[derive(Default)]
struct Shares {
    for_hook: Vec<(usize, Gradient)>,
    for_host: Vec<(usize, Gradient)>,
}

impl Director {
    pub fn new(hook: Loaded) -> Self {
        let job = hook.guest.job();
        Self {
            steps: Steps::new(job.parameters.len()),
            visible_elements: job.visible.iter().map(|&index| job.parameters[index].numel()).sum(),
            recording: None,
            has_fallen_back: false,
            is_taking_over: false,
            begins_step: false,
            buckets: 0,
            hook,
        }
    }

    /// Changes the hook between steps, and returns the old one.
    pub fn replace_hook(&mut self, hook: Loaded) -> Loaded {
        let next =
            Self { buckets: self.buckets, recording: self.recording.take(), ..Self::new(hook) };
        let old = std::mem::replace(self, next);
        self.steps.restart_at(old.steps.next());
        old.hook
    }

    pub fn job(&self) -> &Job {
        self.hook.guest.job()
    }

    pub fn job_mut(&mut self) -> &mut Job {
        self.hook.guest.job_mut()
    }

    /// This rank's place when it is doing something other than reducing a bucket.
    pub fn place(&self, doing: &str) -> Place {
        Place {
            hook: self.hook.identity.name.clone(),
            step: self.steps.completed,
            epoch: self.job().epoch,
            layout: xxh3_64(doing.as_bytes()),
            bucket: doing.into(),
        }
    }

    /// The bucket must be checked. An error is one that all ranks have, and the bucket's inputs
    /// are still whole either way.
    pub fn prepare(&mut self, mut lane: Lane, bucket: &Bucket) -> (Lane, Result<Agreed>) {
        let (place, used) = match self.enter(&mut lane, bucket) {
            Ok(entered) => entered,
            Err(error) => return (lane, Err(error)),
        };
        let (mut lane, mut outcome) = self.attempt(lane, bucket, &used, place.clone());
        if let Err(error @ (Error::Hook(_) | Error::OutOfMemory(_))) = &outcome
            && self.fall_back(error)
        {
            (lane, outcome) = self.attempt(lane, bucket, &used, place);
        }
        if outcome.is_ok() {
            self.leave(false);
        }
        (lane, outcome)
    }

    /// Returns whether the host takes over from the hook.
    fn fall_back(&mut self, error: &Error) -> bool {
        if self.hook.config.on_failure != OnFailure::Dense || self.has_fallen_back {
            return false;
        }
        self.has_fallen_back = true;
        let job = self.job_mut();
        job.state.drop_where(|_, _| true);
        job.state = State::default();
        let message = format!(
            "{error}\nGradients are averaged exactly from here on, and the hook's residual was dropped."
        );
        (job.logger)(Level::Warning, &message);
        true
    }

    /// Returns where this rank is, and for each of the bucket's parameters whether any rank used it.
    fn enter(&mut self, lane: &mut Lane, bucket: &Bucket) -> Result<(Place, Vec<bool>)> {
        self.begins_step |= self.steps.enter(bucket.parameters);
        let model = self.job().parameters.clone();
        let (mut digest, words) = layout(bucket.parameters, &model);
        let place = Place {
            layout: digest ^ bucket.dtype as u64,
            bucket: format!("{words} in {}", bucket.dtype),
            ..self.place("")
        };
        lane.stats.dense_bytes += bucket.bytes() as u64;
        if let Some(recording) = &mut self.recording {
            recording.add(lane, &place, bucket, &model)?;
        }

        let used = match bucket.used {
            Some(own) => lane.marked_anywhere(&place, own)?,
            None => vec![true; bucket.parameters.len()],
        };
        let present = bucket.parameters.iter().zip(&used).filter(|(_, used)| **used);
        let present: Vec<usize> = present.map(|(&index, _)| index).collect();
        if present.len() < used.len() {
            (digest, _) = layout(&present, &model);
        }
        let job = self.job_mut();
        (job.step, job.layout) = (place.step, digest);
        job.state.enter_layout(digest, &present);
        Ok((place, used))
    }

    pub fn leave(&mut self, ends_step: bool) {
        self.steps.leave(ends_step);
        if self.is_taking_over && !self.steps.is_under_way {
            self.is_taking_over = false;
            handover::drop_unclaimed(self.job_mut());
        }
        let completed = self.steps.completed;
        if let Some(recording) =
            self.recording.take_if(|recording| recording.is_complete(completed))
        {
            recording.finish(&self.job().logger);
        }
    }

    fn attempt(
        &mut self,
        mut lane: Lane,
        bucket: &Bucket,
        used: &[bool],
        place: Place,
    ) -> (Lane, Result<Agreed>) {
        // SAFETY: whoever gave the bucket a scale by address vouches for it.
        let control =
            match unsafe { lane.begin(bucket.loss_scale.unwrap_or(LossScale::Value(1.0))) } {
                Ok(control) => control,
                Err(error) => {
                    let error = lane.fail(&place, error);
                    return (lane, Err(error));
                }
            };
        self.buckets += 1;
        let serial = self.buckets;
        let mut recorder = Recorder::new(self.meter(bucket), control);
        let Shares { for_hook, for_host } = self.share_out(&mut recorder, bucket, used);
        let mut check = self.is_check_due(place.step).then(|| {
            ResultCheck::new(
                &place,
                for_hook.iter().map(|(_, gradient)| gradient),
                bucket.is_shadow,
            )
        });
        let mut work = Work { lane, place, recorder, serial, verdict: None };

        let mut recorded = Ok(());
        if !self.has_fallen_back {
            let begins_step = std::mem::take(&mut self.begins_step);
            // SAFETY: `bucket` borrows the gradients exclusively for longer than this call.
            (work, recorded) = unsafe { self.hook.guest.record(work, begins_step, &for_hook) };
            work.recorder.meter = Meter::unlimited();
            recorded = recorded.and_then(|()| self.close(&mut work, &for_hook, &mut check));
        }
        let (job, mut retired) = (self.hook.guest.job_mut(), Vec::new());
        let planned = recorded.and_then(|()| {
            for (_, gradient) in &for_host {
                work.recorder.average_exactly(gradient, job.world_size)?;
            }
            for (index, gradient) in for_hook.iter().chain(&for_host) {
                handover::pay_out_residual(
                    job,
                    *index,
                    gradient,
                    &mut work.recorder,
                    &mut retired,
                )?;
            }
            let ops = work.recorder.take_final();
            work.lane.plan(ops, &mut work.recorder.buffers, true)
        });

        let Work { mut lane, place, recorder: Recorder { mut buffers, .. }, verdict, .. } = work;
        let plan = match (verdict, planned) {
            (Some(verdict), _) => Err(verdict),
            (None, Err(error)) => Err(lane.fail(&place, error)),
            (None, Ok(plan)) => lane.agree(&place, plan, &mut buffers),
        };
        let lease = job.state.lease(serial);
        (lane, plan.map(|plan| Agreed { plan, buffers, check, retired, lease }))
    }

    fn is_check_due(&self, step: u64) -> bool {
        let every = self.hook.config.check_every;
        let is_first = step == self.hook.guest.claims.first_compressed_step || self.is_taking_over;
        every > 0
            && (step.is_multiple_of(every) || is_first)
            && self.job().world_size > 1
            && !self.has_fallen_back
    }

    fn meter(&self, bucket: &Bucket) -> Meter {
        let job = self.job();
        let scale = Scale {
            world_size: job.world_size,
            model_parameters: job.visible.len(),
            model_elements: self.visible_elements,
            bucket_elements: bucket.len,
        };
        Meter::new(&self.hook.config.limits, scale)
    }

    fn share_out(&self, recorder: &mut Recorder, bucket: &Bucket, used: &[bool]) -> Shares {
        let (job, mut shares) = (self.job(), Shares::default());
        for ((index, address), _) in
            bucket.places(&job.parameters).zip(used).filter(|(_, used)| **used)
        {
            let shape = job.parameters[index].memory_shape();
            let gradient =
                recorder.gradient(address, bucket.dtype, &shape, bucket.loss_scale.is_some());
            match job.visible.binary_search(&index) {
                Ok(_) if !self.has_fallen_back => shares.for_hook.push((index, gradient)),
                _ => shares.for_host.push((index, gradient)),
            }
        }
        shares
    }

    fn close(
        &self,
        work: &mut Work,
        gradients: &[(usize, Gradient)],
        check: &mut Option<ResultCheck>,
    ) -> Result<()> {
        for (index, gradient) in gradients {
            let name = || text::printable(self.job().parameters[*index].name());
            require!(work.recorder.has_output(gradient), "it wrote no output for `{}`", name());
        }
        if self.hook.config.on_failure == OnFailure::Raise {
            return Ok(());
        }
        // A bad index or a different result shows only in the run. So run into scratch memory,
        // and let one more agreement decide whether the result may replace the inputs.
        gradients
            .iter()
            .try_for_each(|(_, gradient)| work.recorder.prepare_read(&gradient.output))?;
        // SAFETY: the caller's bucket borrows the gradients exclusively.
        unsafe { work.flush() }?;
        // SAFETY: the outputs are in the lane's scratch memory, and the flush has defined them.
        let compared = check
            .take()
            .map_or(Ok(()), |check| unsafe { check.run(&mut work.lane, &work.recorder.buffers) });
        compared.inspect_err(|error| work.verdict = Some(error.clone()))
    }
}
