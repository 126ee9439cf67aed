//! Shares work between the calling thread and a pool.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::pass::Worker;
use super::simd::Level;

pub struct Threads {
    own: Worker,
    helpers: Option<(rayon::ThreadPool, Vec<Worker>)>,
}

impl Threads {
    /// If the system refuses more threads, the caller's does all the work.
    pub fn new(count: usize, level: Level) -> Self {
        let pool = |extra| {
            let builder = rayon::ThreadPoolBuilder::new()
                .thread_name(|index| format!("gradhook-cpu-{index}"));
            Some((
                builder.num_threads(extra).build().ok()?,
                (0..extra).map(|_| Worker::new(level)).collect(),
            ))
        };
        Self { own: Worker::new(level), helpers: (count > 1).then(|| count - 1).and_then(pool) }
    }

    pub fn count(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, |(_, workers)| workers.len())
    }

    pub fn own(&mut self) -> &mut Worker {
        &mut self.own
    }

    pub fn take_raised(&self) -> u8 {
        let workers = self.helpers.iter().flat_map(|(_, workers)| workers).chain([&self.own]);
        workers.fold(0, |raised, worker| raised | worker.evaluator.core.take_raised())
    }

    pub fn for_each<T: Sync>(&mut self, items: &[T], run: impl Fn(&mut Worker, &T) + Sync) {
        let next = AtomicUsize::new(0);
        let drain = |worker: &mut Worker| {
            let _mode = crate::float_mode::standard();
            while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                run(worker, item);
            }
        };
        match &mut self.helpers {
            Some((pool, workers)) if items.len() > 1 => pool.in_place_scope(|scope| {
                for worker in workers.iter_mut().take(items.len() - 1) {
                    scope.spawn(|_| drain(worker));
                }
                drain(&mut self.own);
            }),
            _ => drain(&mut self.own),
        }
    }
}
