//! Backends own memory and do the mathematics of a plan.

mod arena;
pub mod cpu;
pub mod cuda;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

pub use arena::Arena;

use crate::message::{Message, Pattern};
use crate::plan::{Bindings, Faults, Operands, Plan, View};
use crate::transport::Transport;
use crate::{Error, Kernels, Result};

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

/// A plan, with what one backend has compiled from it.
pub struct Executable {
    pub plan: Plan,
    code: Box<dyn Any + Send + Sync>,
}

impl Executable {
    fn code<Code: 'static>(&self) -> Result<&Code> {
        let foreign = || Error::Usage("a plan was compiled for another device".into());
        self.code.downcast_ref().ok_or_else(foreign)
    }
}

/// One of a plan's [segments](Plan::segment), and what to run it on.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub executable: &'a Executable,
    pub bindings: &'a Bindings,
    pub index: usize,
}

/// What a segment gains from running together with other buckets'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gain {
    None,
    /// Less than from starting as soon as it can, or while its bucket is in the cache.
    Small,
    Large,
}

/// What to open a backend with.
#[derive(Clone, Default)]
pub struct Options {
    pub device: Device,
    pub threads: usize,
    /// A `CUstream` to put all work on, which the caller orders against its own and keeps alive.
    pub stream: Option<usize>,
    /// Where all device memory comes from, in place of the driver.
    pub allocator: Option<Arc<dyn Allocator>>,
    /// Times the CPU's passes, which then run on one thread.
    pub profiler: Option<Arc<cpu::Profiler>>,
}

/// A source of device memory, such as PyTorch's caching allocator.
pub trait Allocator: Send + Sync {
    /// Memory aligned to 256 bytes, with any contents. It may be dropped while work that uses
    /// it is still queued on the backend's stream.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;
}

pub fn open(options: &Options) -> Result<Box<dyn Backend>> {
    match options.device {
        Device::Cpu => {
            let cpu = cpu::Cpu::new(options.threads.max(1), cpu::Level::best()?)?;
            Ok(Box::new(cpu.with_profiler(options.profiler.clone())))
        }
        Device::Cuda(ordinal) => Ok(Box::new(cuda::Cuda::new(ordinal, options)?)),
    }
}

/// What the gradients are multiplied by.
#[derive(Clone, Copy, Debug)]
pub enum LossScale {
    Value(f32),
    /// The address of an f32 on the backend's device, which is read there without a sync.
    At(usize),
}

impl LossScale {
    /// # Safety
    ///
    /// An address must be live, and no work that is under way may write to it.
    pub unsafe fn read(self, backend: &mut dyn Backend) -> Result<f32> {
        let address = match self {
            Self::Value(scale) => return Ok(scale),
            Self::At(address) => address,
        };
        let mut bytes = [0; size_of::<f32>()];
        // SAFETY: the caller vouches for the address.
        unsafe { backend.copy_out(address, &mut bytes) }?;
        Ok(f32::from_ne_bytes(bytes))
    }
}

/// Memory on a backend's device, freed on drop.
pub trait Memory: Send + Sync {
    /// Where it starts.
    fn address(&self) -> usize;
}

/// # Safety
///
/// The unsafe methods take memory by address. It must be live memory of this backend's device,
/// that nothing else uses during the call. Bindings must come from a plan with the same hash as
/// the executable's, which keeps its views inside that memory. An executable runs only on the
/// backend that compiled it.
pub trait Backend: Send {
    /// The memory starts as zeros.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Lowers a new bucket's flags, which are at `control`, and puts the loss scale after them.
    unsafe fn begin(&mut self, control: usize, loss_scale: LossScale) -> Result<()>;

    /// Also takes the working memory that the plan needs, while a shortage can still be agreed on.
    fn compile(&mut self, plan: Plan) -> Result<Executable>;

    /// Runs a [segment](Plan::segment) of what a backend of this kind has compiled. Other plans'
    /// segments may run before the next one.
    unsafe fn run(
        &mut self,
        executable: &Executable,
        bindings: &Bindings,
        segment: usize,
    ) -> Result<()>;

    fn gain_together(&self, _executable: &Executable, _segment: usize) -> Gain {
        Gain::None
    }

    /// Takes the memory to run these together, while a shortage can still be agreed on.
    fn reserve_together(&mut self, _segments: &[Segment]) -> Result<()> {
        Ok(())
    }

    /// Runs segments that don't depend on each other, with the bits that each gives on its own.
    unsafe fn run_together(&mut self, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller vouches for each.
        let run = |each: &Segment| unsafe { self.run(each.executable, each.bindings, each.index) };
        segments.iter().try_for_each(run)
    }

    /// Sends and receives a message, after all work so far.
    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()>;

    /// The elements of all the sources.
    unsafe fn read(
        &mut self,
        sources: &[View],
        operands: &Operands,
        bindings: &Bindings,
    ) -> Result<Vec<f64>>;

    /// A digest of the floats at these addresses, after all work so far. Only backends of one
    /// kind give the same.
    unsafe fn checksum(&mut self, regions: &[Range<usize>]) -> Result<u64>;

    /// What the next plan will be compiled to. A plan can change it to `Interpreted`.
    fn kernels(&self) -> Kernels;

    /// Stops generating kernels, because a peer has. Their sums may round differently.
    fn follow_peer_to_interpreter(&mut self) {}

    /// Gives another hook its own allowance of kernels.
    fn forget_hook(&mut self) {}

    /// Something that the user should hear of once.
    fn take_warning(&mut self) -> Option<String> {
        None
    }

    /// Whether an op has skipped a bad index since the last call. Unless it `waits`, work that
    /// the device has not finished is left for a later call.
    fn take_bad_index(&mut self, waits: bool) -> bool;

    /// Those of the buckets since the last call. It `waits` in the same way.
    fn take_faults(&mut self, waits: bool) -> Faults;

    /// Waits until all work so far is done, with the transport's timeout.
    fn wait(&mut self, _transport: &mut dyn Transport) -> Result<()> {
        Ok(())
    }

    /// Copies within the device, after all work so far.
    unsafe fn copy(&mut self, to: usize, from: usize, bytes: usize) -> Result<()>;

    /// Copies from main memory, after all work so far.
    unsafe fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()>;

    /// Copies to main memory, after all work so far.
    unsafe fn copy_out(&mut self, address: usize, bytes: &mut [u8]) -> Result<()>;
}

/// # Safety
///
/// The message's addresses must be of main memory that nothing else uses during the call.
unsafe fn exchange_in_main_memory(message: &Message, transport: &mut dyn Transport) -> Result<()> {
    let &Message { pattern, dtype, send, send_bytes, receive, receive_bytes, .. } = message;
    // SAFETY: the caller vouches for both, and `send` is only used where the two are apart.
    let receive = unsafe { std::slice::from_raw_parts_mut(receive as *mut u8, receive_bytes) };
    // SAFETY: as above.
    let send = || unsafe { std::slice::from_raw_parts(send as *const u8, send_bytes) };
    match pattern {
        Pattern::AllReduce(operator) => transport.all_reduce(receive, dtype, operator),
        Pattern::AllGather => transport.all_gather(send(), receive),
        Pattern::AllToAll => transport.all_to_all(send(), receive),
        Pattern::Broadcast { root } => transport.broadcast(receive, root),
    }
}
