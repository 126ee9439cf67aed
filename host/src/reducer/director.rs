//! Takes each bucket from the caller through the sandbox to an agreed plan.

use super::Bucket;
use super::steps::Steps;
use crate::agreement::{Lane, Place};
use crate::error::require;
use crate::limits::{Limits, Meter, Scale};
use crate::plan::{Buffers, Gradient, Plan, Recorder};
use crate::sandbox::{Guest, Work};
use crate::{Config, Error, Level, OnFailure, Result, text};

/// A bucket's last plan, which all ranks will run.
pub struct Agreed {
    pub plan: Plan,
    pub buffers: Buffers,
}

pub struct Director {
    pub guest: Guest,
    pub steps: Steps,
    limits: Limits,
    on_failure: OnFailure,
    /// The hook has failed, and the host averages in its place.
    has_fallen_back: bool,
    buckets: u64,
    visible_elements: usize,
}

impl Director {
    pub fn new(guest: Guest, config: &Config) -> Self {
        let job = guest.job();
        Self {
            steps: Steps::new(job.parameters.len()),
            visible_elements: job.visible.iter().map(|&index| job.parameters[index].numel()).sum(),
            limits: config.limits.clone(),
            on_failure: config.on_failure,
            has_fallen_back: false,
            buckets: 0,
            guest,
        }
    }

    /// This rank's place between buckets.
    pub fn place(&self) -> Place {
        Place {
            hook: self.guest.description.name.clone(),
            step: self.steps.completed,
            epoch: self.guest.job().epoch,
            layout: 0,
            bucket: "no bucket to reduce".into(),
        }
    }

    /// An error is one that all ranks have. The bucket's inputs are still whole either way.
    pub fn prepare(&mut self, mut lane: Lane, bucket: &Bucket) -> (Lane, Result<Agreed>) {
        if let Err(error) = bucket.check(&self.guest.job().parameters) {
            let error = lane.fail(&self.place(), error);
            return (lane, Err(error));
        }
        let begins_step = self.steps.enter(bucket.parameters);
        let (layout, words) = bucket.layout(&self.guest.job().parameters);
        let place = Place { layout, bucket: words, ..self.place() };
        let job = self.guest.job_mut();
        job.step = place.step;
        job.state.enter_layout(layout, bucket.parameters);
        lane.stats.dense_bytes += (bucket.len * bucket.dtype.size()) as u64;

        let (mut lane, mut outcome) = self.attempt(lane, bucket, place.clone(), begins_step);
        if let Err(error @ (Error::Hook(_) | Error::OutOfMemory(_))) = &outcome
            && self.on_failure == OnFailure::Dense
            && !self.has_fallen_back
        {
            self.fall_back(error);
            (lane, outcome) = self.attempt(lane, bucket, place, false);
        }
        if outcome.is_ok() {
            self.steps.leave();
        }
        (lane, outcome)
    }

    fn fall_back(&mut self, error: &Error) {
        self.has_fallen_back = true;
        let job = self.guest.job_mut();
        job.state = Default::default();
        let message = format!(
            "{error}\nGradients are averaged exactly from here on, and the hook's residual was dropped."
        );
        (job.logger)(Level::Warning, &message);
    }

    fn attempt(
        &mut self,
        mut lane: Lane,
        bucket: &Bucket,
        place: Place,
        begins_step: bool,
    ) -> (Lane, Result<Agreed>) {
        // SAFETY: the scale is not given by address.
        let control = match unsafe {
            lane.begin(crate::backend::LossScale::Value(bucket.loss_scale.unwrap_or(1.0)))
        } {
            Ok(control) => control,
            Err(error) => {
                let error = lane.fail(&place, error);
                return (lane, Err(error));
            }
        };
        self.buckets += 1;
        let mut recorder = Recorder::new(self.meter(bucket), control);
        let (for_hook, for_host) = self.gradients(&mut recorder, bucket);
        let mut work = Work { lane, place, recorder, serial: self.buckets, verdict: None };

        let mut recorded = Ok(());
        if !self.has_fallen_back {
            // SAFETY: `bucket` borrows the gradients exclusively for longer than this call.
            (work, recorded) = unsafe { self.guest.record(work, begins_step, &for_hook) };
            recorded = recorded.and_then(|()| self.close(&mut work, &for_hook));
        }
        let world_size = self.guest.job().world_size;
        let planned = recorded.and_then(|()| {
            for_host
                .iter()
                .try_for_each(|gradient| work.recorder.average_exactly(gradient, world_size))?;
            let ops = work.recorder.take_final();
            work.lane.plan(ops, &mut work.recorder.buffers, true)
        });

        let Work { mut lane, place, recorder: Recorder { mut buffers, .. }, verdict, .. } = work;
        let agreed = match (verdict, planned) {
            (Some(verdict), _) => Err(verdict),
            (None, Err(error)) => Err(lane.fail(&place, error)),
            (None, Ok(plan)) => {
                lane.agree(&place, plan, &mut buffers).map(|plan| Agreed { plan, buffers })
            }
        };
        (lane, agreed)
    }

    fn meter(&self, bucket: &Bucket) -> Meter {
        let job = self.guest.job();
        let scale = Scale {
            world_size: job.world_size,
            model_parameters: job.visible.len(),
            model_elements: self.visible_elements,
            bucket_elements: bucket.len,
        };
        Meter::new(&self.limits, scale)
    }

    /// The hook's gradients, with their indices as it knows them, and the host's.
    fn gradients(
        &self,
        recorder: &mut Recorder,
        bucket: &Bucket,
    ) -> (Vec<(usize, Gradient)>, Vec<Gradient>) {
        let job = self.guest.job();
        let (mut for_hook, mut for_host, mut address) = (Vec::new(), Vec::new(), bucket.address);
        for index in bucket.parameters {
            let parameter = &job.parameters[*index];
            let gradient = recorder.gradient(
                address,
                bucket.dtype,
                &parameter.memory_shape(),
                bucket.loss_scale.is_some(),
            );
            address += parameter.numel() * bucket.dtype.size();
            match job.visible.binary_search(index) {
                Ok(known_as) if !self.has_fallen_back => for_hook.push((known_as, gradient)),
                _ => for_host.push(gradient),
            }
        }
        (for_hook, for_host)
    }

    fn close(&self, work: &mut Work, gradients: &[(usize, Gradient)]) -> Result<()> {
        let job = self.guest.job();
        for (index, gradient) in gradients {
            let name = || text::printable(job.parameters[job.visible[*index]].name());
            require!(work.recorder.has_output(gradient), "it wrote no output for `{}`", name());
        }
        if self.on_failure == OnFailure::Raise {
            return Ok(());
        }
        // A bad index shows only in the run. So run into scratch memory, and let one more
        // agreement decide whether the result may replace the inputs.
        // SAFETY: the caller's bucket borrows the gradients exclusively.
        unsafe { work.flush() }
    }
}
