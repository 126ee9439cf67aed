//! All that a guest can reach.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::State;
use crate::agreement::{Lane, Place};
use crate::error::require;
use crate::limits::{Limit, Limits, Meter, Scale, Usage, exceeded};
use crate::log::Logger;
use crate::plan::{Recorder, View};
use crate::{Error, Parameter, Result};

/// What lasts as long as the job, whichever hook runs.
pub struct Job {
    pub rank: usize,
    pub world_size: usize,
    pub seed: u64,
    pub step: u64,
    pub epoch: u64,
    /// The digest of the parameters in the bucket that is being recorded.
    pub layout: u64,
    pub parameters: Arc<[Parameter]>,
    /// The parameters that the hook sees, by their index in the model, in order.
    pub visible: Vec<usize>,
    pub values: BTreeMap<String, f64>,
    pub metrics: BTreeMap<String, f64>,
    pub state: State,
    pub logger: Logger,
}

impl Job {
    /// One rank with no model, for asking a hook about itself.
    pub fn idle() -> Self {
        Self {
            rank: 0,
            world_size: 1,
            seed: 0,
            step: 0,
            epoch: 0,
            layout: 0,
            parameters: Arc::new([]),
            visible: Vec::new(),
            values: BTreeMap::new(),
            metrics: BTreeMap::new(),
            state: State::default(),
            logger: Arc::new(|_, _| {}),
        }
    }

    pub fn slot(&self, parameter: usize, name: &str) -> Option<&super::state::Slot> {
        self.state.get(super::state::Owner::Parameter(parameter), name)
    }
}

/// A bucket that is being recorded.
pub struct Work {
    pub lane: Lane,
    pub place: Place,
    pub recorder: Recorder,
    /// Counts the job's buckets.
    pub serial: u64,
    /// An error that all ranks already have, so no more headers may be sent.
    pub verdict: Option<Error>,
}

impl Work {
    /// Runs the ops so far, leaving the inputs whole.
    ///
    /// # Safety
    ///
    /// The recorder's gradients and state must be live, and used by nothing else.
    pub unsafe fn flush(&mut self) -> Result<()> {
        let ops = self.recorder.take_partial();
        let buffers = &mut self.recorder.buffers;
        let mut plan = self.lane.plan(ops, buffers, false)?;
        let keep = |verdict: &mut Option<Error>, error: Error| verdict.insert(error).clone();
        if plan.executable.plan.collectives().next().is_some() {
            plan = self
                .lane
                .agree(&self.place, plan, buffers)
                .map_err(|error| keep(&mut self.verdict, error))?;
        }
        // SAFETY: the plan is fresh, and the caller vouches for the memory.
        unsafe { self.lane.run(&plan) }.map_err(|error| keep(&mut self.verdict, error))
    }
}

/// The views that a guest holds. A handle is its call's number, then an index.
#[derive(Default)]
pub struct Handles {
    views: Vec<View>,
    call: u32,
}

impl Handles {
    pub fn revoke_all(&mut self) {
        self.views.clear();
        self.call = self.call.wrapping_add(1);
    }

    pub fn issue(&mut self, view: View) -> u64 {
        self.views.push(view);
        u64::from(self.call) << 32 | (self.views.len() - 1) as u64
    }

    pub fn view(&self, handle: u64) -> Result<&View> {
        let (call, index) = ((handle >> 32) as u32, handle as u32);
        require!(
            call == 0 || call >= self.call,
            "a tensor handle was kept from an earlier call; claim state again in each bucket"
        );
        let view = self.views.get(index as usize).filter(|_| call == self.call);
        view.ok_or_else(|| Error::Hook(format!("{handle:#x} is not a tensor handle")))
    }
}

/// The time that one call into the guest has taken.
pub struct Clock {
    pub started: Instant,
    /// In reads, which is the host's time and the other ranks'.
    pub waited: Duration,
    pub ticks: u32,
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), waited: Duration::ZERO, ticks: 0 }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().saturating_sub(self.waited).as_secs_f64()
    }
}

pub struct Session {
    pub job: Job,
    pub name: String,
    pub limits: Limits,
    pub work: Option<Work>,
    pub handles: Handles,
    pub clock: Clock,
    pub usage: Usage,
    /// For calls outside any bucket.
    idle_meter: Meter,
    /// In all of the guest's memories and tables.
    memory_bytes: usize,
}

impl Session {
    pub fn new(job: Job, name: String, limits: Limits) -> Self {
        let idle_meter =
            Meter::new(&limits, Scale { model_parameters: job.visible.len(), ..Scale::default() });
        Self {
            job,
            name,
            limits,
            work: None,
            handles: Handles::default(),
            clock: Clock::start(),
            usage: Usage::default(),
            idle_meter,
            memory_bytes: 0,
        }
    }

    pub fn meter(&mut self) -> &mut Meter {
        self.work.as_mut().map_or(&mut self.idle_meter, |work| &mut work.recorder.meter)
    }

    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let (wanted, allowed) =
            (self.memory_bytes.saturating_add(bytes), self.limits.get(Limit::GuestMemoryBytes));
        if wanted as f64 > allowed {
            return Err(exceeded(Limit::GuestMemoryBytes, allowed).into());
        }
        self.memory_bytes = wanted;
        self.usage.note(Limit::GuestMemoryBytes, wanted as f64, allowed);
        Ok(true)
    }
}

impl wasmtime::ResourceLimiter for Session {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))
    }

    /// A hook in Rust needs 3, and one in Python up to 40.
    fn instances(&self) -> usize {
        64
    }

    fn tables(&self) -> usize {
        64
    }

    /// Each reserves gigabytes of address space.
    fn memories(&self) -> usize {
        4
    }
}
