//! The host's own work on whole tensors.
//!
//! # Safety
//!
//! The buffers that these methods get must be live, and used by nothing else.

use super::{Lane, Task};
use crate::Result;
use crate::backend::LossScale;
use crate::limits::Meter;
use crate::plan::{Binary, Buffer, Kind, Recorder, Reduction, Token, View};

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

    /// The factor 0 also clears what is not finite.
    pub unsafe fn scale(
        &mut self,
        buffers: impl Iterator<Item = Buffer>,
        factor: f64,
    ) -> Result<()> {
        let scale = |recorder: &mut Recorder, whole: View| {
            let mut formula = vec![Token::Constant(factor)];
            if factor != 0.0 {
                formula.extend([Token::Tensor(whole.clone()), Token::Binary(Binary::Multiply)]);
            }
            recorder.assign(whole, formula)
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
        let (whole, number) = (|view: &View| vec![Token::Tensor(view.clone())], Token::Constant);
        let apply = |a: &[Token], op, b: &[Token]| [a, b, &[Token::Binary(op)]].concat();
        let mut reduce = |formula: Vec<Token>, reduction| {
            recorder.evaluate([formula, vec![Token::Reduce(reduction, None)]].concat())
        };

        let takes_part = apply(&whole(&target), Binary::NotEqual, &[number(0.0)]);
        // At about unit length, no product overflows.
        let unit = apply(&whole(&direction), Binary::Divide, &[number(its_norm)]);
        let unit = apply(&unit, Binary::Multiply, &takes_part);
        let overlap = reduce(apply(&unit, Binary::Multiply, &whole(&target)), Reduction::Sum)?;
        let square = reduce(apply(&unit, Binary::Multiply, &unit), Reduction::Sum)?;
        let square = apply(&whole(&square), Binary::Max, &[number(f32::MIN_POSITIVE.into())]);
        let length = apply(&whole(&overlap), Binary::Divide, &square);
        let along = apply(&unit, Binary::Multiply, &length);
        let rest = reduce(apply(&whole(&target), Binary::Subtract, &along), Reduction::Norm)?;
        let removed = apply(&along, Binary::Multiply, &[number(1.0 - factor)]);
        recorder.assign(target.clone(), apply(&whole(&target), Binary::Subtract, &removed))?;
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
        let mut placement = unsafe { self.begin(0, LossScale::Value(1.0)) }?;
        self.plan(recorder.take_partial(), &mut recorder.buffers, false, &mut placement)
    }
}
