//! One rank's recorder and lane. Data goes in by `upload` and out by `read`, never by pointer,
//! so the memory may be on any device.

use std::hash::Hasher;

use xxhash_rust::xxh3::Xxh3Default;

use crate::backend::{LossScale, Memory};
use crate::comm::{Among, Comm};
use crate::executor::{Lane, Task};
use crate::limits::Meter;
use crate::plan::{Buffer, Kind, Placement, Recorder, Token, View};
use crate::{DType, Result};

/// Covers the scratch of all but the largest tests.
const DIRTY_BYTES: usize = 1 << 18;

pub struct Rig {
    pub lane: Lane,
    pub comm: Comm,
    pub recorder: Recorder,
    /// What has run in this bucket.
    pub plans: Vec<Task>,
    placement: Placement,
    allocations: Vec<Box<dyn Memory>>,
    digest: Xxh3Default,
}

impl Rig {
    pub fn new(mut lane: Lane) -> Self {
        let placement = begin(&mut lane, 1.0);
        Self {
            comm: Comm::flat(lane.transport.clone()),
            lane,
            recorder: Recorder::new(Meter::unlimited()),
            plans: Vec::new(),
            placement,
            allocations: Vec::new(),
            digest: Xxh3Default::new(),
        }
    }

    /// Starts a bucket whose scratch memory holds garbage, so that missed zeroing shows.
    pub fn begin(&mut self, loss_scale: f32) {
        self.placement = begin(&mut self.lane, 1.0);
        self.aside(|recorder| {
            let garbage = recorder.scratch(DType::F32, &[DIRTY_BYTES / 4])?;
            recorder.assign(garbage, vec![Token::Constant(-1234.567)])
        });
        self.placement = begin(&mut self.lane, loss_scale);
        self.recorder = Recorder::new(Meter::unlimited());
        self.plans.clear();
        self.allocations.clear();
    }

    /// Memory outside the arena, as gradients and state have. Returns its address.
    pub fn allocate(&mut self, dtype: DType, values: Vec<f64>) -> usize {
        let memory = self.lane.backend.allocate(values.len() * dtype.size()).unwrap();
        let address = memory.address();
        self.allocations.push(memory);
        self.aside(|recorder| {
            let target = plain_view(recorder, address, dtype, values.len());
            recorder.upload(target, values)
        });
        address
    }

    /// What such memory holds, with the loss scale and non-finite values left as they are.
    pub fn contents(&mut self, address: usize, dtype: DType, len: usize) -> Vec<f64> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let view = plain_view(&mut recorder, address, dtype, len);
        // SAFETY: callers pass part of an allocation that lasts until the next bucket.
        let values =
            unsafe { self.lane.read(vec![view], &recorder.buffers, &self.placement) }.unwrap();
        self.note(values)
    }

    pub fn read(&mut self, source: &View) -> Result<Vec<f64>> {
        self.recorder.prepare_read(source)?;
        self.run(false)?;
        // SAFETY: the view's buffer is in the arena or in this rig's allocations.
        let values = unsafe {
            self.lane.read(vec![source.clone()], &self.recorder.buffers, &self.placement)
        }?;
        Ok(self.note(values))
    }

    pub fn run(&mut self, is_final: bool) -> Result<()> {
        let task = self.plan(is_final)?;
        self.run_task(task)
    }

    pub fn plan(&mut self, is_final: bool) -> Result<Task> {
        let ops = if is_final { self.recorder.take_final() } else { self.recorder.take_partial() };
        self.lane.plan(ops, &mut self.recorder.buffers, is_final, &mut self.placement)
    }

    /// Its bindings must be of this bucket.
    pub fn run_task(&mut self, task: Task) -> Result<()> {
        let asks = task.plan().exchange_count() > 0;
        self.comm.facts.has_bad_index |= asks && self.lane.backend.take_bad_index(true);
        self.comm.is_step_agreed = !asks;
        let agreed = self.lane.negotiate_batch(&mut self.comm, &mut vec![task], 0);
        let mut batch = agreed.inspect_err(|_| self.comm.recover())?;
        // SAFETY: this rig owns the gradients and the state.
        unsafe { batch.run(&mut self.lane) }?;
        self.plans.extend(batch.tasks);
        Ok(())
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.comm.facts.has_bad_index |= self.lane.backend.take_bad_index(true);
        Ok(self.comm.barrier(Among::Peers).inspect_err(|_| self.comm.recover())?)
    }

    /// A digest of all that was read since the last call, with every NaN alike.
    pub fn take_digest(&mut self) -> u64 {
        std::mem::take(&mut self.digest).finish()
    }

    fn note(&mut self, values: Vec<f64>) -> Vec<f64> {
        let canonical: Vec<f64> =
            values.iter().map(|&value| if value.is_nan() { f64::NAN } else { value }).collect();
        self.digest.update(bytemuck::cast_slice(&canonical));
        values
    }

    /// Runs local ops that are no part of the bucket.
    fn aside(&mut self, record: impl FnOnce(&mut Recorder) -> Result<()>) {
        let mut recorder = Recorder::new(Meter::unlimited());
        record(&mut recorder).unwrap();
        let (recorded, mut placement) =
            (recorder.take_partial(), Placement::new(self.placement.control, 0));
        let mut task =
            self.lane.plan(recorded, &mut recorder.buffers, false, &mut placement).unwrap();
        // SAFETY: the plan is fresh, and uses only the arena and this rig's allocations.
        unsafe { self.lane.compute(&mut task) }.unwrap();
    }
}

fn begin(lane: &mut Lane, loss_scale: f32) -> Placement {
    lane.reset().unwrap();
    // SAFETY: the scale is not given by address.
    unsafe { lane.begin(0, LossScale::Value(loss_scale)) }.unwrap()
}

fn plain_view(recorder: &mut Recorder, address: usize, dtype: DType, len: usize) -> View {
    let id = recorder.attach(Buffer::new(Kind::Scratch, dtype, len).at(address));
    View::contiguous(id, 0, &[len])
}
