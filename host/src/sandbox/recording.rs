//! What a guest records into, and the one way in which it reaches the rest of the host.

use std::collections::BTreeMap;

use crate::Result;
use crate::backend::Memory;
use crate::plan::{Recorder, View};

pub trait Host {
    /// Zeros, for state.
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Runs the step's earlier buckets to their ends, since they may use the same state.
    fn finish_earlier_buckets(&mut self) -> Result<()>;

    /// Runs the ops so far, leaving the inputs whole, and returns the sources' elements.
    fn read(&mut self, recorder: &mut Recorder, sources: Vec<View>) -> Result<Vec<f64>>;
}

/// A bucket that is being recorded.
pub struct Recording {
    pub recorder: Recorder,
    /// Counts the job's buckets.
    pub serial: u64,
    pub effects: Effects,
    pub has_tensor_calls: bool,
    /// It has done what a replay can't: a read, a log line, random bits, or a new slot.
    pub needs_guest: bool,
}

/// What a hook has done beside its ops, which a replay must do again.
#[derive(Default)]
pub struct Effects {
    /// It has claimed state that is not its bucket's own, so it must run alone.
    pub shares_state: bool,
    /// For each random stream, its key, and whether it is per rank.
    pub random_keys: Vec<(u64, bool)>,
    pub metrics: BTreeMap<String, MetricChange>,
}

#[derive(Clone, Copy, Default)]
pub struct MetricChange {
    set: Option<f64>,
    added: f64,
}

impl MetricChange {
    pub fn set(value: f64) -> Self {
        Self { set: Some(value), added: 0.0 }
    }

    pub fn add(amount: f64) -> Self {
        Self { set: None, added: amount }
    }

    pub fn then(self, next: Self) -> Self {
        if next.set.is_some() { next } else { Self { added: self.added + next.added, ..self } }
    }

    pub fn apply(self, metric: &mut f64) {
        *metric = self.set.unwrap_or(*metric) + self.added;
    }
}

impl Recording {
    pub fn new(recorder: Recorder, serial: u64) -> Self {
        let effects = Effects::default();
        Self { recorder, serial, effects, has_tensor_calls: false, needs_guest: false }
    }
}
