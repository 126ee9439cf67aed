//! Exchanges headers over the control transport.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use super::difference::{Work, different_work, failure, mismatch, relayed_failure};
use super::gather::gather;
use super::header::{
    FAILED, HAS_LOST_STATE, HAS_STATE, Header, IS_REPEATABLE, Phase, RELAYED, SUSPECTS_STATE,
    Verdict, judge,
};
use crate::plan::Plan;
use crate::stats::{Stats, timed};
use crate::transport::SharedTransport;
use crate::{Error, Kernels, Result};

/// Where a rank is in the job. All ranks must be at the same position.
#[derive(Clone, Debug, Default)]
pub struct Position {
    pub hook: String,
    pub step: u64,
    pub epoch: u64,
    pub layout: u64,
    /// The layout in words.
    pub bucket: String,
}

/// A plan that this rank wants to run.
pub struct Proposal<'a> {
    pub position: &'a Position,
    pub plan: &'a Plan,
    /// Its [`calls_digest`](super::calls_digest).
    pub calls: u64,
    /// None if that is already agreed.
    pub kernels: Option<Kernels>,
}

/// What all ranks do about their proposals.
pub enum Decision {
    Run,
    /// Propose only the first so many.
    Fewer(usize),
    /// Propose them again with a message for each collective.
    Repack,
    /// Propose them again with interpreted kernels.
    Interpret,
}

/// What one rank brings to an exchange.
pub(super) enum Topic<'a> {
    Plans(&'a [Proposal<'a>]),
    Number(Phase, u64),
    /// With its code for the header.
    Error(Error, u8),
    /// With how many ranks have refused.
    Relayed(Error, usize),
}

/// One rank's end of all agreements. They are small, and in main memory.
pub struct Control {
    pub transport: SharedTransport,
    pub stats: Stats,
    /// These go into the next header.
    pub has_bad_index: bool,
    pub has_state: bool,
    pub is_repeatable: bool,
    /// Every rank that hears this takes it up.
    pub suspects_state: bool,
    pub has_lost_state: bool,
    pub scratch_bytes: u64,
    /// Those that have said so, until the caller takes them.
    pub ranks_that_lost_state: BTreeSet<usize>,
    /// Every rank's, from the last exchange.
    pub(super) headers: Vec<Header>,
    /// A bit for each parameter, which follows every header once marks have been exchanged.
    pub(super) marks: Vec<u8>,
    received: Vec<u8>,
}

impl Control {
    pub fn new(transport: SharedTransport) -> Self {
        Self {
            headers: vec![Header::default(); transport.world_size],
            transport,
            stats: Stats::default(),
            has_bad_index: false,
            has_state: false,
            is_repeatable: false,
            suspects_state: false,
            has_lost_state: false,
            scratch_bytes: 0,
            ranks_that_lost_state: BTreeSet::new(),
            marks: Vec::new(),
            received: Vec::new(),
        }
    }

    /// An error is one that all ranks have. `position` is that of the first proposal.
    pub fn propose(&mut self, position: &Position, proposals: &[Proposal]) -> Result<Decision> {
        self.exchange(position, Topic::Plans(proposals))
    }

    /// The most that any rank told of in the last exchange.
    pub fn most_scratch_bytes(&self) -> u64 {
        self.headers.iter().map(|header| header.scratch_bytes).max().unwrap_or(0)
    }

    /// As of the last exchange.
    pub fn any_has_state(&self) -> bool {
        self.headers.iter().any(|header| header.facts & HAS_STATE != 0)
    }

    /// As of the last exchange.
    pub fn all_are_repeatable(&self) -> bool {
        self.headers.iter().all(|header| header.facts & IS_REPEATABLE != 0)
    }

    /// Whether the last exchange ended in an error from another group of ranks.
    pub fn was_relayed(&self) -> bool {
        self.headers.iter().any(|header| header.failed == RELAYED)
    }

    /// Every rank's marks, from the last exchange.
    pub(super) fn all_marks(&self) -> impl Iterator<Item = &[u8]> {
        let each = self.received.chunks(size_of::<Header>() + self.marks.len());
        each.map(|sent| &sent[size_of::<Header>()..])
    }

    pub(super) fn exchange(&mut self, position: &Position, mut topic: Topic) -> Result<Decision> {
        if std::mem::take(&mut self.has_bad_index) {
            let cause = "a gather or scatter that has just run had an index out of range";
            topic = match topic {
                Topic::Error(error, _) | Topic::Relayed(error, _) => Topic::Error(error, FAILED),
                _ => Topic::Error(Error::Hook(cause.into()), FAILED),
            };
        }
        let own = self.header(position, &topic);
        self.swap_headers(own)?;
        while judge(&self.headers) == Verdict::Postponed && own.phase != Phase::Inspection as u8 {
            self.swap_headers(own)?;
        }

        let (transport, headers) = (&mut **self.transport.lock(), &self.headers);
        let ranks = &self.transport.names[..];
        let each = |describe: fn(&Header) -> String| headers.iter().map(describe).collect();
        Err(match judge(headers) {
            Verdict::Run | Verdict::Postponed => return Ok(Decision::Run),
            Verdict::Fewer(count) => return Ok(Decision::Fewer(count)),
            Verdict::Repack => return Ok(Decision::Repack),
            Verdict::Interpret => return Ok(Decision::Interpret),
            Verdict::Failed => {
                let own = match topic {
                    Topic::Error(error, _) if !self.was_relayed() => Some(error),
                    Topic::Relayed(error, _) => Some(error),
                    _ => None,
                };
                let errors = ranks.iter().copied().zip(gather(transport, &own)?);
                match self.was_relayed() {
                    true => relayed_failure(errors),
                    false => failure(position, headers[0].step, errors),
                }
            }
            Verdict::DifferentSteps => mismatch(
                ranks,
                each(|header| format!("reached step {}", header.step)),
                "every rank must reduce every step",
            ),
            Verdict::DifferentEpochs => mismatch(
                ranks,
                each(|header| format!("epoch {}", header.epoch)),
                "set the epoch on every rank at the same step, which is outside DDP's `join`",
            ),
            Verdict::DifferentWork => {
                different_work(position, ranks, &gather(transport, &Work::list(position, &topic))?)
            }
        })
    }

    fn header(&self, position: &Position, topic: &Topic) -> Header {
        let Position { step, epoch, layout, .. } = *position;
        let facts = [
            (self.has_state, HAS_STATE),
            (self.is_repeatable, IS_REPEATABLE),
            (self.suspects_state, SUSPECTS_STATE),
            (self.has_lost_state, HAS_LOST_STATE),
        ];
        let facts = facts.into_iter().map(|(holds, bit)| u8::from(holds) * bit).sum();
        let scratch_bytes = self.scratch_bytes;
        let header = Header { facts, scratch_bytes, step, epoch, layout, ..Header::default() };
        match *topic {
            Topic::Error(_, failed) => Header { failed, ..header },
            Topic::Relayed(_, refusals) => {
                Header { failed: RELAYED, packing: refusals as u64, ..header }
            }
            Topic::Number(phase, packing) => Header { phase: phase as u8, packing, ..header },
            Topic::Plans(proposals) => {
                let digest = |field: fn(&Proposal) -> u64| {
                    let mut digest = Xxh3Default::new();
                    proposals.iter().for_each(|proposal| field(proposal).hash(&mut digest));
                    digest.finish()
                };
                let are_final = proposals.iter().all(|proposal| proposal.plan.packing.is_final);
                let kinds = proposals.iter().filter_map(|proposal| proposal.kernels);
                Header {
                    phase: if are_final { Phase::Buckets } else { Phase::Read } as u8,
                    kernels: kinds.fold(0, |bits, kind| bits | 1 << kind as u8),
                    plans: proposals.len() as u32,
                    layout: digest(|proposal| proposal.position.layout),
                    calls: digest(|proposal| proposal.calls),
                    packing: digest(|proposal| proposal.plan.digest),
                    ..header
                }
            }
        }
    }

    fn swap_headers(&mut self, own: Header) -> Result<()> {
        let sent = [bytemuck::bytes_of(&own), &self.marks].concat();
        self.headers.fill(Header::default());
        self.received.resize(sent.len() * self.headers.len(), 0);
        let swap = || self.transport.lock().all_gather(&sent, &mut self.received);
        timed(&mut self.stats.seconds.agree, swap)?;
        for (header, bytes) in self.headers.iter_mut().zip(self.received.chunks(sent.len())) {
            *header = bytemuck::pod_read_unaligned(&bytes[..size_of::<Header>()]);
        }
        self.suspects_state |= self.headers.iter().any(|header| header.facts & SUSPECTS_STATE != 0);
        self.has_lost_state = false;
        let losers = self
            .transport
            .names
            .iter()
            .zip(&self.headers)
            .filter(|(_, header)| header.facts & HAS_LOST_STATE != 0);
        self.ranks_that_lost_state.extend(losers.map(|(&rank, _)| rank));
        self.stats.agreements += 1;
        self.stats.control_bytes += sent.len() as u64;
        Ok(())
    }
}
