//! `hook.compare`, but for running the model.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use gradhook::Error;
use gradhook::compare::{self, PageFile, live};
use gradhook::deviation::SquaredNorms;
use pyo3::prelude::*;

use crate::errors;
use crate::policy::{self, Policy};

#[pyclass(frozen, module = "gradhook._native")]
pub struct Candidate(compare::Candidate);

#[pymethods]
impl Candidate {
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
        let candidate = policy::values(options).and_then(|options| {
            py.detach(|| {
                compare::Candidate::in_job(&hook, &options, &job.0, between.parse()?, is_chosen)
            })
        });
        candidate.map(Self).map_err(|error| errors::to_python(py, error))
    }

    #[getter]
    fn label(&self) -> &str {
        &self.0.label
    }

    /// The same hook, for a row of another name.
    fn labelled(&self, label: String) -> Self {
        let mut candidate = self.0.clone();
        candidate.label = label;
        Self(candidate)
    }

    #[getter]
    fn policy(&self) -> Policy {
        Policy(self.0.config.clone())
    }
}

/// Each parameter's error, summed over the steps in which its result was finite.
#[pyclass(module = "gradhook._native")]
pub struct ErrorMeter(Vec<Option<SquaredNorms>>);

#[pymethods]
impl ErrorMeter {
    #[new]
    fn new(parameters: usize) -> Self {
        Self(vec![None; parameters])
    }

    /// Takes the addresses of a parameter's result and exact mean, as `len` floats each.
    fn add(&mut self, parameter: usize, result: usize, exact: usize, len: usize) {
        let floats = |address: usize| match len {
            0 => &[],
            // SAFETY: the package holds both as contiguous float32 tensors in main memory.
            _ => unsafe { std::slice::from_raw_parts(address as *const f32, len) },
        };
        let norms = SquaredNorms::between(floats(result), floats(exact));
        if norms.is_finite() {
            *self.0[parameter].get_or_insert_default() += norms;
        }
    }

    /// As JSON.
    fn squares(&self) -> String {
        serde_json::to_string(&self.0).unwrap_or_default()
    }
}

#[pyclass(frozen, module = "gradhook._native")]
pub struct Comparison(compare::Comparison<live::Figures>);

#[pymethods]
impl Comparison {
    /// Takes each candidate with the list of all ranks' measurements, as JSON.
    #[new]
    fn new(
        py: Python,
        trials: Vec<(Bound<Candidate>, String)>,
        parameters: Vec<String>,
        steps: u64,
        recommendation: Option<String>,
    ) -> PyResult<Self> {
        let trials: serde_json::Result<Vec<_>> = (trials.iter())
            .map(|(candidate, ranks)| Ok((&candidate.get().0, serde_json::from_str(ranks)?)))
            .collect();
        let trials = trials.map_err(|error| errors::to_python(py, Error::Usage(error.to_string())));
        let mut comparison = compare::Comparison::in_job(&trials?, &parameters, steps);
        comparison.recommendation = recommendation;
        Ok(Self(comparison))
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
