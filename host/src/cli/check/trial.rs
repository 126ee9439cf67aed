//! Plays a script through a hook, and records what comes back.

use std::ops::Range;
use std::path::Path;

use super::script::Script;
use super::usage::Peaks;
use crate::cli::flat::Flat;
use crate::cli::ranks::{Launch, Rank};
use crate::{Parameter, Result};

/// So that a schedule by epoch moves within a script.
const STEPS_PER_EPOCH: usize = 4;

/// One step on one rank. Each list goes by parameter.
pub struct Take {
    pub step: usize,
    pub inputs: Vec<Vec<u8>>,
    pub outputs: Vec<Vec<u8>>,
    /// After the step. It is empty for a parameter that has none.
    pub residuals: Vec<Vec<f64>>,
}

/// By rank, then by step.
pub type Takes = Vec<Vec<Take>>;

#[derive(Clone, Copy)]
pub enum Checkpoint<'a> {
    None,
    /// Saves at the script's cut, and goes on.
    Save(&'a Path),
    /// Starts at the script's cut.
    Load(&'a Path),
}

pub struct Trial<'a> {
    /// Its number of ranks and its steps are not used.
    pub launch: Launch<'a>,
    pub lr: f64,
    pub peaks: Peaks,
}

impl Trial<'_> {
    /// The error says where in the script the hook failed.
    pub fn play(&self, script: &Script, checkpoint: Checkpoint) -> Result<Takes, String> {
        let launch = Launch { ranks: script.ranks, ..self.launch.clone() };
        let outcome = launch.each(&script.parameters, |rank| {
            let takes = self.play_on(rank, script, checkpoint);
            self.peaks.add(rank.reducer.usage());
            takes
        });
        outcome.map(|(takes, _)| takes).map_err(|error| format!("{}, {error}", script.case()))
    }

    fn play_on(
        &self,
        rank: &mut Rank,
        script: &Script,
        checkpoint: Checkpoint,
    ) -> Result<Vec<Take>> {
        rank.reducer.set_value("lr", self.lr);
        let steps = |rank: &mut Rank, steps: Range<usize>| -> Result<Vec<Take>> {
            steps.map(|step| take(rank, script, step)).collect()
        };
        let mut takes = match checkpoint {
            Checkpoint::Load(folder) => rank.reducer.load(folder).map(|()| Vec::new())?,
            _ => steps(rank, 0..script.cut())?,
        };
        if let Checkpoint::Save(folder) = checkpoint {
            rank.reducer.save(folder)?;
        }
        takes.extend(steps(rank, script.cut()..script.scenes.len())?);
        Ok(takes)
    }
}

fn take(Rank { number, reducer, .. }: &mut Rank, script: &Script, step: usize) -> Result<Take> {
    let (scene, inputs) = (script.scenes[step], script.gradients(step, *number));
    let flat = |parameters: &&[usize]| Flat::new(&script.parameters, parameters.to_vec());
    let mut buckets: Vec<Flat> = script.layout(step).iter().map(flat).collect();
    reducer.set_epoch((step / STEPS_PER_EPOCH) as u64);
    let filled = buckets.iter_mut().map(|flat| flat.fill(|index| &inputs[index]));
    let outcome = reducer.reduce_all(filled.map(|bucket| match scene.loss_scale() {
        Some(scale) => bucket.with_loss_scale(scale),
        None => bucket,
    }));
    outcome.map_err(|error| error.reworded(|cause| format!("with {}, {cause}", scene.words())))?;
    if scene.is_poisoned() {
        // The host may clear state after such a step, and the residual is taken after that.
        reducer.synchronize()?;
    }
    let outputs = Flat::by_parameter(&buckets).into_iter().map(Vec::from).collect();
    let residual =
        |parameter: &Parameter| reducer.state(parameter.name(), "residual").unwrap_or_default();
    Ok(Take { step, inputs, outputs, residuals: script.parameters.iter().map(residual).collect() })
}
