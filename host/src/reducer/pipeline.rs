//! Takes buckets off the thread that runs backward. One worker records them and agrees on them in
//! order, and each lane's thread runs its groups.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::Reducer;
use crate::executor::LaneThread;
use crate::job::pace::Cutter;
use crate::step::{Gate, Lookahead, in_mid_step};
use crate::{Bucket, Error, Layer, Parameter, Result, Stats};

/// What the worker does just before it takes a bucket, such as ordering a stream behind its writes.
pub type Prelude = Box<dyn FnOnce() -> Result<()> + Send>;

type Order = Box<dyn FnOnce(&mut Reducer) -> Result<()> + Send>;

#[derive(Default)]
struct Queue {
    /// With whether someone will ask for the outcome.
    orders: VecDeque<(Order, bool)>,
    /// An order's ticket is the number of orders up to it.
    given: u64,
    done: u64,
    /// The first error since the last outcome.
    error: Option<Error>,
    /// The errors that have not been asked for yet, by ticket.
    outcomes: BTreeMap<u64, Error>,
    /// Callers that are blocked until the worker catches up.
    waiting: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// A reducer whose buckets are handed over one by one, and waited for together.
///
/// The caller provides the threads, and calls [`Self::serve`] on each.
pub struct Pipeline {
    reducer: Mutex<Reducer>,
    holder: Holder,
    shared: Arc<Shared>,
    lane_threads: Vec<Mutex<Option<LaneThread>>>,
    step: Mutex<Option<OpenStep>>,
    is_gated: bool,
}

/// What the caller's thread needs from a step's first bucket to its end.
struct OpenStep {
    cutter: Cutter,
    model: Arc<[Parameter]>,
    earlier_stats: Option<Stats>,
}

/// The caller that has the reducer, and the statistics from when it took it. A transport may run a
/// signal handler on that thread, which would wait for the reducer for ever.
type Holder = Mutex<Option<(ThreadId, Stats)>>;

/// A caller's hold on the reducer.
pub struct Locked<'a> {
    reducer: MutexGuard<'a, Reducer>,
    holder: &'a Holder,
}

impl Deref for Locked<'_> {
    type Target = Reducer;

    fn deref(&self) -> &Reducer {
        &self.reducer
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Reducer {
        &mut self.reducer
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        *lock(self.holder) = None;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let result = change(&mut lock(&self.queue));
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, holds: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let waited = self.changed.wait_while(lock(&self.queue), |queue| !holds(queue));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether the worker has got past the ticket, or has ended.
    fn catch_up(&self, ticket: u64, timeout: Duration) -> bool {
        let is_behind = |queue: &mut Queue| queue.done < ticket;
        if !is_behind(&mut lock(&self.queue)) {
            return true;
        }
        self.change(|queue| queue.waiting += 1);
        let waited = self.changed.wait_timeout_while(lock(&self.queue), timeout, is_behind);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.waiting -= 1;
        !is_behind(&mut queue)
    }
}

impl Pipeline {
    /// If it `is_gated`, collectives are launched only while the caller waits, which it does at the
    /// end of each group. They then have one place among the caller's own on all ranks, as NCCL
    /// needs.
    pub fn new(mut reducer: Reducer, is_gated: bool) -> Self {
        let (shared, group) = (Arc::<Shared>::default(), &mut reducer.dispatcher.group);
        let lane_threads =
            group.lanes.start_threads().into_iter().map(Some).map(Mutex::new).collect();
        Self {
            reducer: Mutex::new(reducer),
            holder: Holder::default(),
            shared,
            lane_threads,
            step: Mutex::new(None),
            is_gated,
        }
    }

    /// How many threads it needs.
    pub fn threads(&self) -> usize {
        1 + self.lane_threads.len()
    }

    /// Does one thread's work, until [`Self::close`].
    pub fn serve(&self, thread: usize) {
        let _mode = crate::float_mode::standard();
        match thread.checked_sub(1) {
            Some(lane) => {
                let work = self.lane_threads.get(lane).and_then(|work| lock(work).take());
                work.into_iter().for_each(LaneThread::serve)
            }
            None => self.work(),
        }
    }

    /// Has the threads end. What they have not started is dropped.
    pub fn close(&self) {
        self.shared.change(|queue| queue.is_closed = true);
    }

    /// Returns false, and does nothing, if the reducer is in use.
    pub(crate) fn finish_trace(&self) -> bool {
        let mut reducer = match self.reducer.try_lock() {
            Ok(reducer) => reducer,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        reducer.dispatcher.capture = None;
        true
    }

    /// The reducer, once the worker has caught up. Fails if this thread has it already.
    pub fn lock(&self) -> Result<Locked<'_>> {
        self.check_not_nested()?;
        let given = lock(&self.shared.queue).given;
        self.shared.catch_up(given, Duration::MAX);
        let reducer = lock(&self.reducer);
        *lock(&self.holder) = Some((thread::current().id(), reducer.stats()));
        Ok(Locked { reducer, holder: &self.holder })
    }

    /// The same, but in mid-step it fails at once, where the worker may be waiting for a peer.
    pub fn between_steps(&self) -> Result<Locked<'_>> {
        self.check_not_nested()?;
        if lock(&self.step).is_some() {
            return Err(in_mid_step());
        }
        self.lock()
    }

    /// Inside another call on this thread, they are those from before that call. In a gated step
    /// they are those from before the step, since to wait for the worker would open the gate.
    pub fn stats(&self) -> Result<Stats> {
        let of_step = || lock(&self.step).as_ref().and_then(|step| step.earlier_stats.clone());
        self.stats_if_nested().or_else(of_step).map_or_else(|| Ok(self.lock()?.stats()), Ok)
    }

    /// In a gated step it fails, since to wait for the worker would open the gate.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        Ok(if self.is_gated { self.between_steps() } else { self.lock() }?.layers())
    }

    /// Changes a setting for what is handed over from now on, without waiting for the worker.
    pub fn set(&self, change: impl FnOnce(&mut Reducer) + Send + 'static) -> Result<()> {
        let is_behind = |queue: &Queue| queue.done < queue.given;
        if !is_behind(&lock(&self.shared.queue)) {
            return self.lock().map(|mut reducer| change(&mut reducer));
        }
        let order = move |reducer: &mut Reducer| {
            change(reducer);
            Ok(())
        };
        self.give(Box::new(order), false);
        Ok(())
    }

    /// Hands over a step's next bucket, or this rank's reason to fail all ranks. Unless it may be
    /// skipped, ranks are trusted to have the same buckets. One that is larger than those that end
    /// at `usual_bytes` is reduced in pieces, so that scratch follows that size and not the model.
    ///
    /// # Safety
    ///
    /// The bucket's memory must be live, and used by nothing else, until the step's end has been
    /// waited for.
    pub unsafe fn submit(
        &self,
        bucket: Result<Bucket<'static>>,
        usual_bytes: usize,
        prelude: Option<Prelude>,
    ) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let mut step = lock(&self.step);
        let OpenStep { cutter, model, .. } = match &mut *step {
            Some(begun) => begun,
            none => {
                let reducer = self.lock()?;
                none.insert(OpenStep {
                    cutter: reducer.dispatcher.cutter(),
                    model: reducer.dispatcher.job.parameters.clone(),
                    earlier_stats: self.is_gated.then(|| reducer.stats()),
                })
            }
        };
        let pieces = bucket.and_then(|bucket| {
            bucket.check(model)?;
            let is_unusual = bucket.is_larger_than_any_that_ends_at(model, usual_bytes);
            let pieces = if is_unusual { bucket.cut(model, usual_bytes) } else { vec![bucket] };
            let mark =
                |piece: Bucket<'static>| (cutter.ends_group(piece.whole_bytes(model)), piece);
            Ok(pieces.into_iter().map(mark).collect::<Vec<_>>())
        });
        drop(step);
        let ends_group = pieces.iter().flatten().any(|&(ends_group, _)| ends_group);
        let order = move |Reducer { dispatcher, .. }: &mut Reducer| {
            let ready =
                pieces.and_then(|pieces| prelude.map_or(Ok(()), |run| run()).map(|()| pieces));
            let mut pieces = ready.or_else(|error| dispatcher.refuse(error))?.into_iter();
            // SAFETY: the caller vouches for the memory.
            pieces.try_for_each(|(ends_group, piece)| unsafe {
                let lookahead =
                    if piece.may_be_skipped { Lookahead::None } else { Lookahead::SameOnAllRanks };
                dispatcher.arrive(piece, ends_group, lookahead)
            })
        };
        let ticket = self.give(Box::new(order), false);
        if self.is_gated && ends_group {
            self.shared.catch_up(ticket, Duration::MAX);
        }
        Ok(())
    }

    /// Ends the step, whether or not every parameter has come. Returns a ticket to wait for.
    pub fn end_step(&self) -> u64 {
        *lock(&self.step) = None;
        self.give(Box::new(|reducer| reducer.deliver(true)), true)
    }

    /// Has the worker do something, and returns a ticket to wait for.
    pub fn start(
        &self,
        work: impl FnOnce(&mut Reducer) -> Result<()> + Send + 'static,
    ) -> Result<u64> {
        self.check_not_nested()?;
        Ok(self.give(Box::new(work), true))
    }

    /// The first error since the ticket before, which is given once. None if the time runs out.
    pub fn wait(&self, ticket: u64, timeout: Duration) -> Option<Result<()>> {
        self.shared.catch_up(ticket, timeout).then(|| {
            let mut queue = lock(&self.shared.queue);
            let ended = || Error::Usage("gradhook's worker has ended; restart the job".into());
            let error = queue.outcomes.remove(&ticket).or((queue.done == u64::MAX).then(ended));
            error.map_or(Ok(()), Err)
        })
    }

    fn stats_if_nested(&self) -> Option<Stats> {
        let holder = lock(&self.holder);
        holder.as_ref().filter(|(id, _)| *id == thread::current().id()).map(|held| held.1.clone())
    }

    fn check_not_nested(&self) -> Result<()> {
        self.stats_if_nested().map_or(Ok(()), |_| {
            Err(Error::Usage(
                "this call has interrupted another one of gradhook's, as from a signal handler; have the handler set a flag, and make the call between steps".into(),
            ))
        })
    }

    fn give(&self, order: Order, has_outcome: bool) -> u64 {
        self.shared.change(|queue| {
            queue.orders.push_back((order, has_outcome));
            queue.given += 1;
            queue.given
        })
    }

    fn work(&self) {
        let (_ending, shared) = (Ending(self), self.shared.clone());
        let gate =
            move || match shared.wait_until(|queue| queue.waiting > 0 || queue.is_closed).is_closed
            {
                true => Err(Error::Transport("this process is ending".into())),
                false => Ok(()),
            };
        let gate = self.is_gated.then(|| Arc::new(gate) as Gate);
        loop {
            let mut queue =
                self.shared.wait_until(|queue| queue.is_closed || !queue.orders.is_empty());
            let Some((order, has_outcome)) = queue.orders.pop_front().filter(|_| !queue.is_closed)
            else {
                return;
            };
            drop(queue);
            let mut reducer = lock(&self.reducer);
            // A caller that has locked the reducer launches its collectives itself.
            reducer.dispatcher.group.gate = gate.clone();
            let outcome = order(&mut reducer);
            reducer.dispatcher.group.gate = None;
            drop(reducer);
            self.shared.change(|queue| {
                queue.done += 1;
                queue.error = queue.error.take().or(outcome.err());
                if let Some(error) = queue.error.take_if(|_| has_outcome) {
                    queue.outcomes.insert(queue.done, error);
                }
            });
        }
    }
}

/// Leaves nobody waiting for the worker, even after a panic.
struct Ending<'a>(&'a Pipeline);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        lock(&self.0.reducer).dispatcher.group.lanes.stop_threads();
        self.0.shared.change(|queue| queue.done = u64::MAX);
    }
}
