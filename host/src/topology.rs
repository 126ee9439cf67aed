//! How a job's ranks lie in nodes, and which parameters each rank compresses.
//!
//! The ranks that have the same place in their nodes are *peers*. A hook runs among peers, and sees
//! each one's node as its rank. A rank at a place that some node lacks is a *spare*: it takes part in
//! its node's average and gets the results, but has no share and no peers.

use serde::{Deserialize, Serialize};

use crate::Parameter;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub rank: usize,
    /// Each node's ranks.
    pub nodes: Vec<Vec<usize>>,
    pub inside: Inside,
}

/// What averages inside a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Inside {
    /// Each rank counts as a node.
    Nothing,
    /// The host, which then gives each rank its share of whole parameters.
    Host,
    /// The caller, who hands over each rank's shards. A node is then one replica's ranks.
    Caller,
}

impl Topology {
    pub fn flat(rank: usize, world_size: usize) -> Self {
        let nodes = (0..world_size).map(|rank| vec![rank]).collect();
        Self { rank, nodes, inside: Inside::Nothing }
    }

    pub fn world_size(&self) -> usize {
        self.nodes.iter().map(Vec::len).sum()
    }

    pub fn node(&self) -> usize {
        self.nodes.iter().position(|ranks| ranks.contains(&self.rank)).unwrap_or(0)
    }

    pub fn node_ranks(&self) -> &[usize] {
        self.nodes.get(self.node()).map_or(&[], Vec::as_slice)
    }

    pub fn local_rank(&self) -> usize {
        self.node_ranks().iter().position(|&rank| rank == self.rank).unwrap_or(0)
    }

    /// How many ranks of each node have a share.
    pub fn shares(&self) -> usize {
        self.nodes.iter().map(Vec::len).min().unwrap_or(0)
    }

    pub fn is_spare(&self) -> bool {
        self.local_rank() >= self.shares()
    }

    /// In any node.
    pub fn has_spares(&self) -> bool {
        self.world_size() > self.shares() * self.nodes.len()
    }

    /// Whether some node has several ranks.
    pub fn has_inner_level(&self) -> bool {
        self.world_size() > self.nodes.len()
    }

    /// What a node's sum is divided by, so that the mean over nodes is the mean over ranks.
    pub fn mean_node_size(&self) -> f64 {
        self.world_size() as f64 / self.nodes.len() as f64
    }

    /// With this rank.
    pub fn peers(&self) -> Vec<usize> {
        if self.is_spare() {
            return vec![self.rank];
        }
        let local_rank = self.local_rank();
        self.nodes.iter().map(|ranks| ranks[local_rank]).collect()
    }

    /// With one node there is nothing to compress, and the host's mean is the result.
    pub fn is_exact(&self) -> bool {
        self.inside == Inside::Host && self.nodes.len() == 1
    }

    /// The local rank that compresses each parameter, if the host shares them out. It depends on
    /// the model alone, so state stays where it is when buckets change.
    pub fn owners(&self, model: &[Parameter]) -> Option<Vec<usize>> {
        if self.inside != Inside::Host || self.is_exact() {
            return None;
        }
        // The largest first evens out the totals, and layers of one size then take turns.
        let mut by_size = Vec::from_iter(0..model.len());
        by_size.sort_by_key(|&index| std::cmp::Reverse(model[index].numel()));
        let (mut owners, mut loads) = (vec![0; model.len()], vec![0; self.shares()]);
        for index in by_size {
            owners[index] = (0..loads.len()).min_by_key(|&local| loads[local]).unwrap_or(0);
            loads[owners[index]] += model[index].numel();
        }
        Some(owners)
    }

    /// For each parameter, whether this rank averages it with its peers.
    pub fn share(&self, model: &[Parameter]) -> Vec<bool> {
        let local_rank = self.local_rank();
        match self.owners(model) {
            Some(owners) => owners.into_iter().map(|owner| owner == local_rank).collect(),
            None => model.iter().map(|parameter| !parameter.is_empty_shard()).collect(),
        }
    }
}
