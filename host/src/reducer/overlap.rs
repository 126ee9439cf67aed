//! Reduces buckets on several threads, so that one's waiting overlaps the next one's work.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::{Bucket, Reducer};
use crate::Result;

/// A reducer with a lane for each thread. Buckets go through the hook and agreement one at a
/// time, in the order of their tickets; then each runs on its own lane's transport.
pub struct Overlapped {
    reducer: Mutex<Reducer>,
    next_ticket: Mutex<u64>,
    turn_passed: Condvar,
}

/// Passes the turn on when it drops, so that not even a panic leaves a thread waiting.
struct Turn<'a>(&'a Overlapped);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.next_ticket.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        self.0.turn_passed.notify_all();
    }
}

impl Overlapped {
    /// Wraps a reducer.
    pub fn new(reducer: Reducer) -> Self {
        Self {
            reducer: Mutex::new(reducer),
            next_ticket: Mutex::new(0),
            turn_passed: Condvar::new(),
        }
    }

    /// For everything but overlapping buckets.
    pub fn lock(&self) -> MutexGuard<'_, Reducer> {
        self.reducer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tickets count from 0 with no gaps. All ranks must give a bucket the same lane, and a lane
    /// takes one bucket at a time. An error in the bucket's place goes to all ranks.
    pub fn reduce(&self, ticket: u64, lane: usize, bucket: Result<Bucket>) -> Result<()> {
        let next_ticket = self.next_ticket.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.turn_passed.wait_while(next_ticket, |next| *next < ticket));
        let turn = Turn(self);
        let (mut taken, agreed) = self.lock().start(lane, bucket.as_ref())?;
        // A check can fail after the run. All ranks must know of that before any starts the next bucket.
        let _turn = agreed.check.is_some().then_some(turn);
        // SAFETY: `bucket` still borrows the gradients, and this lane made the plan.
        let outcome = unsafe { agreed.run(&mut taken) };
        self.lock().finish(lane, taken, outcome)
    }
}
