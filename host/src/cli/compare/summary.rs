//! The comparison as JSON, and as tables for the terminal and for the page.

use serde::Serialize;

use super::Measured;
use crate::cli::workload::{Outcome, Workload};
use crate::compare::{BASELINES, Cells, Comparison, Table};
use crate::text::{self, figure};

pub const CAVEAT: &str = "Estimates assume ring collectives, count --latency-ms for each exchange, and ignore overlap with backward.";

/// What all rows have in common.
#[derive(Serialize)]
pub struct RunSetup {
    /// "digits", or the trace's name.
    pub workload: String,
    ranks: usize,
    steps: u64,
    seed: u64,
    ranks_per_node: Option<usize>,
    /// The number of ranks that the estimates are for, or with `ranks_per_node` of nodes.
    world_size: usize,
    latency_ms: f64,
}

impl RunSetup {
    pub fn new(workload: &Workload, world_size: usize, latency_ms: f64) -> Self {
        let Workload { ranks, ranks_per_node, seed, ref trace, ref steps, .. } = *workload;
        let workload = trace.as_ref().map_or("digits".into(), |trace| trace.name.clone());
        Self { workload, ranks, steps: steps.end, seed, ranks_per_node, world_size, latency_ms }
    }

    fn estimate_title(&self) -> String {
        let unit = self.ranks_per_node.map_or("ranks", |_| "nodes");
        let apart = (self.latency_ms > 0.0).then(|| format!(", {} ms apart", self.latency_ms));
        format!("Estimate for {} {unit}{}", self.world_size, apart.unwrap_or_default())
    }
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    setup: &'a RunSetup,
    hooks: Vec<JsonHook<'a>>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct JsonHook<'a> {
    label: &'a str,
    #[serde(flatten)]
    measured: Option<&'a Measured>,
    /// A run that has finished has this key in its report.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

pub fn as_json<'a>(comparison: &'a Comparison<Measured>, setup: &'a RunSetup) -> impl Serialize {
    let hooks = comparison.rows.iter().map(|row| JsonHook {
        label: &row.label,
        measured: row.figures.as_ref(),
        error: row.failure.as_deref().filter(|_| row.figures.is_none()),
    });
    Json { setup, hooks: hooks.collect(), notes: comparison.notes().collect() }
}

pub fn tables(comparison: &Comparison<Measured>, setup: &RunSetup) -> [Table; 3] {
    [
        comparison.table("Result", result),
        comparison.table("Time per step, in ms", stages),
        comparison.table(&setup.estimate_title(), estimate),
    ]
}

pub fn render(comparison: &Comparison<Measured>, setup: &RunSetup) -> String {
    let tables = tables(comparison, setup).map(|table| comparison.render_table(table));
    format!("{}\n\n{}\n{CAVEAT}", comparison.subject, tables.join("\n"))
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
