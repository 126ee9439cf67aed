//! Works out the topology from what each rank knows of its own place.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::gather::{require_same, share};
use crate::log::Logger;
use crate::topology::{Inside, Topology};
use crate::transport::Transport;
use crate::{Between, Error, Level, Result, text};

/// Where one rank is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Location {
    /// The launcher hasn't said.
    #[default]
    Unknown,
    /// In the node that the launcher gives this number.
    Node(u64),
    /// In the node that the caller gives this number.
    Named(u64),
    /// In a job whose nodes each have so many ranks in a row, or in the last one fewer.
    Counted {
        /// How many.
        ranks_per_node: usize,
        /// Its rank there, if this group is only part of that job.
        rank_in_job: Option<usize>,
    },
    /// In a mesh, on which the caller has sharded the model.
    Mesh {
        /// The ranks of its replica, in the order of their shards.
        shards: Vec<usize>,
        /// The ranks that have the same shard.
        replicas: Vec<usize>,
    },
}

impl Location {
    fn kind(&self) -> String {
        match self {
            Self::Unknown => "no node".into(),
            Self::Node(_) => "a node from the launcher".into(),
            Self::Named(_) => "a node from Settings::node".into(),
            Self::Counted { ranks_per_node, .. } => format!("ranks_per_node = {ranks_per_node}"),
            Self::Mesh { shards, replicas } => {
                format!("a mesh of {} replicas by {} shards", replicas.len(), shards.len())
            }
        }
    }

    fn node(&self, rank: usize) -> Option<u64> {
        match *self {
            Self::Node(number) | Self::Named(number) => Some(number),
            Self::Counted { ranks_per_node, rank_in_job } => {
                rank_in_job.unwrap_or(rank).checked_div(ranks_per_node).map(|node| node as u64)
            }
            _ => None,
        }
    }
}

/// What each rank has chosen, and where it is.
pub struct Cluster {
    rank: usize,
    choices: Vec<Option<Between>>,
    locations: Vec<Location>,
}

impl Cluster {
    /// A rank that could not get ready takes part with its error. The outer error is the link's.
    pub fn gather(
        transport: &mut dyn Transport,
        own: Result<(Option<Between>, Location)>,
    ) -> Result<Result<Self>> {
        Ok(share(transport, own)?.map(|all| {
            let (choices, locations) = all.into_iter().unzip();
            Self { rank: transport.rank(), choices, locations }
        }))
    }

    /// The launcher's nodes, if no rank has chosen, and there are several, and some has several ranks.
    pub fn unchosen_nodes(&self) -> Option<Topology> {
        let is_launched = self.locations.iter().all(|each| matches!(each, Location::Node(_)));
        let is_open = is_launched && self.choices.iter().all(Option::is_none);
        let nodes = nodes(&self.locations).ok().filter(|nodes| is_open && has_two_levels(nodes))?;
        Some(Topology { rank: self.rank, nodes, inside: Inside::Host })
    }

    /// As the ranks have chosen, and else between ranks.
    pub fn topology(&self, log: &Logger) -> Result<Topology> {
        let &Self { rank, ref choices, ref locations } = self;
        let flat = Topology::flat(rank, locations.len());
        let warn = |message: &str| (rank == 0).then(|| log(Level::Warning, message));
        let chosen =
            |choice: &Option<_>| format!("between = \"{}\"", choice.unwrap_or(Between::Ranks));
        require_same(choices.iter().map(chosen), "give every rank the same config")?;
        let is_sharded = locations.iter().any(|location| matches!(location, Location::Mesh { .. }));

        if !is_sharded && choices[0] != Some(Between::Nodes) {
            let setting = match locations[0] {
                Location::Counted { .. } => Some("ranks_per_node"),
                Location::Named(_) => Some("Settings::node"),
                _ => None,
            };
            if let Some(setting) = setting
                && choices[0].is_none()
                && nodes(locations).is_ok_and(|all| has_two_levels(&all))
            {
                warn(&format!(
                    "{setting} does nothing without between=\"nodes\"; add that, or leave it out"
                ));
            }
            return Ok(flat);
        }
        let topology = match is_sharded {
            true => Topology { rank, nodes: mesh(locations)?, inside: Inside::Caller },
            false => Topology { rank, nodes: nodes(locations)?, inside: Inside::Host },
        };
        if topology.is_exact() {
            warn(
                "with between=\"nodes\" on one node, gradients are averaged exactly, and the hook compresses nothing",
            );
        }
        Ok(if topology.has_inner_level() || topology.is_exact() { topology } else { flat })
    }
}

fn has_two_levels(nodes: &[Vec<usize>]) -> bool {
    nodes.len() > 1 && nodes.iter().any(|ranks| ranks.len() > 1)
}

fn nodes(locations: &[Location]) -> Result<Vec<Vec<usize>>> {
    require_same(locations.iter().map(Location::kind), "start and set up all ranks alike")?;
    let mut by_number = BTreeMap::<u64, Vec<usize>>::new();
    for (rank, location) in locations.iter().enumerate() {
        let node = location.node(rank).ok_or_else(|| {
            Error::Usage(
                "between=\"nodes\" needs to know each rank's node; start the job with torchrun, or give a ranks_per_node of at least 1".into(),
            )
        })?;
        by_number.entry(node).or_default().push(rank);
    }
    let mut nodes: Vec<_> = by_number.into_values().collect();
    nodes.sort();
    Ok(nodes)
}

fn mesh(locations: &[Location]) -> Result<Vec<Vec<usize>>> {
    const FIX: &str = "shard the model on the same mesh on every rank";
    require_same(locations.iter().map(Location::kind), FIX)?;
    let lines = |rank: usize| match locations.get(rank) {
        Some(Location::Mesh { shards, replicas }) => (&shards[..], &replicas[..]),
        _ => Default::default(),
    };
    // Rank 0's replicas each name their own shards.
    let mut nodes: Vec<Vec<usize>> = lines(0).1.iter().map(|&rank| lines(rank).0.into()).collect();
    nodes.sort();
    nodes.dedup();
    let is_whole = nodes.iter().all(|ranks| ranks.len() == lines(0).0.len());
    let fits = |&rank: &usize| {
        let place = Topology { rank, nodes: nodes.clone(), inside: Inside::Caller };
        let (shards, replicas) = lines(rank);
        is_whole && shards.contains(&rank) && place.node_ranks() == shards && {
            let peers = place.peers();
            peers.len() == replicas.len() && peers.iter().all(|peer| replicas.contains(peer))
        }
    };
    match Vec::from_iter((0..locations.len()).filter(|rank| !fits(rank))) {
        odd if odd.is_empty() => Ok(nodes),
        odd => Err(Error::Mismatch(format!(
            "the mesh of {} doesn't fit those of the other ranks; {FIX}",
            text::ranks(&odd)
        ))),
    }
}
