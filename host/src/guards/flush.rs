//! Flushes the residuals that the host has taken from hooks into the results, a share at a time.
//! What is left of one is its *payout*.
//!
//! It works on finished results, so a hook's recordings are replayed meanwhile. Results and payouts
//! have the same bits on all ranks, and so each rank finds the same shares with no exchange.

use std::collections::BTreeSet;

use super::residuals::{average, slot_norms};
use super::spikes;
use crate::backend::LossScale;
use crate::comm::{Agreed, Local};
use crate::job::Job;
use crate::job::norm_schedule::NormSchedule;
use crate::job::state::{Owner, PAYOUT, RESIDUAL, Role, Slot, SlotKey};
use crate::limits::Meter;
use crate::plan::terms::{apply, attach, constant, load, reduce};
use crate::plan::{Binary, Buffer, Kind, Recorder, Reduction, Token, Unary, View};
use crate::runtime::Runtime;
use crate::{Bucket, DType, Result};

/// A share's norm, in norms of the result that it joins. Clipping leaves this much room.
const LARGEST_SHARE: f64 = 0.25;
/// A payout ends within this many steps, however small the results are.
const LONGEST_PAYOUT: u64 = 500;
/// A result counts up to this many times its usual norm. Otherwise a spike would take the whole
/// payout along, into a step that is clipped or skipped.
const LARGEST_RESULT: f64 = 2.0;
/// Steps between reviews, which wait for the device. It is prime, so that a parameter that is used
/// in turns is not always missed.
const REVIEW_PERIOD: u64 = 13;
/// A payout's first step finds the usual result, and the second ends a small one.
const EARLY_REVIEWS: u64 = 2;

/// A parameter that gets a share in this step.
struct Recipient {
    key: SlotKey,
    result: Buffer,
}

/// Takes these parameters' residuals from their hooks, between steps. All ranks name the same.
pub fn start(
    rt: &mut Runtime,
    schedule: &mut NormSchedule,
    parameters: &BTreeSet<usize>,
) -> Agreed<()> {
    if parameters.is_empty() {
        return Ok(());
    }
    const DOING: &str = "a residual to pay out";
    // A loaded residual may still hold the spike of a step that was not applied.
    rt.barrier(DOING)?;
    spikes::settle(rt, schedule)?;
    rt.start(DOING);
    let norms = slot_norms(rt, |(owner, name)| {
        name == RESIDUAL && matches!(owner, Owner::Parameter(at) if parameters.contains(at))
    })?;
    // A hook that is warming up may have claimed one, and left it empty.
    let nonzero = norms.into_iter().filter(|(_, norm)| *norm > 0.0);
    let owners = rt.union(nonzero.map(|((owner, _), _)| owner).collect())?;
    take_residuals(rt, owners)?;
    rt.comm.all_succeed(Ok(()))
}

/// Has what the host pays, now or when a hook leaves its residual unclaimed, go in equal shares.
pub fn spread(job: &mut Job, steps: u64) {
    let spread = |slot: &mut Slot| (slot.has_equal_shares, slot.shares_left) = (true, steps);
    job.state.payouts.values_mut().for_each(spread);
    for index in 0..job.parameters.len() {
        job.state.residual_mut(index).filter(|slot| slot.is_inherited).into_iter().for_each(spread);
    }
}

pub fn may_be_due(job: &Job) -> bool {
    job.state.may_hold_inherited || !job.state.payouts.is_empty()
}

/// After the buckets have run. It first takes the residuals that their hooks have left unclaimed.
pub fn add_to_results(rt: &mut Runtime, buckets: &[Bucket]) -> Agreed<()> {
    if !may_be_due(&rt.job) {
        return Ok(());
    }
    let is_unclaimed =
        |&index: &usize| rt.job.slot(index, RESIDUAL).is_some_and(|slot| slot.is_inherited);
    let unclaimed = buckets.iter().flat_map(Bucket::active_parameters).filter(is_unclaimed);
    let unclaimed = BTreeSet::from_iter(unclaimed.map(Owner::Parameter));
    if !unclaimed.is_empty() {
        take_residuals(rt, unclaimed)?;
    }
    rt.job.state.recount_inherited();
    rt.locally(|rt| add_shares(rt, buckets))
}

/// Makes their means into payouts. All ranks name the same.
fn take_residuals(rt: &mut Runtime, owners: BTreeSet<Owner>) -> Agreed<()> {
    let is_mean = |owner| rt.job.state.get(owner, RESIDUAL).is_some_and(|slot| slot.is_mean);
    let unequal = owners.iter().copied().filter(|&owner| !is_mean(owner)).collect();
    average(rt, unequal)?;
    rt.locally(|rt| owners.into_iter().try_for_each(|owner| take_residual(rt, owner)))
}

fn take_residual(rt: &mut Runtime, owner: Owner) -> Local<()> {
    let (state, key) = (&mut rt.job.state, (owner, PAYOUT.to_owned()));
    let (residual, earlier) = (state.get(owner, RESIDUAL), state.payouts.get(&key));
    if let Some(buffers) = residual.zip(earlier).map(|(new, old)| [new.buffer(), old.buffer()]) {
        let (lane, mut recorder) =
            (rt.lanes.lane_with_scratch()?, Recorder::new(Meter::unlimited()));
        let [sum, earlier] = buffers.map(|buffer| attach(&mut recorder, buffer));
        recorder.assign(sum.clone(), apply(Binary::Add, load(&sum), load(&earlier)))?;
        // SAFETY: the slots are the job's own and idle, and the earlier one outlasts the wait.
        unsafe { lane.launch_alone(&mut recorder, LossScale::Value(1.0)) }?;
        lane.wait()?;
    }
    let Some(mut slot) = state.remove(&(owner, RESIDUAL.into())) else { return Ok(()) };
    if !(slot.is_inherited && slot.has_equal_shares) {
        (slot.has_equal_shares, slot.shares_left) = (false, LONGEST_PAYOUT);
    }
    (slot.spec.role, slot.is_inherited, slot.is_mean) = (Role::Shared, false, false);
    (slot.usual_norm, slot.age) = (0.0, 0);
    state.insert(key, slot);
    Ok(())
}

fn add_shares(rt: &mut Runtime, buckets: &[Bucket]) -> Local<()> {
    let by_bucket = Vec::from_iter(buckets.iter().map(|bucket| recipients(&rt.job, bucket)));
    if by_bucket.iter().all(Vec::is_empty) {
        return Ok(());
    }
    let is_finite = test_results(rt, buckets)?;
    for (bucket, recipients) in buckets.iter().zip(by_bucket).filter(|(_, all)| !all.is_empty()) {
        let mut recorder = Recorder::new(Meter::unlimited());
        let is_finite = attach(&mut recorder, is_finite.clone());
        let mut due = Vec::new();
        for recipient in recipients {
            let Some(payout) = rt.job.state.payouts.get_mut(&recipient.key) else { continue };
            record_share(&mut recorder, payout, recipient.result.clone(), &is_finite)?;
            let is_periodic = rt.job.steps.completed.is_multiple_of(REVIEW_PERIOD);
            let paces = !payout.has_equal_shares && (is_periodic || payout.age < EARLY_REVIEWS);
            due.extend((paces || payout.shares_left <= 1).then_some(recipient));
            payout.shares_left = payout.shares_left.saturating_sub(1);
            payout.age = payout.age.saturating_add(1);
        }
        // SAFETY: the bucket is live and has run, and a payout is dropped only after a wait.
        unsafe { rt.lanes.lane_with_scratch()?.launch_alone(&mut recorder, bucket.scale()) }?;
        review(rt, due, bucket.scale())?;
    }
    Ok(())
}

fn recipients(job: &Job, bucket: &Bucket) -> Vec<Recipient> {
    let keys = bucket.parameters.iter().map(|&index| (Owner::Parameter(index), PAYOUT.to_owned()));
    let all = bucket.only_active(keys.zip(bucket.buffers(&job.parameters)));
    let owed = all.filter(|(key, _)| job.state.payouts.contains_key(key));
    owed.map(|(key, result)| Recipient { key, result }).collect()
}

/// A number on the device: 1, or 0 if the trainer is going to skip the step. A bucket that is
/// not finite is NaN throughout, so one element of each tells.
fn test_results(rt: &mut Runtime, buckets: &[Bucket]) -> Local<Buffer> {
    let mut recorder = Recorder::new(Meter::unlimited());
    let address = rt.lanes.lane_with_scratch()?.scratch(size_of::<f32>())?;
    let verdict = Buffer::new(Kind::Scratch, DType::F32, 1).at(address);
    let all = attach(&mut recorder, verdict.clone());
    recorder.assign(all.clone(), constant(1.0))?;
    for bucket in buckets {
        let results = bucket.only_active(bucket.buffers(&rt.job.parameters));
        for first in results.flat_map(|result| result.pieces(1)).take(1) {
            let first = load(&attach(&mut recorder, first));
            let is_finite = [first, vec![Token::Unary(Unary::IsFinite)]].concat();
            recorder.assign(all.clone(), apply(Binary::Min, load(&all), is_finite))?;
        }
    }
    // SAFETY: the buckets are live and have run, and the verdict is the lane's own.
    unsafe { rt.lanes.lane_with_scratch()?.launch_alone(&mut recorder, LossScale::Value(1.0)) }?;
    Ok(verdict)
}

/// Notes the usual results, and ends the payouts of which nothing is left.
fn review(rt: &mut Runtime, recipients: Vec<Recipient>, loss_scale: LossScale) -> Local<()> {
    if recipients.is_empty() {
        return Ok(());
    }
    let payouts = &mut rt.job.state.payouts;
    let buffers = recipients
        .iter()
        .flat_map(|recipient| [payouts[&recipient.key].buffer(), recipient.result.clone()]);
    // SAFETY: the bucket is live and has run, and the payouts are the job's own.
    let norms = unsafe { rt.lanes.lane_with_scratch()?.norms(buffers, loss_scale) }?;
    for (Recipient { key, .. }, &[left, result]) in recipients.iter().zip(norms.as_chunks().0) {
        if left == 0.0 {
            payouts.remove(key);
        } else if let Some(payout) = payouts.get_mut(key).filter(|_| !result.is_nan()) {
            payout.usual_norm = result.min(f32::MAX.into());
        }
    }
    Ok(())
}

/// Moves a fraction of the payout to the result. That is always from 0 to 1, whatever the result is.
fn record_share(
    recorder: &mut Recorder,
    payout: &Slot,
    result: Buffer,
    is_finite: &View,
) -> Result<()> {
    let [left, result] = [payout.buffer(), result].map(|buffer| attach(recorder, buffer));
    let mut fraction = constant(1.0 / payout.shares_left.max(1) as f64);
    if !payout.has_equal_shares {
        let norm = |view| reduce(Reduction::Norm, load(view));
        let usual = apply(Binary::Min, norm(&result), constant(LARGEST_RESULT * payout.usual_norm));
        let room = apply(Binary::Multiply, usual, constant(LARGEST_SHARE));
        let fits = load(&recorder.evaluate(apply(Binary::Divide, room, norm(&left)))?);
        let is_more = apply(Binary::Less, fraction.clone(), fits.clone());
        let at_most_all = apply(Binary::Min, fits, constant(1.0));
        fraction = [is_more, at_most_all, fraction, vec![Token::Select]].concat();
    }
    let fraction = recorder.evaluate(apply(Binary::Multiply, fraction, load(is_finite)))?;
    let share = || apply(Binary::Multiply, load(&left), load(&fraction));
    recorder.assign(result.clone(), apply(Binary::Add, load(&result), share()))?;
    recorder.assign(left.clone(), apply(Binary::Subtract, load(&left), share()))
}
