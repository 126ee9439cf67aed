//! Turns one bucket's recording into a task, and serves the hook's reads on the way.

use std::sync::Arc;

use crate::Result;
use crate::backend::Memory;
use crate::comm::{Agreed, Comm};
use crate::executor::{Compiled, Lane, Lanes, PendingTasks, Task};
use crate::plan::{Arguments, Placement, Recorder, View};
use crate::sandbox::Host;

/// An agreed error crosses the sandbox as a plain one. [`Comm`] keeps it, and returns it again when
/// the step brings the hook's failure to [`Comm::agree`].
pub struct Planner<'a> {
    pub lanes: &'a mut Lanes,
    pub comm: &'a mut Comm,
    pub pending: &'a mut PendingTasks,
    /// Its bucket and the job's state must be as [`PendingTasks::push`] needs.
    pub placement: Placement,
}

impl Planner<'_> {
    pub(super) fn lane(&mut self) -> Agreed<&mut Lane> {
        self.lanes.lane_or_abort(self.comm)
    }

    /// From the recorder's last ops.
    pub(super) fn plan(&mut self, recorder: &mut Recorder) -> Result<Task> {
        let (recorded, lane) = (recorder.take_final(), self.lanes.lane_or_abort(self.comm)?);
        lane.plan(recorded, &mut recorder.buffers, true, &mut self.placement)
    }

    pub(super) fn bind(&mut self, compiled: Arc<Compiled>, arguments: Arguments) -> Result<Task> {
        let lane = self.lanes.lane_or_abort(self.comm)?;
        lane.bind(compiled, arguments, &mut self.placement)
    }
}

impl Host for Planner<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.lane()?.backend.allocate(bytes)
    }

    fn finish_earlier_buckets(&mut self) -> Result<()> {
        Ok(self.pending.finish(self.lanes, self.comm)?)
    }

    fn read(&mut self, recorder: &mut Recorder, sources: Vec<View>) -> Result<Vec<f64>> {
        self.pending.has_run = true;
        let lane = self.lanes.lane_or_abort(self.comm)?;
        let recorded = recorder.take_partial();
        let mut task = lane.plan(recorded, &mut recorder.buffers, false, &mut self.placement)?;
        // SAFETY: see `placement`. The task defines the sources.
        unsafe {
            match task.plan().exchange_count() {
                0 => lane.compute(&mut task)?,
                _ => self.pending.run_now(task, self.lanes, self.comm)?,
            }
            self.lanes.lane_or_abort(self.comm)?.read(sources, &recorder.buffers, &self.placement)
        }
    }
}
