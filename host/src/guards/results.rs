//! The checks that need a finished run: a different result or a bad index shows only there.

use crate::Bucket;
use crate::comm::{Agreed, Among};
use crate::runtime::Runtime;

pub fn check(rt: &mut Runtime, buckets: &[Bucket]) -> Agreed<()> {
    if !rt.router.is_check_due(&rt.job) {
        return if rt.router.may_fall_back() { rt.wait_for_peers() } else { Ok(()) };
    }
    let checksum = rt.locally(|Runtime { job, lanes, .. }| {
        // The results that the host averages count, as it may add a residual.
        let spans = buckets
            .iter()
            .flat_map(|bucket| bucket.only_active(bucket.spans(&job.parameters, bucket.address)));
        let (results, lane) = (Vec::from_iter(spans.map(|(_, span)| span)), lanes.lane()?);
        lane.wait()?;
        // SAFETY: the buckets are live, and have run.
        Ok(unsafe { lane.backend.checksum(&results) }?)
    })?;
    // A rank that has run out of data has a stale loss scale, and so another result.
    let checksum = buckets.iter().all(|bucket| !bucket.has_joined).then_some(checksum);
    rt.report_bad_index(true).compare_results(Among::Peers, checksum)?;
    // Elsewhere a node's ranks have other shares, or get each other's results.
    match rt.job.topology.is_exact() {
        true => rt.comm.compare_results(Among::Node, checksum),
        false => Ok(()),
    }
}
