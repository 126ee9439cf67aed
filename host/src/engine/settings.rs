use std::sync::Arc;

use super::Undo;
use crate::backend::{self, Allocator, Device};
use crate::comm::{Cluster, Location};
use crate::job::Job;
use crate::log::{self, Level, Logger};
use crate::topology::Topology;
use crate::{Parameter, Result};

/// How one rank runs, apart from what its [`Config`](crate::Config) says.
#[derive(Clone)]
pub struct Settings {
    pub(super) backend: backend::Options,
    pub(super) seed: u64,
    pub(super) group: u64,
    pub(super) location: Location,
    pub(super) prefers_nodes: bool,
    pub(super) logger: Logger,
    pub(super) is_elastic: bool,
    pub(super) undo: Undo,
}

impl Default for Settings {
    /// The CPU, one thread, seed 0, and logging through `tracing`.
    fn default() -> Self {
        Self {
            backend: Default::default(),
            seed: 0,
            group: 0,
            location: Location::Unknown,
            prefers_nodes: false,
            logger: log::to_tracing(),
            is_elastic: false,
            undo: Undo::Nothing,
        }
    }
}

impl Settings {
    /// How many threads compute, the caller's included. Results don't depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.backend.threads = threads;
        self
    }

    /// Where the hook's tensors live and its ops run.
    pub fn device(mut self, device: Device) -> Self {
        self.backend.device = device;
        self
    }

    pub(crate) fn profiler(mut self, profiler: Option<Arc<backend::cpu::Profiler>>) -> Self {
        self.backend.profiler = profiler;
        self
    }

    /// Puts all work on a stream of this GPU, and takes all its memory from `allocator`.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` that outlives the reducer.
    #[doc(hidden)]
    pub unsafe fn on_stream(
        mut self,
        gpu: usize,
        stream: usize,
        allocator: Arc<dyn Allocator>,
    ) -> Self {
        (self.backend.stream, self.backend.allocator) = (Some(stream), Some(allocator));
        self.device(Device::Cuda(gpu))
    }

    pub(super) fn job(&self, parameters: &[Parameter], topology: &Topology) -> Job {
        Job { logger: self.logger.clone(), ..self.silent_job(parameters, topology.clone()) }
    }

    pub(super) fn silent_job(&self, parameters: &[Parameter], topology: Topology) -> Job {
        Job { seed: self.seed, ..Job::new(parameters, topology.into()) }
    }

    /// A job that may get more nodes compresses meanwhile between the ranks of its only one.
    pub(super) fn topology(&self, cluster: &Cluster, may_grow: bool) -> Result<Topology> {
        match cluster.unchosen_nodes().filter(|_| self.prefers_nodes) {
            Some(nodes) => Ok(nodes),
            None if may_grow => {
                let silent = Arc::new(|_, _: &str| {}) as _;
                let found = cluster.topology(&silent)?;
                let flat = Topology::flat(found.rank, found.world_size());
                Ok(if found.is_exact() { flat } else { found })
            }
            None => cluster.topology(&self.logger),
        }
    }

    /// Seeds the hook's random numbers. It must be the same on all ranks.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Numbers this group of ranks, in a job that has several, such as a model-parallel one. A save
    /// then refuses to replace another group's checkpoint. Rank 0's number counts.
    pub fn group(self, group: u64) -> Self {
        Self { group, ..self }
    }

    /// Says that each node has so many ranks in a row, for [`Between::Nodes`](crate::Between::Nodes).
    /// The last may have fewer. That needs a [`LocalTransport`](crate::LocalTransport), or NCCL over one.
    pub fn ranks_per_node(self, ranks_per_node: usize) -> Self {
        self.locate(Location::Counted { ranks_per_node, rank_in_job: None }, false)
    }

    /// In place of [`Self::ranks_per_node`], says that this rank is in one node with all that give
    /// the same number.
    pub fn node(self, number: u64) -> Self {
        self.locate(Location::Named(number), false)
    }

    /// Says where the rank is, and what [`prefers_nodes`](super::prefers_nodes) has answered.
    #[doc(hidden)]
    pub fn locate(self, location: Location, prefers_nodes: bool) -> Self {
        Self { location, prefers_nodes, ..self }
    }

    /// For a job whose ranks change. Each step first copies the hook's state, so that
    /// [`rejoin`](super::Reducer::rejoin) can undo one that fails, and on a GPU it waits for its result.
    pub fn elastic(self) -> Self {
        Self { is_elastic: true, ..self }.undoing(Undo::Step)
    }

    /// Says what the state is copied for.
    #[doc(hidden)]
    pub fn undoing(self, undo: Undo) -> Self {
        Self { undo, ..self }
    }

    /// Where the hook's and the host's messages go.
    pub fn logger(self, log: impl Fn(Level, &str) + Send + Sync + 'static) -> Self {
        let in_callers_mode = move |level, message: &str| {
            let _mode = crate::float_mode::callers();
            log(level, message);
        };
        Self { logger: Arc::new(in_callers_mode), ..self }
    }
}
