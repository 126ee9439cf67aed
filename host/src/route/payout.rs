//! Adds a residual that the new hook has no use for to the results, at once or over some steps.

use crate::backend::{Backend, Memory};
use crate::job::Job;
use crate::job::state::{Owner, RESIDUAL};
use crate::plan::{Binary, Buffer, Gradient, Kind, Recorder, Reduction, Token, View};
use crate::sandbox::Host;
use crate::{DType, Level, Result};

/// A share that is this many times the rest of its result is worth a warning.
const LARGE_SHARE: f64 = 3.0;

#[derive(Default)]
pub struct Payout {
    /// It warns only of the first step that pays.
    has_paid: bool,
    /// For each parameter, the norms of its result and of its share in that step.
    norms: Option<Box<dyn Memory>>,
}

/// One parameter's part in a step.
pub struct Share {
    /// After the last share, the residual. It must outlive the plan.
    pub retired: Option<Box<dyn Memory>>,
}

impl Payout {
    /// If the hook has left an inherited residual unclaimed, adds a share of its mean to the output.
    pub fn pay(
        &mut self,
        job: &mut Job,
        (parameter, gradient): &(usize, Gradient),
        recorder: &mut Recorder,
        host: &mut dyn Host,
    ) -> Result<Option<Share>> {
        if !job.state.may_hold_inherited {
            return Ok(None);
        }
        let key = (Owner::Parameter(*parameter), RESIDUAL.to_owned());
        let Some(slot) = job.state.get_mut(&key).filter(|slot| slot.is_inherited) else {
            return Ok(None);
        };
        let residual = View::contiguous(recorder.attach(slot.buffer()), 0, &slot.spec.shape);
        if !std::mem::replace(&mut slot.is_mean, true) {
            recorder.average_in_place(residual.clone(), job.world_size)?;
        }
        let shares = slot.shares_left.max(1);
        slot.shares_left = shares - 1;
        let output = &gradient.output;
        let whole = |view: &View| vec![Token::Tensor(view.clone())];
        let share = || {
            [whole(&residual), vec![Token::Constant(shares as f64), Token::Binary(Binary::Divide)]]
                .concat()
        };
        let with_share = |view: &View, op| [whole(view), share(), vec![Token::Binary(op)]].concat();

        if !self.has_paid {
            let norms = match self.norms.take() {
                Some(norms) => norms,
                None => host.allocate(job.parameters.len() * size_of::<[f32; 2]>())?,
            };
            let row = self.norms.insert(norms).address() + parameter * size_of::<[f32; 2]>();
            let row = recorder.attach(Buffer::new(Kind::Scratch, DType::F32, 2).at(row));
            for (column, mut formula) in [whole(output), share()].into_iter().enumerate() {
                formula.push(Token::Reduce(Reduction::Norm, None));
                recorder.assign(View::contiguous(row, column, &[]), formula)?;
            }
        }
        recorder.assign(output.clone(), with_share(output, Binary::Add))?;
        if shares > 1 {
            recorder.assign(residual.clone(), with_share(&residual, Binary::Subtract))?;
            return Ok(Some(Share { retired: None }));
        }
        Ok(Some(Share { retired: job.state.remove(&key).map(|slot| slot.into_memory()) }))
    }

    pub fn has_news(&self) -> bool {
        self.norms.is_some()
    }

    /// After the step has run.
    pub fn report(&mut self, job: &Job, backend: &mut dyn Backend) -> Result<()> {
        let Some(memory) = self.norms.take() else { return Ok(()) };
        self.has_paid = true;
        let mut norms = vec![[0f32; 2]; job.parameters.len()];
        // SAFETY: the memory has this size, and no task is running.
        unsafe { backend.copy_out(memory.address(), bytemuck::cast_slice_mut(&mut norms)) }?;
        let [result, share] = [0, 1].map(|column| {
            norms.iter().map(|row| f64::from(row[column]).powi(2)).sum::<f64>().sqrt()
        });
        if share > LARGE_SHARE * result && result > 0.0 {
            let times = share / result;
            let message = format!(
                "the last hook's residual has added {times:.1} times a usual result to this step, and gradient clipping would throw most of that away; next time, swap with a `spread_over` {:.0} times as long",
                times.ceil()
            );
            (job.logger)(Level::Warning, &message);
        }
        Ok(())
    }
}
