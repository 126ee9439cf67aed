//! The Python that has the optional packages, `componentize-py` and `huggingface_hub`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

static INTERPRETER: OnceLock<PathBuf> = OnceLock::new();

/// Names that Python. Without this, programs are looked for on the `PATH`.
pub fn set_python_interpreter(path: PathBuf) {
    let _ = INTERPRETER.set(path);
}

pub fn path() -> Option<&'static Path> {
    INTERPRETER.get().map(PathBuf::as_path)
}

/// `python -c`, which imports nothing from the working folder. That may hold a stranger's files.
pub fn running(python: &Path, code: &str) -> Command {
    // Python 3.10 lacks the variable, and 3.13 imports a module before the first line.
    let code = format!("import sys; sys.path = [p for p in sys.path if p]\n{code}");
    let mut command = Command::new(python);
    command.env("PYTHONSAFEPATH", "1").args(["-c", &code]);
    command
}
