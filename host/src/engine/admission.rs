//! Decides who may be in a new group, and whose state each member goes on from. All ranks come to
//! the same result from what they tell each other.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::lineage::Lineage;
use crate::checkpoint::Saver;
use crate::comm::{Manifest, gather};
use crate::{Error, Result, Transport, text};

/// What a rank brings to a new group.
#[derive(Clone, Serialize, Deserialize)]
pub struct Standing {
    pub lineage: Lineage,
    /// Its state is whole, and belongs to that lineage.
    pub is_sound: bool,
    pub has_state: bool,
    /// A digest of the parameters that it has been compressing.
    pub share: u64,
    /// That of its last group.
    pub world_size: usize,
    /// The source's count for the rest.
    pub saver: Saver,
    pub prefers_nodes: bool,
    /// By route.
    pub fallen_back: Vec<bool>,
    pub new_group: u64,
}

pub struct Admission {
    /// In the group as it was given. The rest counts only these ranks.
    pub ranks: Vec<usize>,
    pub members: Vec<Standing>,
    pub source: usize,
    /// Each other rank, and why.
    pub refusals: Vec<(usize, Error)>,
}

/// Whose state a member goes on from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Donor {
    Itself,
    /// One that compresses the same parameters.
    Peer(usize),
    /// No such member has sound state, so this one gives only the step and the like.
    Other(usize),
}

impl Admission {
    /// A rank that could not get ready takes part with its error. The error is the link's, or that
    /// of a group in which no rank is ready.
    pub fn hold(world: &mut dyn Transport, own: Result<(Standing, Manifest)>) -> Result<Self> {
        let brief = own.as_ref().map(|(standing, manifest)| (standing.clone(), manifest.digest()));
        let all = gather(world, &brief.map_err(Error::clone))?;
        let Some((source, digest)) = choose_source(&all) else {
            return Err(own.err().unwrap_or_else(|| Error::Usage("the group is empty".into())));
        };
        let fits = |rank: &usize| matches!(all[*rank], Ok((_, other)) if other == digest);
        let (ranks, refused): (Vec<_>, Vec<_>) = (0..all.len()).partition(fits);
        let manifests = match refused[..] {
            [] => Vec::new(),
            _ => gather(world, &own.map(|(_, manifest)| manifest))?,
        };
        let explain = |rank: usize| match (&manifests[rank], &manifests[source]) {
            (Ok(odd), Ok(usual)) => {
                let each = [odd].into_iter().chain(ranks.iter().map(|_| usual));
                Manifest::mismatch(&[&[rank], &ranks[..]].concat(), &Vec::from_iter(each))
            }
            (Err(error), _) | (_, Err(error)) => error.clone(),
        };
        let refusal = |rank| {
            let who = text::ranks(&[rank]);
            (rank, explain(rank).reworded(|cause| format!("{who} can't join the others: {cause}")))
        };
        Ok(Self {
            refusals: refused.into_iter().map(refusal).collect(),
            members: ranks.iter().flat_map(|&rank| all[rank].clone()).map(|own| own.0).collect(),
            source: ranks.partition_point(|&rank| rank < source),
            ranks,
        })
    }

    pub fn source(&self) -> &Standing {
        &self.members[self.source]
    }

    /// Whether it lacks the source's weights.
    pub fn is_behind(&self, member: usize) -> bool {
        self.members[member].lineage.mark != self.source().lineage.mark
    }

    /// Whether its own residual and the like still mean something. `shares` are the new ones.
    pub fn keeps_own_state(&self, member: usize, shares: &[u64]) -> bool {
        let own = &self.members[member];
        // A group may fail in a step that some of its ranks have finished.
        let is_near = Some(own.lineage.mark) == self.source().lineage.previous_mark;
        own.is_sound && own.share == shares[member] && (is_near || !self.is_behind(member))
    }

    pub fn donor(&self, member: usize, shares: &[u64]) -> Donor {
        let can_give = |&other: &usize| {
            shares[other] == shares[member]
                && self.keeps_own_state(other, shares)
                && !self.is_behind(other)
        };
        if can_give(&member) {
            return Donor::Itself;
        }
        (0..shares.len()).find(can_give).map_or(Donor::Other(self.source), Donor::Peer)
    }
}

/// The rank that has come furthest, and its manifest's digest. Ranks that have trained outvote any
/// number of new ones, and a stray from another job doesn't outvote them.
fn choose_source(all: &[Result<(Standing, u64)>]) -> Option<(usize, u64)> {
    let ready =
        || all.iter().enumerate().filter_map(|(rank, own)| Some((rank, own.as_ref().ok()?)));
    let count = |holds: &dyn Fn(&Standing, u64) -> bool| {
        ready().filter(|(_, (other, digest))| holds(other, *digest)).count()
    };
    let best = ready().max_by_key(|&(rank, (own, digest))| {
        (
            count(&|other, theirs| theirs == *digest && other.lineage.progress != (0, 0)),
            own.lineage.progress,
            count(&|_, theirs| theirs == *digest),
            count(&|other, _| other.lineage.mark == own.lineage.mark),
            own.is_sound,
            Reverse(rank),
        )
    });
    best.map(|(rank, (_, digest))| (rank, *digest))
}
