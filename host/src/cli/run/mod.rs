//! `gradhook run`.

mod profile;
mod report;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::arguments::RunArguments;
use super::checkpoints::Checkpoints;
use super::digits::Tracking;
use super::output::{print, tell};
use super::ranks::Launch;
use super::workload::Workload;
use crate::backend::cpu::Profiler;
use crate::config::pin;
use crate::inspection::Inspection;
use crate::{Config, Error, Result, hub};
use profile::Profile;
pub use report::RunReport;

/// Returns whether the run succeeded.
pub fn run(arguments: &RunArguments, json: bool) -> anyhow::Result<bool> {
    let config = configure(arguments)?;
    let hook = Inspection::new(&config)?;
    let checkpoints = Checkpoints::new(arguments.resume.as_deref(), arguments.save.as_deref())?;
    if let (Some(resumed), None, None) = (&checkpoints.resumed, &arguments.config, &arguments.hook)
    {
        resumed.expect(&hook)?;
    }
    let device = arguments.workload.device.as_deref().or(config.run.device);
    if arguments.profile && device == Some("cuda") {
        let problem = "--profile times the CPU's passes; add --device cpu, or profile the GPU's kernels with Nsight Systems";
        return Err(Error::Usage(problem.into()).into());
    }
    let workload = Workload::new(&arguments.workload, &config.run, checkpoints)?;

    let profiler = arguments.profile.then(Arc::<Profiler>::default);
    let launch = Launch { debug: arguments.debug, profiler, ..workload.launch(&config) };
    let started = Instant::now();
    let finished = workload.run(&launch, &hook, Tracking::Nothing)?;
    let mut report = RunReport::new(&hook, &workload, finished, started.elapsed());
    report.profile = launch.profiler.map(|profiler| {
        let steps = workload.steps.end - workload.steps.start;
        Profile::new(&profiler, steps, workload.gradient_bytes(&report.outcome))
    });
    print(&report, json, |report| report.render(&workload))?;
    report.notes.iter().for_each(|note| tell("note", note));
    if let Some(error) = &report.error {
        tell("error", error);
    }
    Ok(report.error.is_none())
}

fn configure(arguments: &RunArguments) -> Result<Config> {
    // A hook's name or file works in the config's place too, unless a file has that name.
    let from_position = |path: &Path| match path.extension() {
        _ if pin::split(path).1.is_some() || hub::name(path).is_some() => Config::new(path),
        Some(end) if ["wasm", "py"].iter().any(|hook| end.eq_ignore_ascii_case(hook)) => {
            Config::new(path)
        }
        None if !path.exists() => Config::new(path),
        _ => Config::from_file(path),
    };
    let base = arguments.config.as_deref().map(from_position).transpose()?;
    let config = match (base, arguments.hook.as_ref().map(Config::new).transpose()?) {
        (Some(base), Some(hook)) => base.with_hook_of(hook),
        (Some(config), None) | (None, Some(config)) => config,
        (None, None) => Config::from_text(include_str!("default.toml"), "the default config")?,
    };
    Ok(arguments.options.apply_to(config))
}
