//! The CUDA driver: its GPUs, their contexts, modules of kernels, streams, events and graphs.

mod api;
mod context;
mod graph;
mod stream;

pub use api::{driver_version, version_text};
pub use context::{Context, Function, Gpu, gpus};
pub use graph::{Graph, Node};
pub use stream::{Event, Stream};
