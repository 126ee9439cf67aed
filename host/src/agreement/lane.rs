//! A backend and a transport, which take one bucket at a time through agreement and its run.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use super::gather::{contrast, gather, merge};
use super::header::{Header, Phase, Verdict, judge};
use crate::backend::{Arena, Backend, LossScale};
use crate::plan::{Allocate, Buffers, Collective, Message, Op, Packing, Pattern, Plan, Stage};
use crate::stats::{Stats, timed};
use crate::transport::{Operator, Transport};
use crate::{Error, Result, text};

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
}

struct Scratch<'a>(&'a mut Arena, &'a dyn Backend);

impl Allocate for Scratch<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<usize> {
        self.0.allocate(self.1, bytes)
    }
}

impl Lane {
    pub fn new(backend: Box<dyn Backend>, transport: Box<dyn Transport>) -> Self {
        Self { backend, transport, stats: Stats::default(), arena: Arena::default() }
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
        if self.exchange(place, Ok(Some((&plan, buffers))))? == Verdict::Run {
            return Ok(plan);
        }
        let packing = Packing { one_by_one: true, ..plan.packing };
        let plan = match self.build(plan.into_recorded(), buffers, packing) {
            Ok(plan) => plan,
            Err(error) => return Err(self.fail(place, error)),
        };
        match self.exchange(place, Ok(Some((&plan, buffers))))? {
            Verdict::Run => Ok(plan),
            _ => Err(Error::Mismatch("ranks pack the same collectives differently; all must run the same gradhook version".into())),
        }
    }

    /// Takes this rank's turn in an agreement with an error, and returns what all ranks get.
    pub fn fail(&mut self, place: &Place, error: Error) -> Error {
        self.exchange(place, Err(error.clone())).err().unwrap_or(error)
    }

    /// An agreement with nothing to run, which brings out a fault from the last plan.
    pub fn meet(&mut self, place: &Place) -> Result<()> {
        self.exchange(place, Ok(None)).map(drop)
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
        self.stats.messages += 1;
        self.stats.control_bytes += control_sent as u64;
        self.stats.sent_bytes += u64::from(sends) * (message.send_bytes - control_sent) as u64;
        self.stats.received_bytes +=
            u64::from(receives) * (message.receive_bytes - control_received) as u64;
    }

    /// Gives `Run`, `Repack` or an error.
    fn exchange(
        &mut self,
        place: &Place,
        mut own: Result<Option<(&Plan, &Buffers)>>,
    ) -> Result<Verdict> {
        if self.backend.take_bad_index() && own.is_ok() {
            own = Err(Error::Hook(
                "a gather or scatter that has just run had an index out of range".into(),
            ));
        }
        let plan = own.as_ref().ok().copied().flatten();
        let phase = match plan {
            Some((plan, _)) if plan.packing.is_final => Phase::EndOfBucket,
            Some(_) => Phase::Read,
            None => Phase::BetweenBuckets,
        };
        let calls = || {
            plan.into_iter()
                .flat_map(|(plan, buffers)| plan.collectives().map(|call| Call::new(call, buffers)))
        };
        let mut digest = Xxh3Default::new();
        calls().for_each(|call| call.hash(&mut digest));
        let header = Header {
            failed: own.is_err().into(),
            phase: phase as u32,
            step: place.step,
            epoch: place.epoch,
            layout: place.layout,
            calls: digest.finish(),
            packing: plan.map_or(0, |(plan, _)| plan.digest),
        };

        let transport = &mut *self.transport;
        let mut headers = vec![Header::default(); transport.world_size()];
        timed(&mut self.stats.seconds.agree, || {
            transport
                .all_gather(bytemuck::bytes_of(&header), bytemuck::cast_slice_mut(&mut headers))
        })?;
        self.stats.agreements += 1;
        self.stats.control_bytes += size_of::<Header>() as u64;

        let mismatch = |values: Vec<String>, fix: &str| {
            Error::Mismatch(format!(
                "{}; {fix}",
                contrast(values, "").unwrap_or_else(|| "ranks differ".into())
            ))
        };
        let each = |describe: fn(&Header) -> String| headers.iter().map(describe).collect();
        Err(match judge(&headers) {
            verdict @ (Verdict::Run | Verdict::Repack) => return Ok(verdict),
            Verdict::Failed => {
                failure(place, headers[0].step, gather(transport, &own.clone().err())?)
            }
            Verdict::DifferentSteps => mismatch(
                each(|header| format!("reached step {}", header.step)),
                "every rank must reduce every step",
            ),
            Verdict::DifferentEpochs => mismatch(
                each(|header| format!("epoch {}", header.epoch)),
                "set the epoch on every rank at the same step",
            ),
            Verdict::DifferentBuckets => mismatch(
                gather(transport, &place.bucket)?,
                "every rank must reduce the same buckets in the same order",
            ),
            Verdict::DifferentCalls => {
                let end = if phase == Phase::Read { "a read" } else { "no more collectives" };
                let own: Vec<String> =
                    calls().map(|call| call.to_string()).chain([end.into()]).collect();
                different_calls(place, &gather(transport, &own)?)
            }
        })
    }
}

fn failure(place: &Place, step: u64, errors: Vec<Option<Error>>) -> Error {
    let describe = |error: &Error, ranks: &[usize]| match error {
        Error::Hook(cause) => format!(
            "the hook {} failed on {} at step {step}: {cause}",
            place.hook,
            text::ranks(ranks)
        ),
        other => format!("on {} at step {step}: {other}", text::ranks(ranks)),
    };
    merge(errors, describe)
        .unwrap_or_else(|| Error::Transport("a rank failed and gave no cause".into()))
}

fn different_calls(place: &Place, calls: &[Vec<String>]) -> Error {
    let shortest = calls.iter().map(Vec::len).min().unwrap_or(0);
    let difference = (0..shortest).find_map(|position| {
        let contrast = contrast(calls.iter().map(|calls| calls[position].clone()), "")?;
        Some(format!("at collective {}, {contrast}", position + 1))
    });
    Error::Hook(format!(
        "the hook {} called different collectives on different ranks at step {}: {}",
        place.hook,
        place.step,
        difference.unwrap_or_default()
    ))
}

/// What must match between ranks in a collective.
#[derive(Hash)]
struct Call {
    pattern: Pattern,
    dtype: crate::DType,
    count: u64,
    scaled: bool,
}

impl Call {
    fn new(call: &Collective, buffers: &Buffers) -> Self {
        let buffer = &buffers[call.source.buffer];
        Self {
            pattern: call.pattern,
            dtype: buffer.dtype,
            count: call.source.len() as u64,
            scaled: buffer.scaled,
        }
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pattern {
            Pattern::AllReduce(Operator::Sum) => write!(f, "an all-reduce (sum)"),
            Pattern::AllReduce(Operator::Max) => write!(f, "an all-reduce (max)"),
            Pattern::AllGather => write!(f, "an all-gather"),
            Pattern::AllToAll => write!(f, "an all-to-all"),
            Pattern::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
        }?;
        write!(
            f,
            " of {} {}{}",
            self.count,
            self.dtype,
            if self.scaled { " with a loss scale" } else { "" }
        )
    }
}
