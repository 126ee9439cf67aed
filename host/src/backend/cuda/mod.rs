//! The CUDA backend. It compiles a plan to tables of jobs and to launches. A run fills in the
//! tables, sends them in one copy, and enqueues the rest. Only reads and bad indices make it wait.

mod code;
mod compiler;
mod driver;
mod generate;
mod kernel;
mod lower;
mod memory;
mod nvrtc;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

pub use driver::{Context, Event, Gpu, driver_version, gpus, version_text};
pub use nvrtc::Nvrtc;

use super::{
    Allocator, Backend, Executable, Kernels, LossScale, Memory, Options, exchange_in_main_memory,
};
use crate::plan::{Bindings, Flag, Message, Operands, Pattern, Plan, View};
use crate::transport::Transport;
use crate::{Error, Result};
use code::{Bases, Code, Command, Launch};
use compiler::Compiler;
use driver::{Function, Stream};
use kernel::{Embedded, Kernel};
use memory::{DriverAllocator, Growing, Pinned, Uploads};

/// As in kernels/block.cu.
#[repr(C)]
struct Control {
    flags: [f32; Flag::COUNT],
    loss_scale: f32,
    bad_index: u32,
}

/// A plan's code, and the kernels that were generated for it.
struct Compiled {
    code: Code,
    generated: Vec<Function>,
}

pub struct Cuda {
    stream: Arc<Stream>,
    embedded: Embedded,
    compiler: Compiler,
    allocator: Arc<dyn Allocator>,
    control: Box<dyn Memory>,
    tables: Growing,
    workspace: Growing,
    zeros: Growing,
    uploads: Uploads,
    /// For reads, and for messages that go through main memory.
    landing: Pinned,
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
            embedded: kernel::embedded(stream.context)?,
            compiler: Compiler::new(stream.context)?,
            control: zeroed(&stream, &*allocator, size_of::<Control>())?,
            tables: Growing::default(),
            workspace: Growing::default(),
            zeros: Growing::default(),
            uploads: Uploads::new(stream.clone()),
            landing,
            may_have_bad_index: false,
            has_bad_index: false,
            allocator,
            stream,
        })
    }

    /// None of this memory ever shrinks, so earlier code can still run.
    fn reserve(&mut self, code: &Code) -> Result<()> {
        self.tables.fit(&*self.allocator, code.tables.len())?;
        self.workspace.fit(&*self.allocator, code.workspace_bytes)?;
        self.zeros.fit(&*self.allocator, code.zeros_bytes)?;
        self.uploads.reserve(code.tables.len())
    }

    /// Enqueues the commands, and hands their messages to `exchange`.
    ///
    /// # Safety
    ///
    /// The bindings must be as [`Backend`] says.
    unsafe fn enqueue(
        &mut self,
        Compiled { code, generated }: &Compiled,
        bindings: &Bindings,
        mut exchange: impl FnMut(&mut Self, &Message) -> Result<()>,
    ) -> Result<()> {
        self.reserve(code)?;
        let (tables, zeros) = (self.tables.address(), self.zeros.address());
        let bases = Bases { tables, workspace: self.workspace.address(), zeros };
        if !code.tables.is_empty() {
            let bind = |bound: &mut [u8]| code.bind(bases, bindings, bound);
            // SAFETY: they fit.
            unsafe { self.uploads.send(tables, code.tables.len(), bind) }?;
        }
        for command in &code.commands {
            match *command {
                // SAFETY: it has been reserved.
                Command::Clear(bytes) => unsafe { self.stream.zero(zeros, bytes) }?,
                Command::Launch(Launch { kernel, tables: offsets, blocks, threads }) => {
                    self.may_have_bad_index |= matches!(kernel, Kernel::Gather | Kernel::Scatter);
                    let function = match kernel {
                        Kernel::Generated(position) => generated[position],
                        _ => self.embedded[&kernel],
                    };
                    let [jobs, owners, firsts] = offsets.map(|offset| tables + offset);
                    let arguments = [jobs, owners, firsts, self.control.address()];
                    // SAFETY: the tables have been sent, and the caller vouches for the rest.
                    unsafe { self.stream.launch(function, blocks, threads, arguments) }?;
                }
                Command::Exchange(ref sent) => {
                    exchange(self, &sent.map(|slot| bindings.address(slot)))?
                }
            }
        }
        Ok(())
    }

    /// Runs code that needs no other rank, and returns what it leaves in the working memory.
    ///
    /// # Safety
    ///
    /// The bindings must be as [`Backend`] says.
    unsafe fn evaluate(
        &mut self,
        (code, result): (Code, Range<usize>),
        bindings: &Bindings,
    ) -> Result<&[u8]> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller vouches for the bindings, and the working memory has been reserved.
        unsafe {
            self.enqueue(&Compiled { code, generated: Vec::new() }, bindings, |_, _| Ok(()))?;
            let start = self.workspace.address();
            self.fetch(start + result.start..start + result.end)
        }
    }

    /// # Safety
    ///
    /// The message's memory must be live, and the stream must order its freeing.
    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()> {
        let is_alone = transport.world_size() == 1;
        // SAFETY: the caller vouches for the message's memory.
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

    fn compile(&mut self, plan: Plan) -> Result<Executable> {
        let _entered = self.stream.context.enter()?;
        let (mut code, keys) = lower::plan(&plan, self.compiler.is_on())?;
        let is_agreed_on = plan.exchanges().next().is_some();
        let generated = self.compiler.functions(keys, is_agreed_on)?;
        if generated.is_none() {
            (code, _) = lower::plan(&plan, false)?;
        }
        self.reserve(&code)?;
        let compiled = Compiled { code, generated: generated.unwrap_or_default() };
        Ok(Executable { plan, code: Box::new(compiled) })
    }

    unsafe fn run(
        &mut self,
        executable: &Executable,
        bindings: &Bindings,
        transport: &mut dyn Transport,
    ) -> Result<Duration> {
        let (_entered, mut in_collectives) = (self.stream.context.enter()?, Duration::ZERO);
        let exchange = |backend: &mut Self, message: &Message| {
            let started = Instant::now();
            // SAFETY: the caller vouches for the bindings, and so for the message.
            unsafe { backend.exchange(message, transport) }?;
            in_collectives += started.elapsed();
            Ok(())
        };
        // SAFETY: the caller vouches for the bindings.
        unsafe { self.enqueue(executable.code()?, bindings, exchange) }?;
        Ok(in_collectives)
    }

    unsafe fn read(
        &mut self,
        sources: &[View],
        operands: &Operands,
        bindings: &Bindings,
    ) -> Result<Vec<f64>> {
        // SAFETY: the caller vouches for the bindings.
        let bytes = unsafe { self.evaluate(lower::read(sources, operands)?, bindings) }?;
        Ok(bytemuck::pod_collect_to_vec(bytes))
    }

    unsafe fn checksum(&mut self, regions: &[Range<usize>]) -> Result<u64> {
        // SAFETY: the caller vouches for the regions, and the code has no bindings.
        Ok(xxh3_64(unsafe { self.evaluate(lower::checksum(regions)?, &Bindings::default()) }?))
    }

    fn kernels(&self) -> Kernels {
        if self.compiler.is_on() { Kernels::Generated } else { Kernels::Interpreted }
    }

    fn follow_peer_to_interpreter(&mut self) {
        self.compiler.give_up("another rank can't generate its own, and says why in its log");
    }

    fn forget_hook(&mut self) {
        self.compiler.forget_hook();
    }

    fn take_warning(&mut self) -> Option<String> {
        self.compiler.take_warning()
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
