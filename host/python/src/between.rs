//! Where a job compresses if it doesn't say. That decides how its GPU is set up.

use gradhook::{Error, frontend};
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
        frontend::prefers_nodes(job.map_err(Error::clone), obstacle, &mut *world, &settings)
    })
}

#[pyfunction]
pub fn nccl_problem(py: Python) -> Option<String> {
    py.detach(frontend::nccl_problem)
}
