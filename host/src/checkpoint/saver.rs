//! Tells reducers apart, so that one's save doesn't replace another's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::Parameter;
use crate::parameter::without_wrappers;

/// The process, and each run that a reducer is or has resumed. A forked child has this list, but not those reducers.
static LIVE: Mutex<Vec<Weak<(u32, u64)>>> = Mutex::new(Vec::new());

/// Who saved a checkpoint. It is the same on all ranks, and all zeros if the checkpoint doesn't say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saver {
    /// Drawn when the ranks' reducers are made.
    pub run: u64,
    /// How often they had loaded, since a run that goes back passes the same steps again.
    pub loads: u64,
    /// See [`Settings::group`](crate::Settings::group).
    pub group: u64,
    /// A digest of the parameters' names and shapes.
    pub model: u64,
}

/// A live reducer, as a saver.
pub struct Run {
    pub saver: Saver,
    /// Its own run, and those whose checkpoints it has loaded.
    runs: Vec<Arc<(u32, u64)>>,
}

impl Run {
    /// A number that no other run has, whatever its seed.
    pub fn draw() -> u64 {
        RandomState::new().hash_one((std::process::id(), SystemTime::now())).max(1)
    }

    pub fn new(run: u64, group: u64, parameters: &[Parameter]) -> Self {
        let model = model_digest(parameters.iter().map(|p| (p.name(), p.whole_shape())));
        Self { saver: Saver { run, loads: 0, group, model }, runs: vec![mark_live(run)] }
    }

    pub fn note_load(&mut self, from: Saver) {
        self.saver.loads += 1;
        self.include(from.run);
    }

    /// Becomes a rank of that run.
    pub fn join(&mut self, saver: Saver) {
        self.saver = saver;
        self.include(saver.run);
    }

    fn include(&mut self, run: u64) {
        if !self.includes(run) {
            self.runs.push(mark_live(run));
        }
    }

    /// Whose checkpoint that is, if this run may not replace it. It may replace its own, one that
    /// it has resumed from, and one that an earlier start of the same job has left.
    pub fn conflict(&self, other: Saver) -> Option<&'static str> {
        if other.run == 0 || self.includes(other.run) {
            None
        } else if other.model != self.saver.model {
            Some("another model")
        } else if other.group != self.saver.group {
            Some("another group of ranks")
        } else {
            is_live(other.run).then_some("another hook in this process")
        }
    }

    fn includes(&self, run: u64) -> bool {
        self.runs.iter().any(|own| own.1 == run)
    }
}

pub(super) fn model_digest<'a>(shapes: impl Iterator<Item = (&'a str, Vec<usize>)>) -> u64 {
    let shapes = BTreeMap::from_iter(shapes.map(|(name, shape)| (without_wrappers(name), shape)));
    xxh3_64(&serde_json::to_vec(&shapes).unwrap_or_default())
}

fn mark_live(run: u64) -> Arc<(u32, u64)> {
    let mark = Arc::new((std::process::id(), run));
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.retain(|other| other.strong_count() > 0);
    live.push(Arc::downgrade(&mark));
    mark
}

fn is_live(run: u64) -> bool {
    let live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.iter().filter_map(Weak::upgrade).any(|other| *other == (std::process::id(), run))
}
