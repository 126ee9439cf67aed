//! What comes before the caller gets its results: the checks that need a finished run.

use super::Dispatcher;
use crate::Result;
use crate::agreement::Position;
use crate::job::pace::Pace;
use crate::route::Router;

impl Dispatcher {
    pub(super) fn close(&mut self) -> Result<()> {
        self.group.finish()?;
        let position = self.position("the end of its buckets");
        self.bound_residuals(&position)?;
        self.pay_out(&position)?;
        self.check_run(&position)?;
        self.measure_layers(&position)?;
        let sizes = self.arrivals.iter().map(|each| each.bucket.whole_bytes(&self.job.parameters));
        self.job.pace = Pace {
            dense_bytes: sizes.sum::<usize>() as u64,
            sent_bytes: self.payload() - self.earlier_payload,
            scratch_bytes: self.group.scratch_bytes,
        };
        self.is_stateless = !self.group.control.any_has_state();
        self.leave_node(&position)?;
        self.publish_layers();
        Ok(())
    }

    /// If closing would wait for the device, and would launch no collective, this launches the
    /// buckets that are enqueued or held, and says true. Another thread may then close.
    pub fn launch_before_checks(&mut self) -> Result<bool> {
        self.advance_or_fall_back(false)?;
        let waits = self.router.is_check_due(&self.job) || self.router.is_measuring(&self.job);
        let may_launch =
            self.node.is_some() || self.router.may_fall_back() || self.looks_at_residuals();
        if !waits || may_launch || self.may_pay_out() || self.recorded < self.arrivals.len() {
            return Ok(false);
        }
        self.group.finish().map(|()| true).or_else(|error| self.fail(error))
    }

    /// A different result or a bad index shows only in the run.
    fn check_run(&mut self, position: &Position) -> Result<()> {
        if self.router.is_check_due(&self.job) {
            let results = self
                .arrivals
                .iter()
                .flat_map(|arrival| Router::results(&self.job, &arrival.bucket, &arrival.used));
            let (results, lane) = (results.collect::<Vec<_>>(), self.group.lane()?);
            // SAFETY: the buckets are live, and have run.
            let checksum = lane.wait().and_then(|()| unsafe { lane.backend.checksum(&results) });
            let checksum = checksum.map_err(|error| self.group.fail(position, error))?;
            // A rank that has run out of data has a stale loss scale, and so another result.
            let abstains = self.arrivals.iter().any(|arrival| arrival.bucket.is_shadow);
            let checksum = (!abstains).then_some(checksum);
            self.group.control(true).compare_results(position, checksum)?;
            // Elsewhere a node's ranks have other shares, or get each other's results.
            match self.job.topology.is_exact() {
                true => {
                    self.exchange_in_node(position, |node| node.compare_results(position, checksum))
                }
                false => Ok(()),
            }
        } else if self.router.may_fall_back() {
            // Unlike a wait for the status words alone, this one has the transport's timeout.
            let waited = self.group.lane()?.wait();
            self.group.lanes.remember(waited)?;
            self.group.control(true).barrier(position)
        } else {
            Ok(())
        }
    }
}
