//! A reducer's lanes, and the threads that run batches on them.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::{Batch, Lane};
use crate::comm::{Agreed, Among, Comm, Local, LocalError};
use crate::{Error, Result, Stats};

/// Returns when collectives may be launched, and fails if they never may.
pub type Gate = Arc<dyn Fn() -> Result<()> + Send + Sync>;

enum LaneState {
    Idle(Box<Lane>),
    /// Running a batch on its thread. These are its figures from before.
    Running(Box<Stats>),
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
    lanes: Vec<LaneState>,
    remotes: Vec<Remote>,
    pub gate: Option<Gate>,
    /// Groups take the lanes in turn, so that one's waiting overlaps the next one's work.
    current: usize,
    /// The current lane's scratch memory is this group's.
    has_scratch: bool,
}

impl Lanes {
    pub fn new(lanes: impl IntoIterator<Item = Lane>) -> Self {
        let lanes = lanes.into_iter().map(|lane| LaneState::Idle(Box::new(lane))).collect();
        Self { lanes, remotes: Vec::new(), gate: None, current: 0, has_scratch: false }
    }

    /// The caller must serve each on a thread of its own. A lone lane needs none.
    pub fn start_threads(&mut self) -> Vec<LaneThread> {
        let connect = |_| {
            let ((send_batch, batches), (returns, receive)) = (mpsc::channel(), mpsc::channel());
            (Remote { batches: send_batch, returns: receive }, LaneThread { batches, returns })
        };
        let threads;
        (self.remotes, threads) =
            (0..self.lanes.len()).filter(|_| self.lanes.len() > 1).map(connect).unzip();
        threads
    }

    pub fn stop_threads(&mut self) {
        let _ = self.join();
        self.remotes.clear();
    }

    /// The next group takes the first lane. At the start of a step, that gives a bucket the same lane
    /// every time, so that each lane's scratch memory settles.
    pub fn rewind(&mut self) {
        (self.current, self.has_scratch) = (0, false);
    }

    pub(super) fn next_group(&mut self) {
        (self.current, self.has_scratch) = ((self.current + 1) % self.lanes.len(), false);
    }

    /// The current group's, once its last batch has ended.
    pub fn lane(&mut self) -> Local<&mut Lane> {
        self.join_one(self.current)
    }

    pub fn lane_or_abort(&mut self, comm: &mut Comm) -> Agreed<&mut Lane> {
        comm.agree(Among::Peers, self.lane())
    }

    /// [`Self::lane`], for work that takes scratch memory.
    pub fn lane_with_scratch(&mut self) -> Local<&mut Lane> {
        let is_first = !std::mem::replace(&mut self.has_scratch, true);
        let lane = self.lane()?;
        if is_first {
            lane.reset()?;
        }
        Ok(lane)
    }

    /// Waits for every lane's batch, even if one has failed.
    pub fn join(&mut self) -> Local<()> {
        (0..self.lanes.len()).map(|index| self.join_one(index).map(drop)).fold(Ok(()), Result::and)
    }

    pub fn wait_for_gate(&self) -> Result<()> {
        self.gate.iter().try_for_each(|gate| gate())
    }

    /// Runs a batch that the current lane has made, on its thread if it `may_overlap` and has one.
    ///
    /// # Safety
    ///
    /// The batch must be as [`Batch::run`] needs, until the lane is next asked for.
    pub unsafe fn launch(&mut self, mut batch: Batch, may_overlap: bool) -> Local<()> {
        self.wait_for_gate()?;
        let (index, has_thread) = (self.current, !self.remotes.is_empty());
        let lane = self.lane()?;
        if !(may_overlap && has_thread) {
            // SAFETY: the caller vouches for the batch.
            return unsafe { batch.run(lane) }.map_err(LocalError::in_collectives);
        }
        let running = LaneState::Running(Box::new(lane.stats.clone()));
        if let LaneState::Idle(lane) = std::mem::replace(&mut self.lanes[index], running) {
            // If the thread is gone, that shows when the lane is asked for.
            let _ = self.remotes[index].batches.send((lane, batch));
        }
        Ok(())
    }

    pub fn idle(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.lanes.iter_mut().filter_map(|lane| match lane {
            LaneState::Idle(lane) => Some(&mut **lane),
            LaneState::Running(_) => None,
        })
    }

    /// Has the next header tell of any bad index. Unless it `waits`, that leaves out the work that the
    /// device has not finished.
    pub fn report_bad_index(&mut self, comm: &mut Comm, waits: bool) {
        self.idle().for_each(|lane| comm.facts.has_bad_index |= lane.backend.take_bad_index(waits));
    }

    pub fn stats(&self) -> Stats {
        let mut total = Stats::default();
        for lane in &self.lanes {
            match lane {
                LaneState::Idle(lane) => {
                    total.absorb(&lane.stats);
                    total.kernels = total.kernels.max(lane.backend.kernels());
                }
                LaneState::Running(stats) => total.absorb(stats),
            }
        }
        total
    }

    fn join_one(&mut self, index: usize) -> Local<&mut Lane> {
        if let LaneState::Running(_) = self.lanes[index]
            && let Some(Ok((lane, outcome))) = self.remotes.get(index).map(|end| end.returns.recv())
        {
            self.lanes[index] = LaneState::Idle(lane);
            outcome.map_err(LocalError::in_collectives)?;
        }
        match &mut self.lanes[index] {
            LaneState::Idle(lane) => Ok(lane),
            LaneState::Running(_) => Err(LocalError::in_collectives(Error::Usage(
                "a thread of gradhook's has ended in mid-step; restart the job".into(),
            ))),
        }
    }
}
