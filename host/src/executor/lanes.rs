//! A reducer's lanes, the threads that run batches on them, and the failure that closes them all.

use std::sync::mpsc::{self, Receiver, Sender};

use super::{Batch, Lane};
use crate::{Error, Result, Stats};

enum Whereabouts {
    Home(Box<Lane>),
    /// Running a batch on its thread. These are its figures from before.
    Away(Box<Stats>),
}

type Returned = (Box<Lane>, Result<()>);

/// The other end of a lane's thread.
struct Remote {
    batches: Sender<(Box<Lane>, Batch)>,
    returns: Receiver<Returned>,
}

/// The work of a lane's thread.
pub struct LaneThread {
    batches: Receiver<(Box<Lane>, Batch)>,
    returns: Sender<Returned>,
}

impl LaneThread {
    /// Returns once [`Lanes::stop_threads`] is called.
    pub fn serve(self) {
        for (mut lane, mut batch) in self.batches {
            // SAFETY: see `Lanes::launch`.
            let outcome = unsafe { batch.run(&mut lane) };
            drop(batch);
            let _ = self.returns.send((lane, outcome));
        }
    }
}

pub struct Lanes {
    lanes: Vec<Whereabouts>,
    remotes: Vec<Remote>,
    failure: Option<Error>,
}

impl Lanes {
    pub fn new(lanes: impl IntoIterator<Item = Lane>) -> Self {
        let lanes = lanes.into_iter().map(|lane| Whereabouts::Home(Box::new(lane))).collect();
        Self { lanes, remotes: Vec::new(), failure: None }
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    /// The caller must serve each on a thread of its own. A lone lane needs none.
    pub fn start_threads(&mut self) -> Vec<LaneThread> {
        let connect = |_| {
            let ((send_batch, batches), (returns, receive)) = (mpsc::channel(), mpsc::channel());
            (Remote { batches: send_batch, returns: receive }, LaneThread { batches, returns })
        };
        let threads;
        (self.remotes, threads) =
            (0..self.count()).filter(|_| self.count() > 1).map(connect).unzip();
        threads
    }

    pub fn stop_threads(&mut self) {
        let _ = self.finish();
        self.remotes.clear();
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Keeps the first failure, and returns that in place of any that follows from it. No batch
    /// is running after one.
    pub fn remember<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            let _ = self.finish();
            self.failure.get_or_insert(error).clone()
        })
    }

    /// Waits for the lane's batch.
    pub fn get(&mut self, index: usize) -> Result<&mut Lane> {
        self.bring_home(index);
        self.check()?;
        match &mut self.lanes[index] {
            Whereabouts::Home(lane) => Ok(lane),
            Whereabouts::Away(_) => Err(lost()),
        }
    }

    /// Waits for every lane's batch.
    pub fn finish(&mut self) -> Result<()> {
        (0..self.count()).for_each(|index| self.bring_home(index));
        self.check()
    }

    /// Runs a batch that the lane has made, on the lane's thread if it `may_overlap` and has one.
    ///
    /// # Safety
    ///
    /// The batch must be as [`Batch::run`] needs, until the lane is next asked for.
    pub unsafe fn launch(
        &mut self,
        index: usize,
        mut batch: Batch,
        may_overlap: bool,
    ) -> Result<()> {
        let has_thread = index < self.remotes.len();
        let lane = self.get(index)?;
        if !(may_overlap && has_thread) {
            // SAFETY: the caller vouches for the batch.
            let outcome = unsafe { batch.run(lane) };
            return self.remember(outcome);
        }
        let away = Whereabouts::Away(Box::new(lane.stats.clone()));
        if let Whereabouts::Home(lane) = std::mem::replace(&mut self.lanes[index], away) {
            // If the thread is gone, that shows when the lane is asked for.
            let _ = self.remotes[index].batches.send((lane, batch));
        }
        Ok(())
    }

    pub fn at_home(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.lanes.iter_mut().filter_map(|lane| match lane {
            Whereabouts::Home(lane) => Some(&mut **lane),
            Whereabouts::Away(_) => None,
        })
    }

    pub fn stats(&self) -> Stats {
        let mut total = Stats::default();
        for lane in &self.lanes {
            match lane {
                Whereabouts::Home(lane) => {
                    total.absorb(&lane.stats);
                    total.kernels = total.kernels.max(lane.backend.kernels());
                }
                Whereabouts::Away(stats) => total.absorb(stats),
            }
        }
        total
    }

    fn bring_home(&mut self, index: usize) {
        let Whereabouts::Away(_) = self.lanes[index] else { return };
        let returned = self.remotes.get(index).and_then(|remote| remote.returns.recv().ok());
        let outcome = returned.ok_or_else(lost).and_then(|(lane, outcome)| {
            self.lanes[index] = Whereabouts::Home(lane);
            outcome
        });
        self.failure = self.failure.take().or(outcome.err());
    }
}

fn lost() -> Error {
    Error::Usage("a thread of gradhook's has ended in mid-step; restart the job".into())
}
