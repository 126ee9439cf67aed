//! Has each hook record its part of a bucket, into one plan.

use std::sync::Arc;

use super::replay::Replay;
use super::{Planner, Router};
use crate::error::require;
use crate::executor::Task;
use crate::job::Job;
use crate::job::context::HookContext;
use crate::plan::{Attribution, Gradient, Recorder, virtual_bucket};
use crate::sandbox::{Guest, Recording};
use crate::{Bucket, Error, Result, text};

/// Each with its index in the model.
type Gradients = Vec<(usize, Gradient)>;

impl Router {
    pub(super) fn record_beginning(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        mut recording: Recording,
        planner: &mut Planner,
    ) -> Result<Recording> {
        for route in 0..self.hooks.routes.len() {
            if self.hooks.routes[route].is_working() {
                let (guest, context) = self.switch_route(route, job, bucket, &mut recording);
                let begun = guest.begin_step(context, recording, planner);
                recording = begun.map_err(|error| self.blame(route, error, planner))?;
            }
        }
        Ok(recording)
    }

    pub(super) fn record(
        &mut self,
        job: &mut Job,
        bucket: &Bucket,
        mut recording: Recording,
        earlier: Option<Replay>,
        planner: &mut Planner,
    ) -> Result<(Task, Option<Replay>)> {
        let (by_route, for_host) = self.split_by_route(job, &mut recording.recorder, bucket);
        for (route, gradients) in by_route.iter().enumerate().filter(|(_, all)| !all.is_empty()) {
            let (guest, context) = self.switch_route(route, job, bucket, &mut recording);
            let reduced = guest.reduce(context, recording, planner, gradients);
            let checked = reduced.and_then(|done| check_outputs(job, done, gradients));
            recording = checked.map_err(|error| self.blame(route, error, planner))?;
        }
        let Recording { mut recorder, effects, needs_guest, .. } = recording;
        recorder.join_routes();
        for (_, gradient) in &for_host {
            recorder.average_exactly(gradient, job.world_size)?;
        }
        let bytes = recorder.attribution.take().map(Attribution::finish).map(Arc::new);
        let mut task = planner.plan(&mut recorder)?;
        (task.shares_state, task.bytes) = (effects.shares_state, bytes.clone());

        let replay = self.promises_to_repeat().then(|| Replay {
            compiled: task.compiled.clone(),
            arguments: task.bindings.arguments.clone(),
            effects,
            bytes,
        });
        let pair = earlier.as_ref().zip(replay.as_ref());
        if let Some(difference) = pair.and_then(|(earlier, later)| earlier.difference(later)) {
            return Err(Error::Hook(format!(
                "it promised to repeat its calls, and has now made them with {difference}, so the steps since the last check may have run stale ones; call `calls_change` in `begin_step` when they do, or drop the claim `repeats`"
            )));
        }
        Ok((task, replay.filter(|_| !needs_guest)))
    }

    /// Readies the recording for a call to a route's hook.
    fn switch_route<'a>(
        &mut self,
        route: usize,
        job: &'a mut Job,
        bucket: &Bucket,
        recording: &mut Recording,
    ) -> (&mut Guest, HookContext<'a>) {
        recording.recorder.switch_to(route, || self.hooks.meter(route, job, bucket.len));
        (&mut self.hooks.routes[route].guest, job.context(route, self.layouts[route]))
    }

    fn blame(&mut self, route: usize, error: Error, planner: &Planner) -> Error {
        // An error that all ranks have already may be another hook's.
        self.culprit = planner.comm.check().is_ok().then_some(route);
        self.hooks.blame(route, error)
    }

    /// A bucket's gradients for each route, and those that the host averages.
    fn split_by_route(
        &self,
        job: &Job,
        recorder: &mut Recorder,
        bucket: &Bucket,
    ) -> (Vec<Gradients>, Gradients) {
        let routes = &self.hooks.routes;
        let (mut by_route, mut for_host) = (vec![Vec::new(); routes.len()], Vec::new());
        let spans = bucket.spans(&job.parameters, virtual_bucket(bucket.address));
        for (index, span) in bucket.only_active(spans) {
            let (shape, is_scaled) =
                (job.parameters[index].memory_shape(), bucket.loss_scale.is_some());
            let gradient = recorder.gradient(span.start, bucket.dtype, &shape, is_scaled);
            if let Some(attribution) = &mut recorder.attribution {
                attribution.add_gradient(index, &gradient);
            }
            match job.scopes.route_of(index).filter(|&route| routes[route].is_working()) {
                Some(route) => by_route[route].push((index, gradient)),
                None => for_host.push((index, gradient)),
            }
        }
        (by_route, for_host)
    }
}

fn check_outputs(job: &Job, done: Recording, gradients: &[(usize, Gradient)]) -> Result<Recording> {
    for (index, gradient) in gradients {
        let name = || text::printable(job.parameters[*index].name());
        require!(done.recorder.has_output(gradient), "it wrote no output for `{}`", name());
    }
    Ok(done)
}
