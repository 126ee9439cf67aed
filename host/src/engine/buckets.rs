//! Takes the caller's buckets into steps, and works out where a training step ends.

use super::staging::{self, Staged};
use super::{Reducer, Undo};
use crate::comm::Agreed;
use crate::executor::Lookahead;
use crate::guards::{Guards, faults};
use crate::job::splitter::GroupSplitter;
use crate::runtime::Runtime;
use crate::step::Step;
use crate::{Bucket, Device, Level, Result};

impl Reducer {
    /// Ends a step that has left some parameters out, so that it can be saved. Otherwise it ends
    /// when one of its parameters comes again.
    pub fn end_step(&mut self) -> Result<()> {
        self.check_idle()?;
        if self.rt.job.steps.is_under_way { Ok(self.deliver(true)?) } else { Ok(()) }
    }

    /// Reduces gradients that lie one after another, in buckets that end once they have `bytes`.
    #[doc(hidden)]
    pub fn reduce_in_pieces(&mut self, whole: Result<Bucket>, bytes: usize) -> Result<()> {
        self.check_idle()?;
        Ok(self.reduce_or_refuse(self.cut(whole, bytes), false).map(drop)?)
    }

    /// The reducer must be idle. If it `may_leave_checks`, and those after the last collective would
    /// wait for the device, this returns true, and leaves them to [`Self::deliver`].
    pub(super) fn reduce_or_refuse(
        &mut self,
        buckets: Result<Vec<Bucket>>,
        may_leave_checks: bool,
    ) -> Agreed<bool> {
        let _mode = crate::float_mode::standard();
        let staged = self.push_all(buckets)?;
        if may_leave_checks && staged.is_empty() && self.in_step(Step::launch)? {
            return Ok(true);
        }
        self.deliver(false)?;
        let Runtime { lanes, comm, .. } = &mut self.rt;
        // SAFETY: see `push_all`.
        let copied = unsafe { staging::copy_out(lanes.lane_or_abort(comm)?, &staged) };
        comm.or_abort(copied.map(|()| false))
    }

    /// Starts on some of a step's buckets, which are checked and know whether they end a group.
    ///
    /// # Safety
    ///
    /// As for [`Step::push`].
    pub(super) unsafe fn submit(&mut self, buckets: Result<Vec<Bucket>>) -> Agreed<()> {
        for bucket in self.accept(buckets)? {
            let lookahead = (!bucket.may_be_skipped).then_some(Lookahead::SameOnAllRanks);
            // SAFETY: the caller vouches for the memory.
            unsafe { self.push(bucket, lookahead) }?;
            self.in_step(Step::advance)?;
        }
        Ok(())
    }

    /// Leaves every bucket with its result. A training step also ends once every parameter has come.
    pub(super) fn deliver(&mut self, ends_step: bool) -> Agreed<()> {
        self.finish(ends_step)?;
        self.pass_on_warnings();
        let Runtime { job, router, .. } = &self.rt;
        // The step in which the host takes over may send its buckets twice.
        let has_failed = router.hooks.routes.iter().any(|route| route.has_fallen_back);
        if !has_failed && !job.steps.is_under_way {
            let warning = self.traffic.step_ended(&self.rt.stats(), job, &router.hooks);
            warning.iter().for_each(|warning| (job.logger)(Level::Warning, warning));
        }
        Ok(())
    }

    /// For the buckets up to the next delivery.
    pub(super) fn splitter(&self) -> GroupSplitter {
        self.rt.job.last_step_bytes.splitter(self.rt.router.hooks.config.hold_bytes)
    }

    pub(super) fn cut<'a>(
        &self,
        whole: Result<Bucket<'a>>,
        bytes: usize,
    ) -> Result<Vec<Bucket<'a>>> {
        let model = &self.rt.job.parameters;
        whole.and_then(|whole| whole.check(model).map(|()| whole.cut(model, bytes)))
    }

    fn push_all(&mut self, buckets: Result<Vec<Bucket>>) -> Agreed<Vec<Staged>> {
        let Runtime { job, lanes, comm, .. } = &mut self.rt;
        let lane = lanes.lane_or_abort(comm)?;
        let ready = buckets.and_then(|mut buckets| {
            buckets.iter().try_for_each(|bucket| bucket.check(&job.parameters))?;
            let staged = match self.settings.backend.device {
                Device::Cpu => Vec::new(),
                _ => staging::copy_in(&mut self.staging, lane, &mut buckets)?,
            };
            Ok((buckets, staged))
        });
        let (mut buckets, staged) = self.accept(ready)?;
        self.copy_state_for(&buckets)?;

        self.splitter().split(&mut buckets, &self.rt.job.parameters);
        let lookahead = Lookahead::of(&buckets);
        for bucket in buckets {
            // SAFETY: the caller lends the gradients until their delivery. If it panics instead,
            // `check_idle` keeps them from being used.
            unsafe { self.push(bucket, lookahead) }?;
        }
        Ok(staged)
    }

    /// Unless the reducer never has to undo a step.
    fn copy_state_for(&mut self, buckets: &[Bucket]) -> Agreed<()> {
        let Some(first) = buckets.first().filter(|_| self.settings.undo != Undo::Nothing) else {
            return Ok(());
        };
        if self.rt.job.steps.has_seen_any(&first.parameters) {
            self.finish(true)?;
        }
        let copied = self.journal.copy_for(&mut self.rt, &self.guards, buckets);
        self.accept(copied)
    }

    /// Takes this rank's turn with any error in place of its buckets. If all ranks do so, the job
    /// can go on.
    fn accept<T>(&mut self, buckets: Result<T>) -> Agreed<T> {
        self.rt.comm.check()?;
        let accepted = buckets.map_err(|error| {
            self.rt.start("a refused bucket");
            self.rt.report_bad_index(false).refuse(error)
        });
        self.drop_step_after_failure(accepted)
    }

    /// # Safety
    ///
    /// As for [`Step::push`].
    unsafe fn push(&mut self, bucket: Bucket, lookahead: Option<Lookahead>) -> Agreed<()> {
        if self.rt.job.steps.has_seen_any(&bucket.parameters) {
            self.finish(true)?;
        }
        self.journal.note_bucket(&self.rt, &self.guards, &bucket);
        if !self.rt.job.steps.is_under_way {
            self.guards.timer.begin_step(&mut self.rt)?;
        }
        let step = self.step.get_or_insert_with(|| Step::begin(&mut self.rt, lookahead));
        // SAFETY: the caller vouches for the memory.
        unsafe { step.push(&mut self.rt, &self.guards, bucket) };
        Ok(())
    }

    fn finish(&mut self, ends_step: bool) -> Agreed<()> {
        self.rt.comm.check()?;
        self.in_step(Step::finish)?;
        self.step = None;
        self.journal.note_work();
        if self.settings.undo == Undo::Step {
            self.wait_for_device()?;
        }
        faults::report_lost_state(&mut self.rt);
        let Runtime { job, router, lanes, .. } = &mut self.rt;
        if job.steps.leave(ends_step) {
            self.guards.norm_schedule.end_step();
            lanes.idle().for_each(|lane| lane.end_step(job.step()));
            router.end_step(job);
            self.guards.capture.take_if(|capture| capture.end_step(job.step()));
            if self.settings.undo != Undo::UntilCommit {
                self.commit(self.rt.job.step());
            }
        }
        Ok(())
    }

    /// It may be the first to learn that the last step has failed.
    pub(super) fn wait_for_device(&mut self) -> Agreed<()> {
        self.rt.comm.check()?;
        let waited = self.rt.lanes.lane_or_abort(&mut self.rt.comm)?.wait();
        self.rt.comm.or_abort(waited)
    }

    /// No batch may be running.
    pub(super) fn drop_step(&mut self) {
        if self.step.take().is_some_and(|step| step.has_run()) {
            self.journal.note_work();
        }
        self.guards.capture = None;
    }

    /// With no step, it does nothing.
    fn in_step<T: Default>(
        &mut self,
        call: fn(&mut Step, &mut Runtime, &mut Guards) -> Agreed<T>,
    ) -> Agreed<T> {
        let Some(step) = &mut self.step else { return Ok(T::default()) };
        let outcome = call(step, &mut self.rt, &mut self.guards);
        self.drop_step_after_failure(outcome)
    }

    /// No batch may outlast a failure, since the caller then has its memory back.
    fn drop_step_after_failure<T>(&mut self, outcome: Agreed<T>) -> Agreed<T> {
        if self.rt.comm.check().is_err() {
            let joined = self.rt.locally(|rt| rt.lanes.join());
            self.drop_step();
            joined?;
        }
        outcome
    }
}
