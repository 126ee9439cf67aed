//! What lasts as long as the job, whichever hook runs.

pub mod bucket;
pub mod context;
pub mod norm_schedule;
pub mod recent;
pub mod scope;
pub mod splitter;
pub mod state;
pub mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::log::Logger;
use crate::topology::Topology;
use crate::{Level, Parameter, Stats, random, text};
use recent::Recent;
use scope::Scopes;
use splitter::StepBytes;
use state::{Owner, Slot, State};
use steps::Steps;

pub struct Job {
    /// These two are as the hook sees them: among this rank's peers.
    pub rank: usize,
    pub world_size: usize,
    pub topology: Arc<Topology>,
    /// See [`Topology::share`].
    pub share: Vec<bool>,
    /// See [`Topology::owners`].
    pub owners: Option<Vec<usize>>,
    pub seed: u64,
    pub steps: Steps,
    pub epoch: u64,
    /// How many buckets have been recorded or replayed.
    pub buckets: u64,
    pub last_step_bytes: StepBytes,
    /// What the host has sent on its own account, to average residuals.
    pub hosts_payload: u64,
    /// What lanes and agreements don't count.
    pub stats: Stats,
    /// From before the checkpoint that was loaded.
    pub earlier_stats: Stats,
    pub recent: Recent,
    pub parameters: Arc<[Parameter]>,
    pub scopes: Scopes,
    pub values: BTreeMap<String, f64>,
    /// How often one of the values has changed.
    pub value_changes: u64,
    /// The values that the host has last published. No checkpoint holds them.
    pub timings: BTreeMap<String, f64>,
    pub metrics: BTreeMap<String, f64>,
    pub state: State,
    pub logger: Logger,
}

impl Job {
    /// With the seed 0 and no log. Its hook sees no parameter yet.
    pub fn new(parameters: &[Parameter], topology: Arc<Topology>) -> Self {
        Self {
            rank: topology.node(),
            world_size: topology.nodes.len(),
            share: topology.share(parameters),
            owners: topology.owners(parameters),
            topology,
            seed: 0,
            steps: Steps::new(parameters.len()),
            epoch: 0,
            buckets: 0,
            last_step_bytes: StepBytes::default(),
            hosts_payload: 0,
            stats: Stats::default(),
            earlier_stats: Stats::default(),
            recent: Recent::default(),
            parameters: parameters.into(),
            scopes: Scopes::new(vec![None; parameters.len()], 0, &[], parameters),
            values: BTreeMap::new(),
            value_changes: 0,
            timings: BTreeMap::new(),
            metrics: BTreeMap::new(),
            state: State::default(),
            logger: Arc::new(|_, _| {}),
        }
    }

    /// Takes the rank and the share of a job that is new, and keeps all else.
    pub fn take_place_of(&mut self, new: Self) {
        (self.rank, self.world_size, self.topology) = (new.rank, new.world_size, new.topology);
        (self.share, self.owners, self.scopes) = (new.share, new.owners, new.scopes);
    }

    pub fn step(&self) -> u64 {
        self.steps.completed
    }

    pub fn slot(&self, parameter: usize, name: &str) -> Option<&Slot> {
        self.state.get(Owner::Parameter(parameter), name)
    }

    pub fn set_value(&mut self, name: &str, value: f64) {
        let old = self.values.insert(name.into(), value);
        self.value_changes += u64::from(old.map(f64::to_bits) != Some(value.to_bits()));
    }

    /// The message may hold names from a hook or a user.
    pub fn warn(&self, message: &str) {
        (self.logger)(Level::Warning, &text::printable(message));
    }

    pub fn random_stream(&self, key: u64, per_rank: bool) -> u64 {
        random::stream(self.seed, self.step(), key, per_rank.then_some(self.rank))
    }
}
