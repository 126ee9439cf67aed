//! A backend and a transport, which take one bucket at a time through agreement and its run.

use super::exchange::Offer;
use super::header::{FAILED, Header, Verdict};
use crate::backend::{Arena, Backend, LossScale};
use crate::plan::{Allocate, Buffers, Message, Op, Packing, Pattern, Plan, Stage};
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
    pub fn shrink(&mut self) {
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

    /// Schedules ops and reserves their memory. This involves no other rank.
    pub fn plan(&mut self, ops: Vec<Op>, buffers: &mut Buffers, is_final: bool) -> Result<Plan> {
        self.build(
            ops,
            buffers,
            Packing { world_size: self.transport.world_size(), is_final, one_by_one: false },
        )
    }

    /// Returns a plan that all ranks will run, or an error that all ranks have.
    pub fn agree(&mut self, place: &Place, plan: Plan, buffers: &mut Buffers) -> Result<Plan> {
        if self.exchange(place, Offer::Plan(&plan, buffers))? == Verdict::Run {
            return Ok(plan);
        }
        let packing = Packing { one_by_one: true, ..plan.packing };
        let plan = match self.build(plan.into_recorded(), buffers, packing) {
            Ok(plan) => plan,
            Err(error) => return Err(self.fail(place, error)),
        };
        match self.exchange(place, Offer::Plan(&plan, buffers))? {
            Verdict::Run => Ok(plan),
            _ => Err(Error::Mismatch("ranks pack the same collectives differently; all must run the same gradhook version".into())),
        }
    }

    /// Takes this rank's turn in an agreement with an error, and returns what all ranks get.
    pub fn fail(&mut self, place: &Place, error: Error) -> Error {
        self.exchange(place, Offer::Error(error.clone(), FAILED)).err().unwrap_or(error)
    }

    /// # Safety
    ///
    /// The plan must be the last that this lane made, from these buffers, and the gradients
    /// and state among them must be live and used by nothing else.
    pub unsafe fn run(&mut self, plan: &Plan, buffers: &Buffers) -> Result<()> {
        for stage in &plan.stages {
            match stage {
                Stage::Compute(passes) => timed(&mut self.stats.seconds.compute, || {
                    // SAFETY: the arena's memory is this lane's, and the caller vouches for the rest.
                    unsafe { self.backend.compute(&plan.ops, passes, buffers) }
                })?,
                Stage::Exchange(message) => {
                    timed(&mut self.stats.seconds.communicate, || {
                        // SAFETY: as above.
                        unsafe { self.backend.exchange(message, &mut *self.transport) }
                    })?;
                    self.count(message);
                }
            }
        }
        if plan.packing.is_final {
            // SAFETY: as above.
            timed(&mut self.stats.seconds.compute, || unsafe { self.backend.settle(buffers) })?;
        }
        Ok(())
    }

    fn build(&mut self, ops: Vec<Op>, buffers: &mut Buffers, packing: Packing) -> Result<Plan> {
        timed(&mut self.stats.seconds.plan, || {
            let mut scratch = Scratch(&mut self.arena, &*self.backend);
            let plan = Plan::build(ops, buffers, packing, &mut scratch)?;
            self.backend.reserve(&plan, buffers)?;
            Ok(plan)
        })
    }

    fn count(&mut self, message: &Message) {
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
