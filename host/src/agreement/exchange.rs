//! Exchanges headers, and puts any disagreement into words that are the same on all ranks.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use super::gather::{contrast, gather, merge};
use super::header::{FAILED, Header, Phase, Verdict, judge};
use super::{Bound, Lane, Place};
use crate::plan::{Collective, Pattern, Plan};
use crate::stats::timed;
use crate::transport::Operator;
use crate::{Error, Kernels, Result, text};

/// What one rank brings to an agreement.
pub(super) enum Offer<'a> {
    Plan(&'a Bound),
    Number(u64),
    /// With its code for the header.
    Error(Error, u32),
}

impl Offer<'_> {
    fn calls(&self) -> impl Iterator<Item = Call> {
        let plan = if let Self::Plan(bound) = self { Some(&bound.executable.plan) } else { None };
        plan.into_iter().flat_map(|plan| plan.collectives().map(|call| Call::new(call, plan)))
    }

    fn header(&self, place: &Place) -> Header {
        let (failed, phase, packing) = match *self {
            Self::Plan(bound) => {
                let Plan { packing, digest, .. } = bound.executable.plan;
                (0, if packing.is_final { Phase::EndOfBucket } else { Phase::Read }, digest)
            }
            Self::Number(number) => (0, Phase::BetweenBuckets, number),
            Self::Error(_, code) => (code, Phase::BetweenBuckets, 0),
        };
        let mut digest = Xxh3Default::new();
        self.calls().for_each(|call| call.hash(&mut digest));
        let Place { step, epoch, layout, .. } = *place;
        let kernels = if let Self::Plan(bound) = self { bound.kernels } else { Kernels::Cpu };
        let (phase, kernels) = (phase as u16, kernels as u16);
        Header { failed, phase, kernels, step, epoch, layout, calls: digest.finish(), packing }
    }
}

impl Lane {
    /// Gives `Run`, `Repack`, `Interpret` or an error.
    pub(super) fn exchange(&mut self, place: &Place, mut offer: Offer) -> Result<Verdict> {
        if self.backend.take_bad_index() {
            let cause = "a gather or scatter that has just run had an index out of range";
            offer = match offer {
                Offer::Error(error, _) => Offer::Error(error, FAILED),
                _ => Offer::Error(Error::Hook(cause.into()), FAILED),
            };
        }
        let header = offer.header(place);
        let (transport, headers) = (&mut *self.transport, &mut self.headers);
        headers.fill(Header::default());
        timed(&mut self.stats.seconds.agree, || {
            transport.all_gather(bytemuck::bytes_of(&header), bytemuck::cast_slice_mut(headers))
        })?;
        self.stats.agreements += 1;
        self.stats.control_bytes += size_of::<Header>() as u64;

        let mismatch = |values: Vec<String>, fix: &str| {
            let difference = contrast(values, "").unwrap_or_else(|| "ranks differ".into());
            Error::Mismatch(format!("{difference}; {fix}"))
        };
        let each = |describe: fn(&Header) -> String| headers.iter().map(describe).collect();
        Err(match judge(headers) {
            verdict @ (Verdict::Run | Verdict::Repack | Verdict::Interpret) => return Ok(verdict),
            Verdict::Failed => {
                let own = if let Offer::Error(error, _) = offer { Some(error) } else { None };
                failure(place, headers[0].step, gather(transport, &own)?)
            }
            Verdict::DifferentSteps => mismatch(
                each(|header| format!("reached step {}", header.step)),
                "every rank must reduce every step",
            ),
            Verdict::DifferentEpochs => mismatch(
                each(|header| format!("epoch {}", header.epoch)),
                "set the epoch on every rank at the same step, which is outside DDP's `join`",
            ),
            Verdict::DifferentBuckets => mismatch(
                gather(transport, &place.bucket)?,
                "every rank must make the same calls, and reduce the same buckets in the same order",
            ),
            Verdict::DifferentCalls => {
                let reads = header.phase == Phase::Read as u16;
                let end = if reads { "a read" } else { "no more collectives" };
                let own: Vec<String> =
                    offer.calls().map(|call| call.to_string()).chain([end.into()]).collect();
                different_calls(place, &gather(transport, &own)?)
            }
        })
    }
}

fn failure(place: &Place, step: u64, errors: Vec<Option<Error>>) -> Error {
    let describe = |error: &Error, ranks: &[usize]| match error {
        Error::Hook(cause) => format!(
            "the hook {} failed on {} at step {step}: {cause}",
            place.hook,
            text::ranks(ranks)
        ),
        other => format!("on {} at step {step}: {other}", text::ranks(ranks)),
    };
    merge(errors, describe)
        .unwrap_or_else(|| Error::Transport("a rank failed and gave no cause".into()))
}

fn different_calls(place: &Place, calls: &[Vec<String>]) -> Error {
    let shortest = calls.iter().map(Vec::len).min().unwrap_or(0);
    let difference = (0..shortest).find_map(|position| {
        let contrast = contrast(calls.iter().map(|calls| calls[position].clone()), "")?;
        Some(format!("at collective {}, {contrast}", position + 1))
    });
    Error::Hook(format!(
        "the hook {} called different collectives on different ranks at step {}: {}",
        place.hook,
        place.step,
        difference.unwrap_or_default()
    ))
}

/// What must match between ranks in a collective.
#[derive(Hash)]
struct Call {
    pattern: Pattern,
    dtype: crate::DType,
    count: u64,
    scaled: bool,
}

impl Call {
    fn new(call: &Collective, plan: &Plan) -> Self {
        let operand = plan.operands[&call.source];
        Self {
            pattern: call.pattern,
            dtype: operand.dtype,
            count: call.source.len() as u64,
            scaled: operand.scaled,
        }
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pattern {
            Pattern::AllReduce(Operator::Sum) => write!(f, "an all-reduce (sum)"),
            Pattern::AllReduce(Operator::Max) => write!(f, "an all-reduce (max)"),
            Pattern::AllGather => write!(f, "an all-gather"),
            Pattern::AllToAll => write!(f, "an all-to-all"),
            Pattern::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
        }?;
        write!(
            f,
            " of {} {}{}",
            self.count,
            self.dtype,
            if self.scaled { " with a loss scale" } else { "" }
        )
    }
}
