//! The CUDA driver: its GPUs, their contexts, modules of kernels, streams and events.

mod api;
mod context;
mod stream;

pub use api::{driver_version, version_text};
pub use context::{Context, Function, Gpu, gpus};
pub use stream::{Event, Stream};
