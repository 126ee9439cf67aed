//! `gradhook compare`: runs each candidate on the command's own workload.

mod candidates;
mod page;
mod summary;

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::arguments::CompareArguments;
use super::curve::Curve;
use super::digits::Tracking;
use super::output::{print, tell};
use super::ranks::{Launch, cores};
use super::run::RunReport;
use super::workload::Workload;
use crate::compare::cost::{Advantage, Cost, Network};
use crate::compare::{BASELINES, Candidate, Comparison, PageFile, Row};
use crate::{Error, Result, text};
use summary::RunSetup;

const SGD_NOTE: &str = "the digits are trained with SGD, which forgives sparse hooks such as topk far more than AdamW or Muon does; to choose a hook for those, call hook.compare in your own job";
const TIMING_NOTE: &str = "it chooses by timing, and ranks here are threads with no link between them; fix its choice with its options";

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
    let candidates = candidates::load(&arguments.hooks, &arguments.options)?;
    let run = candidates::common_run(&candidates, arguments)?;
    let workload = Workload::new(&arguments.workload, &run, Default::default())?;
    let page = arguments.report.as_deref().map(PageFile::new).transpose()?;
    let world_size = arguments.world_size.map_or(workload.nodes().max(2), |size| size as usize);
    let setup = RunSetup::new(&workload, world_size, arguments.latency_ms);

    let network = Network { world_size, round_trip_seconds: arguments.latency_ms / 1e3 };
    let rows = candidates.iter().map(|candidate| row(candidate, &workload, network));
    let sgd_note = workload.trace.is_none().then(|| SGD_NOTE.into());
    let mut comparison = Comparison {
        subject: format!("{}, {}, seed {}", setup.workload, workload.extent(), workload.seed),
        rows: rows.collect::<Result<_>>()?,
        general_notes: sgd_note.into_iter().chain(shared_cores_note(workload.ranks)).collect(),
        recommendation: None,
    };
    BASELINES.into_iter().for_each(|baseline| find_advantages(&mut comparison, baseline));

    let as_json = summary::as_json(&comparison, &setup);
    print(&as_json, json, |_| summary::render(&comparison, &setup))?;
    comparison.notes().for_each(|note| tell("note", &note));
    comparison.failures().for_each(|failure| tell("error", &failure));
    if let Some(page) = page {
        page.write(&page::render(&comparison, &setup))?;
    }
    Ok(comparison.failures().count() == 0)
}

/// Only the user's mistakes are errors. A hook that fails gets a row that says so.
fn row(candidate: &Candidate, workload: &Workload, network: Network) -> Result<Row<Measured>> {
    let mut row = match Measured::run(candidate, workload, network) {
        Err(error @ (Error::Config(_) | Error::Usage(_))) => return Err(error),
        outcome => Row::new(candidate, outcome.map_err(|error| error.to_string())),
    };
    if let Some(Measured { report, .. }) = &row.figures {
        row.failure = report.error.clone();
        row.notes = [&report.notes[..], &report.warnings].concat();
    }
    Ok(row)
}

impl Measured {
    fn run(candidate: &Candidate, workload: &Workload, network: Network) -> Result<Self> {
        let (Candidate { config, hook, .. }, world_size) = (candidate, network.world_size);
        let run = |mirrored| {
            let launch = Launch { mirrored, quiet: true, ..workload.launch(config) };
            workload.run(&launch, hook, Tracking::ErrorAndLoss)
        };
        let started = Instant::now();
        let mut report = RunReport::new(hook, workload, run(None)?, started.elapsed());
        report.notes.extend(candidate.trial_options_note());
        report.notes.extend(hook.claims.reads_timings.then(|| TIMING_NOTE.into()));
        let start = hook.claims.first_compressed_step;
        if (1..workload.steps.end).contains(&start) {
            let steps = text::count(start, "step");
            report.notes.push(format!("its bytes and times include {steps} before compression"));
        }

        // Only the hook knows how its messages and its work change with the number of ranks.
        let mut alone = run(Some(world_size)).map_err(|error| {
            error.reworded(|cause| format!("in the estimate for {world_size} ranks, {cause}"))
        })?;
        Ok(Self {
            per_step: Cost::per_step(&alone.result.take_curve().warmed_up, &alone.stats, network)
                .shared_by(workload.ranks_per_node.unwrap_or(1)),
            compression: report.stats.link_compression(workload.nodes()),
            beats: BTreeMap::new(),
            curve: report.outcome.take_curve(),
            applies_momentum: hook.claims.applies_momentum,
            report,
        })
    }
}

fn find_advantages(comparison: &mut Comparison<Measured>, baseline: &'static str) {
    let Some(cost) = comparison.baseline(baseline).map(|row| row.per_step) else { return };
    let others = comparison.rows.iter_mut().filter(|row| row.baseline != Some(baseline));
    for measured in others.flat_map(|row| &mut row.figures) {
        measured.beats.insert(baseline, measured.per_step.against(cost));
    }
}

fn shared_cores_note(ranks: usize) -> Option<String> {
    (ranks > cores()).then(|| {
        let cores = text::count(cores() as u64, "core");
        format!("{ranks} ranks shared {cores}, which stretches the times by stage, but not the estimates")
    })
}
