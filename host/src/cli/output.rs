//! Writes to the terminal. Unlike `println!`, nothing here panics on a closed pipe.

use std::io::{ErrorKind, Write};

use anyhow::Context;

/// Prints a result: as JSON, or as the text that `render` makes of it.
pub fn print<T: serde::Serialize>(
    result: &T,
    json: bool,
    render: impl FnOnce(&T) -> String,
) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(result)? } else { render(result) };
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("standard output can't be written"),
    }
}

pub fn print_error_as_json(message: &str) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!({ "error": message.trim_end() }));
}

/// Writes a line to standard error.
pub fn tell(label: &str, message: &str) {
    let _ = writeln!(std::io::stderr(), "{label}: {message}");
}
