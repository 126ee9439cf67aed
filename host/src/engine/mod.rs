//! The public [`Reducer`], and the worker that runs one beside backward.
//!
//! The rest is what the Python package needs beyond the public API. It is built with this crate, so
//! nothing else here is stable. Where a function takes a `Result`, a rank joins in with its own
//! error, and all ranks get it.

mod admission;
mod between;
mod buckets;
mod journal;
mod lineage;
mod load;
mod persist;
mod reducer;
mod rejoin;
mod rollback;
mod rounds;
mod settings;
mod staging;
mod swap;
#[cfg(test)]
mod tests;
mod traffic;
mod worker;

pub use between::prefers_nodes;
pub use journal::Undo;
pub use reducer::Reducer;
pub use rejoin::{Applicant, Rejoined};
pub use rollback::Savepoint;
pub use rounds::{OuterStep, Piece, Strided};
pub use settings::Settings;
pub use worker::{Prelude, Worker};

pub use crate::backend::{Allocator, Memory};
pub use crate::checkpoint::Tensor;
pub use crate::comm::{AgreedError, Among, Comm, LocalError, Location, Setup, share};
pub use crate::message::{Message, Pattern};
pub use crate::nccl::nccl_version;
pub use crate::parameter::Shard;
pub use crate::transport::{DeviceLink, Direct};

/// Keeps this thread's work on a GPU from invalidating a graph that another thread is capturing.
pub fn relax_capture_mode(gpu: usize) -> crate::Result<()> {
    crate::backend::cuda::Context::get(gpu)?.relax_capture_mode()
}
