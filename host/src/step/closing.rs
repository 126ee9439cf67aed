//! What comes before the caller gets its results: the checks that need a finished run, and
//! falling back if the hook has failed.

use super::{Dispatcher, Script};
use crate::agreement::Position;
use crate::job::pace::Pace;
use crate::route::Route;
use crate::{Error, Result};

impl Dispatcher {
    pub(super) fn close(&mut self) -> Result<()> {
        self.group.finish()?;
        let position = self.position("the end of its buckets");
        self.bound_residuals(&position)?;
        self.check_run(&position)?;
        let sizes = self.arrivals.iter().map(|each| each.bucket.whole_bytes(&self.job.parameters));
        self.job.pace = Pace {
            dense_bytes: sizes.sum::<usize>() as u64,
            sent_bytes: self.payload() - self.earlier_payload,
            scratch_bytes: self.group.scratch_bytes,
        };
        self.is_stateless = !self.group.control.any_has_state();
        self.leave_node(&position)
    }

    /// A different result or a bad index shows only in the run.
    fn check_run(&mut self, position: &Position) -> Result<()> {
        if self.route.is_check_due(&self.job) {
            let results = self
                .arrivals
                .iter()
                .flat_map(|arrival| Route::results(&self.job, &arrival.bucket, &arrival.used));
            let (results, lane) = (results.collect::<Vec<_>>(), self.group.lane()?);
            // SAFETY: the buckets are live, and have run.
            let checksum = lane.wait().and_then(|()| unsafe { lane.backend.checksum(&results) });
            let checksum = checksum.map_err(|error| self.group.fail(position, error))?;
            // A rank that has run out of data has a stale loss scale, and so another result.
            let abstains = self.arrivals.iter().any(|arrival| arrival.bucket.is_shadow);
            self.group.control(true).compare_results(position, (!abstains).then_some(checksum))
        } else if self.route.may_fall_back() {
            // Unlike a wait for the status words alone, this one has the transport's timeout.
            let waited = self.group.lane()?.wait();
            self.group.lanes.remember(waited)?;
            self.group.control(true).barrier(position)
        } else {
            Ok(())
        }
    }

    /// Copies a bucket that is about to be reduced in place, if that may have to be undone.
    pub(super) fn back_up(&mut self, index: usize) -> Result<()> {
        let arrival = &mut self.arrivals[index];
        if !self.route.may_fall_back() || arrival.bucket.len == 0 {
            return Ok(());
        }
        let (backend, bytes) = (&mut *self.group.lane()?.backend, arrival.bucket.bytes());
        if !std::mem::replace(&mut self.has_backups, true) {
            self.backups.reset(backend)?;
        }
        let backup = self.backups.allocate(backend, bytes)?;
        // SAFETY: the bucket is live, and the backup is new and as large.
        unsafe { backend.copy(backup, arrival.bucket.address, bytes) }?;
        arrival.backup = Some(backup);
        Ok(())
    }

    /// `error` is one that all ranks have.
    pub(super) fn may_fall_back(&mut self, error: &Error) -> bool {
        matches!(error, Error::Hook(_) | Error::OutOfMemory(_))
            && self.route.may_fall_back()
            && !self.was_refused()
            && self.group.lanes.finish().is_ok()
    }

    /// Puts every undelivered bucket back as it came, to be averaged by the host. Ranks hear of a
    /// failure at different buckets, so all start again from the first.
    pub(super) fn fall_back(&mut self, error: &Error) -> Result<()> {
        self.group.restart();
        let lane = self.group.lane()?;
        for arrival in &mut self.arrivals {
            if let Some(backup) = arrival.backup.take() {
                // SAFETY: both are live and of this size, and no batch is running.
                unsafe {
                    lane.backend.copy(arrival.bucket.address, backup, arrival.bucket.bytes())
                }?;
            }
        }
        lane.wait()?;
        self.group.control(true).has_bad_index = false;
        (self.recorded, self.backups, self.group.script) =
            (0, Default::default(), Script::default());
        self.job.pace = Pace::default();
        self.route.fall_back(&mut self.job, error);
        Ok(())
    }
}
