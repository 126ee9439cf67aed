//! One rank's recorder and lane. Data goes in by `upload` and out by `read`, never by pointer,
//! so the memory may be on any device.

use std::hash::Hasher;

use xxhash_rust::xxh3::Xxh3Default;

use crate::agreement::{Bound, Lane, Place};
use crate::backend::{LossScale, Memory};
use crate::limits::Meter;
use crate::plan::{Buffer, Kind, Recorder, Token, View};
use crate::{DType, Result};

/// Covers the scratch of all but the largest tests.
const DIRTY_BYTES: usize = 1 << 18;

pub struct Rig {
    pub lane: Lane,
    pub recorder: Recorder,
    /// What has run in this bucket.
    pub plans: Vec<Bound>,
    control: usize,
    allocations: Vec<Box<dyn Memory>>,
    digest: Xxh3Default,
}

impl Rig {
    pub fn new(mut lane: Lane) -> Self {
        let control = begin(&mut lane, 1.0);
        Self {
            lane,
            recorder: Recorder::new(Meter::unlimited(), control),
            plans: Vec::new(),
            control,
            allocations: Vec::new(),
            digest: Xxh3Default::new(),
        }
    }

    /// Starts a bucket whose scratch memory holds garbage, so that missed zeroing shows.
    pub fn begin(&mut self, loss_scale: f32) {
        self.control = begin(&mut self.lane, 1.0);
        self.aside(|recorder| {
            let garbage = recorder.scratch(DType::F32, &[DIRTY_BYTES / 4])?;
            recorder.assign(garbage, vec![Token::Constant(-1234.567)])
        });
        self.control = begin(&mut self.lane, loss_scale);
        self.recorder = Recorder::new(Meter::unlimited(), self.control);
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
        let mut recorder = Recorder::new(Meter::unlimited(), self.control);
        let view = plain_view(&mut recorder, address, dtype, len);
        // SAFETY: callers pass part of an allocation that lasts until the next bucket.
        let values = unsafe { self.lane.read(vec![view], &recorder.buffers) }.unwrap();
        self.note(values)
    }

    pub fn read(&mut self, source: &View) -> Result<Vec<f64>> {
        self.recorder.prepare_read(source)?;
        self.run(false)?;
        // SAFETY: the view's buffer is in the arena or in this rig's allocations.
        let values = unsafe { self.lane.read(vec![source.clone()], &self.recorder.buffers) }?;
        Ok(self.note(values))
    }

    pub fn run(&mut self, is_final: bool) -> Result<()> {
        let ops = if is_final { self.recorder.take_final() } else { self.recorder.take_partial() };
        let buffers = &mut self.recorder.buffers;
        let mut plan = self.lane.plan(ops, buffers, is_final)?;
        if is_final || plan.executable.plan.collectives().next().is_some() {
            plan = self.lane.agree(&Place::default(), plan, buffers)?;
        }
        // SAFETY: the plan is fresh, and this rig owns the gradients and the state.
        unsafe { self.lane.run(&plan) }?;
        self.plans.push(plan);
        Ok(())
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
        let mut recorder = Recorder::new(Meter::unlimited(), self.control);
        record(&mut recorder).unwrap();
        let plan = self.lane.plan(recorder.take_partial(), &mut recorder.buffers, false).unwrap();
        // SAFETY: the plan is fresh, and uses only the arena and this rig's allocations.
        unsafe { self.lane.run(&plan) }.unwrap();
    }
}

fn begin(lane: &mut Lane, loss_scale: f32) -> usize {
    // SAFETY: the scale is not given by address.
    unsafe { lane.begin(LossScale::Value(loss_scale)) }.unwrap()
}

fn plain_view(recorder: &mut Recorder, address: usize, dtype: DType, len: usize) -> View {
    let id = recorder.attach(Buffer::new(Kind::Scratch, dtype, len).at(address));
    View::contiguous(id, 0, &[len])
}
