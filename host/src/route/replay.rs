//! Keeps the recordings of a hook that promises to repeat them.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use crate::executor::Compiled;
use crate::job::Job;
use crate::plan::{Arguments, BytesByParameter, virtual_bucket};
use crate::sandbox::Effects;
use crate::{Bucket, DType, Kernels};

/// What a recording depends on in its bucket.
#[derive(PartialEq, Eq, Hash)]
pub struct ReplayKey {
    parameters: Vec<usize>,
    active: Vec<bool>,
    dtype: DType,
    is_scaled: bool,
    address: usize,
}

impl ReplayKey {
    pub fn new(bucket: &Bucket) -> Self {
        Self {
            parameters: bucket.parameters.to_vec(),
            active: bucket.active.clone(),
            dtype: bucket.dtype,
            is_scaled: bucket.loss_scale.is_some(),
            address: virtual_bucket(bucket.address),
        }
    }
}

/// What it depends on in the job.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Conditions {
    pub epoch: u64,
    pub value_changes: u64,
    pub slot_removals: u64,
    /// How many hooks are past their warm-up.
    pub compressing: usize,
    pub kernels: Kernels,
}

pub struct Replay {
    pub compiled: Arc<Compiled>,
    pub arguments: Arguments,
    pub effects: Effects,
    pub bytes: Option<Arc<BytesByParameter>>,
}

impl Replay {
    /// Advances the metrics, and returns this step's arguments.
    pub fn advance(&self, job: &mut Job) -> Arguments {
        for (name, change) in &self.effects.metrics {
            job.metrics.get_mut(name).into_iter().for_each(|metric| change.apply(metric));
        }
        let keys = self.effects.random_keys.iter();
        let random_streams =
            keys.map(|&(key, per_rank)| job.random_stream(key, per_rank)).collect();
        Arguments { numbers: self.arguments.numbers.clone(), random_streams }
    }

    /// What a later recording does differently, if anything.
    pub fn difference(&self, later: &Self) -> Option<&'static str> {
        if self.compiled.key != later.compiled.key {
            Some("other ops, shapes or slices")
        } else if !self.arguments.has_numbers_of(&later.arguments) {
            Some("other constants")
        } else {
            (self.effects.random_keys != later.effects.random_keys).then_some("other random keys")
        }
    }
}

/// Those of this step and the last one, which bounds their number.
#[derive(Default)]
pub struct Replays {
    current: HashMap<ReplayKey, Replay, Xxh3DefaultBuilder>,
    previous: HashMap<ReplayKey, Replay, Xxh3DefaultBuilder>,
    conditions: Conditions,
    /// How often they were all dropped.
    pub generation: u64,
}

impl Replays {
    pub fn begin_step(&mut self) {
        std::mem::swap(&mut self.current, &mut self.previous);
        self.current.clear();
    }

    pub fn clear(&mut self) {
        self.current.clear();
        self.previous.clear();
        self.generation += 1;
    }

    /// Returns the conditions so far.
    pub fn expect(&mut self, conditions: Conditions) -> Conditions {
        if self.conditions != conditions {
            self.clear();
        }
        std::mem::replace(&mut self.conditions, conditions)
    }

    pub fn take(&mut self, key: &ReplayKey) -> Option<Replay> {
        self.previous.remove(key)
    }

    pub fn keep(&mut self, key: ReplayKey, replay: Replay) {
        self.current.insert(key, replay);
    }
}
