//! `gradhook._native`, which only the Python package calls. It takes memory by address, and
//! trusts the package to keep that memory alive.

mod arguments;
mod between;
mod compare;
mod cuda;
mod engine;
mod errors;
mod link;
mod outbox;
mod peers;
mod policy;
mod simulate;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

/// Runs the `gradhook` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| gradhook::cli::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // An embedded interpreter may have none.
    let python = module.py().import("sys")?.getattr("executable")?.extract::<PathBuf>();
    if let Some(python) = python.ok().filter(|python| python.is_absolute()) {
        gradhook::set_python_interpreter(python);
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<compare::Candidate>()?;
    module.add_class::<compare::Comparison>()?;
    module.add_class::<compare::ErrorMeter>()?;
    module.add_class::<compare::Report>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Savepoint>()?;
    module.add_class::<policy::Policy>()?;
    module.add_function(wrap_pyfunction!(between::nccl_problem, module)?)?;
    module.add_function(wrap_pyfunction!(between::prefers_nodes, module)?)?;
    module.add_function(wrap_pyfunction!(peers::share, module)?)?;
    module.add_function(wrap_pyfunction!(simulate::simulate, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
