//! Tells ranks that have taken the same steps together from those that have merely taken as many.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// Where a rank's weights stand, as far as its reducer can tell.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lineage {
    /// A digest of the groups that have made each commit so far.
    pub mark: u64,
    /// The same, one commit earlier.
    pub previous_mark: Option<u64>,
    /// The trainer's step, and then the commits since the start or a load, so that on a tie a live
    /// rank is ahead of a checkpoint.
    pub progress: (u64, u64),
}

impl Lineage {
    fn start(origin: &[u64], progress: (u64, u64)) -> Self {
        Self { mark: xxh3_64(bytemuck::cast_slice(origin)), previous_mark: None, progress }
    }

    fn after_commit(self, group: u64, step: u64) -> Self {
        let next = Self::start(&[self.mark, group], (step, self.progress.1 + 1));
        Self { previous_mark: Some(self.mark), ..next }
    }
}

pub struct Membership {
    /// Drawn for each group that ranks form.
    pub group: u64,
    pub lineage: Lineage,
    /// The source's, which counts once this rank is known to have that one's weights.
    pub offered: Option<Lineage>,
}

impl Membership {
    pub fn new(group: u64) -> Self {
        Self { group, lineage: Lineage::start(&[group], (0, 0)), offered: None }
    }

    /// Only ranks that have loaded a checkpoint together are known to have loaded the same.
    pub fn note_load(&mut self, step: u64) {
        self.catch_up();
        let origin = [self.lineage.mark, self.group];
        self.lineage = Lineage::start(&origin, (step, 0));
    }

    pub fn catch_up(&mut self) {
        self.lineage = self.offered.take().unwrap_or(self.lineage);
    }

    pub fn commit(&mut self, step: u64) {
        self.catch_up();
        self.lineage = self.lineage.after_commit(self.group, step);
    }
}
