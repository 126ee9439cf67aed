//! Takes a spike out of the state, as far as the trainer has thrown it away, with no copy of that.
//!
//! A slot that has jumped is nearly all spike, so it is scaled as the result was.

use std::collections::{BTreeMap, BTreeSet};

use super::faults;
use super::residuals::slot_norms;
use crate::comm::{Agreed, Among, Local};
use crate::job::norm_schedule::NormSchedule;
use crate::job::state::{Owner, RESIDUAL, Role, Slot, SlotKey};
use crate::runtime::Runtime;
use crate::{Bucket, Level, text};

/// How many times larger than steady growth explains a slot must be to have jumped. Most overflows
/// hold no spike. The harder a step was clipped, the less evidence will do.
fn least_jump(halvings: u8) -> f64 {
    match halvings {
        0 => 4.0,
        1 | 2 => 2.0,
        _ => 1.25,
    }
}

/// A slot of this rank's that has jumped.
#[derive(Clone, Copy)]
struct Jump {
    norm: f64,
    /// 0 for a slot that had been empty. It holds only the last steps, and says nothing of a spike.
    allowed: f64,
}

pub fn before_step(rt: &mut Runtime, schedule: &mut NormSchedule, first: &Bucket) -> Agreed<()> {
    collect_faults(rt, schedule, first);
    remove_spikes(rt, schedule)?;
    if rt.router.starts_to_compress(&rt.job) {
        schedule.restart();
    }
    if !schedule.is_measurement_due() || rt.comm.facts.suspects_state {
        return Ok(());
    }
    let elapsed = schedule.note_measurement();
    for (key, norm) in slot_norms(rt, |_| true)? {
        let Some(slot) = rt.job.state.get_mut(&key) else { continue };
        slot.age = if slot.usual_norm > 0.0 { slot.age.saturating_add(elapsed) } else { 1 };
        // A linear hook's residuals fall back to their mean from time to time, and regrow.
        let is_linear = rt.router.hooks.routes[slot.route].guest.claims.is_linear;
        let regrows = is_linear && slot.spec.role == Role::Residual;
        let floor = if regrows { slot.usual_norm } else { 0.0 };
        slot.usual_norm = if norm.is_finite() { norm.max(floor) } else { floor };
    }
    Ok(())
}

/// Those of the step before the one that has this `first` bucket.
pub fn collect_faults(rt: &mut Runtime, schedule: &NormSchedule, first: &Bucket) {
    // A trainer that skips a step has waited for it, unless a fused optimizer does so for its
    // scaler on the GPU. So only then, or to measure, is there a reason to wait here.
    faults::collect(rt, first.loss_scale.is_some() || schedule.is_measurement_due());
}

/// Between steps and after a barrier, does what the next step would start with.
pub fn settle(rt: &mut Runtime, schedule: &mut NormSchedule) -> Agreed<()> {
    let _mode = crate::float_mode::standard();
    if rt.job.steps.is_under_way {
        return Ok(());
    }
    rt.start("a step to take back");
    if rt.comm.facts.suspects_state {
        remove_spikes(rt, schedule)?;
        rt.comm.barrier(Among::Peers)?;
    }
    rt.comm.hear_from_all()?;
    faults::report_lost_state(rt);
    Ok(())
}

fn remove_spikes(rt: &mut Runtime, schedule: &mut NormSchedule) -> Agreed<()> {
    if !rt.comm.facts.suspects_state {
        return Ok(());
    }
    let own = schedule.spike_halvings;
    let Some(halvings) = rt.report_bad_index(false).all_inspect(own)? else { return Ok(()) };
    // Ranks that have only heard of the step must not find it again later.
    faults::collect(rt, true);
    (rt.comm.facts.suspects_state, schedule.spike_halvings) = (false, 0);
    let kept = if halvings == 0 { 0.0 } else { 0.5f64.powi(halvings.into()) };
    let jumps = find_jumps(rt, schedule, least_jump(halvings))?;
    if kept == 0.0 {
        schedule.discard_step();
    }

    let own = jumps.iter().map(|(key, jump)| (key.clone(), jump.allowed > 0.0)).collect();
    let anywhere: BTreeSet<(SlotKey, bool)> = rt.union(own)?;
    let owners = owners_of_spikes(rt, &anywhere);
    // An owner's joint slots go together, as a spike may show in one and hide in another.
    let has_jumped =
        |key: &SlotKey| owners.contains(&key.0) || anywhere.contains(&(key.clone(), false));
    rt.locally(|rt| scale_spikes(rt, jumps, has_jumped, kept))?;
    if !owners.is_empty() {
        // What was scaled down regrows as quickly as new state does.
        schedule.restart();
    }
    report_spikes(rt, &owners, kept > 0.0);
    Ok(())
}

fn find_jumps(
    rt: &mut Runtime,
    schedule: &NormSchedule,
    times: f64,
) -> Agreed<BTreeMap<SlotKey, Jump>> {
    let norms = slot_norms(rt, |_| true)?;
    let jumps = norms.into_iter().filter_map(|(key, norm)| {
        let slot = rt.job.state.get(key.0, &key.1)?;
        // A shared scalar is a hook's note to itself, which it may rewrite only now and then.
        let is_note = slot.spec.role == Role::Shared && slot.spec.len() == 1;
        // The norm of a few elements varies by chance.
        let times = times * (1.0 + 16.0 / slot.spec.len().max(1) as f64);
        let allowed = times * schedule.steady_growth(slot.age) * slot.usual_norm;
        (!is_note && (norm > allowed || norm.is_nan())).then_some((key, Jump { norm, allowed }))
    });
    Ok(jumps.collect())
}

/// With the members of each layout among them.
fn owners_of_spikes(rt: &Runtime, jumps: &BTreeSet<(SlotKey, bool)>) -> BTreeSet<Owner> {
    let spiked = jumps.iter().filter(|(_, had_norm)| *had_norm).map(|((owner, _), _)| *owner);
    let mut owners = BTreeSet::from_iter(spiked);
    let layouts = rt.job.state.layouts.iter();
    let members = layouts.filter(|&(_, &layout)| owners.contains(&Owner::Layout(layout)));
    owners.extend(Vec::from_iter(members.map(|(&index, _)| Owner::Parameter(index))));
    owners
}

/// Whether all ranks must treat a slot alike. Of a linear hook's, only the mean has a meaning.
fn is_joint(rt: &Runtime, slot: &Slot) -> bool {
    slot.spec.role == Role::Shared || rt.router.hooks.routes[slot.route].guest.claims.is_linear
}

/// A rank keeps each slot of its own that the spike has not reached.
fn scale_spikes(
    rt: &mut Runtime,
    mut jumps: BTreeMap<SlotKey, Jump>,
    has_jumped_anywhere: impl Fn(&SlotKey) -> bool,
    kept: f64,
) -> Local<()> {
    for (key, jump) in jumps.clone() {
        cancel_in_residual(rt, &key, jump, &mut jumps, kept)?;
    }
    let spiked = rt.job.state.slots().filter(|&(key, slot)| match is_joint(rt, slot) {
        true => slot.spec.dtype.is_float() && has_jumped_anywhere(key),
        false => jumps.contains_key(key),
    });
    let buffers = Vec::from_iter(spiked.map(|(_, slot)| slot.buffer()));
    // SAFETY: the slots are the job's own, and idle.
    Ok(unsafe { rt.lanes.lane_with_scratch()?.scale(buffers.into_iter(), kept) }?)
}

/// A slot beside the residual, such as momentum, shows the spike's direction. What the residual
/// has in other directions is sound, and many steps' worth.
fn cancel_in_residual(
    rt: &mut Runtime,
    (owner, name): &SlotKey,
    jump: Jump,
    jumps: &mut BTreeMap<SlotKey, Jump>,
    kept: f64,
) -> Local<()> {
    let [Some(beside), Some(residual)] = [name, RESIDUAL].map(|n| rt.job.state.get(*owner, n))
    else {
        return Ok(());
    };
    let fits = beside.spec.role == Role::PerRank && beside.spec.len() == residual.spec.len();
    if !fits || is_joint(rt, residual) || jump.allowed == 0.0 || !jump.norm.is_finite() {
        return Ok(());
    }
    let (target, direction) = (residual.buffer(), (beside.buffer(), jump.norm));
    // SAFETY: the slots are the job's own, and idle.
    let rest = unsafe { rt.lanes.lane_with_scratch()?.scale_along(target, direction, kept) }?;
    let key = (*owner, RESIDUAL.to_owned());
    if jumps.get(&key).is_some_and(|jump| rest <= jump.allowed) {
        jumps.remove(&key);
    }
    Ok(())
}

fn report_spikes(rt: &Runtime, owners: &BTreeSet<Owner>, was_clipped: bool) {
    let name = |owner: &Owner| match *owner {
        Owner::Parameter(index) => {
            rt.job.parameters.get(index).map(|found| format!("`{}`", found.name()))
        }
        Owner::Model | Owner::Rule(_) => Some("the model".into()),
        Owner::Layout(_) => None,
    };
    let mut names = owners.iter().filter_map(name);
    let Some(first) = names.next() else { return };
    let others = match names.count() as u64 {
        0 => String::new(),
        count => format!(" and {}", text::count(count, "other")),
    };
    let (level, fate) =
        if was_clipped { (Level::Info, "clipped") } else { (Level::Warning, "not applied") };
    let message = format!(
        "step {} was {fate}, so the spike that it had left in the hook's state of {first}{others} was taken out",
        rt.job.step().saturating_sub(1)
    );
    (rt.job.logger)(level, &text::printable(&message));
}
