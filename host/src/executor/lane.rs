//! A backend, a data transport and scratch memory, which serve one group of buckets at a time.

use std::sync::Arc;
use std::time::Instant;

use super::kept::{Compiled, KeptPlans, key};
use crate::Result;
use crate::backend::{Arena, Backend, Gain, LossScale, Segment};
use crate::comm::{Position, calls_digest};
use crate::message::{Message, Pattern};
use crate::plan::{
    Arguments, Binder, Bindings, Buffers, BytesByParameter, CONTROL_BYTES, Op, Packing, Placement,
    Plan, Recorded, Subset, View,
};
use crate::stats::{Stats, timed};
use crate::transport::SharedTransport;

/// A compiled plan, and what to run it on.
pub struct Task {
    pub compiled: Arc<Compiled>,
    pub bindings: Bindings,
    /// That of its bucket.
    pub position: Position,
    /// Later buckets may use the same state, so it must finish before they start.
    pub shares_state: bool,
    /// That of the kept recordings, if the next step is likely to replay it.
    pub cache_generation: Option<u64>,
    /// None unless the step is measured, or a later one may replay it.
    pub bytes: Option<Arc<BytesByParameter>>,
    /// All ranks are known to have a task like it, so it may have started.
    pub(super) is_agreed: bool,
    pub(super) placement: Placement,
    pub(super) segments_run: usize,
}

impl Task {
    pub fn plan(&self) -> &Plan {
        &self.compiled.executable.plan
    }

    /// The one that follows a segment.
    pub fn message(&self, segment: usize) -> Option<Message> {
        Some(self.plan().exchange(segment)?.map(|slot| self.bindings.address(slot)))
    }

    pub(super) fn segment(&self, index: usize) -> Segment<'_> {
        Segment { executable: &self.compiled.executable, bindings: &self.bindings, index }
    }

    /// With that of the bucket's earlier plans.
    pub fn scratch_bytes(&self) -> usize {
        self.placement.scratch_bytes()
    }
}

pub struct Lane {
    pub backend: Box<dyn Backend>,
    pub transport: SharedTransport,
    pub stats: Stats,
    arena: Arena,
    kept: KeptPlans,
}

impl Lane {
    pub fn new(backend: Box<dyn Backend>, transport: SharedTransport) -> Self {
        let (stats, arena, kept) = Default::default();
        Self { backend, transport, stats, arena, kept }
    }

    /// Frees the plans and the scratch memory, which another hook may not need.
    pub fn forget_hook(&mut self) {
        self.backend.forget_hook();
        (self.arena, self.kept) = Default::default();
    }

    /// Plans are for one group. The backend keeps its kernels.
    pub fn connect(&mut self, transport: SharedTransport) {
        (self.transport, self.kept) = (transport, KeptPlans::default());
    }

    pub fn end_step(&mut self, step: u64) {
        self.kept.end_step(step);
    }

    /// Takes back all scratch memory. No task from before may run after this.
    pub fn reset(&mut self) -> Result<()> {
        self.arena.reset(&*self.backend)
    }

    /// Memory that lasts until the next reset.
    pub fn scratch(&mut self, bytes: usize) -> Result<usize> {
        self.arena.allocate(&*self.backend, bytes)
    }

    /// Starts on the bucket at `address`.
    ///
    /// # Safety
    ///
    /// A loss scale that is given by address must be live until the bucket has run.
    pub unsafe fn begin(&mut self, address: usize, loss_scale: LossScale) -> Result<Placement> {
        let control = self.arena.allocate(&*self.backend, CONTROL_BYTES)?;
        // SAFETY: the status words are new, and the caller vouches for the scale.
        unsafe { self.backend.begin(control, loss_scale) }?;
        Ok(Placement::new(control, address))
    }

    /// Schedules ops, reserves their memory and compiles them. This involves no other rank.
    pub fn plan(
        &mut self,
        Recorded { mut ops, arguments }: Recorded,
        buffers: &mut Buffers,
        is_final: bool,
        placement: &mut Placement,
    ) -> Result<Task> {
        let packing =
            Packing { world_size: self.transport.world_size, is_final, one_by_one: false };
        let started = Instant::now();
        let scratch_start = placement.scratch_bytes();
        let compiled = if is_final {
            self.find_or_compile(ops, buffers, packing, scratch_start)
        } else {
            let mut subset = Subset::take(&mut ops, buffers);
            self.find_or_compile(ops, &mut subset.buffers, packing, scratch_start)
                .inspect(|compiled| subset.put_back(&compiled.buffers, buffers))
        };
        self.stats.seconds.plan += started.elapsed().as_secs_f64();
        self.bind(compiled?, arguments, placement)
    }

    /// `placement` must have as much scratch as when the plan was made.
    pub fn bind(
        &mut self,
        compiled: Arc<Compiled>,
        arguments: Arguments,
        placement: &mut Placement,
    ) -> Result<Task> {
        if let bytes @ 1.. = compiled.scratch_bytes {
            placement.add_scratch(self.arena.allocate(&*self.backend, bytes)?, bytes);
        }
        let place = || compiled.bindings.placed(placement, arguments);
        let bindings = timed(&mut self.stats.seconds.plan, place);
        Ok(Task {
            compiled,
            bindings,
            position: Position::default(),
            shares_state: false,
            cache_generation: None,
            bytes: None,
            is_agreed: false,
            placement: placement.clone(),
            segments_run: 0,
        })
    }

    /// Gives each collective a message of its own.
    pub(super) fn repack(&mut self, task: &mut Task) -> Result<()> {
        let (old, scratch_bytes) = (&task.compiled, task.scratch_bytes());
        let ops = task.plan().recorded_ops(&old.bindings);
        let packing = Packing { one_by_one: true, ..task.plan().packing };
        let compiled =
            self.find_or_compile(ops, &mut old.buffers.clone(), packing, scratch_bytes)?;
        let arguments = std::mem::take(&mut task.bindings.arguments);
        Task { compiled: task.compiled, bindings: task.bindings, .. } =
            self.bind(compiled, arguments, &mut task.placement)?;
        Ok(())
    }

    /// Compiles it to the kind of kernels that the backend has now.
    pub(super) fn recompile(&mut self, task: &mut Task) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let old = &*task.compiled;
        task.compiled = Arc::new(Compiled {
            executable: self.backend.compile(old.executable.plan.clone())?,
            kernels: self.backend.kernels(),
            key: old.key.clone(),
            bindings: old.bindings.clone(),
            buffers: old.buffers.clone(),
            ..*old
        });
        Ok(())
    }

    /// Runs the task's next segment.
    ///
    /// # Safety
    ///
    /// The task must be one that this lane has made since its last reset, and the gradients and
    /// state in its bindings must be live and used by nothing else.
    pub unsafe fn compute(&mut self, task: &mut Task) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let Task { compiled, bindings, segments_run, .. } = task;
        // SAFETY: the scratch memory is this lane's, and the caller vouches for the rest.
        let run = || unsafe { self.backend.run(&compiled.executable, bindings, *segments_run) };
        timed(&mut self.stats.seconds.compute, run)?;
        *segments_run += 1;
        Ok(())
    }

    /// Runs each task's next segment.
    ///
    /// # Safety
    ///
    /// Each must be one that may [compute](Self::compute), and none may use another's memory.
    pub(super) unsafe fn compute_together(&mut self, tasks: Vec<&mut Task>) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let segments = Vec::from_iter(tasks.iter().map(|task| task.segment(task.segments_run)));
        // SAFETY: the scratch memory is this lane's, and the caller vouches for the rest.
        timed(&mut self.stats.seconds.compute, || unsafe { self.backend.run_together(&segments) })?;
        tasks.into_iter().for_each(|task| task.segments_run += 1);
        Ok(())
    }

    /// What a segment of the task gains from running together with other buckets'.
    pub fn gain_together(&self, task: &Task, segment: usize) -> Gain {
        self.backend.gain_together(&task.compiled.executable, segment)
    }

    /// # Safety
    ///
    /// The message must be of a task that may [compute](Self::compute).
    pub(super) unsafe fn exchange(&mut self, message: &Message) -> Result<()> {
        // SAFETY: the caller vouches for the message.
        let exchange = || unsafe { self.backend.exchange(message, &mut **self.transport.lock()) };
        timed(&mut self.stats.seconds.communicate, exchange)?;
        self.stats.messages += 1;
        Ok(())
    }

    /// The elements of all the sources, after all work so far.
    ///
    /// # Safety
    ///
    /// Their buffers must be live and defined, and used by nothing else.
    pub unsafe fn read(
        &mut self,
        mut sources: Vec<View>,
        buffers: &Buffers,
        placement: &Placement,
    ) -> Result<Vec<f64>> {
        let _mode = crate::float_mode::standard();
        let mut binder = Binder::default();
        for source in &mut sources {
            binder.begin_pass();
            binder.bind(source, buffers);
        }
        let bindings = binder.bindings.placed(placement, Arguments::default());
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.backend.read(&sources, &binder.operands, &bindings) }
    }

    /// Waits until the device has done all work so far.
    pub fn wait(&mut self) -> Result<()> {
        self.backend.wait(&mut **self.transport.lock())
    }

    pub(super) fn count_bytes(&mut self, message: &Message) {
        let SharedTransport { rank, world_size, .. } = self.transport;
        let (sends, receives) = match message.pattern {
            Pattern::Broadcast { root } => (root == rank, root != rank),
            _ => (true, true),
        };
        let [control_sent, control_received] = message.control_bytes;
        let payload = &mut self.stats.payload;
        payload.add(message.pattern, (message.send_bytes - control_sent) as u64);
        self.stats.link_bytes = payload.link_bytes(world_size) as u64;
        self.stats.control_bytes += control_sent as u64;
        self.stats.sent_bytes += u64::from(sends) * (message.send_bytes - control_sent) as u64;
        self.stats.received_bytes +=
            u64::from(receives) * (message.receive_bytes - control_received) as u64;
    }

    fn find_or_compile(
        &mut self,
        ops: Vec<Op>,
        buffers: &mut Buffers,
        packing: Packing,
        scratch_start: usize,
    ) -> Result<Arc<Compiled>> {
        let _mode = crate::float_mode::standard();
        let key = key((&ops, &*buffers, packing, scratch_start));
        if let Some(kept) =
            self.kept.get(&key).filter(|kept| kept.kernels == self.backend.kernels())
        {
            return Ok(kept.clone());
        }
        let mut scratch_end = scratch_start;
        let (plan, bindings) = Plan::build(ops, buffers, packing, &mut scratch_end)?;
        let compiled = Arc::new(Compiled {
            calls: calls_digest(&plan),
            executable: self.backend.compile(plan)?,
            kernels: self.backend.kernels(),
            key: key.into(),
            bindings,
            buffers: buffers.clone(),
            scratch_bytes: scratch_end - scratch_start,
        });
        self.stats.plans += 1;
        self.kept.offer(&compiled);
        Ok(compiled)
    }
}
