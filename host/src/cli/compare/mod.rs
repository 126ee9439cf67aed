//! `gradhook compare`.

mod cost;
mod entrants;
pub mod live;
mod page;
mod summary;
mod table;

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::arguments::CompareArguments;
use super::curve::Curve;
use super::digits::Tracking;
use super::inspect::as_flags;
use super::output::{print, tell};
use super::ranks::{Launch, cores};
use super::run::RunReport;
use super::workload::Workload;
use crate::{Error, Result, text};
use cost::{Advantage, Cost, Links};
use entrants::{BASELINES, Entrant};
use page::PageFile;

#[derive(Serialize)]
struct Comparison {
    /// "digits", or the trace's name.
    workload: String,
    ranks: usize,
    steps: u64,
    seed: u64,
    ranks_per_node: Option<usize>,
    /// The number of ranks that the estimates are for, or with `ranks_per_node` of nodes.
    world_size: usize,
    latency_ms: f64,
    hooks: Vec<Row>,
    notes: Vec<String>,
    #[serde(skip)]
    extent: String,
}

#[derive(Serialize)]
struct Row {
    label: String,
    #[serde(flatten)]
    ending: Ending,
    /// The options as flags.
    #[serde(skip)]
    options: String,
    #[serde(skip)]
    baseline: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Ending {
    Finished(Box<Measured>),
    Failed { error: String },
}

#[derive(Serialize)]
struct Measured {
    #[serde(flatten)]
    report: RunReport,
    /// In bytes on the links of the ranks that ran.
    compression: f64,
    per_step: Cost,
    /// By baseline.
    beats: BTreeMap<&'static str, Advantage>,
    curve: Curve,
    #[serde(skip)]
    applies_momentum: bool,
}

/// Returns whether every hook's run succeeded.
pub fn compare(arguments: &CompareArguments, json: bool) -> anyhow::Result<bool> {
    let entrants = entrants::enter(&arguments.hooks, &arguments.options)?;
    let run = entrants::common_run(&entrants, arguments)?;
    let workload = Workload::new(&arguments.workload, &run, Default::default())?;
    let page = arguments.report.as_deref().map(PageFile::new).transpose()?;
    let world_size = arguments.world_size.map_or(workload.nodes().max(2), |size| size as usize);

    let links = Links { world_size, round_trip_seconds: arguments.latency_ms / 1e3 };
    let rows = entrants.iter().map(|entrant| Row::run(entrant, &workload, links));
    let comparison =
        Comparison::new(rows.collect::<Result<_>>()?, &workload, world_size, arguments.latency_ms);
    print(&comparison, json, Comparison::render)?;
    comparison.notes.iter().for_each(|note| tell("note", note));
    comparison.errors().for_each(|error| tell("error", &error));
    if let Some(page) = page {
        page.write(&page::of_runs(&comparison))?;
    }
    Ok(comparison.errors().count() == 0)
}

impl Row {
    /// Only the user's mistakes are errors. A hook that fails gets a row that says so.
    fn run(entrant: &Entrant, workload: &Workload, links: Links) -> Result<Self> {
        let ending = match Measured::run(entrant, workload, links) {
            Ok(measured) => Ending::Finished(Box::new(measured)),
            Err(error @ (Error::Config(_) | Error::Usage(_))) => return Err(error),
            Err(error) => Ending::Failed { error: error.to_string() },
        };
        let (label, options) = (entrant.label.clone(), as_flags(&entrant.hook.settings));
        Ok(Self { label, ending, options, baseline: entrant.baseline() })
    }

    fn measured(&self) -> Option<&Measured> {
        match &self.ending {
            Ending::Finished(measured) => Some(measured),
            Ending::Failed { .. } => None,
        }
    }
}

impl Measured {
    fn run(entrant: &Entrant, workload: &Workload, links: Links) -> Result<Self> {
        let (Entrant { config, hook, .. }, world_size) = (entrant, links.world_size);
        let run = |mirrored| {
            let launch = Launch { mirrored, quiet: true, ..workload.launch(config) };
            workload.run(&launch, hook, Tracking::ErrorAndLoss)
        };
        let started = Instant::now();
        let mut report = RunReport::new(hook, workload, run(None)?, started.elapsed());
        report.notes.extend(entrant.notes(workload));

        // Only the hook knows how its messages and its work change with the number of ranks.
        let mut alone = run(Some(world_size)).map_err(|error| {
            error.reworded(|cause| format!("in the estimate for {world_size} ranks, {cause}"))
        })?;
        Ok(Self {
            per_step: Cost::per_step(&alone.result.take_curve().warmed_up, &alone.stats, links)
                .shared_by(workload.ranks_per_node.unwrap_or(1)),
            compression: report.stats.link_compression(workload.nodes()),
            beats: BTreeMap::new(),
            curve: report.outcome.take_curve(),
            applies_momentum: hook.claims.applies_momentum,
            report,
        })
    }
}

impl Comparison {
    fn new(mut hooks: Vec<Row>, workload: &Workload, world_size: usize, latency_ms: f64) -> Self {
        for name in BASELINES {
            let row = hooks.iter().find(|row| row.baseline == Some(name));
            let Some(baseline) = row.and_then(Row::measured).map(|row| row.per_step) else {
                continue;
            };
            for row in hooks.iter_mut().filter(|row| row.baseline != Some(name)) {
                if let Ending::Finished(row) = &mut row.ending {
                    row.beats.insert(name, row.per_step.against(baseline));
                }
            }
        }
        Self {
            workload: workload.trace.as_ref().map_or("digits".into(), |trace| trace.name.clone()),
            ranks: workload.ranks,
            ranks_per_node: workload.ranks_per_node,
            steps: workload.steps.end,
            seed: workload.seed,
            world_size,
            latency_ms,
            notes: notes(&hooks, workload),
            hooks,
            extent: workload.extent(),
        }
    }

    fn errors(&self) -> impl Iterator<Item = String> {
        self.hooks.iter().filter_map(|row| {
            let error = match &row.ending {
                Ending::Finished(measured) => measured.report.error.as_ref()?,
                Ending::Failed { error } => error,
            };
            Some(format!("{}: {error}", row.label))
        })
    }
}

fn notes(rows: &[Row], workload: &Workload) -> Vec<String> {
    let mut notes = Vec::new();
    for row in rows {
        let own = row
            .measured()
            .into_iter()
            .flat_map(|Measured { report, .. }| report.notes.iter().chain(&report.warnings));
        notes.extend(own.map(|note| format!("{}: {note}", row.label)));
    }
    if workload.ranks > cores() {
        notes.push(format!(
            "{} ranks shared {}, which stretches the times by stage, but not the estimates",
            workload.ranks,
            text::count(cores() as u64, "core"),
        ));
    }
    notes
}
