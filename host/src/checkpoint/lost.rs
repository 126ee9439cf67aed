//! Makes do without the states of some saved ranks.

use std::collections::BTreeSet;

use super::{CheckpointHeader, SavedOwner, SlotInfo, Snapshot};
use crate::job::state::Role;
use crate::plan::element_count;

impl SlotInfo {
    /// Whether the saved rank's peers had the same values in it.
    pub(super) fn is_replicated(&self) -> bool {
        self.role == Role::Shared || self.is_mean
    }

    pub(super) fn is_own_residual(&self) -> bool {
        self.role == Role::Residual && !self.is_mean
    }
}

impl CheckpointHeader {
    pub fn has_per_rank_state(&self) -> bool {
        self.slots.values().any(|info| !info.is_replicated())
    }

    /// Whether the hook has state, and no rank is left of those that had some part of the model.
    pub fn has_lost_a_part(&self, lost: &BTreeSet<usize>) -> bool {
        let Some(part) = self.part.as_ref().filter(|_| !self.slots.is_empty()) else {
            return false;
        };
        let is_lost = |place: usize| {
            part.replicas
                .iter()
                .all(|ranks| ranks.get(place).is_some_and(|rank| lost.contains(rank)))
        };
        (0..part.replicas.first().map_or(0, Vec::len)).any(is_lost)
    }

    /// Whether all of the `lost` ranks were at places that some node lacked.
    pub fn has_lost_only_spares(&self, lost: &BTreeSet<usize>) -> bool {
        let Some(part) = &self.part else { return false };
        let shares = part.replicas.iter().map(Vec::len).min().unwrap_or(0);
        !part.replicas.iter().flat_map(|ranks| &ranks[..shares]).any(|rank| lost.contains(rank))
    }

    fn has_lost_a_peer(&self, lost: &BTreeSet<usize>) -> bool {
        !lost.is_empty() && self.peers().iter().any(|peer| lost.contains(peer))
    }

    /// The keys of the residuals that only the `lost` ranks' would cancel.
    fn unbalanced_residuals(&self, lost: &BTreeSet<usize>) -> Vec<&String> {
        if !self.has_lost_a_peer(lost) {
            return Vec::new();
        }
        let (routes, may_be_linear) = (self.hook.routes(), self.is_linear != Some(false));
        let is_linear = |owner: &SavedOwner| match owner {
            SavedOwner::Parameter(name) => routes
                .get(&**name)
                .map_or(may_be_linear, |route| self.hook.rules[route - 1].is_linear),
            _ => false,
        };
        let slots = self.slots.iter();
        let found = slots.filter(|(_, info)| info.is_own_residual() && is_linear(&info.owner));
        found.map(|(key, _)| key).collect()
    }

    pub fn has_unbalanced_residuals(&self, lost: &BTreeSet<usize>) -> bool {
        !self.unbalanced_residuals(lost).is_empty()
    }
}

impl Snapshot {
    /// Under a linear hook each rank's residual is large, and only the mean of all is small. With
    /// one missing, zero is far closer to that mean than the mean of the others is.
    pub(crate) fn clear_unbalanced_residuals(&mut self, lost: &BTreeSet<usize>) {
        for key in self.header.unbalanced_residuals(lost) {
            self.tensors.get_mut(key).into_iter().for_each(|tensor| tensor.bytes.fill(0));
        }
    }

    /// A lost rank's integers can't be guessed, so all of its peers start theirs anew. Returns
    /// the slots' names.
    pub(crate) fn drop_per_rank_integers(&mut self, lost: &BTreeSet<usize>) -> Vec<String> {
        let mut dropped = Vec::new();
        if self.header.has_lost_a_peer(lost) {
            self.header.slots.retain(|key, info| {
                let is_integer = self.tensors.get(key).is_some_and(|it| !it.dtype.is_float());
                let drops = is_integer && !info.is_replicated();
                if drops {
                    self.tensors.remove(key);
                    dropped.push(info.name.clone());
                }
                !drops
            });
        }
        dropped
    }

    /// What a peer whose own state is lost starts from: this, with zeros for the residual. Other
    /// per-rank state is copied, since a hook may rely on its being alike on all ranks.
    pub(crate) fn for_peer(mut self) -> Self {
        for (key, _) in self.header.slots.iter().filter(|(_, info)| info.is_own_residual()) {
            self.tensors.get_mut(key).into_iter().for_each(|tensor| tensor.bytes.fill(0));
        }
        self
    }

    /// Fills the residuals that a live rank has passed on without their values.
    pub(crate) fn with_zeros_for_residuals(mut self) -> Self {
        for tensor in self.tensors.values_mut().filter(|tensor| tensor.bytes.is_empty()) {
            tensor.bytes = vec![0; element_count(&tensor.shape).unwrap_or(0) * tensor.dtype.size()];
        }
        self
    }

    /// What a rank with another part of the model can use: the step, the epoch and the like.
    pub(crate) fn without_state(mut self) -> Self {
        (self.header.slots, self.header.layouts, self.tensors) = Default::default();
        self
    }
}
