//! Which live ranks can read which saved ranks' states.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{mixed_origins, refusal};
use crate::Result;

/// More ranks than any job has. The lost ones are listed, so a damaged count must be refused.
const MOST_RANKS: usize = 1 << 20;

/// The states that one live rank has been given, or finds in its view of a folder.
#[derive(Default, Serialize, Deserialize)]
pub struct Held {
    /// How many ranks saved. It means nothing without any `ranks`.
    pub world_size: usize,
    pub ranks: BTreeSet<usize>,
}

/// It is the same on all live ranks.
pub struct Holdings {
    pub saved_world_size: usize,
    /// The saved ranks whose state some live rank has, of which there is at least one.
    pub found: BTreeSet<usize>,
    pub lost: BTreeSet<usize>,
    by_rank: Vec<Held>,
}

impl Holdings {
    /// None if no rank holds anything.
    pub fn new(by_rank: Vec<Held>) -> Result<Option<Self>> {
        let mut holders = by_rank.iter().filter(|held| !held.ranks.is_empty());
        let Some(saved_world_size) = holders.next().map(|held| held.world_size) else {
            return Ok(None);
        };
        if holders.any(|held| held.world_size != saved_world_size) {
            return Err(mixed_origins());
        }
        let found = BTreeSet::from_iter(by_rank.iter().flat_map(|held| held.ranks.iter().copied()));
        let last = found.last().copied().unwrap_or(0);
        if last >= saved_world_size || saved_world_size > MOST_RANKS {
            return Err(refusal(format!(
                "the checkpoint is damaged, as it names rank {last} of {saved_world_size}; use an earlier checkpoint"
            )));
        }
        let lost = (0..saved_world_size).filter(|rank| !found.contains(rank)).collect();
        Ok(Some(Self { saved_world_size, found, lost, by_rank }))
    }

    pub fn holds(&self, rank: usize, saved: usize) -> bool {
        self.by_rank[rank].ranks.contains(&saved)
    }

    pub fn all_hold(&self, saved: usize) -> bool {
        (0..self.by_rank.len()).all(|rank| self.holds(rank, saved))
    }

    /// The live rank that reads a state for the others: that of the same number, if it can.
    pub fn reader(&self, saved: usize) -> usize {
        let ranks = self.by_rank.len();
        let mut in_turn = (0..ranks).map(|offset| (saved + offset) % ranks);
        in_turn.find(|&rank| self.holds(rank, saved)).unwrap_or(0)
    }

    /// Those that a rank reads for the others. If there are none, it is one that the rank holds,
    /// so that what it was given is never ignored if that is of another checkpoint.
    pub fn to_inspect(&self, rank: usize) -> Vec<usize> {
        let held = || self.by_rank[rank].ranks.iter().copied();
        let own = Vec::from_iter(held().filter(|&saved| self.reader(saved) == rank));
        if own.is_empty() { held().take(1).collect() } else { own }
    }
}
