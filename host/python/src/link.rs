//! The `torch` transport, which hands each collective to a `Link` of the package.

use std::sync::{Arc, Mutex, PoisonError};

use gradhook::engine::Direct;
use gradhook::{DType, Error, Operator, Result, Transport};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// A `KeyboardInterrupt` or the like, on its way out through the host's code.
#[derive(Clone, Default)]
pub struct Interruption(Arc<Mutex<Option<PyErr>>>);

impl Interruption {
    pub fn replace(&self, error: Option<PyErr>) -> Option<PyErr> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), error)
    }

    /// Calls into Python. `kind` makes the host's error from what that raises.
    pub fn call<T>(
        &self,
        object: &Py<PyAny>,
        doing: &str,
        kind: fn(String) -> Error,
        call: impl FnOnce(&Bound<PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        Python::attach(|py| {
            call(object.bind(py)).map_err(|error| {
                if error.is_instance_of::<PyException>(py) {
                    return kind(error.value(py).to_string());
                }
                self.replace(Some(error));
                kind(format!("{doing} was interrupted; restart the job"))
            })
        })
    }
}

pub struct TorchTransport {
    link: Py<PyAny>,
    rank: usize,
    world_size: usize,
    interruption: Interruption,
}

impl TorchTransport {
    /// The link as a transport. Small collectives avoid Gloo's rings, which are slow between sites.
    pub fn direct(link: &Bound<PyAny>, interruption: Interruption) -> PyResult<Box<dyn Transport>> {
        Ok(Box::new(Direct::new(Self {
            rank: link.getattr("rank")?.extract()?,
            world_size: link.getattr("world_size")?.extract()?,
            link: link.clone().unbind(),
            interruption,
        })))
    }

    fn call(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        self.on_link(|link| link.call_method1(method, arguments).map(drop))
    }

    fn on_link<T>(&self, call: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T> {
        self.interruption.call(&self.link, "a collective", Error::Transport, call)
    }
}

fn source(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr() as usize, bytes.len())
}

fn target(bytes: &mut [u8]) -> (usize, usize) {
    (bytes.as_mut_ptr() as usize, bytes.len())
}

impl Transport for TorchTransport {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        self.call("all_reduce", (target(data), dtype.to_string(), operator == Operator::Max))
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.call("all_gather", (source(send), target(receive)))
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.call("all_to_all", (source(send), target(receive)))
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        self.call("broadcast", (target(data), root))
    }

    fn split(&mut self, ranks: &[usize]) -> Result<Box<dyn Transport>> {
        let interruption = self.interruption.clone();
        self.on_link(|link| Self::direct(&link.call_method1("split", (ranks,))?, interruption))
    }

    fn abort(&mut self, _error: &Error) {
        // If this fails, peers still hear when the process ends.
        let _ = self.call("abort", ());
    }
}
