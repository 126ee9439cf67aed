//! Learns from the device of steps that were not finite, and tells the user what they have cost.

use crate::runtime::Runtime;
use crate::text;

const ADVICE: &str = "the residual included; look for a huge gradient or a division by zero";

/// Unless it `waits`, only of the steps that the device has finished.
pub fn collect(Runtime { job, router, lanes, comm }: &mut Runtime, waits: bool) {
    let (has_state, mut has_overflowed) = (!comm.is_stateless, false);
    for lane in lanes.idle() {
        let faults = lane.backend.take_faults(waits && has_state);
        comm.suspect_state(faults.is_non_finite && has_state);
        comm.facts.has_lost_state |= faults.has_lost_state;
        has_overflowed |= faults.has_overflowed;
    }
    if has_overflowed && has_state {
        job.warn(&format!(
            "the hook {} overflowed, which zeroed the state of that bucket on all ranks, {ADVICE}",
            router.hooks.name
        ));
    }
}

pub fn report_lost_state(rt: &mut Runtime) {
    let ranks = std::mem::take(&mut rt.comm.facts.ranks_that_lost_state);
    if !ranks.is_empty() {
        rt.job.warn(&format!(
            "the hook {} overflowed after its last collective on {}, which zeroed the state of that bucket there, {ADVICE}",
            rt.router.hooks.name,
            text::ranks(&Vec::from_iter(ranks))
        ));
    }
}
