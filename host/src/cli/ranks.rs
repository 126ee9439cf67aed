//! Runs a workload on several ranks, as threads.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};

use super::mirror::Mirror;
use super::output::tell;
use crate::backend::cpu::Profiler;
use crate::backend::cuda;
use crate::limits::Usage;
use crate::{
    Between, Config, Device, Error, Level, LocalTransport, NcclTransport, Parameter, Reducer,
    Result, Settings, Stats, Transport,
};

/// A hook may warn in new words with every bucket.
const KEPT_WARNINGS: usize = 100;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[derive(Clone)]
pub struct Launch<'a> {
    pub config: &'a Config,
    pub ranks: usize,
    /// Whatever the config says, the hook works between nodes only with this.
    pub ranks_per_node: Option<usize>,
    /// Runs rank 0 alone, as one of this many that all do the same.
    pub mirrored: Option<usize>,
    pub steps: Range<u64>,
    pub seed: u64,
    pub device: &'a str,
    /// None for the workload's own buckets.
    pub bucket_bytes: Option<usize>,
    /// Whether messages stay off the terminal. Warnings are returned either way.
    pub quiet: bool,
    /// Whether all that any rank logs is shown.
    pub debug: bool,
    /// For rank 0.
    pub profiler: Option<Arc<Profiler>>,
}

pub struct Rank {
    pub number: usize,
    pub reducer: Reducer,
    /// Hidden on all ranks but 0, and when standard error is not a terminal.
    pub progress: ProgressBar,
}

/// How a workload ended.
pub struct Finished<T> {
    /// Rank 0's.
    pub result: T,
    /// Rank 0's, with the bytes of its whole node.
    pub stats: Stats,
    /// Rank 0's.
    pub usage: Usage,
    pub replicas_identical: bool,
    pub warnings: Vec<String>,
}

impl Launch<'_> {
    /// `work` returns its result, and a digest of what must be the same on all ranks.
    pub fn run<T: Send>(
        &self,
        parameters: &[Parameter],
        work: impl Fn(&mut Rank) -> Result<(T, u128)> + Sync,
    ) -> Result<Finished<T>> {
        let (mut outcomes, warnings) = self.each(parameters, |rank| {
            Ok((work(rank)?, rank.reducer.stats(), rank.reducer.usage().clone()))
        })?;
        let ((result, digest), mut stats, usage) = outcomes.remove(0);
        let rest_of_node = outcomes.iter().take(self.ranks_per_node.map_or(0, |ranks| ranks - 1));
        rest_of_node.for_each(|(_, other, _)| stats.add_bytes(other));
        let nodes = self.mirrored.unwrap_or(self.ranks / self.ranks_per_node.unwrap_or(1));
        let stats = Stats { recent: None, ..stats.with_compression(nodes) };
        let replicas_identical = outcomes.iter().all(|((_, other), ..)| *other == digest);
        Ok(Finished { result, stats, usage, replicas_identical, warnings })
    }

    /// Returns every rank's result, and the warnings.
    pub fn each<T: Send>(
        &self,
        parameters: &[Parameter],
        work: impl Fn(&mut Rank) -> Result<T> + Sync,
    ) -> Result<(Vec<T>, Vec<String>)> {
        let log = Arc::new(Log {
            progress: self.progress_bar(),
            quiet: self.quiet,
            debug: self.debug,
            warnings: Mutex::default(),
        });
        let gpus = if self.device == "cuda" { cuda::gpus()?.len() } else { 0 };
        let timeout = self.config.collective_timeout();
        let in_nodes = self.ranks_per_node.filter(|_| self.mirrored.is_none());
        let between = in_nodes.map_or(Between::Ranks, |_| Between::Nodes);
        // Workloads have all ranks' gradients, and so measure the error exactly.
        let config = &self.config.clone().between(between).measure_every(0);
        let one_rank = |transport: LocalTransport| {
            let (number, own_log) = (transport.rank(), Arc::clone(&log));
            let settings = Settings::default()
                .device(number.checked_rem(gpus).map_or(Device::Cpu, Device::Cuda))
                .threads(cores() / self.ranks)
                .profiler(self.profiler.clone().filter(|_| number == 0))
                .seed(self.seed)
                .ranks_per_node(in_nodes.unwrap_or(1))
                .logger(move |level, message| own_log.add(number, level, message));
            let reducer = if let Some(world_size) = self.mirrored {
                Reducer::new(config, parameters, Mirror { world_size }, settings)?
            } else if (2..=gpus).contains(&self.ranks) {
                // NCCL can't put two ranks on one GPU.
                let nccl = NcclTransport::connect(transport, number, timeout)?;
                Reducer::new(config, parameters, nccl, settings)?
            } else {
                Reducer::new(config, parameters, transport, settings)?
            };
            let progress = if number == 0 { log.progress.clone() } else { ProgressBar::hidden() };
            let mut rank = Rank { number, reducer, progress };
            let result = work(&mut rank)?;
            rank.reducer.synchronize()?;
            Ok(result)
        };

        let threads = if self.mirrored.is_some() { 1 } else { self.ranks };
        let transports = LocalTransport::group(threads, timeout)?;
        let outcomes: Vec<Result<_>> = std::thread::scope(|scope| {
            let spawn =
                |transport| std::thread::Builder::new().spawn_scoped(scope, || one_rank(transport));
            let threads: Vec<_> = transports.into_iter().map(spawn).collect();
            let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
                let thread = thread.map_err(|error| {
                    Error::OutOfMemory(format!(
                        "a rank's thread can't start: {error}; use fewer ranks"
                    ))
                })?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(join).collect()
        });
        log.progress.finish_and_clear();

        // A rank that stops with an error of its own leaves the others with only a broken link.
        let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some(error) = errors.min_by_key(|error| matches!(error, Error::Transport(_))) {
            return Err(error.clone());
        }
        let warnings = log.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        Ok((outcomes.into_iter().flatten().collect(), warnings.iter().cloned().collect()))
    }

    fn progress_bar(&self) -> ProgressBar {
        let style = ProgressStyle::with_template("{bar:24} step {pos}/{len}  {prefix}  {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        ProgressBar::new(self.steps.end)
            .with_position(self.steps.start)
            .with_style(style)
            .with_prefix(self.config.source.to_string())
    }
}

/// Shows rank 0's information, and each different warning once.
struct Log {
    progress: ProgressBar,
    quiet: bool,
    debug: bool,
    warnings: Mutex<BTreeSet<String>>,
}

impl Log {
    fn add(&self, rank: usize, level: Level, message: &str) {
        let label = match level {
            Level::Debug if self.debug => &format!("debug, rank {rank}"),
            Level::Info if self.debug => &format!("info, rank {rank}"),
            Level::Info if rank == 0 => "info",
            Level::Warning if self.keep(message) => "warning",
            _ => return,
        };
        if !self.quiet {
            self.progress.suspend(|| tell(label, message));
        }
    }

    /// Returns whether the warning is new.
    fn keep(&self, warning: &str) -> bool {
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = !warnings.contains(warning);
        if is_new && warnings.len() < KEPT_WARNINGS {
            warnings.insert(warning.into());
        }
        is_new
    }
}

impl<T> Finished<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Finished<U> {
        let Self { result, stats, usage, replicas_identical, warnings } = self;
        Finished { result: convert(result), stats, usage, replicas_identical, warnings }
    }
}
