//! Replaces the ranks' residuals by their mean, which conserves the gradient.
//!
//! Under a linear hook only that mean stays small. Each rank's own residual grows without bound,
//! until in f32 it swallows the gradient, and a hook that isn't linear can't take it over.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::LossScale;
use crate::comm::{Agreed, Among, Local};
use crate::executor::PendingTasks;
use crate::job::state::{Owner, RESIDUAL, Role, Slot, SlotKey, SlotSpec};
use crate::plan::Buffer;
use crate::runtime::Runtime;
use crate::{Bucket, DType};

/// Steps between checks. Averaging all residuals each time would add 0.95% to the dense traffic of
/// 16-bit gradients. It is prime, so that a parameter that is used in turns is not always missed.
const PERIOD: u64 = 211;
/// In norms of the gradient. A residual grows by about one of those a step at most, so it stays
/// under this plus the period.
const LARGEST_RESIDUAL: f64 = 88.0;
/// Elements in one message. It is staged in scratch memory, which is then kept.
const AVERAGED_AT_ONCE: usize = 2 << 20;

/// Those of a step's gradients that linear hooks get, if a check is due.
#[derive(Default)]
pub struct GradientNorms(BTreeMap<Owner, f64>);

pub fn is_norm_check_due(rt: &Runtime) -> bool {
    let is_linear = rt.router.hooks.working().any(|claims| claims.is_linear);
    is_linear && rt.job.world_size > 1 && rt.job.step() % PERIOD == PERIOD - 1
}

impl GradientNorms {
    /// Before a bucket is reduced in place.
    pub fn measure(&mut self, rt: &mut Runtime, bucket: &Bucket) -> Local<()> {
        if !is_norm_check_due(rt) {
            return Ok(());
        }
        let (lane, buffers) = (rt.lanes.lane_with_scratch()?, bucket.buffers(&rt.job.parameters));
        // SAFETY: the bucket is live, and no task has it yet.
        let norms = unsafe { lane.norms(buffers, bucket.scale()) }?;
        for (&index, norm) in bucket.parameters.iter().zip(norms) {
            let route = rt.router.hooks.route_of(&rt.job, index);
            if norm > 0.0 && route.is_some_and(|route| route.guest.claims.is_linear) {
                self.0.insert(Owner::Parameter(index), norm);
            }
        }
        Ok(())
    }

    /// After the buckets have run.
    pub fn bound_residuals(&self, rt: &mut Runtime) -> Agreed<()> {
        if !is_norm_check_due(rt) {
            return Ok(());
        }
        let norms = slot_norms(rt, |(owner, name)| name == RESIDUAL && self.0.contains_key(owner))?;
        let large =
            norms.iter().filter(|((owner, _), norm)| *norm > LARGEST_RESIDUAL * self.0[owner]);
        average(rt, large.map(|((owner, _), _)| *owner).collect())
    }
}

/// For other hooks to take these parameters over, between steps.
pub fn average_for_handover(rt: &mut Runtime, parameters: &BTreeSet<usize>) -> Agreed<()> {
    if parameters.is_empty() {
        return Ok(());
    }
    rt.start("a residual to hand over");
    let is_own = |&index: &usize| rt.job.slot(index, RESIDUAL).is_some_and(|slot| !slot.is_mean);
    let own = parameters.iter().copied().filter(is_own).map(Owner::Parameter).collect();
    average(rt, own)?;
    rt.comm.hear_from_all()
}

/// The norms of some of the float slots. No task may be using them.
pub fn slot_norms(
    rt: &mut Runtime,
    is_wanted: impl Fn(&SlotKey) -> bool,
) -> Agreed<Vec<(SlotKey, f64)>> {
    rt.locally(|Runtime { job, lanes, .. }| {
        let slots =
            job.state.slots().filter(|(key, slot)| slot.spec.dtype.is_float() && is_wanted(key));
        let (keys, buffers): (Vec<_>, Vec<_>) =
            slots.map(|(key, slot)| (key.clone(), slot.buffer())).unzip();
        let lane = lanes.lane_with_scratch()?;
        // SAFETY: the slots are the job's own, and idle.
        let norms = unsafe { lane.norms(buffers.into_iter(), LossScale::Value(1.0)) }?;
        Ok(keys.into_iter().zip(norms).collect())
    })
}

/// Those that any peer names. No task may be held or running.
pub fn average(rt: &mut Runtime, own: Vec<Owner>) -> Agreed<()> {
    if rt.job.world_size == 1 {
        return Ok(());
    }
    let owners = rt.union(own)?.into_iter();
    let buffers: Vec<_> =
        rt.locally(|rt| owners.filter_map(|owner| to_average(rt, owner).transpose()).collect())?;

    let before = rt.payload();
    let mut pieces =
        buffers.into_iter().flat_map(|buffer| buffer.pieces(AVERAGED_AT_ONCE)).peekable();
    while pieces.peek().is_some() {
        let mut room = AVERAGED_AT_ONCE;
        let next = std::iter::from_fn(|| {
            let piece = pieces.next_if(|piece| piece.len <= room)?;
            room -= piece.len;
            Some(piece)
        });
        let lane = rt.lanes.lane_or_abort(&mut rt.comm)?;
        let planned = lane.reset().and_then(|()| lane.mean_task(next));
        let task = rt.comm.agree(Among::Peers, planned)?;
        // SAFETY: the slots are the job's own, and idle.
        unsafe { PendingTasks::default().run_now(task, &mut rt.lanes, &mut rt.comm) }?;
    }
    rt.job.hosts_payload += rt.payload() - before;
    Ok(())
}

/// Zeros, if only other ranks have one.
fn to_average(Runtime { job, lanes, .. }: &mut Runtime, owner: Owner) -> Local<Option<Buffer>> {
    let Owner::Parameter(index) = owner else { return Ok(None) };
    let Some(parameter) = job.parameters.get(index) else { return Ok(None) };
    if job.slot(index, RESIDUAL).is_none() {
        let shape = parameter.memory_shape().into();
        let spec = SlotSpec { role: Role::Residual, dtype: DType::F32, shape };
        let backend = &lanes.lane()?.backend;
        let mut slot = Slot::new(spec, |bytes| backend.allocate(bytes))?;
        (slot.route, slot.is_inherited) = (job.scopes.route_of(index).unwrap_or(0), true);
        job.state.insert((owner, RESIDUAL.into()), slot);
    }
    Ok(job.state.residual_mut(index).map(|slot| {
        slot.is_mean = slot.is_inherited;
        slot.buffer()
    }))
}
