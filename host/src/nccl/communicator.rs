//! A communicator's life: from joining, through the collectives in flight, to its end or abort.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use super::api::{Api, Code, IN_PROGRESS, NON_BLOCKING, SUCCESS, UniqueId};
use crate::backend::cuda::{Context, Event};
use crate::{Error, Result};

/// How long polling keeps a core before it naps. Most waits are shorter, and a nap overshoots.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);
/// How long closing waits for peers to close too, which they may do much later.
const GOODBYE: Duration = Duration::from_secs(2);
/// How long a caller waits for an abort or a destroy. They free GPU memory, which waits for the
/// whole device, and so for any other communicator that is stuck on the same dead peer.
const ENDING: Duration = Duration::from_secs(5);

/// Any thread can abort it. The lock is held only for calls that return at once on a non-blocking
/// communicator. Abort and destroy always block, so they go through [`Self::end`].
pub struct Communicator {
    pub api: &'static Api,
    pub size: usize,
    pub context: Context,
    /// The caller may change it.
    timeout: Arc<Mutex<Duration>>,
    state: Mutex<CommunicatorState>,
}

struct CommunicatorState {
    /// The `ncclComm_t`, or why it was aborted.
    handle: Result<usize>,
    /// An event after each collective that has not been seen to finish, the oldest first.
    in_flight: VecDeque<Event>,
    /// When the oldest became the oldest.
    since: Instant,
}

impl Communicator {
    pub fn join(
        api: &'static Api,
        context: Context,
        id: UniqueId,
        rank: usize,
        size: usize,
        timeout: Arc<Mutex<Duration>>,
    ) -> Result<Self> {
        let (_entered, mut handle) = (context.enter()?, 0);
        // SAFETY: NCCL checks the numbers, and copies the id and the config.
        let code = unsafe { (api.init_rank)(&mut handle, size as _, id, rank as _, &NON_BLOCKING) };
        api.check(code, "connecting")?;
        let state = CommunicatorState {
            handle: Ok(handle),
            in_flight: VecDeque::new(),
            since: Instant::now(),
        };
        let communicator = Self { api, size, context, timeout, state: Mutex::new(state) };
        communicator.complete("connecting", communicator.timeout())?;
        Ok(communicator)
    }

    /// Makes NCCL calls that put one collective on `stream`, and starts its clock.
    ///
    /// # Safety
    ///
    /// `stream` must be a live `CUstream` of this communicator's GPU.
    pub unsafe fn launch(&self, stream: usize, calls: impl FnOnce(usize) -> Code) -> Result<()> {
        let doing = "starting a collective";
        let launched = self.context.enter().and_then(|_entered| {
            let event = Event::new()?;
            self.api.check(self.call(calls)?, doing)?;
            // Until then the collective is not in the stream, and later work could pass it.
            self.complete(doing, self.timeout())?;
            // SAFETY: the caller vouches for the stream.
            unsafe { event.record_on(stream) }?;
            let mut state = self.lock();
            if state.in_flight.is_empty() {
                state.since = Instant::now();
            }
            state.in_flight.push_back(event);
            Ok(())
        });
        launched.map_err(|error| self.fail(error))
    }

    /// Polls until `is_done`. Only collectives are timed, since other work waits for no peer.
    pub fn wait(&self, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        let waited = poll(|_| {
            // An abort also lets the stream go on, so ask in this order.
            let is_done = is_done()?;
            self.watch().map(|()| is_done)
        });
        waited.map_err(|error| self.fail(error))
    }

    /// Aborts if NCCL has an error, or if the oldest collective has outlasted the timeout.
    pub fn watch(&self) -> Result<()> {
        let doing = "running a collective";
        let healthy = self.context.enter().and_then(|_entered| {
            self.is_idle(doing)?;
            let mut state = self.lock();
            while let Some(oldest) = state.in_flight.front() {
                if !oldest.has_passed()? {
                    return self.within(self.timeout(), state.since.elapsed(), doing);
                }
                state.in_flight.pop_front();
                state.since = Instant::now();
            }
            Ok(())
        });
        healthy.map_err(|error| self.fail(error))
    }

    pub fn check(&self) -> Result<()> {
        self.lock().handle.clone().map(drop)
    }

    /// Aborts, which frees the stream. Returns the first failure, which later calls get too.
    pub fn fail(&self, error: Error) -> Error {
        let mut state = self.lock();
        let handle = match &state.handle {
            Ok(handle) => *handle,
            Err(earlier) => return earlier.clone(),
        };
        state.handle = Err(error.clone());
        drop(state);
        // SAFETY: the handle is live, and no other thread can get it any more.
        unsafe { self.end(self.api.abort, handle) };
        error
    }

    fn close(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        self.wait(&mut || Ok(self.lock().in_flight.is_empty()))?;
        // SAFETY: the handle is live, and nothing is in flight.
        self.api.check(self.call(|handle| unsafe { (self.api.finalize)(handle) })?, "closing")?;
        self.complete("closing", self.timeout().min(GOODBYE))?;
        let handle = self.lock().handle.clone()?;
        // SAFETY: the handle is live, and this is its last use.
        unsafe { self.end(self.api.destroy, handle) };
        Ok(())
    }

    /// Aborts or destroys on a thread of its own, which is left behind if it takes too long.
    ///
    /// # Safety
    ///
    /// The handle must be live, and nothing may use it again.
    unsafe fn end(&self, ending: unsafe extern "C" fn(usize) -> Code, handle: usize) {
        let (context, (sender, receiver)) = (self.context, mpsc::channel::<()>());
        let end = move || {
            let _entered = context.enter();
            // SAFETY: the caller vouches for the handle, and this runs once.
            unsafe { ending(handle) };
        };
        let spawned =
            std::thread::Builder::new().name("gradhook-nccl-end".into()).spawn(move || {
                let _ = context.relax_capture_mode();
                end();
                drop(sender);
            });
        match spawned {
            Ok(_) => drop(receiver.recv_timeout(ENDING.min(self.timeout()))),
            // Blocking here is better than leaving the GPU stuck.
            Err(_) => end(),
        }
    }

    /// Waits for the rest of a call, which NCCL does on a thread of its own.
    fn complete(&self, doing: &str, limit: Duration) -> Result<()> {
        poll(
            |waited| Ok(self.is_idle(doing)? || self.within(limit, waited, doing).map(|()| false)?),
        )
        .map_err(|error| self.fail(error))
    }

    fn is_idle(&self, doing: &str) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the handle is live.
        let code = self.call(|handle| unsafe { (self.api.async_error)(handle, &mut status) })?;
        self.api.check(code, doing)?;
        self.api.check(status, doing)?;
        Ok(status != IN_PROGRESS)
    }

    fn within(&self, limit: Duration, waited: Duration, doing: &str) -> Result<()> {
        if waited < limit {
            return Ok(());
        }
        Err(Error::Transport(format!(
            "NCCL timed out after {limit:?} while {doing}, so a peer is dead or absent; if that is only slowness, raise collective_timeout_seconds under [limits]"
        )))
    }

    /// The handle stays live during `call`.
    fn call(&self, call: impl FnOnce(usize) -> Code) -> Result<Code> {
        let state = self.lock();
        state.handle.clone().map(call)
    }

    fn timeout(&self) -> Duration {
        *self.timeout.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> MutexGuard<'_, CommunicatorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            self.fail(error);
        }
    }
}

/// `is_done` is given how long the wait has been.
fn poll(mut is_done: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_done(started.elapsed())? {
        if started.elapsed() < SPIN { std::thread::yield_now() } else { std::thread::sleep(NAP) }
    }
    Ok(())
}
