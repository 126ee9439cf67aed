//! Loads what as many ranks saved in other nodes, or under another `between`.
//!
//! Each rank then needs others' state, and may have been given only its own. So they pass it round.

use std::collections::BTreeMap;

use super::Reducer;
use crate::agreement::gather;
use crate::checkpoint::{self, Header, Pool, Selected, Tensor};
use crate::transport::SharedTransport;
use crate::{DType, Error, Result, Snapshot};

/// Each tensor's key, dtype, shape and size in bytes.
type Forms = Vec<(String, DType, Vec<usize>, usize)>;

impl Reducer {
    /// Finds this rank's state among that of `saved_ranks` ranks. The outer error is one that all
    /// ranks have.
    pub(super) fn select(
        &mut self,
        saved_ranks: Result<usize>,
        read: impl Fn(usize) -> Result<Snapshot>,
    ) -> Result<Result<Selected>> {
        let is_same_size = saved_ranks == Ok(self.world.world_size);
        let own = is_same_size.then(|| read(self.world.rank)).transpose();
        let job = &self.dispatcher.job;
        let wanted = own.iter().flatten().find_map(|own| own.pool_for(job));
        let is_agreed = self.share("a load", Ok(wanted))?.iter().all(|&other| other == wanted);
        match (own, wanted) {
            (Ok(Some(own)), Some(pool)) if is_agreed => {
                let pooled = self.pool(own, pool);
                self.dispatcher.group.lanes.remember(pooled)
            }
            (own, _) => Ok(own
                .and_then(|own| checkpoint::select(&self.dispatcher.job, own, saved_ranks?, read))),
        }
    }

    fn pool(&self, own: Snapshot, pool: Pool) -> Result<Result<Selected>> {
        let among = match (pool, &self.dispatcher.node) {
            (Pool::Node, Some(node)) => &node.control.transport,
            _ => &self.world,
        };
        let form = |(key, tensor): (&String, &Tensor)| {
            (key.clone(), tensor.dtype, tensor.shape.clone(), tensor.bytes.len())
        };
        let forms = Forms::from_iter(own.tensors.iter().map(form));
        let all = gather(&mut **among.lock(), &(own.header, forms))?;
        let (mut own_tensors, mut link_error) = (own.tensors, None::<Error>);
        let mut snapshots = all.into_iter().enumerate().map(|(root, described)| {
            let received = match &link_error {
                Some(error) => Err(error.clone()),
                None => broadcast(among, root, described, &mut own_tensors),
            };
            received.inspect_err(|error| link_error = Some(error.clone()))
        });
        let merged = checkpoint::merge(
            &self.dispatcher.job,
            among.names[0],
            among.world_size,
            &mut snapshots,
        );
        // A rank that has refused one must still take part for the rest.
        snapshots.for_each(drop);
        link_error.map_or(Ok(merged), Err)
    }
}

fn broadcast(
    among: &SharedTransport,
    root: usize,
    (header, forms): (Header, Forms),
    own: &mut BTreeMap<String, Tensor>,
) -> Result<Snapshot> {
    let mut tensors = BTreeMap::new();
    for (key, dtype, shape, size) in forms {
        let own = (root == among.rank).then(|| own.remove(&key)).flatten();
        let mut bytes = own.map_or_else(|| vec![0; size], |tensor| tensor.bytes);
        if let Err(error) = among.lock().broadcast(&mut bytes, root) {
            // Gloo may go on using the memory of a collective that was given up.
            std::mem::forget(bytes);
            return Err(error);
        }
        tensors.insert(key, Tensor { dtype, shape, bytes });
    }
    Ok(Snapshot { header, tensors, extras: BTreeMap::new() })
}
