//! What `run` and `compare` put through a hook: the digits, or a recorded trace.

use std::ops::Range;

use serde::Serialize;

use super::arguments::WorkloadArguments;
use super::checkpoints::Checkpoints;
use super::curve::Curve;
use super::digits::{self, Sgd, Tracking, Trained};
use super::gauge::Deviation;
use super::ranks::{Finished, Launch};
use super::replay::{self, Replayed};
use crate::config::RunSection;
use crate::inspection::{Inspection, as_flags};
use crate::trace::Trace;
use crate::{Config, Error, Parameter, Result, text};

pub const MAX_RANKS: u64 = 64;
pub const DEFAULT_RANKS: u64 = 4;
pub const DEFAULT_STEPS: u64 = 600;
const DEFAULT_MOMENTUM: f64 = 0.9;
const DEFAULT_LR: f64 = 0.05;

pub struct Workload {
    /// None for the digits.
    pub trace: Option<Trace>,
    pub ranks: usize,
    pub ranks_per_node: Option<usize>,
    pub steps: Range<u64>,
    pub seed: u64,
    pub device: String,
    bucket_bytes: Option<usize>,
    checkpoints: Checkpoints,
}

#[derive(Serialize)]
#[serde(tag = "workload")]
pub enum Outcome {
    #[serde(rename = "digits")]
    Trained(Trained),
    #[serde(rename = "replay")]
    Replayed(Replayed),
}

/// The device that a flag names, or else a config.
pub fn device(flag: Option<&str>, file: &RunSection) -> Result<String> {
    let device = flag.or(file.device).unwrap_or("cpu");
    if device == "cuda" {
        crate::backend::cuda::gpus()?;
    }
    Ok(device.into())
}

impl Workload {
    /// The flags override the file, and the file overrides a checkpoint.
    pub fn new(
        flags: &WorkloadArguments,
        file: &RunSection,
        checkpoints: Checkpoints,
    ) -> Result<Self> {
        let device = device(flags.device.as_deref(), file)?;
        let path = flags.replay.as_ref().or(file.trace.as_ref());
        let trace = path.map(|path| Trace::open(path)).transpose()?;
        let (mut ranks, steps) = (flags.ranks.or(file.ranks), flags.steps.or(file.steps));
        let (mut seed, mut start) = (flags.seed.or(file.seed), 0);
        if let Some(resumed) = &checkpoints.resumed {
            ranks = ranks.or(Some((resumed.header().world_size as u64).clamp(1, MAX_RANKS)));
            (seed, start) = (resumed.seed(seed)?, resumed.header().step);
        }
        let (ranks, steps) = match &trace {
            Some(trace) => replay::extent(trace, ranks, start, steps)?,
            None => (ranks.unwrap_or(DEFAULT_RANKS), steps.unwrap_or(DEFAULT_STEPS)),
        };
        let (ranks, steps) = (ranks as usize, start..start.saturating_add(steps));
        let (seed, bucket_bytes) = (seed.unwrap_or(0), flags.bucket_bytes);
        let ranks_per_node = flags.ranks_per_node.map(|count| count as usize);
        if let Some(count) = ranks_per_node.filter(|&count| !ranks.is_multiple_of(count)) {
            return Err(Error::Usage(format!(
                "{} can't fill nodes of {count}; give --ranks a multiple of --ranks-per-node",
                text::count(ranks as u64, "rank")
            )));
        }
        Ok(Self { trace, ranks, ranks_per_node, steps, seed, device, bucket_bytes, checkpoints })
    }

    pub fn launch<'a>(&'a self, config: &'a Config) -> Launch<'a> {
        let Self { ranks, ranks_per_node, seed, bucket_bytes, .. } = *self;
        Launch {
            config,
            ranks,
            ranks_per_node,
            mirrored: None,
            steps: self.steps.clone(),
            seed,
            device: &self.device,
            bucket_bytes,
            quiet: false,
            debug: false,
            profiler: None,
        }
    }

    /// A trace's error is always measured.
    pub fn run(
        &self,
        launch: &Launch,
        hook: &Inspection,
        measure: Tracking,
    ) -> Result<Finished<Outcome>> {
        Ok(match &self.trace {
            Some(trace) => replay::replay(launch, trace, &self.checkpoints)?.map(Outcome::Replayed),
            None => {
                let sgd = optimizer(launch.config, hook)?;
                digits::train(launch, sgd, measure, &self.checkpoints)?.map(Outcome::Trained)
            }
        })
    }

    /// "4 ranks, 600 steps".
    pub fn extent(&self) -> String {
        let Range { start, end } = self.steps;
        let from = if start == 0 { String::new() } else { format!(" from step {start}") };
        let (ranks, steps) =
            (text::count(self.ranks as u64, "rank"), text::count(end - start, "step"));
        let nodes = self
            .ranks_per_node
            .map(|_| format!(" in {}", text::count(self.nodes() as u64, "node")));
        format!("{ranks}{}, {steps}{from}", nodes.unwrap_or_default())
    }

    /// Those of one rank in one step.
    pub fn gradient_bytes(&self, outcome: &Outcome) -> usize {
        let bytes = |parameter: &Parameter| parameter.numel() * parameter.dtype().size();
        match outcome {
            Outcome::Trained(trained) => trained.parameters * size_of::<f32>(),
            Outcome::Replayed(_) => {
                self.trace.iter().flat_map(|trace| &trace.parameters).map(bytes).sum()
            }
        }
    }

    /// What the hook takes for the number of ranks.
    pub fn nodes(&self) -> usize {
        self.ranks / self.ranks_per_node.unwrap_or(1)
    }

    /// What could make the figures mislead.
    pub fn notes(&self, hook: &Inspection, outcome: &Outcome) -> Vec<String> {
        let mut notes = Vec::new();
        let changes =
            self.checkpoints.resumed.as_ref().map(|saved| saved.changes(hook, self.ranks));
        if let Some(changes) = changes.filter(|changes| !changes.is_empty()) {
            notes.push(format!("the run resumed with {}", text::list(changes)));
        }
        let start = hook.claims.first_compressed_step;
        if start >= self.steps.end {
            let trial = &hook.description.trial_options;
            let or_trial = if trial.is_empty() {
                String::new()
            } else {
                format!(", or add {}", as_flags(trial))
            };
            notes.push(format!(
                "the run ended before compression starts, at step {start}; run more steps{or_trial}"
            ));
        }
        if let Some(deviation) = outcome.deviation() {
            if hook.claims.applies_momentum {
                notes.push(
                    "the hook's output holds momentum, which counts here as error against the mean"
                        .into(),
                );
            }
            if deviation.non_finite_steps > 0 {
                notes.push(format!(
                    "{} came back non-finite, which the error leaves out",
                    text::count(deviation.non_finite_steps as u64, "step")
                ));
            }
        }
        notes
    }
}

fn optimizer(config: &Config, hook: &Inspection) -> Result<Sgd> {
    for rule in config.of_rules() {
        if Inspection::new(&rule)?.claims.applies_momentum != hook.claims.applies_momentum {
            return Err(Error::Config(format!(
                "{}only some of the config's hooks apply momentum, and the digits have one optimizer for all parameters; use hooks that are alike in that, or replay a trace",
                rule.cite_source()
            )));
        }
    }
    let momentum = match (config.run.momentum, hook.claims.applies_momentum) {
        (Some(momentum), true) if momentum > 0.0 => {
            return Err(Error::Config(format!(
                "{}the hook {} applies momentum itself, so this would apply it twice; remove this key, and set the hook's option",
                config.cite("run.momentum"),
                hook.description.name
            )));
        }
        (_, true) => 0.0,
        (momentum, false) => momentum.unwrap_or(DEFAULT_MOMENTUM),
    };
    Ok(Sgd { lr: config.run.lr.or(hook.claims.learning_rate).unwrap_or(DEFAULT_LR), momentum })
}

impl Outcome {
    pub fn deviation(&self) -> Option<&Deviation> {
        match self {
            Self::Trained(trained) => trained.deviation.as_ref(),
            Self::Replayed(replayed) => Some(&replayed.deviation),
        }
    }

    pub fn take_curve(&mut self) -> Curve {
        let (Self::Trained(Trained { curve, .. }) | Self::Replayed(Replayed { curve, .. })) = self;
        std::mem::take(curve)
    }
}
