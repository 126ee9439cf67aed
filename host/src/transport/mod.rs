//! How ranks reach each other.

mod combine;
mod local;

pub use local::LocalTransport;

use crate::{DType, Result};

/// How an all-reduce combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operator {
    /// Their sum. Integers wrap.
    Sum,
    /// The largest.
    Max,
}

/// One rank's end of a group's collectives.
///
/// All ranks make the same calls in the same order, with the same sizes, and each call gives
/// every rank the same bits. A call returns when this rank's result is complete, and fails
/// with [`Error::Transport`](crate::Error::Transport) rather than wait for ever.
pub trait Transport: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn world_size(&self) -> usize;

    /// Combines `data` over ranks, in place. It is aligned for `dtype`.
    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()>;

    /// Fills `receive` with each rank's `send`, in rank order.
    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()>;

    /// Sends the r-th equal part of `send` to rank r, and receives the r-th part from it.
    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()>;

    /// Overwrites `data` with that of rank `root`.
    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()>;
}
