//! The CUDA backend. It compiles a plan to tables of jobs and to launches. A run fills in a
//! segment's tables, sends them in one copy, and enqueues the rest, as one graph if the segment
//! recurs. Only reads make it wait.

mod code;
mod compiler;
mod driver;
mod generate;
mod graphs;
mod kernel;
mod lockstep;
mod lower;
mod memory;
mod nvrtc;
mod owners;
mod status;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::xxh3_64;

pub use driver::{Context, Event, Gpu, driver_version, gpus, version_text};
pub use nvrtc::Nvrtc;

use super::{
    Allocator, Backend, Executable, Gain, Kernels, LossScale, Memory, Options, Segment,
    exchange_in_main_memory,
};
use crate::message::{Message, Pattern};
use crate::plan::{Bindings, Faults, Operands, Plan, View};
use crate::transport::Transport;
use crate::{Error, Result};
use code::{Bases, Code, Command, Launch};
use compiler::Compiler;
use driver::{Function, Graph, Node, Stream};
use graphs::Graphs;
use kernel::{Embedded, Kernel};
use lockstep::Lockstep;
use memory::{DriverAllocator, Growing, Pinned, Uploads};
use owners::ResidentOwners;
use status::{Control, StatusWatch};

/// What a plan is compiled to, for each of its segments.
struct Compiled {
    /// No other in the process has the same.
    id: u64,
    code: Code,
    /// The plan's kernels.
    generated: Arc<[Function]>,
    /// How it runs without other buckets.
    alone: Lockstep,
    /// Also those of the groups in which it comes first.
    graphs: Mutex<Graphs>,
}

impl Compiled {
    fn new(code: Code, generated: Arc<[Function]>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, alone) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Lockstep::new(&[&code])?);
        Ok(Self { id, code, generated, alone, graphs: Mutex::default() })
    }

    fn of(executable: &Executable, segment: usize) -> Result<&Self> {
        Ok(&executable.code::<Vec<Self>>()?[segment])
    }

    fn of_each<'a>(segments: &[Segment<'a>]) -> Result<Vec<&'a Self>> {
        segments.iter().map(|segment| Self::of(segment.executable, segment.index)).collect()
    }
}

fn in_lockstep(members: &[&Compiled]) -> Result<Lockstep> {
    Lockstep::new(&Vec::from_iter(members.iter().map(|member| &member.code)))
}

pub struct Cuda {
    stream: Arc<Stream>,
    embedded: Embedded,
    compiler: Compiler,
    allocator: Arc<dyn Allocator>,
    tables: Growing,
    workspace: Growing,
    zeros: Growing,
    owners: ResidentOwners,
    uploads: Uploads,
    /// For reads, and for messages that go through main memory.
    landing: Pinned,
    status: StatusWatch,
    /// Until the driver refuses one, and again for the next hook.
    makes_graphs: bool,
    warning: Option<String>,
}

impl Cuda {
    pub fn new(ordinal: usize, options: &Options) -> Result<Self> {
        let stream = Arc::new(Stream::open(ordinal, options.stream)?);
        let allocator =
            options.allocator.clone().unwrap_or_else(|| Arc::new(DriverAllocator(stream.clone())));
        let _entered = stream.context.enter()?;
        Ok(Self {
            embedded: kernel::embedded(stream.context)?,
            compiler: Compiler::new(stream.context)?,
            tables: Growing::default(),
            workspace: Growing::default(),
            zeros: Growing::default(),
            owners: ResidentOwners::default(),
            uploads: Uploads::new(stream.clone()),
            landing: Pinned::new(stream.clone()),
            status: StatusWatch::new(stream.clone())?,
            makes_graphs: true,
            warning: None,
            allocator,
            stream,
        })
    }

    /// None of this memory ever shrinks, so earlier code can still run.
    fn reserve(&mut self, lockstep: &Lockstep, members: &[&Compiled]) -> Result<()> {
        let mut sent_bytes = lockstep.table_bytes();
        for code in members.iter().map(|member| &member.code).chain(lockstep.shared_code()) {
            sent_bytes += code.sent_owner_bytes();
            self.workspace.fit(&*self.allocator, code.workspace_bytes)?;
            self.zeros.fit(&*self.allocator, code.zeros_bytes)?;
        }
        self.tables.fit(&*self.allocator, sent_bytes)?;
        self.uploads.reserve(sent_bytes)
    }

    /// # Safety
    ///
    /// The lockstep must be that of the members, and their bindings as [`Backend`] says.
    unsafe fn enqueue(
        &mut self,
        lockstep: &Lockstep,
        members: &[&Compiled],
        bindings: &[&Bindings],
    ) -> Result<()> {
        self.reserve(lockstep, members)?;
        let parts = members.iter().map(|member| &member.code).chain(lockstep.shared_code());
        let parts = Vec::from_iter(parts);
        let (tables, workspace) = (self.tables.address(), self.workspace.address());
        let zeros = self.zeros.address();
        let ids = members.iter().zip(bindings).map(|(member, its)| (member.id, its.control));
        let key = graphs::GraphKey { tables, members: ids.collect(), zeros: self.zeros.id };
        let mut graphs = members[0].graphs.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = graphs.for_run(key, self.uploads.is_far_ahead());
        // This is decided before any graph holds an address. Without memory, they are sent.
        for Compiled { code, .. } in members.iter().filter(|_| kept.is_some()) {
            code.placement.get_or_init(|| {
                self.owners.place(&code.owners, &*self.allocator, &self.stream).ok().flatten()
            });
        }
        let (mut all_owners, mut sent_bytes) = (Vec::new(), lockstep.table_bytes());
        for code in &parts {
            all_owners.push(code.owners_address().unwrap_or(tables + sent_bytes));
            sent_bytes += code.sent_owner_bytes();
        }
        if sent_bytes > 0 {
            let bind = |bound: &mut [u8]| {
                let shared = lockstep.shared_bindings(bindings);
                for (part, bindings) in bindings.iter().copied().chain(&shared).enumerate() {
                    let (code, start) = (parts[part], lockstep.table_start(part));
                    let bases = Bases { tables: tables + start, workspace, zeros };
                    code.bind(bases, bindings, &mut bound[start..][..code.tables.len()]);
                    if code.owners_address().is_none() {
                        code.owners.write(&mut bound[all_owners[part] - tables..]);
                    }
                }
            };
            // SAFETY: they fit.
            unsafe { self.uploads.send(tables, sent_bytes, bind) }?;
        }
        let mut nodes = lockstep.commands(&parts).map(|(part, command)| match *command {
            Command::Clear(bytes) => Node::Zero { address: zeros, bytes },
            Command::Launch(Launch { kernel, jobs, firsts, owners, blocks, threads }) => {
                let function = match kernel {
                    Kernel::Generated(position) => members[part].generated[position],
                    _ => self.embedded[&kernel],
                };
                // Shared code has each job's status words in its tables.
                let control = bindings.get(part).map_or(0, |bindings| bindings.control);
                let start = tables + lockstep.table_start(part);
                let arguments = [start + jobs, all_owners[part] + owners, start + firsts, control];
                Node::Kernel { function, blocks, threads, arguments }
            }
        });
        let mut kept = kept.filter(|_| nodes.clone().nth(1).is_some());
        // SAFETY: the tables have been sent, the zeros reserved, and the caller vouches for the
        // rest. A graph with this key has these very nodes.
        unsafe {
            if let Some(missing @ None) = kept.as_deref_mut().filter(|_| self.makes_graphs) {
                // Ranks have agreed to run this, so a shortage of memory must not stop one of them.
                match Graph::new(&self.stream, nodes.clone()) {
                    Ok(graph) => *missing = Some(graph),
                    Err(error) => {
                        (self.makes_graphs, self.warning) = (false, Some(no_graphs(&error)))
                    }
                }
            }
            match kept {
                Some(Some(graph)) => graph.launch(&self.stream)?,
                _ => nodes.try_for_each(|node| self.stream.enqueue(node))?,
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
        let compiled = Compiled::new(code, Arc::default())?;
        // SAFETY: the caller vouches for the bindings, and the working memory has been reserved.
        unsafe {
            self.enqueue(&compiled.alone, &[&compiled], &[bindings])?;
            let start = self.workspace.address();
            self.fetch(start + result.start..start + result.end)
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

    /// Waits for the stream, and returns what is then at these addresses.
    ///
    /// # Safety
    ///
    /// The addresses must be device memory.
    unsafe fn fetch(&mut self, addresses: Range<usize>) -> Result<&[u8]> {
        self.landing.fit(addresses.len())?;
        // SAFETY: the stream orders the copies, and is idle while the host uses the memory.
        unsafe {
            let data = self.landing.part(0, addresses.len());
            self.stream.download(data, addresses.start)?;
            self.stream.synchronize()?;
            Ok(data)
        }
    }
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
        let (_entered, bytes) = (self.stream.context.enter()?, bytes.max(1));
        let memory = self.allocator.allocate(bytes)?;
        // SAFETY: it has this size, and freeing it is ordered with the stream.
        unsafe { self.stream.zero(memory.address(), bytes) }?;
        Ok(memory)
    }

    unsafe fn begin(&mut self, control: usize, loss_scale: LossScale) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        let scale = control + offset_of!(Control, loss_scale);
        // SAFETY: the caller vouches for the status words and the scale.
        unsafe {
            self.stream.zero(control, size_of::<Control>())?;
            match loss_scale {
                LossScale::Value(value) => self.stream.set_word(scale, value.to_bits()),
                LossScale::At(address) => self.stream.copy(scale, address, size_of::<f32>()),
            }
        }
    }

    fn compile(&mut self, plan: Plan) -> Result<Executable> {
        let _entered = self.stream.context.enter()?;
        let (mut segments, keys) = lower::plan(&plan, self.compiler.is_on())?;
        let is_agreed_on = plan.exchange_count() > 0;
        let generated = self.compiler.functions(keys, is_agreed_on)?;
        if generated.is_none() {
            (segments, _) = lower::plan(&plan, false)?;
        }
        let generated = Arc::<[Function]>::from(generated.unwrap_or_default());
        let compiled = segments.into_iter().map(|code| Compiled::new(code, generated.clone()));
        let compiled = compiled.collect::<Result<Vec<_>>>()?;
        compiled.iter().try_for_each(|segment| self.reserve(&segment.alone, &[segment]))?;
        Ok(Executable { plan, code: Box::new(compiled) })
    }

    unsafe fn run(
        &mut self,
        executable: &Executable,
        bindings: &Bindings,
        segment: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the bindings.
        unsafe { self.run_together(&[Segment { executable, bindings, index: segment }]) }
    }

    fn gain_together(&self, executable: &Executable, segment: usize) -> Gain {
        let stops = Compiled::of(executable, segment).map_or(&[][..], |its| &its.code.stops);
        let matrices = stops.iter().flat_map(|(_, matrices)| matrices);
        let gains = matrices.map(|each| if each.are_thin() { Gain::Small } else { Gain::Large });
        gains.max().unwrap_or(Gain::None)
    }

    fn reserve_together(&mut self, segments: &[Segment]) -> Result<()> {
        let (_entered, members) = (self.stream.context.enter()?, Compiled::of_each(segments)?);
        self.reserve(&in_lockstep(&members)?, &members)
    }

    unsafe fn run_together(&mut self, segments: &[Segment]) -> Result<()> {
        let (_entered, members) = (self.stream.context.enter()?, Compiled::of_each(segments)?);
        let bindings = Vec::from_iter(segments.iter().map(|segment| segment.bindings));
        let lockstep = match members[..] {
            [] => return Ok(()),
            [only] => &only.alone,
            _ => &in_lockstep(&members)?,
        };
        // SAFETY: the caller vouches for the bindings.
        unsafe { self.enqueue(lockstep, &members, &bindings) }?;
        for (&Segment { executable, bindings, index }, member) in segments.iter().zip(&members) {
            let plan = &executable.plan;
            let ends_bucket = plan.packing.is_final && index == plan.exchange_count();
            if ends_bucket || (!plan.packing.is_final && member.code.has_indices()) {
                // SAFETY: the caller vouches for the bindings, and so for the status words.
                unsafe { self.status.watch(bindings.control, ends_bucket) }?;
            }
        }
        Ok(())
    }

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()> {
        let _entered = self.stream.context.enter()?;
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
        self.makes_graphs = true;
    }

    fn take_warning(&mut self) -> Option<String> {
        self.compiler.take_warning().or_else(|| self.warning.take())
    }

    fn take_bad_index(&mut self, waits: bool) -> bool {
        // A GPU that fails here fails the next call too, which can say why.
        self.stream.context.enter().and_then(|_entered| self.status.take_bad_index(waits))
            == Ok(true)
    }

    fn take_faults(&mut self, waits: bool) -> Faults {
        // As above.
        self.stream
            .context
            .enter()
            .and_then(|_entered| self.status.take_faults(waits))
            .unwrap_or_default()
    }

    fn wait(&mut self, transport: &mut dyn Transport) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        match transport.device_link() {
            Some(link) => link.wait(&mut || self.stream.is_idle()),
            None => self.stream.synchronize(),
        }
    }

    unsafe fn copy(&mut self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller vouches for the addresses.
        unsafe { self.stream.copy(to, from, bytes) }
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

fn no_graphs(cause: &Error) -> String {
    format!("GPU kernels are launched one by one, which is slower, because {cause}")
}

fn too_large() -> Error {
    Error::OutOfMemory("the hook's ops are too large for a launch on the GPU".into())
}
