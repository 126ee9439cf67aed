//! The host's agreement, for ranks that have a link and no reducer.

use gradhook::{Error, engine};
use pyo3::prelude::*;

use crate::errors;
use crate::link::{Interruption, TorchTransport};

/// Every rank's text, or on all ranks the error of those that give an exception in its place.
/// A rank that is alone has no link.
#[pyfunction]
pub fn share(py: Python, link: Option<Bound<PyAny>>, own: &Bound<PyAny>) -> PyResult<Vec<String>> {
    let own = own.extract::<String>().map_err(|_| error_of(own));
    let Some(link) = link else {
        return own.map(|text| vec![text]).map_err(|error| errors::to_python(py, error));
    };
    let interruption = Interruption::default();
    let mut transport = TorchTransport::direct(&link, interruption.clone())?;
    py.detach(|| engine::share(&mut *transport, own)?)
        .map_err(|error| interruption.replace(None).unwrap_or_else(|| errors::to_python(py, error)))
}

/// It may come from a reducer's collective call, so every class is kept.
fn error_of(exception: &Bound<PyAny>) -> Error {
    let class = exception.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    match &*class {
        "MismatchError" => Error::Mismatch(exception.to_string()),
        "HookError" => Error::Hook(exception.to_string()),
        "TransportError" => Error::Transport(exception.to_string()),
        "DeviceError" => Error::Device(exception.to_string()),
        _ => errors::from_python(exception),
    }
}
