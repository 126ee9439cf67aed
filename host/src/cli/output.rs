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

/// Rows of cells in aligned columns.
pub fn table<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> String {
    let rows: Vec<Row> = rows.into_iter().collect();
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.as_ref().get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let columns = rows.iter().map(|row| row.as_ref().len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(width).collect();
    let line = |row: &Row| {
        let padded = |(cell, &width)| format!("{cell:width$}  ");
        let cells: String = row.as_ref().iter().zip(&widths).map(padded).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// Four significant digits, or all the digits of a whole number.
pub fn short(value: f64) -> String {
    match format!("{value:.3e}").parse::<f64>() {
        _ if value.fract() == 0.0 && value.abs() < 1e15 => value.to_string(),
        Ok(rounded) => format!("{rounded:?}"),
        Err(_) => value.to_string(),
    }
}

/// Three significant digits, with their trailing zeros, so that a column reads evenly.
pub fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match rounded.abs() {
        0.0 => "0".into(),
        size if (1e-3..1e6).contains(&size) => {
            format!("{rounded:.*}", (2.0 - size.log10().floor()).max(0.0) as usize)
        }
        _ => format!("{rounded:.1e}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.5, 0.9996, 12.345, 1234.0, 0.00123, 3.21e-8, f64::NAN].map(figure);
        assert_eq!(shown, ["0", "0.500", "1.00", "12.3", "1230", "0.00123", "3.2e-8", "NaN"]);
    }
}
