//! Backends own memory and do the mathematics of a plan.

mod arena;
pub mod cpu;

pub use arena::Arena;

use crate::plan::{Buffers, Message, Op, Pass, Plan, View};
use crate::transport::Transport;
use crate::{Error, Result};

/// Where gradients, state and scratch memory live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    #[default]
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

/// What to open a backend with.
#[derive(Clone, Default)]
pub struct Options {
    pub device: Device,
    pub threads: usize,
}

pub fn open(options: &Options) -> Result<Box<dyn Backend>> {
    match options.device {
        Device::Cpu => Ok(Box::new(cpu::Cpu::new(options.threads.max(1), cpu::Level::best())?)),
        Device::Cuda(_) => {
            Err(Error::Usage("this version of gradhook has no CUDA backend; use the CPU".into()))
        }
    }
}

/// What the gradients are multiplied by.
#[derive(Clone, Copy, Debug)]
pub enum LossScale {
    Value(f32),
    /// The address of an f32 on the backend's device, which is read there without a sync.
    At(usize),
}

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
    unsafe fn begin(&mut self, loss_scale: LossScale) -> Result<usize>;

    /// Takes any working memory that the plan needs, while a shortage can still be agreed on.
    fn reserve(&mut self, _plan: &Plan, _buffers: &Buffers) -> Result<()> {
        Ok(())
    }

    unsafe fn compute(&mut self, ops: &[Op], passes: &[Pass], buffers: &Buffers) -> Result<()>;

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()>;

    /// Appends the elements of all the sources to `values`.
    unsafe fn read(
        &mut self,
        sources: &[View],
        buffers: &Buffers,
        values: &mut Vec<f64>,
    ) -> Result<()>;

    /// Acts on the flags at the end of a bucket: if any rank saw a non-finite value, every
    /// output becomes NaN, and state that the overflow may have reached becomes zeros.
    unsafe fn settle(&mut self, buffers: &Buffers) -> Result<()>;

    /// Whether an op has skipped a bad index since the last call.
    fn take_bad_index(&mut self) -> bool;

    /// Waits until all work so far is done, with the transport's timeout.
    fn wait(&mut self, _transport: &mut dyn Transport) -> Result<()> {
        Ok(())
    }

    /// Copies from main memory, after all work so far.
    unsafe fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()>;

    /// Copies to main memory, after all work so far.
    unsafe fn copy_out(&mut self, address: usize, bytes: &mut [u8]) -> Result<()>;
}
