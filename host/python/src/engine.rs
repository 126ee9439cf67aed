//! One rank's reducer, for Python's threads.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use gradhook::frontend::{self, Pipeline, Prelude, Setup};
use gradhook::{Claims, Error, Level, LocalTransport, Result, Settings, Transport};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::arguments::{self, ParameterSpec, StateSpec, or_error};
use crate::cuda::Gpu;
use crate::errors;
use crate::link::{Interruption, TorchTransport};
use crate::policy::Policy;

/// How soon a wait notices Ctrl-C.
const POLL: Duration = Duration::from_millis(100);

type SavedTensors<'py> = BTreeMap<String, (String, Vec<usize>, Bound<'py, PyByteArray>)>;

#[pyclass(frozen, module = "gradhook._native")]
pub struct Engine {
    reducer: Pipeline,
    /// The size at which the caller's usual buckets end, on all ranks.
    bucket_bytes: usize,
    outbox: Outbox,
}

/// What the host has for Python. It waits here until no lock is held, so that a log handler may
/// call back in.
struct Outbox {
    messages: Mutex<Receiver<(Level, String)>>,
    interruption: Interruption,
}

impl Outbox {
    /// Runs `work` without the GIL: a thread that holds the reducer's lock may need the GIL.
    fn call<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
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

#[pymethods]
impl Engine {
    /// The first link is for agreements. With more, buckets are handed over one by one, and each is
    /// a lane's. A rank that is alone has `None` in their place.
    #[new]
    fn new(
        py: Python,
        job: &Bound<PyAny>,
        links: Vec<Option<Bound<PyAny>>>,
        threads: usize,
        seed: u64,
        gpu: Option<Bound<PyAny>>,
        bucket_bytes: usize,
    ) -> PyResult<Self> {
        let (sender, receiver) = mpsc::channel();
        let outbox = Outbox { messages: receiver.into(), interruption: Interruption::default() };
        let settings = Settings::default()
            .threads(threads)
            .seed(seed)
            .logger(move |level, message| drop(sender.send((level, message.into()))));

        let mut transports: Vec<Box<dyn Transport>> = Vec::new();
        for link in links {
            transports.push(match link {
                Some(link) => TorchTransport::direct(&link, outbox.interruption.clone())?,
                None => Box::new(alone().map_err(|error| errors::to_python(py, error))?),
            });
        }
        let gpu = gpu.map(|gpu| Gpu::new(&gpu, outbox.interruption.clone())).transpose()?;
        let job = or_error::<(Policy, Vec<ParameterSpec>)>(job).and_then(|(policy, specs)| {
            let parameters = specs.iter().map(ParameterSpec::to_parameter);
            Ok((policy.0, parameters.collect::<Result<Vec<_>>>()?))
        });
        let (reducer, bucket_bytes) = outbox.call(py, || {
            let mut control = transports.remove(0);
            let (route, must_order) =
                gpu.as_ref().map_or(("gradients on the CPU", false), Gpu::route);
            let own = job.is_ok().then(|| Setup { route: route.into(), must_order, bucket_bytes });
            let setup = frontend::agree_on_setup(&mut *control, own)?;
            let (mut settings, mut is_gated) = (settings, false);
            if let Some((gpu, setup)) = gpu.zip(setup.as_ref()) {
                // Buckets on a GPU are only enqueued, so there is no waiting to overlap.
                transports.truncate(1);
                (settings, is_gated) = (gpu.apply(settings), !transports.is_empty());
                match transports.pop() {
                    Some(data) => transports.push(gpu.connect(data, setup.must_order)?),
                    None => control = gpu.connect(control, setup.must_order)?,
                }
            }
            let job = job.as_ref().map(|(config, parameters)| (config, &parameters[..]));
            let reducer = frontend::join(job.map_err(Error::clone), control, transports, settings)?;
            Ok((Pipeline::new(reducer, is_gated), setup.map_or(0, |setup| setup.bucket_bytes)))
        })?;
        Ok(Self { reducer, bucket_bytes, outbox })
    }

    /// How many threads must call `serve` before anything is submitted or started.
    #[getter]
    fn threads(&self) -> usize {
        self.reducer.threads()
    }

    fn serve(&self, py: Python, thread: usize) {
        py.detach(|| self.reducer.serve(thread));
    }

    fn close(&self) {
        self.reducer.close();
    }

    /// One step on this thread, in buckets that end once they have `bytes`.
    fn reduce(&self, py: Python, whole: &Bound<PyAny>, bytes: usize) -> PyResult<()> {
        // SAFETY: the package holds the tensor until this call returns.
        let whole = unsafe { arguments::bucket(whole) };
        self.outbox.call(py, || frontend::reduce_in_pieces(&mut self.reducer.lock(), whole, bytes))
    }

    /// The same on the worker. Returns a ticket for `wait`.
    fn start(&self, whole: &Bound<PyAny>, bytes: usize) -> u64 {
        // SAFETY: the package holds the tensor until the ticket has been waited for.
        let whole = unsafe { arguments::bucket(whole) };
        self.reducer.start(move |reducer| frontend::reduce_in_pieces(reducer, whole, bytes))
    }

    /// The worker calls `prelude` just before it takes the bucket.
    fn submit(&self, py: Python, bucket: &Bound<PyAny>, prelude: Option<Py<PyAny>>) {
        // SAFETY: the package holds the tensor until the step's end has been waited for.
        let bucket = unsafe { arguments::bucket(bucket) };
        let prelude = prelude.map(|prelude| -> Prelude {
            let call = move |py: Python| {
                prelude.call0(py).map(drop).map_err(|error| Error::Device(error.to_string()))
            };
            Box::new(move || Python::attach(call))
        });
        // SAFETY: as above.
        py.detach(|| unsafe { self.reducer.submit(bucket, self.bucket_bytes, prelude) });
    }

    /// Returns a ticket for `wait`.
    fn end_step(&self, py: Python) -> u64 {
        py.detach(|| self.reducer.end_step())
    }

    fn wait(&self, py: Python, ticket: u64) -> PyResult<()> {
        while self.outbox.call(py, || self.reducer.wait(ticket, POLL).transpose())?.is_none() {
            py.check_signals()?;
        }
        Ok(())
    }

    fn holds_anywhere(&self, py: Python, doing: &str, fact: bool) -> PyResult<bool> {
        self.outbox.call(py, || frontend::holds_anywhere(&mut self.reducer.lock(), doing, fact))
    }

    /// Fails on all ranks if `problem` is an exception on any.
    fn all_succeed(&self, py: Python, doing: &str, problem: &Bound<PyAny>) -> PyResult<()> {
        let own = or_error::<Option<bool>>(problem).map(drop);
        self.outbox.call(py, || frontend::all_succeed(&mut self.reducer.lock(), doing, own))
    }

    fn set_dtype(&self, py: Python, dtype: &str) -> PyResult<()> {
        self.outbox.call(py, || {
            frontend::set_dtype(&mut self.reducer.lock(), arguments::dtype(dtype)?);
            Ok(())
        })
    }

    fn set_epoch(&self, py: Python, epoch: u64) {
        py.detach(|| self.reducer.lock().set_epoch(epoch));
    }

    fn set_value(&self, py: Python, name: &str, value: f64) {
        py.detach(|| self.reducer.lock().set_value(name, value));
    }

    fn applies_momentum(&self, py: Python) -> bool {
        py.detach(|| self.reducer.lock().claims().applies_momentum)
    }

    fn visible(&self, py: Python) -> Vec<usize> {
        py.detach(|| frontend::visible(&self.reducer.lock()))
    }

    /// As JSON, and the metrics apart, since they may be infinite.
    fn stats(&self, py: Python) -> (String, BTreeMap<String, f64>) {
        let stats = py.detach(|| self.reducer.lock().stats());
        (serde_json::to_string(&stats).unwrap_or_default(), stats.metrics)
    }

    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<(String, SavedTensors<'py>)> {
        let snapshot = self.outbox.call(py, || self.reducer.lock().snapshot())?;
        let (header, tensors) = frontend::take_apart(snapshot);
        let tensors = tensors.into_iter().map(|(key, tensor)| {
            (key, (tensor.dtype.to_string(), tensor.shape, PyByteArray::new(py, &tensor.bytes)))
        });
        Ok((header, tensors.collect()))
    }

    fn restore(&self, py: Python, states: &Bound<PyAny>) -> PyResult<()> {
        let specs = or_error::<Vec<StateSpec>>(states);
        self.outbox.call(py, || {
            // SAFETY: the package holds the tensors until this call returns.
            let copy = |spec: StateSpec| unsafe { spec.copy() };
            let snapshots: Result<Vec<_>> =
                specs.and_then(|specs| specs.into_iter().map(copy).collect());
            frontend::restore(&mut self.reducer.lock(), snapshots.as_deref().map_err(Error::clone))
        })
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.outbox.call(py, || self.reducer.lock().save(folder))
    }

    fn load(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.outbox.call(py, || self.reducer.lock().load(folder))
    }

    fn record(&self, py: Python, path: PathBuf, steps: u64) -> PyResult<()> {
        self.outbox.call(py, || self.reducer.lock().record(path, steps))
    }

    /// A hook that applies momentum is refused with `momentum_conflict`, if there is one.
    fn swap(
        &self,
        py: Python,
        policy: &Bound<PyAny>,
        momentum_conflict: Option<String>,
    ) -> PyResult<()> {
        let policy = or_error::<Policy>(policy);
        let accept = |claims: Claims| match momentum_conflict {
            Some(conflict) if claims.applies_momentum => Err(Error::Config(conflict)),
            _ => Ok(()),
        };
        self.outbox.call(py, || {
            let config = policy.as_ref().map(|policy| &policy.0).map_err(Error::clone);
            frontend::swap(&mut self.reducer.lock(), config, accept)
        })
    }
}

fn alone() -> Result<LocalTransport> {
    // A single rank never waits, so any timeout does.
    Ok(LocalTransport::group(1, Duration::from_secs(60))?.remove(0))
}
