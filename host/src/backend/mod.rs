//! Backends own memory and do the mathematics of a plan.

mod arena;
pub mod cpu;

pub use arena::Arena;

use crate::Result;
use crate::plan::{Buffers, Message, Op, Pass, View};
use crate::transport::Transport;

/// Zeroed memory on a backend's device, freed on drop.
pub trait Memory: Send + Sync {
    fn address(&self) -> usize;
}

/// # Safety
///
/// The unsafe methods take buffers by address. Each buffer must be live memory of this
/// backend's device, of its stated size, that nothing else uses during the call, and the ops
/// must come from the recorder, which keeps views inside their buffers.
pub trait Backend: Send {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Lowers the flags for a new bucket, and returns the address of the status words.
    fn begin(&mut self, loss_scale: f32) -> usize;

    unsafe fn compute(&mut self, ops: &[Op], passes: &[Pass], buffers: &Buffers);

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()>;

    unsafe fn read(&mut self, source: &View, buffers: &Buffers, values: &mut Vec<f64>);

    /// Acts on the flags at the end of a bucket: if any rank saw a non-finite value, every
    /// output becomes NaN, and state that the overflow may have reached becomes zeros.
    unsafe fn settle(&mut self, buffers: &Buffers);

    /// Whether an op has skipped a bad index since the last call.
    fn take_bad_index(&mut self) -> bool;
}
