//! Runs a scenario through a hook, and records what comes back.

use std::ops::Range;
use std::path::Path;

use super::scenario::Scenario;
use super::usage::Peaks;
use crate::cli::flat::Flat;
use crate::cli::ranks::{Launch, Rank};
use crate::{Parameter, Result};

/// So that a schedule by epoch moves within a scenario.
const STEPS_PER_EPOCH: usize = 4;

/// In place of the host's timings, so that a hook which reads them can repeat a run.
const TIMINGS: [(&str, f64); 5] = [
    ("gradhook/link_rate", 1e9),
    ("gradhook/link_latency", 1e-4),
    ("gradhook/copy_seconds", 1e-4),
    ("gradhook/step_seconds", 0.1),
    ("gradhook/wait_seconds", 1e-3),
];

/// One step on one rank. Each list goes by parameter.
pub struct StepRecord {
    pub step: usize,
    pub inputs: Vec<Vec<u8>>,
    pub outputs: Vec<Vec<u8>>,
    /// After the step. It is empty for a parameter that has none.
    pub residuals: Vec<Vec<f64>>,
}

/// By rank, then by step.
pub type StepRecords = Vec<Vec<StepRecord>>;

#[derive(Clone, Copy)]
pub enum Checkpoint<'a> {
    None,
    /// Saves at the scenario's cut, and goes on.
    Save(&'a Path),
    /// Starts at the scenario's cut.
    Load(&'a Path),
}

pub struct Trial<'a> {
    /// Its number of ranks and its steps are not used.
    pub launch: Launch<'a>,
    pub lr: f64,
    pub peaks: Peaks,
}

impl Trial<'_> {
    /// The error says where in the scenario the hook failed.
    pub fn run(&self, scenario: &Scenario, checkpoint: Checkpoint) -> Result<StepRecords, String> {
        self.on_each_rank(scenario, |rank| self.run_on(rank, scenario, checkpoint))
    }

    /// Keeps only what each rank makes of its steps. Only the last step has its residuals.
    pub fn fold<T: Send>(
        &self,
        scenario: &Scenario,
        start: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, StepRecord) + Sync,
    ) -> Result<Vec<T>, String> {
        self.on_each_rank(scenario, |rank| {
            let (mut total, steps) = (start(), scenario.kinds.len());
            for step in 0..steps {
                add(&mut total, run_step(rank, scenario, step, step + 1 == steps)?);
            }
            Ok(total)
        })
    }

    fn on_each_rank<T: Send>(
        &self,
        scenario: &Scenario,
        work: impl Fn(&mut Rank) -> Result<T> + Sync,
    ) -> Result<Vec<T>, String> {
        let launch = Launch { ranks: scenario.ranks, ..self.launch.clone() };
        let outcome = launch.each(&scenario.parameters, |rank| {
            rank.reducer.set_value("lr", self.lr);
            TIMINGS.iter().for_each(|&(name, value)| rank.reducer.set_value(name, value));
            let records = work(rank);
            self.peaks.add(rank.reducer.usage());
            records
        });
        outcome.map(|(records, _)| records).map_err(|error| format!("{}, {error}", scenario.case()))
    }

    fn run_on(
        &self,
        rank: &mut Rank,
        scenario: &Scenario,
        checkpoint: Checkpoint,
    ) -> Result<Vec<StepRecord>> {
        let steps = |rank: &mut Rank, steps: Range<usize>| -> Result<Vec<StepRecord>> {
            steps.map(|step| run_step(rank, scenario, step, true)).collect()
        };
        let mut records = match checkpoint {
            Checkpoint::Load(folder) => rank.reducer.load(folder).map(|()| Vec::new())?,
            _ => steps(rank, 0..scenario.cut())?,
        };
        if let Checkpoint::Save(folder) = checkpoint {
            rank.reducer.save(folder)?;
        }
        records.extend(steps(rank, scenario.cut()..scenario.kinds.len())?);
        Ok(records)
    }
}

fn run_step(
    Rank { number, reducer, .. }: &mut Rank,
    scenario: &Scenario,
    step: usize,
    with_residuals: bool,
) -> Result<StepRecord> {
    let (kind, inputs) = (scenario.kinds[step], scenario.gradients(step, *number));
    let flat = |parameters| Flat::new(&scenario.parameters, parameters);
    let mut buckets: Vec<Flat> = scenario.layout(step).into_iter().map(flat).collect();
    reducer.set_epoch((step / STEPS_PER_EPOCH) as u64);
    let filled = buckets.iter_mut().map(|flat| flat.fill(|index| &inputs[index]));
    let outcome = reducer.reduce_all(filled.map(|bucket| match kind.loss_scale() {
        Some(scale) => bucket.with_loss_scale(scale),
        None => bucket,
    }));
    outcome.map_err(|error| error.reworded(|cause| format!("with {}, {cause}", kind.words())))?;
    if kind.is_poisoned() {
        // The host may clear state after such a step, and the residual is taken after that.
        reducer.synchronize()?;
    }
    let outputs = Flat::by_parameter(&buckets).into_iter().map(Vec::from).collect();
    drop(buckets);
    let residual = |parameter: &Parameter| match with_residuals {
        true => reducer.state(parameter.name(), "residual").unwrap_or_default(),
        false => Vec::new(),
    };
    Ok(StepRecord {
        step,
        inputs,
        outputs,
        residuals: scenario.parameters.iter().map(residual).collect(),
    })
}
