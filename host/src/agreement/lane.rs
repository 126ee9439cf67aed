//! A backend and a transport, which take one bucket at a time through agreement and its run.

use std::time::Instant;

use super::exchange::Offer;
use super::header::{FAILED, Header, Verdict};
use crate::backend::{Arena, Backend, Executable, Kernels, LossScale};
use crate::plan::{
    Allocate, Binder, Bindings, Buffers, Exchange, Packing, Pattern, Plan, Recorded, View,
};
use crate::stats::{Stats, timed};
use crate::transport::Transport;
use crate::{Error, Result};

/// Where a rank is in the job. All ranks must be at the same place.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub hook: String,
    pub step: u64,
    pub epoch: u64,
    pub layout: u64,
    /// The layout in words.
    pub bucket: String,
}

/// An executable, and what to run it on.
pub struct Bound {
    pub executable: Executable,
    pub bindings: Bindings,
    /// What it was compiled to.
    pub(super) kernels: Kernels,
}

pub struct Lane {
    pub backend: Box<dyn Backend>,
    pub transport: Box<dyn Transport>,
    pub stats: Stats,
    arena: Arena,
    /// Every rank's, from the last agreement.
    pub(super) headers: Vec<Header>,
}

struct Scratch<'a>(&'a mut Arena, &'a dyn Backend);

impl Allocate for Scratch<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<usize> {
        self.0.allocate(self.1, bytes)
    }
}

impl Lane {
    pub fn new(backend: Box<dyn Backend>, transport: Box<dyn Transport>) -> Self {
        let headers = vec![Header::default(); transport.world_size()];
        Self { backend, transport, stats: Stats::default(), arena: Arena::default(), headers }
    }

    /// Frees the scratch memory, which another hook may not need.
    pub fn forget_hook(&mut self) {
        self.backend.forget_hook();
        self.arena = Arena::default();
    }

    /// Takes back the last bucket's scratch memory, and returns the address of the status words.
    ///
    /// # Safety
    ///
    /// A loss scale that is given by address must be live until the bucket has run.
    pub unsafe fn begin(&mut self, loss_scale: LossScale) -> Result<usize> {
        self.arena.reset(&*self.backend)?;
        // SAFETY: the caller vouches for the address.
        unsafe { self.backend.begin(loss_scale) }
    }

    /// Schedules ops, reserves their memory and compiles them. This involves no other rank.
    pub fn plan(&mut self, ops: Recorded, buffers: &mut Buffers, is_final: bool) -> Result<Bound> {
        let world_size = self.transport.world_size();
        self.build(ops, buffers, Packing { world_size, is_final, one_by_one: false })
    }

    /// Returns a plan that all ranks will run, or an error that all ranks have.
    pub fn agree(
        &mut self,
        place: &Place,
        mut bound: Bound,
        buffers: &mut Buffers,
    ) -> Result<Bound> {
        loop {
            let verdict = self.exchange(place, Offer::Plan(&bound))?;
            let packing = bound.executable.plan.packing;
            let rebuilt = match verdict {
                Verdict::Run => return Ok(bound),
                Verdict::Interpret => {
                    self.backend.follow_peer_to_interpreter();
                    self.compile(bound.executable.plan, bound.bindings)
                }
                _ if !packing.one_by_one => {
                    let ops = bound.executable.plan.into_recorded(bound.bindings);
                    self.build(ops, buffers, Packing { one_by_one: true, ..packing })
                }
                _ => return Err(Error::Mismatch("ranks pack the same collectives differently; all must run the same gradhook version".into())),
            };
            bound = rebuilt.map_err(|error| self.fail(place, error))?;
        }
    }

    /// Takes this rank's turn in an agreement with an error, and returns what all ranks get.
    pub fn fail(&mut self, place: &Place, error: Error) -> Error {
        self.exchange(place, Offer::Error(error.clone(), FAILED)).err().unwrap_or(error)
    }

    /// # Safety
    ///
    /// The plan must be one that this lane made in this bucket, and the gradients and state in
    /// its bindings must be live and used by nothing else.
    pub unsafe fn run(&mut self, Bound { executable, bindings, .. }: &Bound) -> Result<()> {
        let started = Instant::now();
        // SAFETY: the arena's memory is this lane's, and the caller vouches for the rest.
        let in_collectives =
            unsafe { self.backend.run(executable, bindings, &mut *self.transport) }?;
        self.stats.seconds.communicate += in_collectives.as_secs_f64();
        self.stats.seconds.compute +=
            started.elapsed().saturating_sub(in_collectives).as_secs_f64();
        executable.plan.exchanges().for_each(|exchange| self.count(exchange));
        Ok(())
    }

    /// The elements of all the sources, after all work so far.
    ///
    /// # Safety
    ///
    /// Their buffers must be live and defined, and used by nothing else.
    pub unsafe fn read(&mut self, mut sources: Vec<View>, buffers: &Buffers) -> Result<Vec<f64>> {
        let mut binder = Binder::default();
        for source in &mut sources {
            binder.begin_pass();
            binder.bind(source, buffers);
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.backend.read(&sources, &binder.operands, &binder.bindings) }
    }

    fn build(&mut self, ops: Recorded, buffers: &mut Buffers, packing: Packing) -> Result<Bound> {
        let mut scratch = Scratch(&mut self.arena, &*self.backend);
        let build = || Plan::build(ops, buffers, packing, &mut scratch);
        let (plan, bindings) = timed(&mut self.stats.seconds.plan, build)?;
        self.compile(plan, bindings)
    }

    fn compile(&mut self, plan: Plan, bindings: Bindings) -> Result<Bound> {
        let executable = timed(&mut self.stats.seconds.plan, || self.backend.compile(plan))?;
        Ok(Bound { executable, bindings, kernels: self.backend.kernels() })
    }

    fn count(&mut self, message: &Exchange) {
        let (sends, receives) = match message.pattern {
            Pattern::Broadcast { root } => {
                (root == self.transport.rank(), root != self.transport.rank())
            }
            _ => (true, true),
        };
        let [control_sent, control_received] = message.control_bytes;
        let payload = &mut self.stats.payload;
        *match message.pattern {
            Pattern::AllReduce(_) => &mut payload.all_reduce,
            Pattern::AllGather => &mut payload.all_gather,
            Pattern::AllToAll | Pattern::Broadcast { .. } => &mut payload.passed_once,
        } += (message.send_bytes - control_sent) as u64;
        self.stats.link_bytes = payload.link_bytes(self.headers.len()) as u64;
        self.stats.messages += 1;
        self.stats.control_bytes += control_sent as u64;
        self.stats.sent_bytes += u64::from(sends) * (message.send_bytes - control_sent) as u64;
        self.stats.received_bytes +=
            u64::from(receives) * (message.receive_bytes - control_received) as u64;
    }
}
