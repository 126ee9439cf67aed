//! Reduces recorded gradients, and measures the result against their exact mean.

use serde::Serialize;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use super::checkpoints::Checkpoints;
use super::curve::Curve;
use super::flat::Flat;
use super::gauge::{Deviation, Gauge};
use super::ranks::{Finished, Launch, Rank};
use super::workload::MAX_RANKS;
use crate::trace::Trace;
use crate::{Error, Result, bucket_ranges, text};

/// DDP's default.
const BUCKET_BYTES: usize = 25 << 20;

#[derive(Serialize)]
pub struct Replayed {
    pub trace: String,
    /// Every run has these two keys, and only training gives them values.
    loss: (),
    accuracy: (),
    /// Of the last step's outputs, in the trace's order.
    output_sha256: String,
    #[serde(flatten)]
    pub deviation: Deviation,
    #[serde(skip)]
    pub curve: Curve,
}

/// The ranks and steps to replay from step `start`, given those asked for.
pub fn extent(
    trace: &Trace,
    ranks: Option<u64>,
    start: u64,
    steps: Option<u64>,
) -> Result<(u64, u64)> {
    let refuse = |problem: String| Err(Error::Usage(format!("{} has {problem}", trace.name)));
    let (recorded_ranks, recorded_steps) = (trace.ranks as u64, trace.steps as u64);
    let left = recorded_steps.saturating_sub(start);
    let (ranks, steps) = (ranks.unwrap_or(recorded_ranks), steps.unwrap_or(left));
    let too_few = |recorded: String, asked: u64, key: &str| {
        refuse(format!("{recorded}, and {asked} were asked for; lower `{key}`"))
    };
    if ranks > recorded_ranks {
        too_few(text::count(recorded_ranks, "rank"), ranks, "ranks")
    } else if ranks > MAX_RANKS {
        refuse(format!("{ranks} ranks; replay some of them, with --ranks {MAX_RANKS} or fewer"))
    } else if left == 0 {
        let recorded = text::count(recorded_steps, "step");
        refuse(format!("{recorded}, and the checkpoint is at step {start}; replay a longer trace"))
    } else if steps > left {
        let after = if start > 0 { " after the checkpoint" } else { "" };
        too_few(text::count(left, "step") + after, steps, "steps")
    } else {
        Ok((ranks, steps))
    }
}

pub fn replay(
    launch: &Launch,
    trace: &Trace,
    checkpoints: &Checkpoints,
) -> Result<Finished<Replayed>> {
    launch.run(&trace.parameters, |rank| {
        checkpoints.resume(rank, &mut [])?;
        let replayed = replay_rank(rank, launch, trace)?;
        checkpoints.save(rank, launch.seed, &[])?;
        Ok(replayed)
    })
}

fn replay_rank(rank: &mut Rank, launch: &Launch, trace: &Trace) -> Result<(Replayed, u128)> {
    // Backward makes the last bucket first.
    let bucket_bytes = launch.bucket_bytes.unwrap_or(BUCKET_BYTES);
    let ranges = bucket_ranges(&trace.parameters, bucket_bytes).into_iter().rev();
    let mut buckets: Vec<Flat> =
        ranges.map(|range| Flat::new(&trace.parameters, range.collect())).collect();
    let (mut gauge, mut curve) = (Gauge::new(&trace.parameters), Curve::default());
    let mut digest = Xxh3Default::new();
    for step in launch.steps.clone().map(|step| step as usize) {
        let gradient = |index| trace.gradient(step, rank.number, index);
        rank.reducer.reduce_all(buckets.iter_mut().map(|bucket| bucket.fill(gradient)))?;
        let outputs = Flat::by_parameter(&buckets);
        outputs.iter().for_each(|output| digest.update(output));
        if rank.number == 0 {
            gauge.add_step(launch.ranks, |rank, index| trace.gradient(step, rank, index), &outputs);
            curve.after_step(rank, &launch.steps, || gauge.cumulative_error());
        }
        rank.progress.inc(1);
    }
    let last = Flat::by_parameter(&buckets).into_iter().fold(Sha256::new(), Sha256::chain_update);
    let replayed = Replayed {
        trace: trace.name.clone(),
        loss: (),
        accuracy: (),
        output_sha256: format!("{:x}", last.finalize()),
        deviation: gauge.finish(),
        curve,
    };
    Ok((replayed, digest.digest128()))
}
