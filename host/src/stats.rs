use std::collections::BTreeMap;
use std::time::Instant;

/// What one rank has done so far.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Completed steps.
    pub steps: u64,
    /// The gradients as given.
    pub dense_bytes: u64,
    /// Payload handed to collectives, with indices, scales and padding.
    pub sent_bytes: u64,
    /// Payload that collectives handed back. An all-gather's includes this rank's own part.
    pub received_bytes: u64,
    /// Agreement headers and flags handed to collectives.
    pub control_bytes: u64,
    /// Collectives that ran, apart from agreements.
    pub messages: u64,
    /// Header exchanges.
    pub agreements: u64,
    /// Time by stage.
    pub seconds: Seconds,
    /// Numbers that the hook reports.
    pub metrics: BTreeMap<String, f64>,
}

/// Wall-clock time by stage. `agree` and `communicate` include waiting for slower ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Seconds {
    /// In the sandbox: the hook's code, and checking and recording its calls.
    pub guest: f64,
    /// Scheduling, fusing and packing.
    pub plan: f64,
    /// Exchanging headers.
    pub agree: f64,
    /// Tensor ops.
    pub compute: f64,
    /// Collectives.
    pub communicate: f64,
}

impl Seconds {
    pub(crate) fn by_stage(&self) -> [(&'static str, f64); 5] {
        let Self { guest, plan, agree, compute, communicate } = *self;
        [
            ("guest", guest),
            ("plan", plan),
            ("agree", agree),
            ("compute", compute),
            ("communicate", communicate),
        ]
    }
}

pub(crate) fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *seconds += started.elapsed().as_secs_f64();
    result
}
