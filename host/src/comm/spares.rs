//! How failures reach and leave the ranks that have no peers, where nodes differ in size.

use super::gather::gather;
use super::{Agreed, AgreedError, Among, Comm};
use crate::topology::Topology;

/// Where there are any.
#[derive(Default)]
pub struct Spares {
    in_job: bool,
    in_node: bool,
    pub include_this_rank: bool,
}

impl Spares {
    pub fn of(topology: &Topology) -> Self {
        Self {
            in_job: topology.has_spares(),
            in_node: topology.node_ranks().len() > topology.shares(),
            include_this_rank: topology.is_spare(),
        }
    }
}

impl Comm {
    /// After work among peers, brings out a failure in it on all ranks.
    pub(crate) fn hear_from_all(&mut self) -> Agreed<()> {
        self.gather_in_node(())?;
        if self.spares.in_job {
            // Only its own node has heard from a spare so far.
            self.barrier(Among::Peers)?;
            self.barrier(Among::Node)?;
        }
        Ok(())
    }

    /// On all ranks of a node that has relayed its own failure. Spares don't know yet what the other
    /// nodes have added to it, nor whether all ranks have refused.
    pub(super) fn tell_spares(&mut self, own: AgreedError) -> AgreedError {
        let Some(node) = self.node.as_ref().filter(|_| self.spares.in_node && !own.is_final) else {
            return own;
        };
        let all = gather(&mut **node.transport.lock(), &(own.error.clone(), own.refusals));
        match all.map(|all| all.into_iter().next()) {
            Ok(Some((error, refusals))) if self.spares.include_this_rank => {
                self.failure.insert(AgreedError { error, refusals, ..own }).clone()
            }
            Ok(_) => own,
            Err(error) => self.abort(error),
        }
    }
}
