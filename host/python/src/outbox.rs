//! What the host has for Python. It waits here until no lock is held, so that a log handler may
//! call back in.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, PoisonError};

use gradhook::{Level, Result, Settings};
use pyo3::prelude::*;

use crate::errors;
use crate::link::Interruption;

pub struct Outbox {
    messages: Mutex<Receiver<(Level, String)>>,
    pub interruption: Interruption,
}

impl Outbox {
    /// Also returns the settings, which now log to it.
    pub fn new(settings: Settings) -> (Self, Settings) {
        let (sender, receiver) = mpsc::channel();
        let log = move |level, message: &str| drop(sender.send((level, message.into())));
        let outbox = Self { messages: receiver.into(), interruption: Interruption::default() };
        (outbox, settings.logger(log))
    }

    /// Runs `work` without the GIL: a thread that holds the reducer's lock may need the GIL.
    pub fn call<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(work);
        let messages: Vec<_> =
            self.messages.lock().unwrap_or_else(PoisonError::into_inner).try_iter().collect();
        for (level, message) in messages {
            let method = match level {
                Level::Debug => "debug",
                Level::Info => "info",
                _ => "warning",
            };
            let logger = py.import("logging")?.call_method1("getLogger", ("gradhook",))?;
            logger.call_method1(method, ("%s", message))?;
        }
        outcome.map_err(|error| {
            self.interruption.replace(None).unwrap_or_else(|| errors::to_python(py, error))
        })
    }
}
