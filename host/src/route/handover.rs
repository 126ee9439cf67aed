//! Passes state from one hook to another, or to the same hook under other options.

use std::collections::BTreeMap;

use crate::backend::Memory;
use crate::checkpoint::Identity;
use crate::job::Job;
use crate::job::state::{Owner, RESIDUAL, Role};
use crate::message::{Operator, Pattern};
use crate::plan::{Binary, Gradient, Recorder, Token, View};
use crate::{Level, Result, text};

/// `job` is the new hook's, and already holds the old one's state. Returns whether they differ.
pub fn begin(job: &mut Job, old: &Identity, new: &Identity) -> bool {
    if old == new {
        return false;
    }
    job.state.hand_over(old.name == new.name);
    if old.name != new.name {
        job.metrics.clear();
    }
    report_dropped(job);
    if old.applies_momentum && !new.applies_momentum {
        let message = format!(
            "the hook {} applied momentum, and {} now does not; give the optimizer momentum to keep it",
            old.name, new.name
        );
        (job.logger)(Level::Warning, &text::printable(&message));
    }
    true
}

/// If the hook has left an inherited residual unclaimed, adds its mean to the output. Returns its
/// memory, which must outlive the plan.
pub fn pay_out_residual(
    job: &mut Job,
    parameter: usize,
    gradient: &Gradient,
    recorder: &mut Recorder,
) -> Result<Option<Box<dyn Memory>>> {
    if !job.state.may_hold_inherited {
        return Ok(None);
    }
    let key = (Owner::Parameter(parameter), RESIDUAL.to_owned());
    let is_orphan = job.state.get(key.0, RESIDUAL).is_some_and(|slot| slot.is_inherited);
    let Some(slot) = is_orphan.then(|| job.state.remove(&key)).flatten() else { return Ok(None) };
    let residual = View::contiguous(recorder.attach(slot.buffer()), 0, &slot.spec.shape);

    let formula =
        |left: &View, right, op| vec![Token::Tensor(left.clone()), right, Token::Binary(op)];
    let ranks = Token::Constant(job.world_size as f64);
    recorder.assign(residual.clone(), formula(&residual, ranks, Binary::Divide))?;
    let sum = Pattern::AllReduce(Operator::Sum);
    recorder.collective(sum, residual.clone(), residual.clone(), job.world_size)?;
    let output = &gradient.output;
    recorder.assign(output.clone(), formula(output, Token::Tensor(residual), Binary::Add))?;
    Ok(Some(slot.into_memory()))
}

/// Ends the new hook's first step. The residual of a parameter that was not in it waits on.
pub fn drop_unclaimed(job: &mut Job) {
    let state = &mut job.state;
    let unclaimed =
        state.drop_where(|_, slot| slot.is_inherited && slot.spec.role != Role::Residual);
    state.dropped.extend(unclaimed);
    let any_left = state.slots().any(|(_, slot)| slot.is_inherited);
    state.may_hold_inherited = any_left;
    report_dropped(job);
}

pub fn report_dropped(job: &mut Job) {
    let mut counts = BTreeMap::<String, u64>::new();
    job.state.dropped.drain(..).for_each(|name| *counts.entry(name).or_default() += 1);
    if !counts.is_empty() {
        let each = counts
            .iter()
            .map(|(name, &count)| format!("`{name}` ({})", text::count(count, "tensor")));
        let message = format!("dropped state that no longer fits: {}", text::list(each));
        (job.logger)(Level::Warning, &text::printable(&message));
    }
}
