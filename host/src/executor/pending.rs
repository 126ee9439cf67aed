//! The tasks of a step that wait for each other, to be agreed on and run as a group.

use super::{Lanes, StepSignature, Task};
use crate::Bucket;
use crate::backend::Gain;
use crate::comm::{Agreed, Among, Comm};

#[derive(Default)]
pub struct PendingTasks {
    /// Some op of the step's buckets may have changed the state.
    pub has_run: bool,
    /// The last step's, and this one's so far.
    pub last: StepSignature,
    pub signature: StepSignature,
    tasks: Vec<Task>,
    hold_bytes: usize,
}

impl PendingTasks {
    pub fn new(last: StepSignature, hold_bytes: usize) -> Self {
        let mut signature = StepSignature::default();
        signature.scratch_bytes = last.scratch_bytes;
        Self { has_run: false, last, signature, tasks: Vec::new(), hold_bytes }
    }

    /// Adds a bucket's task, and launches the group if the bucket ends it. Until then, a task that is
    /// agreed on does what it can before its first message, unless it gains more from waiting.
    ///
    /// # Safety
    ///
    /// The current lane must have made the task, and the gradients and state in the task must be
    /// live and used by nothing else until the lanes are joined.
    pub unsafe fn push(
        &mut self,
        bucket: &Bucket,
        mut task: Task,
        lanes: &mut Lanes,
        comm: &mut Comm,
    ) -> Agreed<()> {
        task.position = comm.position.clone();
        comm.is_step_agreed &=
            self.signature.push(bucket, &task, self.tasks.is_empty(), &self.last);
        comm.facts.is_repeatable = self.signature.cache_generation.is_some();
        comm.facts.scratch_bytes += task.scratch_bytes() as u64;
        task.is_agreed = comm.is_step_agreed;

        let lane = lanes.lane_or_abort(comm)?;
        let may_start = task.is_agreed && !bucket.ends_group && lane.transport.world_size > 1;
        if may_start && lane.gain_together(&task, 0) < Gain::Large {
            self.has_run = true;
            // SAFETY: the caller vouches for the task.
            comm.agree(Among::Peers, unsafe { lane.compute(&mut task) })?;
        }
        let shares_state = task.shares_state;
        self.tasks.push(task);
        if shares_state {
            self.finish(lanes, comm)?;
        }
        if bucket.ends_group {
            self.launch(true, lanes, comm)?;
            lanes.next_group();
        }
        Ok(())
    }

    /// Runs all tasks so far to their ends.
    pub fn finish(&mut self, lanes: &mut Lanes, comm: &mut Comm) -> Agreed<()> {
        self.launch(false, lanes, comm)?;
        comm.agree(Among::Peers, lanes.join())
    }

    /// Runs those, and then a task that is only part of a bucket's.
    ///
    /// # Safety
    ///
    /// As for [`Self::push`].
    pub unsafe fn run_now(
        &mut self,
        mut task: Task,
        lanes: &mut Lanes,
        comm: &mut Comm,
    ) -> Agreed<()> {
        self.finish(lanes, comm)?;
        task.position = comm.position.clone();
        self.tasks.push(task);
        self.finish(lanes, comm)
    }

    /// If they `may_overlap`, the tasks run beside later buckets.
    fn launch(&mut self, may_overlap: bool, lanes: &mut Lanes, comm: &mut Comm) -> Agreed<()> {
        while !self.tasks.is_empty() {
            comm.is_step_agreed &= self.signature.ends_group_like(&self.last);
            if !comm.is_step_agreed {
                lanes.report_bad_index(comm, false);
            }
            let lane = lanes.lane_or_abort(comm)?;
            let batch = lane.negotiate_batch(comm, &mut self.tasks, self.hold_bytes)?;
            if !comm.is_step_agreed {
                self.signature.scratch_bytes = comm.most_scratch_bytes();
            }
            self.has_run = true;
            // SAFETY: see `push`.
            let launched = unsafe { lanes.launch(batch, may_overlap && self.tasks.is_empty()) };
            comm.agree(Among::Peers, launched)?;
        }
        Ok(())
    }
}
