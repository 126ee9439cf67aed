//! Puts a disagreement into words that are the same on all ranks.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::channel::{Position, Proposal, Topic};
use super::gather::{contrast_among, merge};
use super::header::Phase;
use crate::message::{Operator, Pattern};
use crate::plan::Plan;
use crate::{DType, Error, Parameter, text};

const SAME_BUCKETS: &str =
    "every rank must make the same calls, and reduce the same buckets in the same order";

/// What a rank is doing. It is put into words only for an error.
#[derive(Clone, Debug, Default)]
pub enum Activity {
    #[default]
    Starting,
    Other(Arc<str>),
    Bucket {
        model: Arc<[Parameter]>,
        ends: [usize; 2],
        count: usize,
        dtype: DType,
        layout: u64,
    },
}

impl std::fmt::Display for Activity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Starting => Ok(()),
            Self::Other(words) => f.write_str(words),
            Self::Bucket { count: 0, dtype, .. } => write!(f, "an empty bucket in {dtype}"),
            Self::Bucket { model, ends, count, dtype, layout } => {
                let ([first, last], layout) = (ends.map(|end| model[end].name()), *layout as u16);
                match count {
                    1 => write!(f, "a bucket of `{first}` in {dtype}"),
                    _ => write!(
                        f,
                        "a bucket of {count} parameters from `{first}` to `{last}` (layout {layout:04x}) in {dtype}"
                    ),
                }
            }
        }
    }
}

/// What a rank was about to do with one bucket.
#[derive(Serialize, Deserialize)]
pub struct Work {
    bucket: String,
    /// Empty where the hook has had no say.
    calls: Vec<String>,
}

impl Work {
    pub(super) fn list(position: &Position, topic: &Topic) -> Vec<Self> {
        let planned = |Proposal { position, plan, .. }: &Proposal| {
            let end = if plan.packing.is_final { "no more collectives" } else { "a read" };
            let calls = calls(plan).map(|call| call.to_string()).chain([end.into()]).collect();
            Self { bucket: position.activity.to_string(), calls }
        };
        let bucket = position.activity.to_string();
        match topic {
            Topic::Plans(proposals) => proposals.iter().map(planned).collect(),
            Topic::Number(Phase::UsedMask, _) => {
                vec![Self { bucket: format!("{bucket} with `used`"), calls: Vec::new() }]
            }
            _ => vec![Self { bucket, calls: Vec::new() }],
        }
    }
}

/// Errors that are relayed name their ranks already.
pub fn failure(
    hook: &str,
    step: u64,
    is_relayed: bool,
    errors: impl Iterator<Item = (usize, Option<Error>)>,
) -> Error {
    let describe = |error: &Error, ranks: &[usize]| match (error, text::ranks(ranks)) {
        _ if is_relayed => error.to_string(),
        (Error::Hook(cause), ranks) => {
            format!("the hook {hook} failed on {ranks} at step {step}: {cause}")
        }
        (other, ranks) => format!("on {ranks} at step {step}: {other}"),
    };
    let no_cause = || Error::Transport("a rank failed and gave no cause".into());
    merge(errors, describe).unwrap_or_else(no_cause)
}

/// Blames the caller for the first bucket that differs, and the hook for the first collective.
pub fn different_work(position: &Position, ranks: &[usize], by_rank: &[Vec<Work>]) -> Error {
    let in_bucket = |index: usize| {
        let works = || by_rank.iter().map(|works| &works[index]);
        if let Some(buckets) = contrast_among(ranks, works().map(|work| work.bucket.clone()), "") {
            return Some(Error::Mismatch(format!("{buckets}; {SAME_BUCKETS}")));
        }
        let reads = works().any(|work| work.calls.last().is_some_and(|end| end == "a read"));
        if !reads && works().any(|work| work.calls.is_empty()) {
            return None;
        }
        let longest = works().map(|work| work.calls.len()).max().unwrap_or(0);
        (0..longest).find_map(|call| {
            let words = |work: &Work| work.calls.get(call).map_or("none".into(), String::clone);
            let calls = contrast_among(ranks, works().map(words), "")?;
            Some(Error::Hook(format!(
                "the hook {} called different collectives on different ranks at step {}: at collective {}, {calls}",
                position.hook,
                position.step,
                call + 1
            )))
        })
    };
    let shortest = by_rank.iter().map(Vec::len).min().unwrap_or(0);
    (0..shortest).find_map(in_bucket).unwrap_or_else(|| {
        Error::Mismatch(format!("ranks hand over their buckets in different ways; {SAME_BUCKETS}"))
    })
}

/// Equal on two ranks if their plans have the same collectives in the same order.
pub fn calls_digest(plan: &Plan) -> u64 {
    let mut digest = Xxh3Default::new();
    calls(plan).for_each(|call| call.hash(&mut digest));
    digest.finish()
}

/// What must match between ranks in a collective.
#[derive(Hash)]
struct CollectiveCall {
    pattern: Pattern,
    dtype: DType,
    count: u64,
    scaled: bool,
}

fn calls(plan: &Plan) -> impl Iterator<Item = CollectiveCall> {
    plan.collectives().map(|call| {
        let (operand, count) = (plan.operands[&call.source], call.source.len() as u64);
        CollectiveCall {
            pattern: call.pattern,
            dtype: operand.dtype,
            count,
            scaled: operand.scaled,
        }
    })
}

impl std::fmt::Display for CollectiveCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pattern {
            Pattern::AllReduce(Operator::Sum) => write!(f, "an all-reduce (sum)"),
            Pattern::AllReduce(Operator::Max) => write!(f, "an all-reduce (max)"),
            Pattern::AllGather => write!(f, "an all-gather"),
            Pattern::AllToAll => write!(f, "an all-to-all"),
            Pattern::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
        }?;
        let scale = if self.scaled { " with a loss scale" } else { "" };
        write!(f, " of {} {}{scale}", self.count, self.dtype)
    }
}
