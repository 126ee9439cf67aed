//! Runs a hook on given gradients, with a thread for each rank.

use std::collections::BTreeMap;

use gradhook::{
    Bucket, DType, Device, Error, LocalTransport, Parameter, Reducer, Result, Settings, Transport,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::outbox::Outbox;
use crate::policy::Policy;

/// What one rank has after one step. Tensors are f32, with all parameters one after another.
struct Outcome {
    outputs: Vec<f32>,
    residuals: Vec<f32>,
    sent_bytes: u64,
    metrics: BTreeMap<String, f64>,
}

type Returned<'py> = (Bound<'py, PyBytes>, Bound<'py, PyBytes>, u64, BTreeMap<String, f64>);

/// `gradients` and the result are indexed by rank, and then by step.
#[pyfunction]
pub fn simulate<'py>(
    py: Python<'py>,
    policy: Policy,
    shapes: Vec<(String, Vec<usize>)>,
    gradients: Vec<Vec<PyBackedBytes>>,
    seed: u64,
    gpu: Option<usize>,
) -> PyResult<Vec<Vec<Returned<'py>>>> {
    let device = gpu.map_or(Device::Cpu, Device::Cuda);
    let (outbox, settings) = Outbox::new(Settings::default().seed(seed).device(device));
    let config = policy.0.between(gradhook::Between::Ranks);
    let parameters =
        Vec::from_iter(shapes.iter().map(|(name, shape)| Parameter::new(name, shape, DType::F32)));
    let one_rank = |transport: LocalTransport| {
        let steps = &gradients[transport.rank()];
        let mut reducer = Reducer::new(&config, &parameters, transport, settings.clone())?;
        let outcomes = steps.iter().map(|inputs| step(&mut reducer, &shapes, inputs));
        let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
        reducer.synchronize().map(|()| outcomes)
    };
    let ranks = outbox.call(py, || {
        on_threads(LocalTransport::group(gradients.len(), config.collective_timeout())?, one_rank)
    })?;
    let bytes = |values: &[f32]| {
        PyBytes::new(py, &Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes())))
    };
    let returned = |Outcome { outputs, residuals, sent_bytes, metrics }| {
        (bytes(&outputs), bytes(&residuals), sent_bytes, metrics)
    };
    Ok(ranks.into_iter().map(|steps| steps.into_iter().map(returned).collect()).collect())
}

fn step(reducer: &mut Reducer, shapes: &[(String, Vec<usize>)], inputs: &[u8]) -> Result<Outcome> {
    let mut outputs = Vec::from_iter(inputs.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
    let sent_before = reducer.stats().sent_bytes;
    reducer.reduce(Bucket::new(&Vec::from_iter(0..shapes.len()), &mut outputs))?;
    let mut residuals = Vec::with_capacity(outputs.len());
    for (name, shape) in shapes {
        let residual = reducer.state(name, "residual");
        let residual = residual.unwrap_or_else(|| vec![0.0; shape.iter().product()]);
        residuals.extend(residual.into_iter().map(|value| value as f32));
    }
    let stats = reducer.stats();
    let sent_bytes = stats.sent_bytes - sent_before;
    Ok(Outcome { outputs, residuals, sent_bytes, metrics: stats.metrics })
}

fn on_threads<T: Send>(
    transports: Vec<LocalTransport>,
    work: impl Fn(LocalTransport) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let outcomes: Vec<Result<T>> = std::thread::scope(|scope| {
        let spawn = |transport| std::thread::Builder::new().spawn_scoped(scope, || work(transport));
        let threads = Vec::from_iter(transports.into_iter().map(spawn));
        let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
            let thread = thread.map_err(|error| {
                Error::OutOfMemory(format!("a rank's thread can't start: {error}; use fewer ranks"))
            })?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    });
    // A rank that stops with an error of its own leaves the others with only a broken link.
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.min_by_key(|error| matches!(error, Error::Transport(_))) {
        Some(error) => Err(error.clone()),
        None => outcomes.into_iter().collect(),
    }
}
