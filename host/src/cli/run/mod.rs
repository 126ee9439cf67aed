//! `gradhook run`.

mod report;

use std::path::Path;
use std::time::Instant;

use super::arguments::RunArguments;
use super::digits::{self, Sgd};
use super::inspect::{Inspection, as_flags};
use super::output::{print, tell};
use super::ranks::Launch;
use super::replay;
use crate::trace::Trace;
use crate::{Config, Error, Result};
use report::{Outcome, Report};

const DEFAULT_RANKS: u64 = 4;
const DEFAULT_STEPS: u64 = 600;
const DEFAULT_MOMENTUM: f64 = 0.9;
const DEFAULT_LR: f64 = 0.05;

/// Returns whether the run succeeded.
pub fn run(arguments: RunArguments, json: bool) -> anyhow::Result<bool> {
    let config = configure(&arguments)?;
    let hook = Inspection::new(&config)?;
    if arguments.device.as_deref().or(config.run.device) == Some("cuda") {
        return Err(Error::Usage(
            "this version of gradhook has no CUDA backend; use --device cpu".into(),
        )
        .into());
    }
    let trace = arguments
        .replay
        .as_ref()
        .or(config.run.trace.as_ref())
        .map(|path| Trace::open(path))
        .transpose()?;
    let (ranks, steps) =
        (arguments.ranks.or(config.run.ranks), arguments.steps.or(config.run.steps));
    let (ranks, steps) = match &trace {
        Some(trace) => replay::extent(trace, ranks, steps)?,
        None => (ranks.unwrap_or(DEFAULT_RANKS), steps.unwrap_or(DEFAULT_STEPS)),
    };
    let launch = Launch {
        config: &config,
        ranks: ranks as usize,
        steps,
        seed: arguments.seed.or(config.run.seed).unwrap_or(0),
    };

    let started = Instant::now();
    let finished = match &trace {
        Some(trace) => replay::replay(&launch, trace)?.map(Outcome::Replayed),
        None => digits::train(&launch, optimizer(&config, &hook)?)?.map(Outcome::Trained),
    };
    let notes = notes(&hook, &launch, &finished.result);
    let report = Report::new(hook, &launch, finished, started.elapsed(), notes);
    print(&report, json, Report::render)?;
    report.notes.iter().for_each(|note| tell("note", note));
    if let Some(error) = &report.error {
        tell("error", error);
    }
    Ok(report.error.is_none())
}

fn configure(arguments: &RunArguments) -> Result<Config> {
    // A hook's name or file works in the config's place too, unless a file has that name.
    let from_position = |path: &Path| match path.extension() {
        Some(extension) if extension.eq_ignore_ascii_case("wasm") => Config::new(path),
        None if !path.exists() => Config::new(path),
        _ => Config::from_file(path),
    };
    let base = arguments.config.as_deref().map(from_position).transpose()?;
    let config = match (base, arguments.hook.as_ref().map(Config::new).transpose()?) {
        (Some(base), Some(hook)) => base.with_hook_of(hook),
        (Some(config), None) | (None, Some(config)) => config,
        (None, None) => Config::from_text(include_str!("default.toml"), "the default config")?,
    };
    Ok(arguments
        .options
        .iter()
        .fold(config, |config, (name, value)| config.option(name, value.as_str())))
}

fn optimizer(config: &Config, hook: &Inspection) -> Result<Sgd> {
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

/// What could make the figures mislead.
fn notes(hook: &Inspection, launch: &Launch, outcome: &Outcome) -> Vec<String> {
    let mut notes = Vec::new();
    let start = hook.claims.first_compressed_step;
    if start >= launch.steps {
        let trial = &hook.description.trial_options;
        let or_trial =
            if trial.is_empty() { String::new() } else { format!(", or add {}", as_flags(trial)) };
        notes.push(format!(
            "the run ended before compression starts, at step {start}; run more steps{or_trial}"
        ));
    }
    if let Outcome::Replayed(replayed) = outcome {
        if hook.claims.applies_momentum {
            notes.push(
                "the hook's output holds momentum, which counts here as error against the mean"
                    .into(),
            );
        }
        if replayed.non_finite_steps > 0 {
            notes.push(format!(
                "{} steps came back non-finite, and are left out of the error",
                replayed.non_finite_steps
            ));
        }
    }
    notes
}
