//! The host's own work on whole tensors.
//!
//! # Safety
//!
//! The buffers that these methods get must be live, and used by nothing else.

use super::{Lane, Task};
use crate::Result;
use crate::backend::LossScale;
use crate::limits::Meter;
use crate::plan::terms::{apply, attach, constant, load, reduce};
use crate::plan::{Binary, Buffer, Placement, Recorder, Reduction, View};

impl Lane {
    pub unsafe fn norms(
        &mut self,
        buffers: impl Iterator<Item = Buffer>,
        loss_scale: LossScale,
    ) -> Result<Vec<f64>> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let norm = |buffer| {
            let whole = attach(&mut recorder, buffer);
            recorder.evaluate(reduce(Reduction::Norm, load(&whole)))
        };
        let norms = buffers.map(norm).collect::<Result<Vec<_>>>()?;
        if norms.is_empty() {
            return Ok(Vec::new());
        }
        // SAFETY: the caller vouches for the buffers and the scale.
        unsafe { self.evaluate(recorder, norms, loss_scale) }
    }

    /// Runs the recorder's ops, which must have no collective, and reads their results.
    pub(super) unsafe fn evaluate(
        &mut self,
        mut recorder: Recorder,
        results: Vec<View>,
        loss_scale: LossScale,
    ) -> Result<Vec<f64>> {
        // SAFETY: the caller vouches for the buffers and the scale.
        unsafe {
            let placement = self.launch_alone(&mut recorder, loss_scale)?;
            self.read(results, &recorder.buffers, &placement)
        }
    }

    /// Starts such ops, and doesn't wait for the device.
    pub unsafe fn launch_alone(
        &mut self,
        recorder: &mut Recorder,
        loss_scale: LossScale,
    ) -> Result<Placement> {
        // SAFETY: the caller vouches for the buffers and the scale, until the ops have run.
        unsafe {
            let mut task = self.plan_host_ops(recorder, 0, loss_scale)?;
            self.compute(&mut task).map(|()| task.placement)
        }
    }

    /// `address` is that of the bucket, if the ops have virtual addresses in one.
    pub unsafe fn plan_host_ops(
        &mut self,
        recorder: &mut Recorder,
        address: usize,
        loss_scale: LossScale,
    ) -> Result<Task> {
        // SAFETY: the caller vouches for the scale, until the task has run.
        let mut placement = unsafe { self.begin(address, loss_scale) }?;
        self.plan(recorder.take_partial(), &mut recorder.buffers, false, &mut placement)
    }

    /// The factor 0 also clears what is not finite.
    pub unsafe fn scale(
        &mut self,
        buffers: impl Iterator<Item = Buffer>,
        factor: f64,
    ) -> Result<()> {
        let scale = |recorder: &mut Recorder, whole: View| {
            let product = apply(Binary::Multiply, constant(factor), load(&whole));
            recorder.assign(whole, if factor == 0.0 { constant(0.0) } else { product })
        };
        let mut task = self.task_for_each(buffers, scale)?;
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.compute(&mut task) }
    }

    /// Multiplies the part of `target` that lies along `direction` by `factor`. Elements of
    /// `target` that are 0 take no part. Returns the norm of the rest.
    pub unsafe fn scale_along(
        &mut self,
        target: Buffer,
        (direction, its_norm): (Buffer, f64),
        factor: f64,
    ) -> Result<f64> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let [target, direction] = [target, direction].map(|each| attach(&mut recorder, each));
        let times = |left, right| apply(Binary::Multiply, left, right);
        let less = |part| apply(Binary::Subtract, load(&target), part);
        let takes_part = apply(Binary::NotEqual, load(&target), constant(0.0));
        // At about unit length, no product overflows.
        let unit = times(apply(Binary::Divide, load(&direction), constant(its_norm)), takes_part);
        let mut dot = |other| recorder.evaluate(reduce(Reduction::Sum, times(unit.clone(), other)));
        let (overlap, square) = (dot(load(&target))?, dot(unit.clone())?);
        let square = apply(Binary::Max, load(&square), constant(f32::MIN_POSITIVE.into()));
        let along = times(unit, apply(Binary::Divide, load(&overlap), square));
        let rest = recorder.evaluate(reduce(Reduction::Norm, less(along.clone())))?;
        recorder.assign(target.clone(), less(times(along, constant(1.0 - factor))))?;
        // SAFETY: the caller vouches for the buffers.
        Ok(unsafe { self.evaluate(recorder, vec![rest], LossScale::Value(1.0)) }?[0])
    }

    /// A task that replaces each buffer by its mean over ranks.
    pub fn mean_task(&mut self, buffers: impl Iterator<Item = Buffer>) -> Result<Task> {
        let ranks = self.transport.world_size;
        self.task_for_each(buffers, |recorder, whole| recorder.average_in_place(whole, ranks))
    }

    fn task_for_each(
        &mut self,
        buffers: impl Iterator<Item = Buffer>,
        record: impl Fn(&mut Recorder, View) -> Result<()>,
    ) -> Result<Task> {
        let mut recorder = Recorder::new(Meter::unlimited());
        for buffer in buffers {
            let whole = attach(&mut recorder, buffer);
            record(&mut recorder, whole)?;
        }
        // SAFETY: the scale is not given by address.
        unsafe { self.plan_host_ops(&mut recorder, 0, LossScale::Value(1.0)) }
    }
}
