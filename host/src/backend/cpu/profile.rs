//! Adds up the time of each kind of pass, for `gradhook run --profile`.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::plan::{Pass, Plan, Unfused};

/// Passes of the same ops, at the same point of their buckets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PassKind {
    /// How many of the plan's messages come before it.
    pub segment: usize,
    pub ops: Vec<String>,
    pub unfused: Unfused,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PassTotals {
    /// Its place among the kinds, as they first ran.
    order: usize,
    pub count: u64,
    pub seconds: f64,
}

#[derive(Default)]
pub struct Profiler(Mutex<HashMap<PassKind, PassTotals>>);

impl Profiler {
    pub(super) fn time(&self, plan: &Plan, segment: usize, pass: &Pass, run: impl FnOnce()) {
        let seconds = thread_seconds(run);
        let ops = match pass.unfused {
            // There are many kinds, and a hook's author can change none.
            Unfused::ByHost => vec!["the host's own".into()],
            _ => pass.ops.iter().map(|&index| plan.ops[index].summary()).collect(),
        };
        let mut kinds = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let first = PassTotals { order: kinds.len(), ..PassTotals::default() };
        let totals = kinds.entry(PassKind { segment, ops, unfused: pass.unfused }).or_insert(first);
        totals.count += 1;
        totals.seconds += seconds;
    }

    /// In the order that they run in.
    pub fn passes(&self) -> Vec<(PassKind, PassTotals)> {
        let mut passes =
            Vec::from_iter(self.0.lock().unwrap_or_else(PoisonError::into_inner).clone());
        passes.sort_by_key(|(kind, totals)| (kind.segment, totals.order));
        passes
    }
}

/// This thread's CPU time. Ranks may share a core, and a clock would count the others' turns.
pub fn thread_seconds(work: impl FnOnce()) -> f64 {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it writes only `time`.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + 1e-9 * time.tv_nsec as f64
    };
    let start = now();
    work();
    now() - start
}
