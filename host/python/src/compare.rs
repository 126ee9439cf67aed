//! `hook.compare`, but for running the model.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use gradhook::Error;
use gradhook::cli::live::{self, PageFile};
use pyo3::prelude::*;

use crate::errors;
use crate::policy::{self, Policy};

#[pyclass(frozen, module = "gradhook._native")]
pub struct Entrant(live::Entrant);

#[pymethods]
impl Entrant {
    #[classattr]
    const BASELINE: &str = live::BASELINE;

    #[new]
    fn new(
        py: Python,
        hook: PathBuf,
        options: Vec<(String, Bound<PyAny>)>,
        job: Policy,
        between: &str,
        is_chosen: bool,
    ) -> PyResult<Self> {
        let entrant = policy::values(options).and_then(|options| {
            py.detach(|| live::Entrant::new(&hook, &options, &job.0, between.parse()?, is_chosen))
        });
        entrant.map(Self).map_err(|error| errors::to_python(py, error))
    }

    #[getter]
    fn label(&self) -> &str {
        self.0.label()
    }

    #[getter]
    fn policy(&self) -> Policy {
        Policy(self.0.config().clone())
    }
}

#[pyclass(frozen, module = "gradhook._native")]
pub struct Comparison(live::Comparison);

#[pymethods]
impl Comparison {
    /// Takes each entrant with the list of all ranks' measurements, as JSON.
    #[new]
    fn new(
        py: Python,
        trials: Vec<(Bound<Entrant>, String)>,
        parameters: Vec<String>,
        steps: u64,
    ) -> PyResult<Self> {
        let trials: serde_json::Result<Vec<_>> = (trials.iter())
            .map(|(entrant, ranks)| Ok((&entrant.get().0, serde_json::from_str(ranks)?)))
            .collect();
        let trials = trials.map_err(|error| errors::to_python(py, Error::Usage(error.to_string())));
        Ok(Self(live::Comparison::new(&trials?, &parameters, steps)))
    }

    /// As JSON.
    fn rows(&self) -> String {
        self.0.rows_as_json()
    }

    fn render(&self) -> String {
        self.0.render()
    }
}

/// A page's file, which is in place only once it has been written.
#[pyclass(frozen, module = "gradhook._native")]
pub struct Report(Mutex<Option<PageFile>>);

#[pymethods]
impl Report {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        let file = PageFile::new(&path).map_err(|error| errors::to_python(py, error))?;
        Ok(Self(Mutex::new(Some(file))))
    }

    fn write(&self, py: Python, comparison: &Comparison) -> PyResult<()> {
        let written = self.take().map_or(Ok(()), |file| comparison.0.write(file));
        written.map_err(|error| errors::to_python(py, error))
    }

    /// Removes the draft, unless it has been written.
    fn close(&self) {
        self.take();
    }
}

impl Report {
    fn take(&self) -> Option<PageFile> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}
