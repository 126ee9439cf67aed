//! Reduces buckets on several threads, so that one's waiting overlaps the next one's work.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::{Bucket, Reducer};
use crate::{Error, Result};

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
        let mut pieces = match bucket {
            Ok(bucket) => bucket.pieces(&self.lock().director.job().parameters),
            Err(error) => return self.reduce_piece(lane, Err(&error), Some(turn)),
        };
        let last = pieces.pop();
        pieces.iter().try_for_each(|piece| self.reduce_piece(lane, Ok(piece), None))?;
        last.map_or(Ok(()), |last| self.reduce_piece(lane, Ok(&last), Some(turn)))
    }

    /// A bucket's last piece is given the turn, to pass it on as early as it can.
    fn reduce_piece(
        &self,
        lane: usize,
        piece: Result<&Bucket, &Error>,
        turn: Option<Turn>,
    ) -> Result<()> {
        let (mut taken, agreed) = self.lock().start(lane, piece)?;
        // A check can fail after the run. All ranks must know of that before any starts the next bucket.
        let _turn = turn.filter(|_| agreed.check.is_some());
        // SAFETY: `piece` still borrows the gradients, and this lane made the plan.
        let outcome = unsafe { agreed.run(&mut taken) };
        self.lock().finish(lane, taken, outcome)
    }
}
