//! One rank's reducer, for Python's threads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gradhook::engine::{self, OuterStep, Prelude, Setup, Worker};
use gradhook::{Error, LocalTransport, NcclTransport, Reducer, Rejoined, Result, Transport};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::arguments::{self, PieceSpec, SettingsSpec, StateSpec, or_error};
use crate::cuda::Gpu;
use crate::errors;
use crate::link::TorchTransport;
use crate::outbox::Outbox;
use crate::policy::{self, Policy};

/// How soon a wait notices Ctrl-C.
const POLL: Duration = Duration::from_millis(100);

type SavedTensors<'py> = BTreeMap<String, (String, Vec<usize>, Bound<'py, PyByteArray>)>;

/// Reasons against momentum from a hook, each with the parameters that it is about, or None for all.
type MomentumConflicts = Vec<(Option<Vec<usize>>, String)>;

#[pyclass(frozen, module = "gradhook._native")]
pub struct Engine {
    worker: Worker,
    /// The size at which the caller's usual buckets end, on all ranks.
    bucket_bytes: usize,
    /// That of gradhook's own NCCL communicator, if it has one.
    nccl_timeout: Arc<Mutex<Duration>>,
    gpu: Option<usize>,
    outbox: Outbox,
}

#[pyclass(frozen, module = "gradhook._native")]
pub struct Savepoint(engine::Savepoint);

#[pymethods]
impl Engine {
    /// With lanes, buckets are handed over one by one.
    #[new]
    fn new(
        py: Python,
        job: &Bound<PyAny>,
        link: Option<Bound<PyAny>>,
        settings: SettingsSpec,
        gpu: Option<Bound<PyAny>>,
    ) -> PyResult<Self> {
        let SettingsSpec { lanes, bucket_bytes, .. } = settings;
        let (outbox, settings) = Outbox::new(settings.to_settings());
        let mut world = transport(link, &outbox)?;
        let seconds = gpu.as_ref().map(|gpu| gpu.getattr("timeout_seconds")?.extract());
        let nccl_timeout = Arc::new(Mutex::new(duration(seconds.transpose()?.unwrap_or(0.0))));
        let gpu = gpu.map(|gpu| Gpu::new(&gpu, outbox.interruption.clone())).transpose()?;
        let (job, ordinal) = (arguments::job(job), gpu.as_ref().map(Gpu::ordinal));
        let (worker, bucket_bytes) = outbox.call(py, || {
            let (route, must_order) =
                gpu.as_ref().map_or(("gradients on the CPU", false), Gpu::route);
            let own = job.is_ok().then(|| Setup { route: route.into(), must_order, bucket_bytes });
            let setup = Setup::common(&mut *world, own)?;
            let gpu = gpu.zip(setup.as_ref());
            // With no lane, an error's header could meet a peer's gradients, which Gloo doesn't survive.
            let (settings, lanes, is_gated) = match &gpu {
                // Buckets on a GPU are only enqueued, so there is no waiting to overlap.
                Some((gpu, _)) => (gpu.apply(settings), 1, lanes > 0),
                None => (settings, lanes.max(1), false),
            };
            let mut for_device = |host| match &gpu {
                Some((gpu, setup)) => gpu.connect(host, setup.must_order, nccl_timeout.clone()),
                None => Ok(host),
            };
            let job = job.as_ref().map(|(config, parameters)| (config, &parameters[..]));
            let reducer =
                Reducer::join(job.map_err(Error::clone), world, lanes, &mut for_device, settings)?;
            Ok((Worker::new(reducer, is_gated), setup.map_or(0, |setup| setup.bucket_bytes)))
        })?;
        Ok(Self { worker, bucket_bytes, nccl_timeout, gpu: ordinal, outbox })
    }

    /// Returns this rank, the members, the source and those that are behind.
    fn rejoin(
        &self,
        py: Python,
        applicant: &Bound<PyAny>,
        link: Option<Bound<PyAny>>,
        uses_nccl: bool,
    ) -> PyResult<(usize, Vec<usize>, usize, Vec<usize>)> {
        let (own, world) = (arguments::applicant(applicant), transport(link, &self.outbox)?);
        let Rejoined { rank, members, source, behind, .. } = self.between_steps(py, |reducer| {
            let mut for_device = |host| match self.gpu.filter(|_| uses_nccl) {
                Some(gpu) => {
                    Ok(Box::new(NcclTransport::over(host, gpu, self.nccl_timeout.clone())?) as _)
                }
                None => Ok(host),
            };
            reducer.rejoin_as(own, world, &mut for_device)
        })?;
        Ok((rank, members, source, behind))
    }

    fn leave(&self, py: Python) -> PyResult<()> {
        self.change(py, Reducer::leave)
    }

    fn confirm(&self, py: Python) -> PyResult<()> {
        self.between_steps(py, Reducer::confirm)
    }

    fn commit(&self, py: Python, step: u64) -> PyResult<()> {
        self.change(py, |reducer| reducer.commit(step))
    }

    fn note_caught_up(&self, py: Python) -> PyResult<()> {
        self.change(py, Reducer::note_caught_up)
    }

    fn note_loaded_weights(&self, py: Python, step: u64) -> PyResult<()> {
        self.change(py, |reducer| reducer.note_loaded_weights(step))
    }

    /// How many threads must call `serve` before anything is submitted or started.
    #[getter]
    fn threads(&self) -> usize {
        self.worker.threads()
    }

    fn serve(&self, py: Python, thread: usize) {
        py.detach(|| {
            // If this fails, so does the thread's first work on the GPU, which tells the caller.
            let _ = self.gpu.map(engine::relax_capture_mode);
            self.worker.serve(thread)
        });
    }

    /// Also ends a recording, unless a thread still has the reducer. It may be called again.
    fn close(&self, py: Python) {
        self.worker.close();
        // A log handler that raises must not keep the threads from being joined.
        let _ = self.outbox.call(py, || Ok(self.worker.finish_trace()));
    }

    /// One step on this thread, in buckets that end once they have `bytes`.
    fn reduce(&self, py: Python, whole: &Bound<PyAny>, bytes: usize) -> PyResult<()> {
        // SAFETY: the package holds the tensor until this call returns.
        let whole = unsafe { arguments::bucket(whole) };
        self.between_steps(py, |reducer| reducer.reduce_in_pieces(whole, bytes))
    }

    /// The same, but checks that would wait for the GPU go to the worker. Returns a ticket for
    /// `wait` if there are any.
    fn launch(&self, py: Python, whole: &Bound<PyAny>, bytes: usize) -> PyResult<Option<u64>> {
        // SAFETY: the package holds the tensor until the ticket has been waited for.
        let whole = unsafe { arguments::bucket(whole) };
        self.outbox.call(py, || self.worker.launch(whole, bytes))
    }

    /// The whole step on the worker. Returns a ticket for `wait`.
    fn start(&self, py: Python, whole: &Bound<PyAny>, bytes: usize) -> PyResult<u64> {
        // SAFETY: the package holds the tensor until the ticket has been waited for.
        let whole = unsafe { arguments::bucket(whole) };
        self.worker.start(whole, bytes).map_err(|error| errors::to_python(py, error))
    }

    /// The worker calls `prelude` just before it takes the bucket.
    fn submit(
        &self,
        py: Python,
        bucket: &Bound<PyAny>,
        prelude: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        // SAFETY: the package holds the tensor until the step's end has been waited for.
        let bucket = unsafe { arguments::bucket(bucket) };
        let prelude = prelude.map(|prelude| -> Prelude {
            let call = move |py: Python| {
                prelude.call0(py).map(drop).map_err(|error| Error::Device(error.to_string()))
            };
            Box::new(move || Python::attach(call))
        });
        // SAFETY: as above.
        let outcome =
            py.detach(|| unsafe { self.worker.submit(bucket, self.bucket_bytes, prelude) });
        outcome.map_err(|error| errors::to_python(py, error))
    }

    /// Returns a ticket for `wait`.
    fn end_step(&self, py: Python) -> u64 {
        py.detach(|| self.worker.end_step())
    }

    fn wait(&self, py: Python, ticket: u64) -> PyResult<()> {
        while self.outbox.call(py, || self.worker.wait(ticket, POLL).transpose())?.is_none() {
            py.check_signals()?;
        }
        Ok(())
    }

    fn holds_anywhere(&self, py: Python, doing: &str, fact: bool) -> PyResult<bool> {
        self.between_steps(py, |reducer| Ok(reducer.share(doing, Ok(fact))?.contains(&true)))
    }

    /// Fails on all ranks if `problem` is an exception on any.
    fn all_succeed(&self, py: Python, doing: &str, problem: &Bound<PyAny>) -> PyResult<()> {
        let own = or_error::<Option<bool>>(problem).map(drop);
        self.between_steps(py, |reducer| reducer.all_succeed(doing, own))
    }

    fn continue_step(&self, py: Python, done: Vec<usize>) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.continue_step(&done))
    }

    fn take_change(&self, py: Python, change: usize, pieces: Vec<PieceSpec>) -> PyResult<()> {
        // SAFETY: the package holds the tensors until the device has done the work.
        self.between_steps(py, |reducer| unsafe {
            reducer.take_change(change, &arguments::pieces(pieces)?)
        })
    }

    fn apply_change(
        &self,
        py: Python,
        change: usize,
        pieces: Vec<PieceSpec>,
        step: (f64, f64, f64, f64),
    ) -> PyResult<()> {
        let (lr, momentum, pull, share) = step;
        let step = OuterStep { lr, momentum, pull, share };
        // SAFETY: as above.
        self.between_steps(py, |reducer| unsafe {
            reducer.apply_change(change, &arguments::pieces(pieces)?, step)
        })
    }

    fn set_dtype(&self, py: Python, dtype: &str) -> PyResult<()> {
        self.between_steps(py, |reducer| arguments::dtype(dtype).map(|new| reducer.set_dtype(new)))
    }

    fn set_epoch(&self, py: Python, epoch: u64) -> PyResult<()> {
        self.outbox.call(py, || self.worker.set(move |reducer| reducer.set_epoch(epoch)))
    }

    fn set_value(&self, py: Python, name: String, value: f64) -> PyResult<()> {
        self.outbox.call(py, || self.worker.set(move |reducer| reducer.set_value(&name, value)))
    }

    fn set_nccl_timeout(&self, seconds: f64) {
        *self.nccl_timeout.lock().unwrap_or_else(PoisonError::into_inner) = duration(seconds);
    }

    fn has_state(&self, py: Python) -> PyResult<bool> {
        self.read(py, Reducer::has_state)
    }

    fn has_large_residual(&self, py: Python) -> PyResult<bool> {
        self.read(py, Reducer::has_large_residual)
    }

    /// As JSON.
    fn claims(&self, py: Python) -> PyResult<String> {
        let claims = self.read(py, Reducer::claims)?;
        Ok(serde_json::to_string(&claims).unwrap_or_default())
    }

    fn reads_values(&self, py: Python) -> PyResult<bool> {
        self.read(py, Reducer::reads_values)
    }

    fn applies_momentum(&self, py: Python) -> PyResult<bool> {
        self.read(py, |reducer| reducer.claims().applies_momentum)
    }

    fn momentum_parameters(&self, py: Python) -> PyResult<Vec<usize>> {
        self.read(py, Reducer::momentum_parameters)
    }

    /// As JSON, and the metrics apart, since they may be infinite.
    fn stats(&self, py: Python) -> PyResult<(String, BTreeMap<String, f64>)> {
        let stats = self.outbox.call(py, || self.worker.stats())?;
        Ok((serde_json::to_string(&stats).unwrap_or_default(), stats.metrics))
    }

    /// As JSON.
    fn layers(&self, py: Python) -> PyResult<String> {
        let layers = self.outbox.call(py, || self.worker.layers())?;
        Ok(serde_json::to_string(&layers).unwrap_or_default())
    }

    fn note_wait(&self, py: Python, seconds: f64) {
        // It fails only inside another call, whose own wait then counts.
        let _ = py.detach(|| self.worker.set(move |reducer| reducer.note_wait(seconds)));
    }

    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<(String, SavedTensors<'py>)> {
        let snapshot = self.between_steps(py, |reducer| reducer.snapshot())?;
        let (header, tensors) = snapshot.into_parts();
        let tensors = tensors.into_iter().map(|(key, tensor)| {
            (key, (tensor.dtype.to_string(), tensor.shape, PyByteArray::new(py, &tensor.bytes)))
        });
        Ok((header, tensors.collect()))
    }

    fn restore(&self, py: Python, states: &Bound<PyAny>) -> PyResult<()> {
        let specs = or_error::<Vec<StateSpec>>(states);
        self.between_steps(py, |reducer| {
            // SAFETY: the package holds the tensors until this call returns.
            let copy = |spec: StateSpec| unsafe { spec.copy() };
            let snapshots: Result<Vec<_>> =
                specs.and_then(|specs| specs.into_iter().map(copy).collect());
            reducer.restore_from(snapshots.as_deref().map_err(Error::clone))
        })
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.save(folder))
    }

    fn load(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.load(folder))
    }

    fn record(&self, py: Python, path: PathBuf, steps: u64) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.record(path, steps))
    }

    fn discard_step(&self, py: Python) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.discard_step())
    }

    /// The package has checked the factor.
    fn note_clipping(&self, py: Python, factor: f64) -> PyResult<()> {
        self.outbox.call(py, || self.worker.set(move |reducer| _ = reducer.note_clipping(factor)))
    }

    fn savepoint(&self, py: Python) -> PyResult<Savepoint> {
        self.between_steps(py, Reducer::savepoint).map(Savepoint)
    }

    fn roll_back(&self, py: Python, to: &Savepoint, only: Option<Vec<usize>>) -> PyResult<()> {
        self.between_steps(py, |reducer| reducer.roll_back(&to.0, only.as_deref()))
    }

    /// Takes a policy, and any steps to spread a residual over.
    fn swap(
        &self,
        py: Python,
        request: &Bound<PyAny>,
        momentum_conflicts: MomentumConflicts,
    ) -> PyResult<()> {
        let request = or_error::<(Policy, Option<u64>)>(request);
        let request =
            request.as_ref().map(|(policy, steps)| (&policy.0, *steps)).map_err(Error::clone);
        self.between_steps(py, |reducer| reducer.swap_if(request, refusing(momentum_conflicts)))
    }

    fn set_options(
        &self,
        py: Python,
        options: &Bound<PyAny>,
        momentum_conflicts: MomentumConflicts,
    ) -> PyResult<()> {
        let options = or_error::<Vec<(String, Bound<PyAny>)>>(options).and_then(policy::values);
        self.between_steps(py, |reducer| {
            let config = options.map(|all| {
                reducer.config_with(all.iter().map(|(name, value)| (&**name, value.clone())))
            });
            let request = config.as_ref().map(|config| (config, None)).map_err(Error::clone);
            reducer.swap_if(request, refusing(momentum_conflicts))
        })
    }
}

impl Engine {
    fn read<T: Send>(&self, py: Python, read: fn(&Reducer) -> T) -> PyResult<T> {
        self.outbox.call(py, || self.worker.with(|reducer| read(reducer)))
    }

    fn change(&self, py: Python, change: impl FnOnce(&mut Reducer) + Send) -> PyResult<()> {
        self.outbox.call(py, || self.worker.with(change))
    }

    fn between_steps<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut Reducer) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.outbox.call(py, || self.worker.between_steps(call))
    }
}

/// Refuses a hook that would apply momentum where there is a conflict.
fn refusing(conflicts: MomentumConflicts) -> impl FnOnce(&[usize]) -> Result<()> {
    |parameters| {
        let parameters = BTreeSet::from_iter(parameters);
        let conflict = conflicts.into_iter().find(|(indices, _)| {
            indices
                .as_ref()
                .is_none_or(|indices| indices.iter().any(|index| parameters.contains(index)))
        });
        conflict.map_or(Ok(()), |(_, reason)| Err(Error::Config(reason)))
    }
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

/// A rank that is alone has no link.
fn transport(link: Option<Bound<PyAny>>, outbox: &Outbox) -> PyResult<Box<dyn Transport>> {
    match link {
        Some(link) => TorchTransport::direct(&link, outbox.interruption.clone()),
        None => Ok(Box::new(LocalTransport::alone())),
    }
}
