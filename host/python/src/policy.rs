//! A config from the arguments of `register`, `Reducer` or `swap`.

use std::path::PathBuf;

use gradhook::{Config, Error, Result, Rule, Value};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::errors;

#[pyclass(frozen, from_py_object, module = "gradhook._native")]
#[derive(Clone)]
pub struct Policy(pub Config);

/// A rule's patterns, hook and options.
type RuleSpec<'py> = (Vec<String>, Option<PathBuf>, Vec<(String, Bound<'py, PyAny>)>);

/// What a caller may set beside the hook and its options. None leaves the config's.
#[derive(FromPyObject)]
struct PolicySpec<'py> {
    on_failure: Option<String>,
    exclude: Vec<String>,
    between: Option<String>,
    rules: Option<Vec<RuleSpec<'py>>>,
    measure_every: Option<u64>,
}

#[pymethods]
impl Policy {
    #[new]
    fn new(
        py: Python,
        hook: PathBuf,
        options: Vec<(String, Bound<PyAny>)>,
        spec: PolicySpec,
        replaces: Option<Self>,
    ) -> PyResult<Self> {
        let PolicySpec { on_failure, exclude, between, rules, measure_every } = spec;
        let build = || {
            let mut config = Config::new(&hook)?;
            if let Some(old) = replaces {
                config = old.0.replaced_by(config);
            }
            config = with_options(config, options)?;
            if let Some(rules) = rules {
                config.rules = rules.into_iter().map(rule).collect::<Result<_>>()?;
            }
            if let Some(steps) = measure_every {
                config = config.measure_every(steps);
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

    fn with_options(&self, py: Python, options: Vec<(String, Bound<PyAny>)>) -> PyResult<Self> {
        with_options(self.0.clone(), options)
            .map(Self)
            .map_err(|error| errors::to_python(py, error))
    }

    #[getter]
    fn has_rules(&self) -> bool {
        !self.0.rules.is_empty()
    }

    #[getter]
    fn between(&self) -> Option<String> {
        self.0.between.map(|between| between.to_string())
    }

    #[getter]
    fn timeout_seconds(&self) -> Option<f64> {
        self.0.configured_timeout()
    }
}

fn with_options(config: Config, options: Vec<(String, Bound<PyAny>)>) -> Result<Config> {
    Ok(values(options)?
        .into_iter()
        .fold(config, |config, (name, value)| config.option(&name, value)))
}

fn rule((patterns, hook, options): RuleSpec) -> Result<Rule> {
    let rule = hook.into_iter().fold(Rule::matching(patterns), Rule::hook);
    Ok(values(options)?.into_iter().fold(rule, |rule, (name, value)| rule.option(&name, value)))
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
