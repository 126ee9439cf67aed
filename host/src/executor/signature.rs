//! A step that will be replayed is known before it starts. Ranks then agree on all of it at its
//! first bucket, and need not ask each other again.

use std::hash::BuildHasher;

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::Task;
use crate::Bucket;
use crate::plan::virtual_bucket;

/// What the caller knows of the buckets that it will hand over before it wants their results.
#[derive(Clone, Copy)]
pub enum Lookahead {
    /// The digest of them all.
    These(u64),
    /// Only that all ranks will have the same, as under DDP.
    SameOnAllRanks,
}

impl Lookahead {
    /// None for a single bucket, whose own header is the only one anyway.
    pub fn of(buckets: &[Bucket]) -> Option<Self> {
        (buckets.len() > 1).then(|| Self::These(buckets.iter().fold(0, extend_digest)))
    }
}

fn extend_digest(earlier: u64, bucket: &Bucket) -> u64 {
    let form = (bucket.dtype, bucket.loss_scale.is_some(), bucket.used.is_some());
    Xxh3DefaultBuilder.hash_one((earlier, &bucket.parameters, form, virtual_bucket(bucket.address)))
}

/// All that ranks would agree on about one bucket.
#[derive(PartialEq, Hash)]
struct BucketSignature {
    digests: [u64; 3],
    kernels: u8,
    starts_group: bool,
}

#[derive(Default)]
pub struct StepSignature {
    buckets: Vec<BucketSignature>,
    /// The digest that [`Lookahead::These`] would have.
    inputs: u64,
    /// Of the kept recordings, if the next step can replay every bucket.
    pub(super) cache_generation: Option<u64>,
    /// Every rank has kept all of the step's recordings, so it is worth proposing it again.
    pub is_kept_everywhere: bool,
    /// The most that any rank's buckets had taken at the last agreement on some.
    pub scratch_bytes: u64,
}

impl StepSignature {
    /// Its digest, if this rank is going to repeat it.
    pub fn digest(&self, cache_generation: u64, lookahead: Lookahead) -> Option<u64> {
        let has_other_buckets =
            matches!(lookahead, Lookahead::These(inputs) if inputs != self.inputs);
        let repeats = self.cache_generation == Some(cache_generation) && !has_other_buckets;
        repeats.then(|| Xxh3DefaultBuilder.hash_one(&self.buckets))
    }

    /// Returns whether the `last` step had the same bucket here.
    pub(super) fn push(
        &mut self,
        bucket: &Bucket,
        task: &Task,
        starts_group: bool,
        last: &Self,
    ) -> bool {
        let digests = [task.position.layout, task.compiled.calls, task.plan().digest];
        let own = BucketSignature { digests, kernels: task.compiled.kernels as u8, starts_group };
        let is_repeated = last.buckets.get(self.buckets.len()) == Some(&own);
        let is_kept = self.buckets.is_empty() || self.cache_generation == task.cache_generation;
        self.cache_generation = task.cache_generation.filter(|_| is_kept);
        self.inputs = extend_digest(self.inputs, bucket);
        self.buckets.push(own);
        is_repeated
    }

    /// Whether a group of the `last` step ended here.
    pub(super) fn ends_group_like(&self, last: &Self) -> bool {
        last.buckets.get(self.buckets.len()).is_none_or(|next| next.starts_group)
    }
}
