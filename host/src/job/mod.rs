//! What lasts as long as the job, whichever hook runs.

pub mod bucket;
pub mod pace;
pub mod recent;
pub mod scope;
pub mod state;
mod steps;
pub mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::log::Logger;
use crate::topology::Topology;
use crate::{Layer, Parameter, Stats, random};
use pace::Pace;
use recent::Recent;
use scope::Scopes;
use state::{Owner, Slot, State};
use steps::Steps;
use upkeep::Upkeep;

pub struct Job {
    /// These two are as the hook sees them: among this rank's peers.
    pub rank: usize,
    pub world_size: usize,
    pub topology: Arc<Topology>,
    /// See [`Topology::share`].
    pub share: Vec<bool>,
    pub seed: u64,
    pub steps: Steps,
    pub epoch: u64,
    /// How many buckets have been recorded or replayed.
    pub buckets: u64,
    pub pace: Pace,
    pub upkeep: Upkeep,
    /// What the host has sent on its own account, to average residuals.
    pub hosts_payload: u64,
    /// What lanes and agreements don't count.
    pub stats: Stats,
    /// From before the checkpoint that was loaded.
    pub earlier_stats: Stats,
    pub recent: Recent,
    /// Each parameter's latest measurement, by its index.
    pub layers: BTreeMap<usize, Layer>,
    /// The digest of the current route's parameters in the bucket that is being recorded.
    pub layout: u64,
    pub parameters: Arc<[Parameter]>,
    pub scopes: Scopes,
    pub values: BTreeMap<String, f64>,
    /// How often one of the values has changed.
    pub value_changes: u64,
    pub metrics: BTreeMap<String, f64>,
    pub state: State,
    pub logger: Logger,
}

impl Job {
    /// One rank, with the seed 0, whose hook sees no parameter.
    pub fn of(parameters: &[Parameter]) -> Self {
        Self {
            rank: 0,
            world_size: 1,
            topology: Topology::flat(0, 1).into(),
            share: vec![true; parameters.len()],
            seed: 0,
            steps: Steps::new(parameters.len()),
            epoch: 0,
            buckets: 0,
            pace: Pace::default(),
            upkeep: Upkeep::default(),
            hosts_payload: 0,
            stats: Stats::default(),
            earlier_stats: Stats::default(),
            recent: Recent::default(),
            layers: BTreeMap::new(),
            layout: 0,
            parameters: parameters.into(),
            scopes: Scopes::new(vec![None; parameters.len()], 0, &[], parameters),
            values: BTreeMap::new(),
            value_changes: 0,
            metrics: BTreeMap::new(),
            state: State::default(),
            logger: Arc::new(|_, _| {}),
        }
    }

    pub fn step(&self) -> u64 {
        self.steps.completed
    }

    /// The parameters that the hook which is being called sees.
    pub fn visible(&self) -> &[usize] {
        &self.scopes.current().visible
    }

    /// Whether only the bucket that is being recorded has state of this owner.
    pub fn is_buckets_own(&self, owner: Owner) -> bool {
        match owner {
            Owner::Parameter(index) => self.state.layouts.get(&index) == Some(&self.layout),
            Owner::Layout(_) => true,
            Owner::Model | Owner::Rule(_) => false,
        }
    }

    pub fn slot(&self, parameter: usize, name: &str) -> Option<&Slot> {
        self.state.get(Owner::Parameter(parameter), name)
    }

    pub fn set_value(&mut self, name: &str, value: f64) {
        let old = self.values.insert(name.into(), value);
        self.value_changes += u64::from(old.map(f64::to_bits) != Some(value.to_bits()));
    }

    pub fn random_stream(&self, key: u64, per_rank: bool) -> u64 {
        random::stream(self.seed, self.step(), key, per_rank.then_some(self.rank))
    }
}
