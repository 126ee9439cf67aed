//! Converts between the host's errors and the classes in `gradhook._errors`.

use gradhook::Error;
use pyo3::prelude::*;

pub fn to_python(py: Python, error: Error) -> PyErr {
    let class = match error {
        Error::Config(_) => "ConfigError",
        Error::HookFile(_) => "HookFileError",
        Error::Usage(_) => "UsageError",
        Error::Checkpoint(_) => "CheckpointError",
        Error::Mismatch(_) => "MismatchError",
        Error::Hook(_) => "HookError",
        Error::OutOfMemory(_) => "OutOfMemoryError",
        Error::Transport(_) => "TransportError",
        Error::Device(_) => "DeviceError",
        _ => "Error",
    };
    let made = py
        .import("gradhook._errors")
        .and_then(|errors| errors.call_method1(class, (error.to_string(),)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// For the errors that a rank can have before it meets the others.
pub fn from_python(exception: &Bound<PyAny>) -> Error {
    let class = exception.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    let message = exception.to_string();
    match &*class {
        "ConfigError" => Error::Config(message),
        "HookFileError" => Error::HookFile(message),
        "UsageError" => Error::Usage(message),
        "CheckpointError" => Error::Checkpoint(message),
        "OutOfMemoryError" => Error::OutOfMemory(message),
        _ => Error::Usage(format!("{class}: {message}")),
    }
}
