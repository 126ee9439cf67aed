//! The comparison's tables, for the terminal and for the page.

use super::entrants::BASELINES;
use super::table::{Cells, Table};
use super::{Comparison, Measured};
use crate::cli::output::figure;
use crate::cli::workload::Outcome;
use crate::text;

pub const CAVEAT: &str = "Estimates assume ring collectives, count --latency-ms for each exchange, and ignore overlap with backward.";

impl Comparison {
    pub fn subject(&self) -> String {
        format!("{}, {}, seed {}", self.workload, self.extent, self.seed)
    }

    fn estimate_title(&self) -> String {
        let unit = self.ranks_per_node.map_or("ranks", |_| "nodes");
        let apart = (self.latency_ms > 0.0).then(|| format!(", {} ms apart", self.latency_ms));
        format!("Estimate for {} {unit}{}", self.world_size, apart.unwrap_or_default())
    }

    pub fn tables(&self) -> [Table; 3] {
        let table = |title: &str, cells: fn(&Measured) -> Cells| {
            Table::new(title, self.hooks.iter().map(|row| row.measured().map(cells)))
        };
        [
            table("Result", result),
            table("Time per step, in ms", stages),
            table(&self.estimate_title(), estimate),
        ]
    }

    pub fn render(&self) -> String {
        let section = |table: Table| table.render(self.hooks.iter().map(|row| &*row.label));
        format!("{}\n\n{}\n{CAVEAT}", self.subject(), self.tables().map(section).join("\n"))
    }
}

fn result(Measured { report, compression, .. }: &Measured) -> Cells {
    let mut cells = Vec::new();
    if let Outcome::Trained(trained) = &report.outcome {
        cells.push(("accuracy", format!("{:.1}%", 100.0 * trained.accuracy)));
        cells.push(("loss", figure(trained.loss)));
    }
    if let Some(deviation) = report.outcome.deviation() {
        cells.push(("error", figure(deviation.relative_error)));
        cells.push(("error of sum", figure(deviation.cumulative_error)));
    }
    let (stats, sent) = (&report.stats, report.stats.sent_bytes as f64);
    cells.push(("sent/step", text::bytes((sent / stats.steps as f64).round())));
    let ratio = compression.is_finite().then(|| format!("{}x", figure(*compression)));
    cells.push(("compression on links", ratio.unwrap_or("-".into())));
    cells.into_iter().map(|(heading, value)| (heading.into(), value)).collect()
}

fn stages(Measured { report, .. }: &Measured) -> Cells {
    let per_step = 1e3 / report.stats.steps as f64;
    let cell = |(stage, seconds): (&str, f64)| (stage.into(), format!("{:.2}", seconds * per_step));
    report.stats.seconds.by_stage().map(cell).into()
}

fn estimate(Measured { per_step, beats, .. }: &Measured) -> Cells {
    let against = |baseline| {
        let advantage = beats.get(baseline).map_or("-".into(), ToString::to_string);
        (format!("beats {baseline}"), advantage)
    };
    let traffic = ("link bytes/step".into(), text::bytes(per_step.link_bytes.round()));
    [traffic].into_iter().chain(BASELINES.map(against)).collect()
}
