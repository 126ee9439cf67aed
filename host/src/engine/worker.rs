//! Takes buckets off the thread that runs backward. One worker records them and agrees on them in
//! order, and each lane's thread runs its groups.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::Reducer;
use super::reducer::in_mid_step;
use crate::executor::{Gate, LaneThread};
use crate::job::splitter::GroupSplitter;
use crate::{Bucket, Error, Layer, Parameter, Result, Stats};

/// What the worker does just before it takes a bucket, such as ordering a stream behind its writes.
pub type Prelude = Box<dyn FnOnce() -> Result<()> + Send>;

/// A `Result` holds this rank's reason to fail all ranks. Callers wait for the last two kinds.
enum Command {
    Set(Box<dyn FnOnce(&mut Reducer) + Send>),
    /// The pieces of a step's next bucket.
    Push(Result<Vec<Bucket<'static>>>, Option<Prelude>),
    /// A whole step, in buckets that end once they have so many bytes.
    Reduce(Result<Bucket<'static>>, usize),
    /// With whether the step ends even if some parameter has not come.
    Finish(bool),
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    /// A command's ticket is the number of commands up to it.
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
struct SharedQueue {
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// A reducer whose buckets are handed over one by one, and waited for together.
///
/// The caller provides the threads, and calls [`Self::serve`] on each.
pub struct Worker {
    reducer: Mutex<Reducer>,
    holder: Holder,
    shared: Arc<SharedQueue>,
    lane_threads: Vec<Mutex<Option<LaneThread>>>,
    step: Mutex<Option<OpenStep>>,
    is_gated: bool,
}

/// What the caller's thread needs from a step's first bucket to its end.
struct OpenStep {
    splitter: GroupSplitter,
    model: Arc<[Parameter]>,
    earlier_stats: Option<Stats>,
}

/// The caller that has the reducer, and the statistics from when it took it. A transport may run a
/// signal handler on that thread, which would wait for the reducer for ever.
type Holder = Mutex<Option<(ThreadId, Stats)>>;

/// Clears that, even after a panic.
struct Holding<'a>(&'a Holder);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        *lock(self.0) = None;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedQueue {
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

impl Worker {
    /// If it `is_gated`, collectives are launched only while the caller waits, which it does at the
    /// end of each group. They then have one place among the caller's own on all ranks, as NCCL
    /// needs.
    pub fn new(mut reducer: Reducer, is_gated: bool) -> Self {
        let lanes = reducer.rt.lanes.start_threads();
        let lane_threads = lanes.into_iter().map(Some).map(Mutex::new).collect();
        let (holder, shared, step) = Default::default();
        Self { reducer: Mutex::new(reducer), holder, shared, lane_threads, step, is_gated }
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

    /// Ends a recording as dropping the reducer would, for a rank that will reduce no more. It waits
    /// for no thread or rank: if the reducer is in use, it does nothing and returns false.
    pub fn finish_trace(&self) -> bool {
        let mut reducer = match self.reducer.try_lock() {
            Ok(reducer) => reducer,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        reducer.guards.capture = None;
        true
    }

    /// Lends the reducer, once the worker has caught up. Fails if this thread has it already.
    pub fn with<T>(&self, call: impl FnOnce(&mut Reducer) -> T) -> Result<T> {
        self.check_not_nested()?;
        let given = lock(&self.shared.queue).given;
        self.shared.catch_up(given, Duration::MAX);
        let (mut reducer, _holding) = (lock(&self.reducer), Holding(&self.holder));
        *lock(&self.holder) = Some((thread::current().id(), reducer.stats()));
        Ok(call(&mut reducer))
    }

    /// The same, but in mid-step it fails at once, where the worker may be waiting for a peer.
    pub fn between_steps<T>(&self, call: impl FnOnce(&mut Reducer) -> Result<T>) -> Result<T> {
        self.check_not_nested()?;
        if lock(&self.step).is_some() {
            return Err(in_mid_step());
        }
        self.with(call)?
    }

    /// Inside another call on this thread, they are those from before that call. In a gated step
    /// they are those from before the step, since to wait for the worker would open the gate.
    pub fn stats(&self) -> Result<Stats> {
        let of_step = || lock(&self.step).as_ref().and_then(|step| step.earlier_stats.clone());
        self.stats_if_nested()
            .or_else(of_step)
            .map_or_else(|| self.with(|reducer| reducer.stats()), Ok)
    }

    /// In a gated step it fails, since to wait for the worker would open the gate.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        match self.is_gated {
            true => self.between_steps(|reducer| Ok(reducer.layers())),
            false => self.with(|reducer| reducer.layers()),
        }
    }

    /// Changes a setting for what is handed over from now on, without waiting for the worker.
    pub fn set(&self, change: impl FnOnce(&mut Reducer) + Send + 'static) -> Result<()> {
        let is_behind = |queue: &Queue| queue.done < queue.given;
        if !is_behind(&lock(&self.shared.queue)) {
            return self.with(change);
        }
        self.give(Command::Set(Box::new(change)));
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
        let OpenStep { splitter, model, .. } = match &mut *step {
            Some(begun) => begun,
            none => none.insert(self.with(|reducer| OpenStep {
                splitter: reducer.splitter(),
                model: reducer.rt.job.parameters.clone(),
                earlier_stats: self.is_gated.then(|| reducer.stats()),
            })?),
        };
        let pieces = bucket.and_then(|bucket| {
            bucket.check(model)?;
            let is_unusual = bucket.is_larger_than_any_that_ends_at(model, usual_bytes);
            let mut pieces = if is_unusual { bucket.cut(model, usual_bytes) } else { vec![bucket] };
            splitter.split(&mut pieces, model);
            Ok(pieces)
        });
        drop(step);
        let ends_group = pieces.iter().flatten().any(|piece| piece.ends_group);
        let ticket = self.give(Command::Push(pieces, prelude));
        if self.is_gated && ends_group {
            self.shared.catch_up(ticket, Duration::MAX);
        }
        Ok(())
    }

    /// Ends the step, whether or not every parameter has come. Returns a ticket to wait for.
    pub fn end_step(&self) -> u64 {
        *lock(&self.step) = None;
        self.give(Command::Finish(true))
    }

    /// Has the worker reduce a whole step, as [`Reducer::reduce_in_pieces`] does. Returns a ticket.
    pub fn start(&self, whole: Result<Bucket<'static>>, bytes: usize) -> Result<u64> {
        self.check_not_nested()?;
        Ok(self.give(Command::Reduce(whole, bytes)))
    }

    /// The same on this thread. Only checks that would wait for the GPU go to the worker.
    pub fn launch(&self, whole: Result<Bucket<'static>>, bytes: usize) -> Result<Option<u64>> {
        let has_checks = self.between_steps(|reducer| {
            reducer.check_idle()?;
            Ok(reducer.reduce_or_refuse(reducer.cut(whole, bytes), true)?)
        })?;
        Ok(has_checks.then(|| self.give(Command::Finish(false))))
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

    fn give(&self, command: Command) -> u64 {
        self.shared.change(|queue| {
            queue.commands.push_back(command);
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
                self.shared.wait_until(|queue| queue.is_closed || !queue.commands.is_empty());
            let Some(command) = queue.commands.pop_front().filter(|_| !queue.is_closed) else {
                return;
            };
            drop(queue);
            let mut reducer = lock(&self.reducer);
            // A caller that has locked the reducer launches its collectives itself.
            reducer.rt.lanes.gate = gate.clone();
            let has_outcome = matches!(command, Command::Reduce(..) | Command::Finish(_));
            let outcome = command.run(&mut reducer);
            reducer.rt.lanes.gate = None;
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

impl Command {
    fn run(self, reducer: &mut Reducer) -> Result<()> {
        match self {
            Self::Set(change) => change(reducer),
            Self::Push(pieces, prelude) => {
                let ready =
                    pieces.and_then(|pieces| prelude.map_or(Ok(()), |run| run()).map(|()| pieces));
                // SAFETY: see `Worker::submit`.
                unsafe { reducer.submit(ready) }?
            }
            Self::Reduce(whole, bytes) => reducer.reduce_in_pieces(whole, bytes)?,
            Self::Finish(ends_step) => reducer.deliver(ends_step)?,
        }
        Ok(())
    }
}

/// Leaves nobody waiting for the worker, even after a panic.
struct Ending<'a>(&'a Worker);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        lock(&self.0.reducer).rt.lanes.stop_threads();
        self.0.shared.change(|queue| queue.done = u64::MAX);
    }
}
