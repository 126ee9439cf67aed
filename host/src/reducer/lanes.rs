//! A reducer's lanes, which buckets take out and bring back, and the failure that closes them all.

use crate::agreement::Lane;
use crate::{Error, Result, Stats};

pub struct Lanes {
    /// None while a bucket has it.
    lanes: Vec<Option<Lane>>,
    /// From before the checkpoint that was loaded.
    earlier: Stats,
    failure: Option<Error>,
}

impl Lanes {
    pub fn new(lanes: impl IntoIterator<Item = Lane>) -> Self {
        Self {
            lanes: lanes.into_iter().map(Some).collect(),
            earlier: Stats::default(),
            failure: None,
        }
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Keeps the first failure, and returns that in place of any that follows from it.
    pub fn remember<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.failure.get_or_insert(error).clone())
    }

    /// The one for everything but buckets.
    pub fn first(&mut self) -> Result<&mut Lane> {
        self.get(0)
    }

    pub fn get(&mut self, index: usize) -> Result<&mut Lane> {
        self.check()?;
        self.lanes.get_mut(index).and_then(Option::as_mut).ok_or_else(busy)
    }

    pub fn take(&mut self, index: usize) -> Result<Lane> {
        self.check()?;
        self.lanes.get_mut(index).and_then(Option::take).ok_or_else(busy)
    }

    pub fn put_back(&mut self, index: usize, lane: Lane) {
        self.lanes[index] = Some(lane);
    }

    pub fn at_home(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.lanes.iter_mut().flatten()
    }

    pub fn are_all_home(&self) -> bool {
        self.lanes.iter().all(Option::is_some)
    }

    pub fn stats(&self) -> Stats {
        let mut total = self.earlier.clone();
        self.lanes.iter().flatten().for_each(|lane| total.absorb(&lane.stats));
        let kinds = self.lanes.iter().flatten().map(|lane| lane.backend.kernels());
        Stats { kernels: kinds.max().unwrap_or_default(), ..total }
    }

    pub fn restart_stats(&mut self, earlier: Stats) {
        self.at_home().for_each(|lane| lane.stats = Stats::default());
        self.earlier = earlier;
    }
}

fn busy() -> Error {
    Error::Usage(
        "a bucket is still being reduced, or a panic interrupted it; call this between steps"
            .into(),
    )
}
