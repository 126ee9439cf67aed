//! Exchanges headers with one set of ranks.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3Default;

use super::difference::{Activity, Work, different_work, failure};
use super::gather::{contrast_among, gather};
use super::header::{
    Decision, FAILED, HAS_LOST_STATE, HAS_STATE, Header, IS_REPEATABLE, Phase, REFUSED, RELAYED,
    SUSPECTS_STATE, Verdict, judge,
};
use crate::plan::Plan;
use crate::stats::{Stats, timed};
use crate::transport::SharedTransport;
use crate::{Error, Kernels, Result};

/// Where a rank is in the job. All ranks must be at the same position.
#[derive(Clone, Debug, Default)]
pub struct Position {
    pub hook: Arc<str>,
    pub step: u64,
    pub epoch: u64,
    pub layout: u64,
    pub activity: Activity,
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

/// What one rank brings to an exchange.
pub(super) enum Topic<'a> {
    Plans(&'a [Proposal<'a>]),
    Number(Phase, u64),
    /// With its code for the header, and if it is relayed, how many ranks have refused.
    Error(Error, u8, usize),
}

/// What travels with every header.
#[derive(Default)]
pub struct Facts {
    pub has_bad_index: bool,
    pub has_state: bool,
    pub is_repeatable: bool,
    /// Every rank that hears this takes it up.
    pub suspects_state: bool,
    pub has_lost_state: bool,
    /// What this rank's buckets have taken so far in the step.
    pub scratch_bytes: u64,
    /// Those launched with no header so far. Ranks compare this only after a failure.
    pub batches: u64,
    /// Those that have said so, until the caller takes them.
    pub ranks_that_lost_state: BTreeSet<usize>,
}

/// Its messages are small, and in main memory.
pub(super) struct Channel {
    pub transport: SharedTransport,
    pub stats: Stats,
    /// Every rank's, from the last exchange.
    pub headers: Vec<Header>,
    /// A bit for each parameter, which follows every header once masks have been exchanged.
    pub used_mask: Vec<u8>,
    /// The last exchange has failed, and some rank had launched collectives that another never will.
    pub is_out_of_step: bool,
    received: Vec<u8>,
}

impl Channel {
    pub fn new(transport: SharedTransport) -> Self {
        let (stats, headers, used_mask, is_out_of_step, received) = Default::default();
        Self { transport, stats, headers, used_mask, is_out_of_step, received }
    }

    /// Whether the last exchange ended in an error from another set of ranks.
    pub fn was_relayed(&self) -> bool {
        self.headers.iter().any(|header| header.failed == RELAYED)
    }

    /// How many ranks have refused, as the last exchange told.
    pub fn refusals(&self) -> usize {
        let each = self.headers.iter().map(|header| match header.failed {
            RELAYED => header.packing as usize,
            failed => usize::from(failed == REFUSED),
        });
        each.fold(0, usize::saturating_add)
    }

    /// Every rank's [`Topic::Number`], from the last exchange.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.headers.iter().map(|header| header.packing)
    }

    pub fn union_of_masks(&self) -> Vec<u8> {
        let mut any = self.used_mask.clone();
        for sent in self.received.chunks(size_of::<Header>() + any.len()) {
            any.iter_mut().zip(&sent[size_of::<Header>()..]).for_each(|(any, byte)| *any |= byte);
        }
        any
    }

    /// The outer error is the transport's. The inner one is the same on all these ranks.
    pub fn exchange(
        &mut self,
        position: &Position,
        facts: &mut Facts,
        mut topic: Topic,
    ) -> Result<Result<Decision>> {
        if std::mem::take(&mut facts.has_bad_index) {
            let cause = "a gather or scatter that has just run had an index out of range";
            topic = match topic {
                Topic::Error(error, ..) => Topic::Error(error, FAILED, 0),
                _ => Topic::Error(Error::Hook(cause.into()), FAILED, 0),
            };
        }
        let position = match topic {
            Topic::Plans([first, ..]) => first.position,
            _ => position,
        };
        let own = header(position, facts, &topic);
        self.swap_headers(own, facts)?;
        while judge(&self.headers) == Verdict::Postponed && own.phase != Phase::Inspection as u8 {
            self.swap_headers(own, facts)?;
        }

        let (transport, headers) = (&mut **self.transport.lock(), &self.headers);
        let ranks = &self.transport.names[..];
        let mismatch = |describe: fn(&Header) -> String, fix| {
            let difference = contrast_among(ranks, headers.iter().map(describe), "");
            Error::Mismatch(format!("{}; {fix}", difference.unwrap_or_default()))
        };
        Ok(Err(match judge(headers) {
            Verdict::Go(decision) => return Ok(Ok(decision)),
            Verdict::Postponed => return Ok(Ok(Decision::Run)),
            Verdict::Failed => {
                let own = match topic {
                    Topic::Error(error, failed, _) if failed == RELAYED || !self.was_relayed() => {
                        Some(error)
                    }
                    _ => None,
                };
                let all = gather(transport, &(own, facts.batches))?;
                self.is_out_of_step = all.iter().any(|&(_, batches)| batches != facts.batches);
                let errors = ranks.iter().copied().zip(all.into_iter().map(|(error, _)| error));
                failure(&position.hook, headers[0].step, self.was_relayed(), errors)
            }
            Verdict::DifferentSteps => mismatch(
                |header| format!("reached step {}", header.step),
                "every rank must reduce every step",
            ),
            Verdict::DifferentEpochs => mismatch(
                |header| format!("epoch {}", header.epoch),
                "set the epoch on every rank at the same step, which is outside DDP's `join`",
            ),
            Verdict::DifferentWork => {
                different_work(position, ranks, &gather(transport, &Work::list(position, &topic))?)
            }
        }))
    }

    fn swap_headers(&mut self, own: Header, facts: &mut Facts) -> Result<()> {
        let sent = [bytemuck::bytes_of(&own), &self.used_mask].concat();
        self.received.resize(sent.len() * self.transport.world_size, 0);
        let swap = || self.transport.lock().all_gather(&sent, &mut self.received);
        timed(&mut self.stats.seconds.agree, swap)?;
        self.headers.clear();
        facts.has_lost_state = false;
        for (&rank, bytes) in self.transport.names.iter().zip(self.received.chunks(sent.len())) {
            let header: Header = bytemuck::pod_read_unaligned(&bytes[..size_of::<Header>()]);
            facts.suspects_state |= header.facts & SUSPECTS_STATE != 0;
            if header.facts & HAS_LOST_STATE != 0 {
                facts.ranks_that_lost_state.insert(rank);
            }
            self.headers.push(header);
        }
        self.stats.agreements += 1;
        self.stats.control_bytes += sent.len() as u64;
        Ok(())
    }
}

fn header(position: &Position, facts: &Facts, topic: &Topic) -> Header {
    let Position { step, epoch, layout, .. } = *position;
    let scratch_bytes = facts.scratch_bytes;
    let facts = [
        (facts.has_state, HAS_STATE),
        (facts.is_repeatable, IS_REPEATABLE),
        (facts.suspects_state, SUSPECTS_STATE),
        (facts.has_lost_state, HAS_LOST_STATE),
    ];
    let facts = facts.into_iter().map(|(holds, bit)| u8::from(holds) * bit).sum();
    let header = Header { facts, scratch_bytes, step, epoch, layout, ..Header::default() };
    match *topic {
        Topic::Error(_, failed, refusals) => Header { failed, packing: refusals as u64, ..header },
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
