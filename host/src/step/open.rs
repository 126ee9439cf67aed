//! Serves a route and its guest while they work on one bucket.

use std::sync::Arc;

use super::Group;
use crate::agreement::Position;
use crate::backend::{LossScale, Memory};
use crate::executor::{Compiled, Entry, Task};
use crate::plan::{Arguments, Placement, Recorder, View};
use crate::route::Planner;
use crate::sandbox::Host;
use crate::{Bucket, Error, Kernels, Result};

pub struct OpenBucket<'a> {
    pub group: &'a mut Group,
    position: &'a Position,
    placement: Placement,
    /// An error that all ranks already have, so no more headers may be sent.
    verdict: Option<Error>,
}

impl<'a> OpenBucket<'a> {
    /// An error is one that all ranks have.
    ///
    /// # Safety
    ///
    /// The bucket's memory and the job's state must be as [`Group::hold`] needs.
    pub unsafe fn new(
        group: &'a mut Group,
        position: &'a Position,
        bucket: &Bucket,
    ) -> Result<Self> {
        let loss_scale = bucket.loss_scale.unwrap_or(LossScale::Value(1.0));
        // SAFETY: the caller vouches for the bucket, and so for its scale.
        match group.begin().and_then(|lane| unsafe { lane.begin(bucket.address, loss_scale) }) {
            Ok(placement) => Ok(Self { group, position, placement, verdict: None }),
            Err(error) => Err(group.fail(position, error)),
        }
    }

    /// Makes an error of this rank's into one that all ranks have.
    pub fn settle<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match self.verdict.take() {
            Some(verdict) => Err(verdict),
            None => outcome.map_err(|error| self.group.fail(self.position, error)),
        }
    }

    /// For a read of what collectives give.
    fn run_with_peers(&mut self, task: Task) -> Result<()> {
        self.group.finish()?;
        self.group.script.is_followed = false;
        // SAFETY: see `new`.
        unsafe { self.group.hold(Entry::new(self.position.clone(), task), false) }?;
        self.group.finish()
    }

    fn keep_verdict(&mut self, agreed: Result<()>) -> Result<()> {
        agreed.inspect_err(|error| self.verdict = Some(error.clone()))
    }
}

impl Host for OpenBucket<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.group.lane()?.backend.allocate(bytes)
    }

    fn finish_earlier_buckets(&mut self) -> Result<()> {
        let finished = self.group.finish();
        self.keep_verdict(finished)
    }

    fn read(&mut self, recorder: &mut Recorder, sources: Vec<View>) -> Result<Vec<f64>> {
        self.group.has_run = true;
        let (recorded, lane) = (recorder.take_partial(), self.group.lane()?);
        let mut task = lane.plan(recorded, &mut recorder.buffers, false, &mut self.placement)?;
        if task.plan().exchange_count() == 0 {
            // SAFETY: see `new`.
            unsafe { lane.compute(&mut task) }?;
        } else {
            let ran = self.run_with_peers(task);
            self.keep_verdict(ran)?;
        }
        // SAFETY: as above, and the task has defined the sources.
        unsafe { self.group.lane()?.read(sources, &recorder.buffers, &self.placement) }
    }
}

impl Planner for OpenBucket<'_> {
    fn kernels(&mut self) -> Result<Kernels> {
        Ok(self.group.lane()?.backend.kernels())
    }

    fn has_verdict(&self) -> bool {
        self.verdict.is_some()
    }

    fn plan(&mut self, recorder: &mut Recorder) -> Result<Task> {
        let recorded = recorder.take_final();
        self.group.lane()?.plan(recorded, &mut recorder.buffers, true, &mut self.placement)
    }

    fn bind(&mut self, compiled: Arc<Compiled>, arguments: Arguments) -> Result<Task> {
        self.group.lane()?.bind(compiled, arguments, &mut self.placement)
    }
}
