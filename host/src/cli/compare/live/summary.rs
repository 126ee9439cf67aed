//! The comparison's tables, for the terminal and for the page.

use super::{Comparison, Figures};
use crate::cli::compare::table::{Cells, Table};
use crate::cli::output::figure;
use crate::text;

pub const CAVEAT: &str = "Error does not predict loss: a hook with a larger error can train better. Train with a hook before you choose it.";

impl Comparison {
    /// For the terminal.
    pub fn render(&self) -> String {
        let table = self.result().render(self.rows.iter().map(|row| &*row.hook));
        let failures = self.failures().map(|failure| format!("error: {failure}\n"));
        let notes = self.notes().into_iter().map(|note| format!("note: {note}\n"));
        let remarks: String = failures.chain(notes).collect();
        format!("Hooks compared on {}\n\n{table}\n{remarks}{CAVEAT}", self.subject())
    }

    pub(crate) fn subject(&self) -> String {
        let ranks = text::count(self.ranks as u64, "rank");
        format!("this job's {ranks}, with {} timed for each", text::count(self.steps, "step"))
    }

    pub(crate) fn result(&self) -> Table {
        self.table("Result", result)
    }

    pub(crate) fn stages(&self) -> Table {
        self.table("Time per step, in ms", |figures| {
            let cell = |&(stage, seconds): &(&str, f64)| (stage.into(), milliseconds(seconds));
            figures.stages.iter().map(cell).collect()
        })
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = String> {
        self.rows.iter().filter_map(|row| Some(format!("{}: {}", row.hook, row.failure.as_ref()?)))
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        let notes = self.rows.iter().flat_map(|row| row.notes.iter().map(move |note| (row, note)));
        notes.map(|(row, note)| format!("{}: {note}", row.hook)).collect()
    }

    fn table(&self, title: &str, cells: fn(&Figures) -> Cells) -> Table {
        Table::new(title, self.rows.iter().map(|row| row.figures.as_ref().map(cells)))
    }
}

fn result(figures: &Figures) -> Cells {
    let times = |ratio: f64| format!("{}x", figure(ratio));
    let [shortest, longest] = figures.step_seconds_range.map(milliseconds);
    let layer =
        |(name, error): &(String, f64)| format!("{} ({})", text::printable(name), figure(*error));
    let cells = [
        ("ms/step", Some(milliseconds(figures.step_seconds))),
        ("range", Some(format!("{shortest} to {longest}"))),
        ("speed-up", figures.speedup.map(times)),
        ("ms waiting", Some(milliseconds(figures.wait_seconds))),
        ("link bytes/step", Some(text::bytes(figures.link_bytes.round()))),
        ("compression", figures.compression.map(times)),
        ("error", figures.error.map(figure)),
        ("worst layer", figures.worst_layer().map(layer)),
    ];
    cells.map(|(heading, value)| (heading.into(), value.unwrap_or("-".into()))).into()
}

fn milliseconds(seconds: f64) -> String {
    figure(1e3 * seconds)
}
