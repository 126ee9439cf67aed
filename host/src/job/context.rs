//! All of the job that a hook can reach.

use std::collections::BTreeMap;

use super::Job;
use super::scope::{Scope, Scopes};
use super::state::{Owner, State};
use crate::log::Logger;
use crate::{Parameter, random};

/// Values whose names start so are the host's timings.
pub const RESERVED_PREFIX: &str = "gradhook/";

/// For one call to one route's hook, which can change only its state and its metrics.
pub struct HookContext<'a> {
    pub rank: usize,
    pub world_size: usize,
    pub step: u64,
    pub epoch: u64,
    pub route: usize,
    /// The digest of the route's parameters in the bucket.
    pub layout: u64,
    pub parameters: &'a [Parameter],
    pub logger: &'a Logger,
    pub state: &'a mut State,
    pub metrics: &'a mut BTreeMap<String, f64>,
    pub guest_seconds: &'a mut f64,
    values: &'a BTreeMap<String, f64>,
    timings: &'a BTreeMap<String, f64>,
    scopes: &'a Scopes,
    seed: u64,
}

impl Job {
    pub fn context(&mut self, route: usize, layout: u64) -> HookContext<'_> {
        HookContext {
            rank: self.rank,
            world_size: self.world_size,
            step: self.step(),
            epoch: self.epoch,
            route,
            layout,
            parameters: &self.parameters,
            values: &self.values,
            timings: &self.timings,
            logger: &self.logger,
            state: &mut self.state,
            metrics: &mut self.metrics,
            guest_seconds: &mut self.stats.seconds.guest,
            scopes: &self.scopes,
            seed: self.seed,
        }
    }
}

impl HookContext<'_> {
    pub fn scope(&self) -> &Scope {
        &self.scopes.all[self.route]
    }

    /// Where timings are published, what a rank has set in their place counts only through them.
    pub fn value(&self, name: &str) -> Option<f64> {
        let is_published = name.starts_with(RESERVED_PREFIX) && !self.timings.is_empty();
        (if is_published { self.timings } else { self.values }).get(name).copied()
    }

    /// The parameters that the hook sees.
    pub fn visible(&self) -> &[usize] {
        &self.scope().visible
    }

    /// Whether only the bucket that is being recorded has state of this owner.
    pub fn is_buckets_own(&self, owner: Owner) -> bool {
        match owner {
            Owner::Parameter(index) => self.state.layouts.get(&index) == Some(&self.layout),
            Owner::Layout(_) => true,
            Owner::Model | Owner::Rule(_) => false,
        }
    }

    /// What the job calls one of the hook's metrics. None if that is another route's name.
    pub fn metric(&self, name: String) -> Option<String> {
        match self.route {
            0 => (!self.scopes.is_rules_metric(&name)).then_some(name),
            rule => Some(format!("rule{rule}/{name}")),
        }
    }

    pub fn random_stream(&self, key: u64, per_rank: bool) -> u64 {
        random::stream(self.seed, self.step, key, per_rank.then_some(self.rank))
    }
}
