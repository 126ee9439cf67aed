//! Every rank must call the same collectives in the same order. The host packs those that
//! don't depend on each other into one message, so a hook can handle a tensor at a time.

use crate::host::{collectives, ops};
use crate::{DType, Expr, Tensor, world_size};

impl Tensor {
    /// Replaces it with its sum over ranks.
    pub fn all_reduce(self) {
        collectives::all_reduce(self.0, 0);
    }

    /// Overwrites it with the mean of `source` over ranks, by an all-reduce in its own dtype.
    pub fn assign_mean(self, source: impl Into<Expr>) {
        self.assign(source.into() / world_size());
        self.all_reduce();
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
        match shape[..] {
            [] | [_] => self,
            [_, _] => self.flatten(),
            _ => joined(self.dtype(), &shape, |entries| entries.assign(self)),
        }
    }

    /// A sparse all-gather: adds every rank's `values` at its `indices`, over the number of ranks.
    pub fn add_sparse_mean(self, indices: Tensor, values: Tensor) {
        let [values, indices] = [values, indices].map(|own| own.all_gather().join_rows());
        self.scatter_add(indices, values / world_size());
    }

    /// All ranks' indices, as [`join_rows`](Self::join_rows) gives them. They lie from 0 up to
    /// `bound`, which is at most 65,536, and travel in as few bits as that takes.
    pub fn all_gather_indices(self, bound: usize) -> Tensor {
        let shape = self.shape();
        if shape.is_empty() {
            return self.all_gather();
        }
        let bits = bound.saturating_sub(1).max(1).ilog2() + 1;
        let (packed, shape) =
            (self.pack(bits).all_gather(), [&[world_size()], &shape[..]].concat());
        joined(DType::I32, &shape, |entries| ops::unpack(entries.0, packed.0, bits))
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

/// Makes `[..., W k]`, which `fill` sees in its `shape` of `[W, ..., k]`. In that order a GPU
/// gets long matrices to work on, and not one of W x k for each row.
fn joined(dtype: DType, shape: &[usize], fill: impl FnOnce(Tensor)) -> Tensor {
    let last = shape.len() - 1;
    let (entries, rows, length) = (shape[0], &shape[1..last], shape[last]);
    let all = Tensor::zeros(dtype, &[rows, &[entries, length]].concat());
    fill(all.permute(&Vec::from_iter([last - 1].into_iter().chain(0..last - 1).chain([last]))));
    all.reshape(&[rows, &[entries * length]].concat())
}
