use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::Kernels;

/// What one rank has done so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Completed steps.
    pub steps: u64,
    /// The gradients as given. Between nodes, only this rank's share of them.
    pub dense_bytes: u64,
    /// Payload handed to collectives, with indices, scales and padding.
    pub sent_bytes: u64,
    /// Payload that collectives handed back. An all-gather's includes this rank's own part.
    pub received_bytes: u64,
    /// What this rank would put on its links for that payload, with ring collectives.
    pub link_bytes: u64,
    /// What it would put on the links inside its node, when the hook works between nodes. All
    /// other counts are then of what goes between nodes.
    pub intra_node_bytes: u64,
    /// Agreement headers and flags handed to collectives.
    pub control_bytes: u64,
    /// Collectives that ran, apart from agreements.
    pub messages: u64,
    /// Header exchanges.
    pub agreements: u64,
    /// Recordings that were planned and compiled, since no kept plan fitted them.
    pub plans: u64,
    /// Buckets that ran without a call to the hook, which had promised to repeat itself.
    pub replays: u64,
    /// Time by stage.
    pub seconds: Seconds,
    /// What runs the hook's ops now.
    pub kernels: Kernels,
    /// Numbers that the hook reports.
    pub metrics: BTreeMap<String, f64>,
    #[serde(skip)]
    pub(crate) payload: Payload,
}

/// Bytes that took part in each kind of collective, by one rank's share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Payload {
    pub all_reduce: u64,
    pub all_gather: u64,
    /// In all-to-all and broadcast, where each byte crosses at most one of a rank's links.
    pub passed_once: u64,
}

impl Payload {
    pub fn dense(bytes: u64) -> Self {
        Self { all_reduce: bytes, ..Self::default() }
    }

    pub fn total(self) -> u64 {
        self.all_reduce + self.all_gather + self.passed_once
    }

    /// What each of this many ranks puts on its links, with ring collectives.
    pub fn link_bytes(self, world_size: usize) -> f64 {
        let (ranks, peers) = (world_size as f64, world_size.saturating_sub(1) as f64);
        let in_shares = 2.0 * self.all_reduce as f64 + self.passed_once as f64;
        peers * (in_shares / ranks + self.all_gather as f64)
    }
}

impl Stats {
    pub(crate) fn add_bytes(&mut self, other: &Self) {
        add([
            (&mut self.dense_bytes, other.dense_bytes),
            (&mut self.sent_bytes, other.sent_bytes),
            (&mut self.received_bytes, other.received_bytes),
            (&mut self.link_bytes, other.link_bytes),
            (&mut self.intra_node_bytes, other.intra_node_bytes),
            (&mut self.control_bytes, other.control_bytes),
            (&mut self.payload.all_reduce, other.payload.all_reduce),
            (&mut self.payload.all_gather, other.payload.all_gather),
            (&mut self.payload.passed_once, other.payload.passed_once),
        ]);
    }

    /// Adds another's counts and times.
    pub(crate) fn absorb(&mut self, other: &Self) {
        self.add_bytes(other);
        add([
            (&mut self.messages, other.messages),
            (&mut self.agreements, other.agreements),
            (&mut self.plans, other.plans),
            (&mut self.replays, other.replays),
        ]);
        let Seconds { guest, plan, agree, compute, communicate } = other.seconds;
        self.seconds.guest += guest;
        self.seconds.plan += plan;
        self.seconds.agree += agree;
        self.seconds.compute += compute;
        self.seconds.communicate += communicate;
    }
}

fn add<const N: usize>(counts: [(&mut u64, u64); N]) {
    counts.into_iter().for_each(|(total, count)| *total = total.saturating_add(count));
}

/// Wall-clock time by stage. `agree` and `communicate` include waiting for slower ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Seconds {
    /// In the sandbox: the hook's code, and checking and recording its calls.
    pub guest: f64,
    /// Scheduling, fusing, packing and compiling.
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
