//! A config from the arguments of `register`, `Reducer` or `swap`.

use std::path::PathBuf;

use gradhook::{Config, Error, Result, Value, frontend};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::errors;

#[pyclass(frozen, from_py_object, module = "gradhook._native")]
#[derive(Clone)]
pub struct Policy(pub Config);

#[pymethods]
impl Policy {
    #[new]
    fn new(
        py: Python,
        hook: PathBuf,
        options: Vec<(String, Bound<PyAny>)>,
        on_failure: Option<String>,
        exclude: Vec<String>,
        between: Option<String>,
        replaces: Option<Self>,
    ) -> PyResult<Self> {
        let build = || {
            let mut config = Config::new(&hook)?;
            if let Some(old) = replaces {
                config = frontend::in_place_of(&old.0, config);
            }
            for (name, value) in values(options)? {
                config = config.option(&name, value);
            }
            if let Some(on_failure) = on_failure {
                config = config.on_failure(on_failure.parse()?);
            }
            if let Some(between) = between {
                config = config.between(between.parse()?);
            }
            Ok(exclude.iter().fold(config, |config, pattern| config.exclude(pattern)))
        };
        build().map(Self).map_err(|error| errors::to_python(py, error))
    }

    #[getter]
    fn between(&self) -> Option<String> {
        frontend::configured_between(&self.0).map(|between| between.to_string())
    }

    #[getter]
    fn timeout_seconds(&self) -> Option<f64> {
        frontend::configured_timeout(&self.0).map(|timeout| timeout.as_secs_f64())
    }
}

pub fn values(options: Vec<(String, Bound<PyAny>)>) -> Result<Vec<(String, Value)>> {
    options
        .into_iter()
        .map(|(name, given)| value(&name, &given).map(|value| (name, value)))
        .collect()
}

fn value(name: &str, given: &Bound<PyAny>) -> Result<Value> {
    if let Ok(flag) = given.cast::<PyBool>() {
        return Ok(flag.is_true().into());
    }
    if given.is_instance_of::<PyString>() {
        return Ok(given.to_string().into());
    }
    (given.extract().map(Value::Integer))
        .or_else(|_| given.extract().map(Value::Boolean))
        .or_else(|_| given.extract().map(Value::Numbers))
        .or_else(|_| given.extract().map(Value::Number))
        .map_err(|_| {
            Error::Config(format!(
                "the option {name:?} is {given:?}; give a bool, a number, a string or a list of numbers"
            ))
        })
}
