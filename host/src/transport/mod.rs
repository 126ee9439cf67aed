//! How ranks reach each other.

mod combine;
mod direct;
mod local;
mod shared;
#[cfg(test)]
mod tests;

pub use direct::Direct;
pub use local::LocalTransport;
pub use shared::SharedTransport;

use crate::message::{Message, Operator};
use crate::{DType, Error, Result};

/// One rank's end of a group's collectives.
///
/// All ranks make the same calls in the same order, with the same sizes, and each call gives
/// every rank the same bits. A call returns when this rank's result is complete, and fails
/// with [`Error::Transport`] rather than wait for ever.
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

    /// A transport of its own for some of the ranks, numbered in this order. All ranks call it
    /// together, and those that name each other give the same list.
    #[doc(hidden)]
    fn split(&mut self, _ranks: &[usize]) -> Result<Box<dyn Transport>> {
        Err(Error::Usage(
            "this transport can't be divided into nodes; use between = \"ranks\"".into(),
        ))
    }

    /// Makes the other ranks' collectives fail at once, and with `error` if it can carry one. By
    /// default they fail when this process ends, or at the timeout.
    #[doc(hidden)]
    fn abort(&mut self, _error: &Error) {}

    /// How to exchange GPU memory directly. Without one, it goes through main memory.
    #[doc(hidden)]
    fn device_link(&mut self) -> Option<&mut dyn DeviceLink> {
        None
    }
}

/// Collectives on GPU memory, in the order of a CUDA stream.
#[doc(hidden)]
pub trait DeviceLink {
    /// Enqueues the collective, and returns without waiting for it.
    ///
    /// # Safety
    ///
    /// `stream` must be a live `CUstream`, and the message's memory must stay live until the
    /// stream has passed this call.
    unsafe fn enqueue(&mut self, message: &Message, stream: usize) -> Result<()>;

    /// Polls until `is_done` says that the stream has caught up. Fails, and aborts what is
    /// enqueued, if a peer fails or the timeout passes.
    fn wait(&mut self, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()>;
}
