//! Adds the residuals that the host has taken from hooks to the results, a share at a time.
//!
//! It works on finished results, so a hook's recordings are replayed meanwhile. Results and payouts
//! have the same bits on all ranks, and so each rank finds the same shares with no exchange.

use std::collections::BTreeSet;

use super::Dispatcher;
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::job::state::{Key, Owner, PAYOUT, RESIDUAL, Role, Slot};
use crate::limits::Meter;
use crate::plan::terms::{apply, attach, constant, load, reduce};
use crate::plan::{Binary, Buffer, Kind, Recorder, Reduction, Token, Unary, View};
use crate::{DType, Result};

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
struct Payee {
    key: Key,
    result: Buffer,
}

impl Dispatcher {
    /// Takes these parameters' residuals from their hooks, between steps. All ranks name the same.
    pub fn start_payouts(&mut self, parameters: &BTreeSet<usize>) -> Result<()> {
        if parameters.is_empty() {
            return Ok(());
        }
        // A loaded residual may still hold the spike of a step that was not applied.
        let position = self.position("a residual to pay out");
        self.barrier(&position)?;
        self.settle_state()?;
        let taken = self
            .nonzero_residuals(&position, parameters)
            .and_then(|owners| self.take_residuals(&position, owners));
        self.group.restart();
        self.conclude(&position, taken)
    }

    /// Has what the host pays, now or when a hook leaves its residual unclaimed, go in equal shares.
    pub fn spread_payouts(&mut self, steps: u64) {
        let state = &mut self.job.state;
        let spread = |slot: &mut Slot| (slot.has_equal_shares, slot.shares_left) = (true, steps);
        state.payouts.values_mut().for_each(spread);
        for index in 0..self.job.parameters.len() {
            let residual = state.get_mut(&(Owner::Parameter(index), RESIDUAL.into()));
            residual.filter(|slot| slot.is_inherited).into_iter().for_each(spread);
        }
    }

    pub(super) fn may_pay_out(&self) -> bool {
        self.job.state.may_hold_inherited || !self.job.state.payouts.is_empty()
    }

    /// After the buckets have run. An error is one that all ranks have.
    pub(super) fn pay_out(&mut self, position: &Position) -> Result<()> {
        if !self.may_pay_out() {
            return Ok(());
        }
        self.take_unclaimed_residuals(position)?;
        let paid = self.add_shares();
        paid.map_err(|error| self.group.fail(position, error))
    }

    /// Those that any rank has. A hook that is warming up may have claimed one, and left it empty.
    fn nonzero_residuals(
        &mut self,
        position: &Position,
        parameters: &BTreeSet<usize>,
    ) -> Result<BTreeSet<Owner>> {
        let norms = self.measure(position, |(owner, name)| {
            name == RESIDUAL && matches!(owner, Owner::Parameter(at) if parameters.contains(at))
        })?;
        let nonzero = norms.into_iter().filter(|(_, norm)| *norm > 0.0);
        self.group.pool(position, nonzero.map(|((owner, _), _)| owner).collect())
    }

    /// Those that a hook has had the chance to claim in this step.
    fn take_unclaimed_residuals(&mut self, position: &Position) -> Result<()> {
        let used = self.arrivals.iter().flat_map(|arrival| {
            arrival.bucket.parameters.iter().zip(&arrival.used).filter(|(_, used)| **used)
        });
        let unclaimed = used.map(|(&index, _)| Owner::Parameter(index)).filter(|&owner| {
            self.job.state.get(owner, RESIDUAL).is_some_and(|slot| slot.is_inherited)
        });
        let unclaimed = BTreeSet::from_iter(unclaimed);
        if !unclaimed.is_empty() {
            self.take_residuals(position, unclaimed)?;
        }
        let any_left = self.job.state.slots().any(|(_, slot)| slot.is_inherited);
        self.job.state.may_hold_inherited = any_left;
        Ok(())
    }

    /// Makes their means into payouts. All ranks name the same.
    fn take_residuals(&mut self, position: &Position, owners: BTreeSet<Owner>) -> Result<()> {
        let is_mean = |owner| self.job.state.get(owner, RESIDUAL).is_some_and(|slot| slot.is_mean);
        let unequal = owners.iter().copied().filter(|&owner| !is_mean(owner)).collect();
        self.average_residuals(position, unequal)?;
        let taken = owners.into_iter().try_for_each(|owner| self.take_residual(owner));
        taken.map_err(|error| self.group.fail(position, error))
    }

    fn take_residual(&mut self, owner: Owner) -> Result<()> {
        let (state, key) = (&mut self.job.state, (owner, PAYOUT.to_owned()));
        let (residual, earlier) = (state.get(owner, RESIDUAL), state.payouts.get(&key));
        if let Some(buffers) = residual.zip(earlier).map(|(new, old)| [new.buffer(), old.buffer()])
        {
            let (lane, mut recorder) = (self.group.begin()?, Recorder::new(Meter::unlimited()));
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

    fn add_shares(&mut self) -> Result<()> {
        let by_bucket = Vec::from_iter((0..self.arrivals.len()).map(|index| self.payees(index)));
        if by_bucket.iter().all(Vec::is_empty) {
            return Ok(());
        }
        let is_finite = self.test_results()?;
        for (index, payees) in by_bucket.into_iter().enumerate().filter(|(_, all)| !all.is_empty())
        {
            let loss_scale = self.arrivals[index].bucket.loss_scale;
            let loss_scale = loss_scale.unwrap_or(LossScale::Value(1.0));
            let mut recorder = Recorder::new(Meter::unlimited());
            let is_finite = attach(&mut recorder, is_finite.clone());
            let mut due = Vec::new();
            for payee in payees {
                let Some(payout) = self.job.state.payouts.get_mut(&payee.key) else { continue };
                record_share(&mut recorder, payout, payee.result.clone(), &is_finite)?;
                let is_periodic = self.job.steps.completed.is_multiple_of(REVIEW_PERIOD);
                let paces = !payout.has_equal_shares && (is_periodic || payout.age < EARLY_REVIEWS);
                due.extend((paces || payout.shares_left <= 1).then_some(payee));
                payout.shares_left = payout.shares_left.saturating_sub(1);
                payout.age = payout.age.saturating_add(1);
            }
            // SAFETY: the bucket is live and has run, and a payout is dropped only after a wait.
            unsafe { self.group.begin()?.launch_alone(&mut recorder, loss_scale) }?;
            self.review(due, loss_scale)?;
        }
        Ok(())
    }

    fn payees(&self, index: usize) -> Vec<Payee> {
        let key = |parameter| (Owner::Parameter(parameter), PAYOUT.to_owned());
        let all = self.results(index).map(|(at, result)| Payee { key: key(at), result });
        all.filter(|payee| self.job.state.payouts.contains_key(&payee.key)).collect()
    }

    /// Those of a bucket's parameters that are used.
    fn results(&self, index: usize) -> impl Iterator<Item = (usize, Buffer)> {
        let (bucket, used) = (&self.arrivals[index].bucket, &self.arrivals[index].used);
        let all = bucket.parameters.iter().copied().zip(bucket.buffers(&self.job.parameters));
        all.zip(used).filter_map(|(result, &used)| used.then_some(result))
    }

    /// A number on the device: 1, or 0 if the trainer is going to skip the step. A bucket that is
    /// not finite is NaN throughout, so one element of each tells.
    fn test_results(&mut self) -> Result<Buffer> {
        let mut recorder = Recorder::new(Meter::unlimited());
        let address = self.group.begin()?.scratch(size_of::<f32>())?;
        let verdict = Buffer::new(Kind::Scratch, DType::F32, 1).at(address);
        let all = attach(&mut recorder, verdict.clone());
        recorder.assign(all.clone(), constant(1.0))?;
        for index in 0..self.arrivals.len() {
            for first in self.results(index).flat_map(|(_, result)| result.pieces(1)).take(1) {
                let first = load(&attach(&mut recorder, first));
                let is_finite = [first, vec![Token::Unary(Unary::IsFinite)]].concat();
                recorder.assign(all.clone(), apply(Binary::Min, load(&all), is_finite))?;
            }
        }
        // SAFETY: the buckets are live and have run, and the verdict is the lane's own.
        unsafe { self.group.begin()?.launch_alone(&mut recorder, LossScale::Value(1.0)) }
            .map(|_| verdict)
    }

    /// Notes the usual results, and ends the payouts of which nothing is left.
    fn review(&mut self, payees: Vec<Payee>, loss_scale: LossScale) -> Result<()> {
        if payees.is_empty() {
            return Ok(());
        }
        let payouts = &mut self.job.state.payouts;
        let buffers =
            payees.iter().flat_map(|payee| [payouts[&payee.key].buffer(), payee.result.clone()]);
        // SAFETY: the bucket is live and has run, and the payouts are the job's own.
        let norms = unsafe { self.group.begin()?.norms(buffers, loss_scale) }?;
        for (Payee { key, .. }, &[left, result]) in payees.iter().zip(norms.as_chunks().0) {
            if left == 0.0 {
                payouts.remove(key);
            } else if let Some(payout) = payouts.get_mut(key).filter(|_| !result.is_nan()) {
                payout.usual_norm = result.min(f32::MAX.into());
            }
        }
        Ok(())
    }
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
