use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::message::Pattern;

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
    /// Agreement headers, flags and padding handed to collectives.
    pub control_bytes: u64,
    /// Collectives that ran, apart from agreements.
    pub messages: u64,
    /// Header exchanges.
    pub agreements: u64,
    /// Recordings that were planned and compiled, since no kept plan fitted them.
    pub plans: u64,
    /// Buckets that ran without a call to the hook, which had promised to repeat itself.
    pub replays: u64,
    /// How many times fewer bytes than plain averaging the hook has put on the links, counted for
    /// at least 2 ranks. None until it has sent any.
    pub compression: Option<f64>,
    /// How long the trainer has stood still for its results. Work beside backward is left out.
    pub wait_seconds: f64,
    /// Time by stage.
    pub seconds: Seconds,
    /// What runs the hook's ops now.
    pub kernels: Kernels,
    /// Numbers that the hook reports.
    pub metrics: BTreeMap<String, f64>,
    /// The counts and times of the last 100 steps, or of those since a swap or a load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recent: Option<Box<Self>>,
    #[serde(skip)]
    pub(crate) payload: Payload,
}

/// What runs a hook's ops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kernels {
    /// The CPU's.
    #[default]
    Cpu,
    /// GPU kernels that were compiled for the hook's formulas.
    Generated,
    /// GPU kernels that interpret them, which is slower and needs no compiler.
    Interpreted,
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

    pub fn add(&mut self, pattern: Pattern, bytes: u64) {
        *match pattern {
            Pattern::AllReduce(_) => &mut self.all_reduce,
            Pattern::AllGather => &mut self.all_gather,
            Pattern::AllToAll | Pattern::Broadcast { .. } => &mut self.passed_once,
        } += bytes;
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
    /// How many times fewer bytes than plain averaging this puts on the links, of at least 2 ranks.
    pub(crate) fn link_compression(&self, world_size: usize) -> f64 {
        let on_links = |payload: Payload| payload.link_bytes(world_size.max(2));
        on_links(Payload::dense(self.dense_bytes)) / on_links(self.payload)
    }

    pub(crate) fn with_compression(self, world_size: usize) -> Self {
        let compression = (self.payload.total() > 0).then(|| self.link_compression(world_size));
        Self { compression, ..self }
    }

    pub(crate) fn add_bytes(&mut self, other: &Self) {
        combine(self.bytes_beside(other), u64::saturating_add);
    }

    /// Adds another's counts and times.
    pub(crate) fn absorb(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add, |own, other| own + other);
    }

    /// The counts and times that have come since `earlier`.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let mut since = Self { steps: self.steps.saturating_sub(earlier.steps), ..self.clone() };
        since.combine(earlier, u64::saturating_sub, |now, then| (now - then).max(0.0));
        since
    }

    fn bytes_beside(&mut self, other: &Self) -> [(&mut u64, u64); 9] {
        [
            (&mut self.dense_bytes, other.dense_bytes),
            (&mut self.sent_bytes, other.sent_bytes),
            (&mut self.received_bytes, other.received_bytes),
            (&mut self.link_bytes, other.link_bytes),
            (&mut self.intra_node_bytes, other.intra_node_bytes),
            (&mut self.control_bytes, other.control_bytes),
            (&mut self.payload.all_reduce, other.payload.all_reduce),
            (&mut self.payload.all_gather, other.payload.all_gather),
            (&mut self.payload.passed_once, other.payload.passed_once),
        ]
    }

    fn combine(&mut self, other: &Self, counts: fn(u64, u64) -> u64, times: fn(f64, f64) -> f64) {
        combine(self.bytes_beside(other), counts);
        let events = [
            (&mut self.messages, other.messages),
            (&mut self.agreements, other.agreements),
            (&mut self.plans, other.plans),
            (&mut self.replays, other.replays),
        ];
        combine(events, counts);
        let Seconds { guest, plan, agree, compute, communicate } = other.seconds;
        let seconds = [
            (&mut self.wait_seconds, other.wait_seconds),
            (&mut self.seconds.guest, guest),
            (&mut self.seconds.plan, plan),
            (&mut self.seconds.agree, agree),
            (&mut self.seconds.compute, compute),
            (&mut self.seconds.communicate, communicate),
        ];
        combine(seconds, times);
    }
}

fn combine<T: Copy, const N: usize>(pairs: [(&mut T, T); N], with: fn(T, T) -> T) {
    pairs.into_iter().for_each(|(own, other)| *own = with(*own, other));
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
