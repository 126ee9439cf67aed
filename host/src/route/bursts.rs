//! Chooses the residuals that the host takes from a new hook, to pay them out itself.
//!
//! A hook may send all of a residual at once, which gradient clipping would throw away. In a
//! warm-up it sends none, and the residual is stale by the time that ends.

use std::collections::BTreeSet;

use super::Hooks;
use super::dry_run::bytes_by_parameter;
use super::handover::moves;
use crate::Config;
use crate::checkpoint::Identity;
use crate::job::Job;

/// A result's norm grows with about the root of the bytes that carry it. So a hook that sends up
/// to this many times as much can keep its residual, and a schedule's small steps need no exchange.
const HARMLESS_GROWTH: f64 = 1.5;

/// The parameters whose hook sends whole gradients in the next step.
pub fn warming_up(job: &Job, hooks: &Hooks) -> BTreeSet<usize> {
    let is_warming_up = |&index: &usize| {
        let route = hooks.route_of(job, index);
        route.is_some_and(|route| job.step() < route.guest.claims.first_compressed_step)
    };
    (0..job.parameters.len()).filter(is_warming_up).collect()
}

/// The parameters whose hooks before and after `differ`.
pub fn changing_hooks(
    job: &Job,
    [old, new]: [&Identity; 2],
    differ: impl Fn(&Identity, &Identity) -> bool,
) -> BTreeSet<usize> {
    let changes = |&(_, (from, to)): &(usize, _)| differ(old.of_route(from), new.of_route(to));
    moves(job, old).into_iter().enumerate().filter(changes).map(|(index, _)| index).collect()
}

/// Those of this rank's `parameters` of which the new config may send much more than the old.
pub fn sending_more(
    job: &Job,
    parameters: BTreeSet<usize>,
    configs: [&Config; 2],
    new_job: impl Fn() -> Job,
) -> BTreeSet<usize> {
    if parameters.is_empty() {
        return parameters;
    }
    let [old, new] =
        configs.map(|config| bytes_by_parameter(config, new_job(), job.step(), job.epoch));
    let is_harmless = |index: &usize| {
        let bytes = old.get(index).zip(new.get(index));
        bytes.is_some_and(|(&old, &new)| new as f64 <= HARMLESS_GROWTH * old as f64)
    };
    parameters.into_iter().filter(|index| job.share[*index] && !is_harmless(index)).collect()
}
