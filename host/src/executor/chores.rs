//! The host's own work on whole tensors.
//!
//! # Safety
//!
//! The buffers that these methods get must be live, and used by nothing else.

use super::{Lane, Task};
use crate::Result;
use crate::backend::LossScale;
use crate::limits::Meter;
use crate::plan::{Buffer, Kind, Recorder, Reduction, Token, View};

fn attach(recorder: &mut Recorder, buffer: Buffer) -> View {
    let id = recorder.attach(buffer.of_kind(Kind::Scratch));
    recorder.buffers.whole(id)
}

impl Lane {
    pub unsafe fn norms(
        &mut self,
        buffers: impl Iterator<Item = Buffer>,
        loss_scale: LossScale,
    ) -> Result<Vec<f64>> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let norm = |buffer| {
            let whole = Token::Tensor(attach(&mut recorder, buffer));
            recorder.evaluate(vec![whole, Token::Reduce(Reduction::Norm, None)])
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
            let mut placement = self.begin(0, loss_scale)?;
            let recorded = recorder.take_partial();
            let mut task = self.plan(recorded, &mut recorder.buffers, false, &mut placement)?;
            self.compute(&mut task)?;
            self.read(results, &recorder.buffers, &placement)
        }
    }

    pub unsafe fn clear(&mut self, buffers: impl Iterator<Item = Buffer>) -> Result<()> {
        let zero =
            |recorder: &mut Recorder, whole| recorder.assign(whole, vec![Token::Constant(0.0)]);
        let mut task = self.task_for_each(buffers, zero)?;
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.compute(&mut task) }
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
        let mut placement = unsafe { self.begin(0, LossScale::Value(1.0)) }?;
        self.plan(recorder.take_partial(), &mut recorder.buffers, false, &mut placement)
    }
}
