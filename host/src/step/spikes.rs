//! Takes a spike out of the state, as far as the trainer has thrown it away, with no copy of that.
//!
//! A slot that has jumped is nearly all spike, so it is scaled as the result was.

use std::collections::{BTreeMap, BTreeSet};

use super::Dispatcher;
use crate::agreement::Position;
use crate::job::state::{Key, Owner, RESIDUAL, Role, Slot};
use crate::{Level, Result, text};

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

impl Dispatcher {
    /// An error is one that all ranks have.
    pub(super) fn remove_spikes(&mut self, position: &Position) -> Result<()> {
        if !self.group.control.suspects_state {
            return Ok(());
        }
        let own = self.job.upkeep.spike_halvings;
        let Some(halvings) = self.group.control(false).all_inspect(position, own)? else {
            return Ok(());
        };
        // Ranks that have only heard of the step must not find it again later.
        self.note_faults(true);
        (self.group.control.suspects_state, self.job.upkeep.spike_halvings) = (false, 0);
        let kept = if halvings == 0 { 0.0 } else { 0.5f64.powi(halvings.into()) };
        let jumps = self.find_jumps(position, least_jump(halvings))?;
        if kept == 0.0 {
            self.job.upkeep.discard_step();
        }

        let own = jumps.iter().map(|(key, jump)| (key.clone(), jump.allowed > 0.0)).collect();
        let anywhere: BTreeSet<(Key, bool)> = self.group.pool(position, own)?;
        let owners = self.owners_of_spikes(&anywhere);
        // An owner's joint slots go together, as a spike may show in one and hide in another.
        let has_jumped =
            |key: &Key| owners.contains(&key.0) || anywhere.contains(&(key.clone(), false));
        let scaled = self.scale_spikes(jumps, has_jumped, kept);
        scaled.map_err(|error| self.group.fail(position, error))?;
        if !owners.is_empty() {
            // What was scaled down regrows as quickly as new state does.
            self.job.upkeep.restart();
        }
        self.report_spikes(&owners, kept > 0.0);
        Ok(())
    }

    fn find_jumps(&mut self, position: &Position, times: f64) -> Result<BTreeMap<Key, Jump>> {
        let norms = self.measure(position, |_| true)?;
        let jumps = norms.into_iter().filter_map(|(key, norm)| {
            let slot = self.job.state.get(key.0, &key.1)?;
            // A shared scalar is a hook's note to itself, which it may rewrite only now and then.
            let is_note = slot.spec.role == Role::Shared && slot.spec.len() == 1;
            // The norm of a few elements varies by chance.
            let times = times * (1.0 + 16.0 / slot.spec.len().max(1) as f64);
            let allowed = times * self.job.upkeep.steady_growth(slot.age) * slot.usual_norm;
            (!is_note && (norm > allowed || norm.is_nan())).then_some((key, Jump { norm, allowed }))
        });
        Ok(jumps.collect())
    }

    /// With the members of each layout among them.
    fn owners_of_spikes(&self, jumps: &BTreeSet<(Key, bool)>) -> BTreeSet<Owner> {
        let spiked = jumps.iter().filter(|(_, had_norm)| *had_norm).map(|((owner, _), _)| *owner);
        let mut owners = BTreeSet::from_iter(spiked);
        let layouts = self.job.state.layouts.iter();
        let members = layouts.filter(|&(_, &layout)| owners.contains(&Owner::Layout(layout)));
        owners.extend(Vec::from_iter(members.map(|(&index, _)| Owner::Parameter(index))));
        owners
    }

    /// Whether all ranks must treat a slot alike. Of a linear hook's, only the mean has a meaning.
    fn is_joint(&self, slot: &Slot) -> bool {
        slot.spec.role == Role::Shared
            || self.router.hooks.routes[slot.route].guest.claims.is_linear
    }

    /// A rank keeps each slot of its own that the spike has not reached.
    fn scale_spikes(
        &mut self,
        mut jumps: BTreeMap<Key, Jump>,
        has_jumped_anywhere: impl Fn(&Key) -> bool,
        kept: f64,
    ) -> Result<()> {
        for (key, jump) in jumps.clone() {
            self.cancel_in_residual(&key, jump, &mut jumps, kept)?;
        }
        let spiked = self.job.state.slots().filter(|&(key, slot)| match self.is_joint(slot) {
            true => slot.spec.dtype.is_float() && has_jumped_anywhere(key),
            false => jumps.contains_key(key),
        });
        let buffers = Vec::from_iter(spiked.map(|(_, slot)| slot.buffer()));
        // SAFETY: the slots are the job's own, and idle.
        unsafe { self.group.begin()?.scale(buffers.into_iter(), kept) }
    }

    /// A slot beside the residual, such as momentum, shows the spike's direction. What the residual
    /// has in other directions is sound, and many steps' worth.
    fn cancel_in_residual(
        &mut self,
        (owner, name): &Key,
        jump: Jump,
        jumps: &mut BTreeMap<Key, Jump>,
        kept: f64,
    ) -> Result<()> {
        let [Some(beside), Some(residual)] =
            [name, RESIDUAL].map(|n| self.job.state.get(*owner, n))
        else {
            return Ok(());
        };
        let fits = beside.spec.role == Role::PerRank && beside.spec.len() == residual.spec.len();
        if !fits || self.is_joint(residual) || jump.allowed == 0.0 || !jump.norm.is_finite() {
            return Ok(());
        }
        let (target, direction) = (residual.buffer(), (beside.buffer(), jump.norm));
        // SAFETY: the slots are the job's own, and idle.
        let rest = unsafe { self.group.begin()?.scale_along(target, direction, kept) }?;
        let key = (*owner, RESIDUAL.to_owned());
        if jumps.get(&key).is_some_and(|jump| rest <= jump.allowed) {
            jumps.remove(&key);
        }
        Ok(())
    }

    fn report_spikes(&self, owners: &BTreeSet<Owner>, was_clipped: bool) {
        let name = |owner: &Owner| match *owner {
            Owner::Parameter(index) => {
                self.job.parameters.get(index).map(|found| format!("`{}`", found.name()))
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
            self.job.step().saturating_sub(1)
        );
        (self.job.logger)(level, &text::printable(&message));
    }
}
