//! Runs a workload on several ranks, as threads.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};

use super::output::tell;
use crate::{
    Config, Error, Level, LocalTransport, Parameter, Reducer, Result, Settings, Stats, Transport,
};

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub struct Launch<'a> {
    pub config: &'a Config,
    pub ranks: usize,
    pub steps: u64,
    pub seed: u64,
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
    /// Rank 0's.
    pub stats: Stats,
    pub replicas_identical: bool,
}

impl Launch<'_> {
    /// `work` returns its result, and a digest of what must be the same on all ranks.
    pub fn run<T: Send>(
        &self,
        parameters: &[Parameter],
        work: impl Fn(&mut Rank) -> Result<(T, u128)> + Sync,
    ) -> Result<Finished<T>> {
        let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress = ProgressBar::new(self.steps).with_style(style);
        let warnings = Arc::default();
        let one_rank = |transport: LocalTransport| {
            let number = transport.rank();
            let settings = Settings::default()
                .threads(cores() / self.ranks)
                .seed(self.seed)
                .logger(logger(number, progress.clone(), Arc::clone(&warnings)));
            let reducer = Reducer::new(self.config, parameters, transport, settings)?;
            let mut rank = Rank {
                number,
                reducer,
                progress: if number == 0 { progress.clone() } else { ProgressBar::hidden() },
            };
            let (result, digest) = work(&mut rank)?;
            let stats = rank.reducer.stats();
            rank.reducer.synchronize()?;
            Ok((result, stats, digest))
        };

        let transports = LocalTransport::group(self.ranks, self.config.collective_timeout())?;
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
        progress.finish_and_clear();

        // A rank that stops with an error of its own leaves the others with only a broken link.
        let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some(error) = errors.min_by_key(|error| matches!(error, Error::Transport(_))) {
            return Err(error.clone());
        }
        let mut outcomes: Vec<_> = outcomes.into_iter().flatten().collect();
        let (result, stats, digest) = outcomes.swap_remove(0);
        Ok(Finished {
            result,
            stats,
            replicas_identical: outcomes.iter().all(|(.., other)| *other == digest),
        })
    }
}

/// Shows rank 0's information, and each different warning once.
fn logger(
    rank: usize,
    progress: ProgressBar,
    warnings: Arc<Mutex<HashSet<u64>>>,
) -> impl Fn(Level, &str) {
    move |level, message| match level {
        Level::Info if rank == 0 => progress.suspend(|| tell("info", message)),
        Level::Warning => {
            let digest = xxhash_rust::xxh3::xxh3_64(message.as_bytes());
            if warnings.lock().unwrap_or_else(PoisonError::into_inner).insert(digest) {
                progress.suspend(|| tell("warning", message));
            }
        }
        _ => {}
    }
}

impl<T> Finished<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Finished<U> {
        Finished {
            result: convert(self.result),
            stats: self.stats,
            replicas_identical: self.replicas_identical,
        }
    }
}
