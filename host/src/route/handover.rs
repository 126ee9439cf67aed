//! Passes state from one hook to another, or to the same hook under other options.

use std::collections::BTreeMap;

use crate::checkpoint::Identity;
use crate::job::Job;
use crate::job::state::Role;
use crate::{Level, text};

/// `job` is the new hook's, and already holds the old one's state. Returns whether they differ.
pub fn begin(job: &mut Job, old: &Identity, new: &Identity) -> bool {
    if old == new {
        return false;
    }
    job.state.hand_over(old.name == new.name);
    // A new build alone, as after an upgrade, goes on counting.
    if (&old.name, &old.options) != (&new.name, &new.options) {
        job.metrics.clear();
    }
    job.upkeep.restart();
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
