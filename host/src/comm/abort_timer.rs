//! Bounds the wait of a rank that has failed in an agreed step.
//!
//! Its peers have either failed too, and send a header as it does, or they wait for it in a collective.
//! Only time tells which, and the job can go on only if the transports stay whole until then.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::Builder;
use std::time::Duration;

use crate::Error;
use crate::transport::SharedTransport;

/// Far more than ranks drift apart within one step, and far less than a collective's timeout.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// If `exchange` takes longer than `patience`, this aborts the transports and returns None.
pub fn with_abort_timer<T>(
    transports: &[SharedTransport],
    cause: &Error,
    patience: Duration,
    exchange: impl FnOnce() -> T,
) -> Option<T> {
    let (running, ended) = mpsc::channel::<()>();
    let watch = move || {
        let is_late = ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout);
        transports.iter().filter(|_| is_late).for_each(|transport| transport.abort(cause));
        is_late
    };
    std::thread::scope(|scope| {
        let timer = Builder::new().name("gradhook-abort".into()).spawn_scoped(scope, watch);
        let outcome = exchange();
        drop(running);
        (!timer.is_ok_and(|timer| timer.join().unwrap_or(true))).then_some(outcome)
    })
}
