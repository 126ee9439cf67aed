//! The comparison's tables, for the terminal and for the page.

use super::Figures;
use crate::compare::{Cells, Comparison};
use crate::text::{self, figure};

pub const CAVEAT: &str = "Error does not predict loss: a hook with a larger error can train better. Train with a hook before you choose it.";

impl Comparison<Figures> {
    /// For the terminal.
    pub fn render(&self) -> String {
        let table = self.render_table(self.table("Result", result));
        let failures = self.failures().map(|failure| format!("error: {failure}\n"));
        let notes = self.notes().map(|note| format!("note: {note}\n"));
        let remarks: String = failures.chain(notes).collect();
        let ending: String = self.recommendation.iter().map(|text| format!("\n\n{text}")).collect();
        format!("Hooks compared on {}\n\n{table}\n{remarks}{CAVEAT}{ending}", self.subject)
    }
}

pub fn stages(figures: &Figures) -> Cells {
    let cell = |&(stage, seconds): &(&str, f64)| (stage.into(), milliseconds(seconds));
    figures.stages.iter().map(cell).collect()
}

pub fn result(figures: &Figures) -> Cells {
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
