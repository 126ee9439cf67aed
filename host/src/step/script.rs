//! A step that will be replayed is known before it starts. Ranks then agree on all of it at its
//! first bucket, and need not ask each other again.

use std::hash::BuildHasher;

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use crate::Bucket;
use crate::executor::Entry;
use crate::plan::virtual_bucket;

/// What the caller knows of the buckets that it will hand over before it wants their results.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookahead {
    /// Nothing, or that this is the only one.
    None,
    /// The digest of them all.
    These(u64),
    /// Only that all ranks will have the same, as under DDP.
    SameOnAllRanks,
}

impl Lookahead {
    pub fn of(buckets: &[Bucket]) -> Self {
        match buckets {
            [] | [_] => Self::None,
            _ => Self::These(buckets.iter().fold(0, extend_digest)),
        }
    }
}

fn extend_digest(earlier: u64, bucket: &Bucket) -> u64 {
    let form = (bucket.dtype, bucket.loss_scale.is_some(), bucket.used.is_some());
    Xxh3DefaultBuilder.hash_one((earlier, &bucket.parameters, form, virtual_bucket(bucket.address)))
}

/// All that ranks would agree on about one bucket.
#[derive(PartialEq, Hash)]
struct Cue {
    digests: [u64; 3],
    kernels: u8,
    starts_group: bool,
}

#[derive(Default)]
struct Take {
    cues: Vec<Cue>,
    buckets: u64,
    /// Of the kept recordings, if the next step can replay every bucket.
    era: Option<u64>,
}

#[derive(Default)]
pub struct Script {
    last: Take,
    current: Take,
    /// Every rank had kept all of the last step's recordings, so it is worth asking for a script.
    pub is_likely: bool,
    /// All ranks have the last step's script, and this step has matched it so far.
    pub is_followed: bool,
}

impl Script {
    /// The digest of the last step, if this rank is going to repeat it.
    pub fn digest(&self, era: u64, lookahead: Lookahead) -> Option<u64> {
        let has_other_buckets =
            matches!(lookahead, Lookahead::These(buckets) if buckets != self.last.buckets);
        let repeats = self.last.era == Some(era) && !has_other_buckets;
        repeats.then(|| Xxh3DefaultBuilder.hash_one(&self.last.cues))
    }

    /// `era` is that of the bucket's recording, if it is kept.
    pub fn note(&mut self, bucket: &Bucket, entry: &Entry, starts_group: bool, era: Option<u64>) {
        let compiled = &entry.task.compiled;
        let digests = [entry.position.layout, compiled.calls, entry.task.plan().digest];
        let cue = Cue { digests, kernels: compiled.kernels as u8, starts_group };
        self.is_followed &= self.next_cue() == Some(&cue);
        let current = &mut self.current;
        current.era = era.filter(|_| current.cues.is_empty() || current.era == era);
        current.buckets = extend_digest(current.buckets, bucket);
        current.cues.push(cue);
    }

    pub fn is_repeatable(&self) -> bool {
        self.current.era.is_some()
    }

    pub fn note_end_of_group(&mut self) {
        self.is_followed &= self.next_cue().is_none_or(|cue| cue.starts_group);
    }

    pub fn end_step(&mut self, is_likely: bool) {
        self.is_likely = is_likely;
        (self.last, self.is_followed) = (std::mem::take(&mut self.current), false);
    }

    fn next_cue(&self) -> Option<&Cue> {
        self.last.cues.get(self.current.cues.len())
    }
}
