//! Where a job compresses if it doesn't say. That decides how its GPU is set up.

use gradhook::{Error, engine};
use pyo3::prelude::*;

use crate::arguments::{self, SettingsSpec};
use crate::link::TorchTransport;
use crate::outbox::Outbox;

/// Called on all ranks. `obstacle` is this rank's reason against nodes.
#[pyfunction]
pub fn prefers_nodes(
    py: Python,
    job: &Bound<PyAny>,
    link: &Bound<PyAny>,
    settings: SettingsSpec,
    obstacle: Option<String>,
) -> PyResult<bool> {
    let (outbox, settings) = Outbox::new(settings.to_settings());
    let mut world = TorchTransport::direct(link, outbox.interruption.clone())?;
    let job = arguments::job(job);
    outbox.call(py, || {
        let job = job.as_ref().map(|(config, parameters)| (config, &parameters[..]));
        engine::prefers_nodes(job.map_err(Error::clone), obstacle, &mut *world, &settings)
    })
}

/// Why the host can't make NCCL communicators of its own, if it can't.
#[pyfunction]
pub fn nccl_problem(py: Python) -> Option<String> {
    py.detach(|| engine::nccl_version().err().map(|error| error.to_string()))
}
