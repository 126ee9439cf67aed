//! Passes state from one hook to another, or to the same hook under other options.

use std::collections::{BTreeMap, BTreeSet};

use super::Hooks;
use crate::checkpoint::Identity;
use crate::job::Job;
use crate::job::scope::route_of_metric;
use crate::job::state::{Owner, RESIDUAL, Role, Slot, StateReuse};
use crate::text;

/// A parameter's route before and after. An excluded one counts as the config's own hook's.
pub(super) type Move = (usize, usize);

/// `job` is the new hooks', and already holds the old ones' state. Returns whether they differ.
pub fn begin(job: &mut Job, old: &Identity, new: &Identity) -> bool {
    let moves = moves(job, old);
    let distinct = BTreeSet::from_iter(moves.iter().copied().chain([(0, 0)]));
    let reuses =
        BTreeMap::from_iter(distinct.iter().map(|&each| (each, state_reuse(old, new, each))));
    // Any of its parameters stands for a layout or a rule.
    let of_layouts =
        job.state.layouts.iter().map(|(&index, &layout)| (Owner::Layout(layout), index));
    let of_rules = job.scopes.all[1..].iter();
    let of_rules = of_rules.filter_map(|scope| Some((scope.owner(), *scope.parameters.first()?)));
    let members = BTreeMap::from_iter(of_layouts.chain(of_rules));
    for index in 0..job.parameters.len() {
        // An earlier swap's `spread_over` ended when the hook claimed the residual.
        if let Some(slot) = job.state.residual_mut(index) {
            slot.has_equal_shares &= slot.is_inherited;
        }
    }
    job.state.hand_over(|owner| {
        let each = match (owner, members.get(&owner)) {
            (Owner::Parameter(index), _) | (_, Some(&index)) => moves[index],
            (Owner::Rule(_), None) => return (0, StateReuse::AnotherHook),
            _ => (0, 0),
        };
        (each.1, reuses[&each])
    });
    if old == new {
        return false;
    }

    // A new build alone, as after an upgrade, goes on counting.
    job.metrics.retain(|name, _| {
        let route = route_of_metric(name);
        let [old, new] = [old, new].map(|all| {
            let hook = all.of_route(if route <= all.rules.len() { route } else { 0 });
            (route <= all.rules.len(), &hook.name, &hook.options)
        });
        old == new
    });
    report_dropped(job);
    let mut pairs = moves.iter().map(|&(from, to)| (old.of_route(from), new.of_route(to)));
    if let Some((old, new)) = pairs.find(|(old, new)| old.applies_momentum && !new.applies_momentum)
    {
        let message = format!(
            "the hook {} applied momentum, and {} now does not; give the optimizer momentum to keep it",
            old.name, new.name
        );
        job.warn(&message);
    }
    true
}

/// The parameters whose new hook can't go on from each rank's own residual. `was_linear` is about
/// the old config's own hook.
pub fn needing_mean_residual(
    job: &Job,
    old: &Identity,
    was_linear: bool,
    new: &Hooks,
) -> BTreeSet<usize> {
    let needs_mean = |&(_, (from, to)): &(usize, Move)| {
        let was_linear = from.checked_sub(1).map_or(was_linear, |rule| old.rules[rule].is_linear);
        let route = &new.routes[to];
        old.of_route(from).name != route.name() || (was_linear && !route.guest.claims.is_linear)
    };
    moves(job, old).into_iter().enumerate().filter(needs_mean).map(|(index, _)| index).collect()
}

pub(super) fn moves(job: &Job, old: &Identity) -> Vec<Move> {
    let before = old.routes();
    let of = |index: usize| {
        let from = before.get(job.parameters[index].name()).copied();
        (from.unwrap_or(0), job.scopes.route_of(index).unwrap_or(0))
    };
    (0..job.parameters.len()).map(of).collect()
}

fn state_reuse(old: &Identity, new: &Identity, (from, to): Move) -> StateReuse {
    let alone = |all: &Identity| Identity { rules: Vec::new(), ..all.clone() };
    let is_same = match (from, to) {
        (0, 0) => alone(old) == alone(new) && old.routes().keys().eq(new.routes().keys()),
        (0, _) | (_, 0) => false,
        _ => old.rules[from - 1] == new.rules[to - 1],
    };
    if is_same {
        StateReuse::Same
    } else if old.of_route(from).name == new.of_route(to).name {
        StateReuse::SameName
    } else {
        StateReuse::AnotherHook
    }
}

/// Drops the state of the hooks that have fallen back, but for the residuals of the `sound`
/// parameters, which are left for the host to pay out. Returns the residual's fate, in words.
pub fn abandon_state(job: &mut Job, hooks: &Hooks, sound: &BTreeSet<usize>) -> &'static str {
    let has_failed = |slot: &Slot| hooks.routes[slot.route].has_fallen_back;
    let mut keeps_any = false;
    for index in 0..job.parameters.len() {
        let residual = job.state.residual_mut(index);
        if let Some(slot) = residual.filter(|slot| has_failed(slot)) {
            (slot.is_inherited, slot.has_equal_shares) = (sound.contains(&index), false);
            keeps_any |= slot.is_inherited;
        }
    }
    job.state.may_hold_inherited |= keeps_any;
    let is_kept = |slot: &Slot| slot.is_inherited && slot.spec.role == Role::Residual;
    let dropped = job.state.drop_where(|_, slot| has_failed(slot) && !is_kept(slot));
    match (keeps_any, dropped.iter().any(|name| name == RESIDUAL)) {
        (true, false) => "is paid out",
        (true, true) => {
            "was dropped where the failed step had begun on it, and is paid out elsewhere"
        }
        (false, _) => "was dropped",
    }
}

/// Ends the new hook's first step. The residual of a parameter that was not in it waits on.
pub fn drop_unclaimed(job: &mut Job) {
    let state = &mut job.state;
    let unclaimed =
        state.drop_where(|_, slot| slot.is_inherited && slot.spec.role != Role::Residual);
    state.dropped.extend(unclaimed);
    state.recount_inherited();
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
        job.warn(&message);
    }
}
