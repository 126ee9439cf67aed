//! The comparison's tables, for the terminal and for the page.

use super::entrants::BASELINES;
use super::{Comparison, Measured};
use crate::cli::output::{figure, table};
use crate::cli::workload::Outcome;
use crate::text;

pub struct Table {
    pub title: String,
    /// After the hook's label.
    pub headings: Vec<String>,
    /// In the order of the hooks.
    pub rows: Vec<Vec<String>>,
}

type Cells = Vec<(String, String)>;

pub const CAVEAT: &str =
    "Estimates assume ring collectives, and ignore latency and overlap with backward.";

impl Comparison {
    pub fn subject(&self) -> String {
        format!("{}, {}, seed {}", self.workload, self.extent, self.seed)
    }

    /// What has a link of its own.
    pub fn unit(&self) -> &str {
        self.ranks_per_node.map_or("ranks", |_| "nodes")
    }

    pub fn tables(&self) -> [Table; 3] {
        [
            self.table("Result".into(), result),
            self.table("Time per step, in ms".into(), stages),
            self.table(format!("Estimate for {} {}", self.world_size, self.unit()), estimate),
        ]
    }

    pub fn render(&self) -> String {
        let section = |Table { title, headings, rows }| {
            let labels = self.hooks.iter().map(|row| format!("  {}", row.label));
            let lines = [(title, headings)].into_iter().chain(labels.zip(rows));
            table(lines.map(|(first, rest)| [vec![first], rest].concat()))
        };
        format!("{}\n\n{}\n{CAVEAT}", self.subject(), self.tables().map(section).join("\n"))
    }

    fn table(&self, title: String, cells: fn(&Measured) -> Cells) -> Table {
        let (mut headings, mut rows) = (Vec::new(), Vec::new());
        for row in &self.hooks {
            let Some(measured) = row.measured() else {
                rows.push(vec!["failed".into()]);
                continue;
            };
            let values;
            (headings, values) = cells(measured).into_iter().unzip();
            rows.push(values);
        }
        Table { title, headings, rows }
    }
}

fn result(Measured { report, .. }: &Measured) -> Cells {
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
    let ratio = (sent > 0.0).then(|| format!("{}x", figure(stats.dense_bytes as f64 / sent)));
    cells.push(("compression", ratio.unwrap_or("-".into())));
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
