//! The CUDA backend. It lowers a plan to tables of jobs, sends those in one copy, and enqueues
//! a few launches between each two collectives. Only reads and bad indices make it wait.

mod driver;
mod kernel;
mod lower;
mod memory;
mod nvrtc;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

pub use driver::{Context, Event, Gpu, driver_version, gpus, version_text};
pub use nvrtc::Nvrtc;

use super::{Allocator, Backend, LossScale, Memory, Options, exchange_in_main_memory};
use crate::plan::{Buffers, Flag, Message, Op, Pass, Pattern, Plan, Stage, View};
use crate::transport::Transport;
use crate::{Error, Result};
use driver::{Function, Stream};
use kernel::{Kernel, Launch};
use lower::{Lowering, Tables};
use memory::{DriverAllocator, Growing, Pinned, Uploads};

/// As in kernels/block.cu.
#[repr(C)]
struct Control {
    flags: [f32; Flag::COUNT],
    loss_scale: f32,
    bad_index: u32,
}

pub struct Cuda {
    stream: Arc<Stream>,
    functions: Vec<Function>,
    allocator: Arc<dyn Allocator>,
    control: Box<dyn Memory>,
    tables: Tables,
    device_tables: Growing,
    workspace: Growing,
    uploads: Uploads,
    /// For reads, and for messages that go through main memory.
    landing: Pinned,
    /// The reserved plan's launches from one collective to the next, by the address of the last
    /// passes before that.
    segments: Vec<(usize, Range<usize>)>,
    settling: Range<usize>,
    /// A gather or scatter has been enqueued since the bad index word was fetched.
    may_have_bad_index: bool,
    has_bad_index: bool,
}

impl Cuda {
    pub fn new(ordinal: usize, options: &Options) -> Result<Self> {
        let stream = Arc::new(Stream::open(ordinal, options.stream)?);
        let allocator =
            options.allocator.clone().unwrap_or_else(|| Arc::new(DriverAllocator(stream.clone())));
        // Now, because `take_bad_index` could not report a shortage.
        let (_entered, mut landing) = (stream.context.enter()?, Pinned::new(stream.clone()));
        landing.fit(size_of::<u32>())?;
        Ok(Self {
            functions: Kernel::functions(stream.context)?,
            control: zeroed(&stream, &*allocator, size_of::<Control>())?,
            tables: Tables::default(),
            device_tables: Growing::default(),
            workspace: Growing::default(),
            uploads: Uploads::new(stream.clone()),
            landing,
            segments: Vec::new(),
            settling: 0..0,
            may_have_bad_index: false,
            has_bad_index: false,
            allocator,
            stream,
        })
    }

    /// Builds tables and sends them to the device. They hold addresses, so they are built again
    /// if they or their working memory had to move.
    fn prepare<T>(
        &mut self,
        buffers: &Buffers,
        lower: impl Fn(&mut Lowering) -> Result<T>,
    ) -> Result<T> {
        (self.segments, self.settling) = Default::default();
        loop {
            self.tables.restart(self.device_tables.address(), self.workspace.address());
            let lowered = lower(&mut Lowering::new(&mut self.tables, buffers))?;
            let (bytes, allocator) = (self.tables.bytes(), &*self.allocator);
            let have_moved = self.device_tables.fit(allocator, bytes.len())?
                | self.workspace.fit(allocator, self.tables.workspace_bytes())?;
            if !have_moved {
                if !bytes.is_empty() {
                    // SAFETY: they fit.
                    unsafe { self.uploads.send(self.device_tables.address(), bytes) }?;
                }
                return Ok(lowered);
            }
        }
    }

    /// # Safety
    ///
    /// The launches must be of the last tables, and their buffers as [`Backend`] says.
    unsafe fn launch(&mut self, launches: Range<usize>) -> Result<()> {
        for &Launch { kernel, jobs, ends, count, blocks, threads } in
            &self.tables.launches()[launches]
        {
            self.may_have_bad_index |= matches!(kernel, Kernel::Gather | Kernel::Scatter);
            let arguments = [jobs, ends, count as usize, self.control.address()];
            // SAFETY: `prepare` has sent the tables, and the caller vouches for the rest.
            unsafe {
                self.stream.launch(self.functions[kernel as usize], blocks, threads, arguments)
            }?;
        }
        Ok(())
    }

    /// For a transport that can't reach device memory.
    unsafe fn exchange_by_way_of_host(
        &mut self,
        message: &Message,
        transport: &mut dyn Transport,
    ) -> Result<()> {
        let &Message { send, send_bytes, receive, receive_bytes, .. } = message;
        let receive_start = receive_offset(message);
        self.landing.fit(receive_start + receive_bytes)?;
        // SAFETY: the stream orders the copies, and is idle while the host uses the memory.
        unsafe {
            let landing = self.landing.bytes();
            self.stream.download(&mut landing[..send_bytes], send)?;
            self.stream.synchronize()?;
            let start = landing.as_mut_ptr() as usize;
            let staged = Message { send: start, receive: start + receive_start, ..*message };
            exchange_in_main_memory(&staged, transport)?;
            self.stream.upload(receive, &self.landing.bytes()[receive_start..][..receive_bytes])
        }
    }

    /// Waits for the stream, and returns what is then at these addresses. The bad index word
    /// comes along, which spares the next agreement a wait of its own.
    ///
    /// # Safety
    ///
    /// The addresses must be device memory.
    unsafe fn fetch(&mut self, addresses: Range<usize>) -> Result<&[u8]> {
        let _entered = self.stream.context.enter()?;
        let bad_index = self.control.address() + offset_of!(Control, bad_index);
        let bytes = addresses.len();
        self.landing.fit(bytes + size_of::<u32>())?;
        // SAFETY: the stream orders the copies, and is idle while the host uses the memory.
        unsafe {
            let (data, word) = self.landing.bytes()[..bytes + size_of::<u32>()].split_at_mut(bytes);
            let has_news = std::mem::take(&mut self.may_have_bad_index);
            self.stream.download(data, addresses.start)?;
            if has_news {
                self.stream.download(word, bad_index)?;
            }
            self.stream.synchronize()?;
            if has_news && word != [0; 4] {
                self.has_bad_index = true;
                self.stream.set_word(bad_index, 0)?;
            }
            Ok(data)
        }
    }
}

fn zeroed(stream: &Stream, allocator: &dyn Allocator, bytes: usize) -> Result<Box<dyn Memory>> {
    let (_entered, bytes) = (stream.context.enter()?, bytes.max(1));
    let memory = allocator.allocate(bytes)?;
    // SAFETY: it has this size, and freeing it is ordered with the stream.
    unsafe { stream.zero(memory.address(), bytes) }?;
    Ok(memory)
}

/// Where a message's result starts, in main memory that starts with what it sends.
fn receive_offset(message: &Message) -> usize {
    match message.pattern {
        Pattern::AllReduce(_) | Pattern::Broadcast { .. } => 0,
        Pattern::AllGather | Pattern::AllToAll => message.send_bytes.next_multiple_of(64),
    }
}

fn passes_of(stage: &Stage) -> Option<&[Pass]> {
    if let Stage::Compute(passes) = stage { Some(passes) } else { None }
}

impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        zeroed(&self.stream, &*self.allocator, bytes)
    }

    unsafe fn begin(&mut self, loss_scale: LossScale) -> Result<usize> {
        let _entered = self.stream.context.enter()?;
        let control = self.control.address();
        let scale = control + offset_of!(Control, loss_scale);
        // SAFETY: the control words are this backend's own, and the caller vouches for the scale.
        unsafe {
            self.stream.zero(control, offset_of!(Control, loss_scale))?;
            match loss_scale {
                LossScale::Value(value) => self.stream.set_word(scale, value.to_bits()),
                LossScale::At(address) => self.stream.copy(scale, address, size_of::<f32>()),
            }?;
        }
        Ok(control)
    }

    fn reserve(&mut self, plan: &Plan, buffers: &Buffers) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        (self.segments, self.settling) = self.prepare(buffers, |lowering| {
            let mut segments = Vec::new();
            for stages in plan.stages.split(|stage| passes_of(stage).is_none()) {
                if let Some(last) = stages.last().and_then(passes_of) {
                    let launches =
                        lowering.stages(&plan.ops, stages.iter().filter_map(passes_of))?;
                    segments.push((last.as_ptr() as usize, launches));
                }
            }
            Ok((segments, if plan.packing.is_final { lowering.settle()? } else { 0..0 }))
        })?;
        Ok(())
    }

    unsafe fn compute(&mut self, _: &[Op], passes: &[Pass], _: &Buffers) -> Result<()> {
        // Stages with no collective between them share launches, and so all go with the last.
        let ends_here = |(last, _): &&(usize, _)| *last == passes.as_ptr() as usize;
        let Some((_, launches)) = self.segments.iter().find(ends_here).cloned() else {
            return Ok(());
        };
        let _entered = self.stream.context.enter()?;
        // SAFETY: the passes are the reserved plan's.
        unsafe { self.launch(launches) }
    }

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        let is_alone = transport.world_size() == 1;
        // SAFETY: the caller vouches for the message's memory, whose freeing the stream orders.
        unsafe {
            match transport.device_link() {
                Some(link) => link.enqueue(message, self.stream.handle),
                None if is_alone && message.send == message.receive => Ok(()),
                None if is_alone => {
                    self.stream.copy(message.receive, message.send, message.send_bytes)
                }
                None => self.exchange_by_way_of_host(message, transport),
            }
        }
    }

    unsafe fn read(
        &mut self,
        sources: &[View],
        buffers: &Buffers,
        values: &mut Vec<f64>,
    ) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        let (launches, address) = self.prepare(buffers, |lowering| lowering.read(sources))?;
        let bytes = sources.iter().map(View::len).sum::<usize>() * size_of::<f64>();
        // SAFETY: the caller vouches for the sources, and the launches put this many bytes there.
        unsafe {
            self.launch(launches)?;
            values.extend_from_slice(bytemuck::cast_slice(self.fetch(address..address + bytes)?));
        }
        Ok(())
    }

    unsafe fn settle(&mut self, _: &Buffers) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the buffers are the reserved plan's.
        unsafe { self.launch(self.settling.clone()) }
    }

    unsafe fn checksum(&mut self, regions: &[Range<usize>], buffers: &Buffers) -> Result<u64> {
        let _entered = self.stream.context.enter()?;
        let (launches, sums) = self.prepare(buffers, |lowering| lowering.checksum(regions))?;
        // SAFETY: the caller vouches for the regions, and the launches write the sums.
        unsafe {
            self.launch(launches)?;
            Ok(xxh3_64(self.fetch(sums)?))
        }
    }

    fn take_bad_index(&mut self) -> bool {
        if self.may_have_bad_index {
            // SAFETY: there are no addresses.
            // A GPU that fails here fails the next call too, which can say why.
            let _ = unsafe { self.fetch(0..0) };
        }
        std::mem::take(&mut self.has_bad_index)
    }

    fn wait(&mut self, transport: &mut dyn Transport) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        match transport.device_link() {
            Some(link) => link.wait(&mut || self.stream.is_idle()),
            None => self.stream.synchronize(),
        }
    }

    unsafe fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller vouches for the address, and the copy is over when this returns.
        unsafe { self.stream.upload(address, bytes) }?;
        self.stream.synchronize()
    }

    unsafe fn copy_out(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: as in `copy_in`.
        unsafe { self.stream.download(bytes, address) }?;
        self.stream.synchronize()
    }
}

fn too_large() -> Error {
    Error::OutOfMemory("the hook's ops are too large for a launch on the GPU".into())
}
