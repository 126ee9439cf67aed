//! The arithmetic around a round of local steps, as one pass over each piece before the exchange
//! and one after it.

use super::Reducer;
use crate::backend::LossScale;
use crate::executor::Lane;
use crate::limits::Meter;
use crate::plan::terms::{apply, attach, constant, load};
use crate::plan::{Binary, Buffer, Dim, Formula, Kind, Recorder, View, virtual_bucket};
use crate::{DType, Error, Result};

/// A tensor on the reducer's device, by its address and its strides in elements.
pub type Strided = (usize, Vec<usize>);

/// A parameter, or a part of one. All of its tensors have its shape, and all but `own` are f32.
pub struct Piece {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Where its change starts in the exchange, in elements.
    pub offset: usize,
    /// This rank's weights. The result leaves out those that are not given.
    pub own: Option<(DType, Strided)>,
    /// The weights that all ranks have in common.
    pub shared: Strided,
    /// That of the outer step, if it has momentum.
    pub velocity: Option<Strided>,
    /// Where progress is counted from, if not from the shared weights. It may be `sent` too.
    pub start: Option<Strided>,
    /// The weights as the exchange found them, if training goes on before its result comes.
    pub sent: Option<Strided>,
}

/// SGD with Nesterov momentum, which takes the mean change as its gradient.
#[derive(Clone, Copy)]
pub struct OuterStep {
    /// Its learning rate.
    pub lr: f64,
    /// Its momentum.
    pub momentum: f64,
    /// The share of the way from what it sent to the ranks' mean that a rank goes for a late result.
    pub pull: f64,
    /// The share that is taken of what the step adds to that mean.
    pub share: f64,
}

impl Reducer {
    /// Makes the next buckets be the rest of a step that has had these parameters. From now on, a
    /// save, a load or a swap may come between a step's buckets, and the step then goes on.
    #[doc(hidden)]
    pub fn continue_step(&mut self, done: &[usize]) -> Result<()> {
        self.check_idle()?;
        if done.iter().any(|&index| index >= self.rt.job.parameters.len()) {
            return Err(Error::Usage("the step has had a parameter that the model lacks".into()));
        }
        self.rt.job.steps.continue_after(done);
        self.rt.router.continue_step(&self.rt.job);
        Ok(())
    }

    /// Writes each piece's progress into the f32 tensor at `change`. No other rank takes part.
    ///
    /// # Safety
    ///
    /// All the memory must be live, and used by nothing else, until the device has done this.
    #[doc(hidden)]
    pub unsafe fn take_change(&mut self, change: usize, pieces: &[Piece]) -> Result<()> {
        self.check_idle()?;
        let lane = self.rt.lanes.lane_or_abort(&mut self.rt.comm)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { run(lane, change, pieces, PieceViews::take_change) }
    }

    /// Applies the ranks' mean change. No other rank takes part, unless it fails.
    ///
    /// # Safety
    ///
    /// As for [`Self::take_change`].
    #[doc(hidden)]
    pub unsafe fn apply_change(
        &mut self,
        change: usize,
        pieces: &[Piece],
        step: OuterStep,
    ) -> Result<()> {
        self.check_idle()?;
        let lane = self.rt.lanes.lane_or_abort(&mut self.rt.comm)?;
        // SAFETY: the caller vouches for the memory.
        let applied = unsafe { run(lane, change, pieces, |each, to| each.apply_change(to, step)) };
        Ok(self.rt.comm.or_abort(applied)?)
    }
}

/// The change has a virtual address, so that a plan is kept wherever the next one is.
unsafe fn run(
    lane: &mut Lane,
    change: usize,
    pieces: &[Piece],
    record: impl Fn(PieceViews, &mut Recorder) -> Result<()>,
) -> Result<()> {
    let mut recorder = Recorder::new(Meter::unlimited());
    for piece in pieces {
        record(PieceViews::attach(&mut recorder, piece, virtual_bucket(change)), &mut recorder)?;
    }
    lane.reset()?;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let mut task = lane.plan_host_ops(&mut recorder, change, LossScale::Value(1.0))?;
        lane.compute(&mut task)
    }
}

struct PieceViews {
    change: View,
    own: Option<View>,
    shared: View,
    velocity: Option<View>,
    start: Option<View>,
    sent: Option<View>,
}

impl PieceViews {
    fn attach(recorder: &mut Recorder, piece: &Piece, change: usize) -> Self {
        let Piece { shape, offset, own, shared, velocity, start, sent } = piece;
        let flat = Buffer::new(Kind::Scratch, DType::F32, shape.iter().product());
        let flat = attach(recorder, flat.at(change + offset * size_of::<f32>()));
        let mut view = |dtype, (address, strides): &Strided| {
            let dims = shape.iter().zip(strides).map(|(&size, &stride)| Dim { size, stride });
            let view = View { dims: dims.collect(), ..flat.clone() };
            let buffer = Buffer::new(Kind::Scratch, dtype, view.span().end).at(*address);
            View { buffer: recorder.attach(buffer), ..view }
        };
        let own = own.as_ref().map(|(dtype, own)| view(*dtype, own));
        let mut wide = |tensor| view(DType::F32, tensor);
        let sent = sent.as_ref().map(&mut wide);
        // One buffer for both, so that the planner orders their uses.
        let start = if *start == piece.sent { sent.clone() } else { start.as_ref().map(&mut wide) };
        let (shared, velocity) = (wide(shared), velocity.as_ref().map(&mut wide));
        Self { change: View::contiguous(flat.buffer, 0, shape), own, shared, velocity, start, sent }
    }

    fn take_change(self, recorder: &mut Recorder) -> Result<()> {
        let Some(own) = &self.own else { return recorder.assign(self.change, constant(0.0)) };
        let start = match &self.start {
            Some(start) => load(start),
            // Rounding to the model's dtype is no progress.
            None => rounded_like(own, load(&self.shared), recorder)?,
        };
        recorder.assign(self.change, minus(start, load(own)))?;
        self.sent.map_or(Ok(()), |sent| recorder.assign(sent, load(own)))
    }

    fn apply_change(self, recorder: &mut Recorder, step: OuterStep) -> Result<()> {
        let (change, shared) = (|| load(&self.change), || load(&self.shared));
        let mut update = change();
        if let Some(velocity) = &self.velocity {
            let carried = || plus(times(load(velocity), step.momentum), change());
            recorder.assign(velocity.clone(), carried())?;
            update = carried();
        }
        update = times(update, step.lr);
        if step.share < 1.0 {
            update = plus(times(minus(update, change()), step.share), change());
        }
        if let (Some(own), Some(sent)) = (&self.own, &self.sent) {
            let pull = times(minus(minus(shared(), change()), load(sent)), step.pull);
            let mut moved = plus(minus(plus(pull, change()), update.clone()), load(own));
            if let Some(start) = &self.start {
                // Neither the pull nor its rounding may pass for progress in the next round.
                moved = load(&stored_like(own, moved, recorder)?);
                recorder
                    .assign(start.clone(), plus(minus(load(sent), load(own)), moved.clone()))?;
            }
            recorder.assign(own.clone(), moved)?;
        }
        recorder.assign(self.shared.clone(), minus(shared(), update))?;
        match (&self.own, &self.sent) {
            (Some(own), None) => recorder.assign(own.clone(), shared()),
            _ => Ok(()),
        }
    }
}

fn rounded_like(model: &View, values: Formula, recorder: &mut Recorder) -> Result<Formula> {
    match recorder.buffers.dtype(model) {
        DType::F32 => Ok(values),
        _ => Ok(load(&stored_like(model, values, recorder)?)),
    }
}

fn stored_like(model: &View, values: Formula, recorder: &mut Recorder) -> Result<View> {
    let stored = recorder.temporary(recorder.buffers.dtype(model), &model.shape())?;
    recorder.assign(stored.clone(), values).map(|()| stored)
}

fn plus(left: Formula, right: Formula) -> Formula {
    apply(Binary::Add, left, right)
}

fn minus(left: Formula, right: Formula) -> Formula {
    apply(Binary::Subtract, left, right)
}

fn times(values: Formula, factor: f64) -> Formula {
    apply(Binary::Multiply, values, constant(factor))
}
