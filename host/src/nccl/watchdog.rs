//! Keeps the timeout while nothing waits. A trainer that reads its loss blocks inside the driver,
//! behind the stuck collective, and only an abort from another thread gets it out.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use super::communicator::Communicator;
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(100);

/// The thread ends when the sender drops.
pub struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start(communicator: Arc<Communicator>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let watch = move || {
            // If this fails, so does `watch`, which tells the caller.
            let _ = communicator.context.relax_capture_mode();
            while receiver.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout)
                && communicator.watch().is_ok()
            {}
        };
        let thread = Builder::new().name("gradhook-nccl".into()).spawn(watch).map_err(|error| {
            Error::OutOfMemory(format!("the thread that watches NCCL can't start: {error}"))
        })?;
        Ok(Self(Some((sender, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            drop(thread.join());
        }
    }
}
