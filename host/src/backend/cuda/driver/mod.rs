//! The CUDA driver, through cudarc: its GPUs, their contexts, modules of kernels, streams, events and graphs.

mod context;
mod graph;
mod library;
mod stream;

pub use context::{Context, Function, Gpu, gpus};
pub use graph::{Graph, Node};
pub use library::{driver_version, version_text};
pub use stream::{Event, Stream};
