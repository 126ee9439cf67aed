//! Every rank must call the same collectives in the same order. The host packs those that
//! don't depend on each other into one message, so a hook can handle a tensor at a time.

use crate::host::collectives;
use crate::{Tensor, world_size};

impl Tensor {
    /// Replaces it with its sum over ranks.
    pub fn all_reduce(self) {
        collectives::all_reduce(self.0, 0);
    }

    /// Replaces it with its elementwise maximum over ranks.
    pub fn all_reduce_max(self) {
        collectives::all_reduce(self.0, 1);
    }

    /// Every rank's copy of it, along a new first axis.
    pub fn all_gather(self) -> Tensor {
        let shape = [&[world_size()], &self.shape()[..]].concat();
        let gathered = Tensor::zeros(self.dtype(), &shape);
        collectives::all_gather(gathered.0, self.0);
        gathered
    }

    /// Joins the entries of the first axis along the last one, so `[W, ..., k]` becomes
    /// `[..., W k]`. After [`all_gather`](Self::all_gather), each row then holds what all ranks
    /// sent for it, in rank order. It copies unless each entry is one row.
    pub fn join_rows(self) -> Tensor {
        let shape = self.shape();
        let [entries, rows @ .., length] = &shape[..] else { return self };
        let last = shape.len() - 1;
        let moved = self.permute(&(1..last).chain([0, last]).collect::<Vec<_>>());
        let contiguous = if rows.is_empty() { moved } else { moved.cast(self.dtype()) };
        contiguous.reshape(&[rows, &[entries * length]].concat())
    }

    /// Sends entry r of the first axis to rank r. Entry r of the result came from rank r.
    pub fn all_to_all(self) -> Tensor {
        let received = Tensor::zeros(self.dtype(), &self.shape());
        collectives::all_to_all(received.0, self.0);
        received
    }

    /// Replaces it with the copy on rank `root`.
    pub fn broadcast_from(self, root: usize) {
        collectives::broadcast(self.0, root as u32);
    }
}
