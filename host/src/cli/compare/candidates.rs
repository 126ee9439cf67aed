//! The hooks that the arguments name, and the one workload that their configs must agree on.

use std::path::{Path, PathBuf};

use crate::cli::arguments::{CompareArguments, OptionFlags};
use crate::compare::{BASELINES, Candidate};
use crate::config::RunSection;
use crate::{Error, Result, text};

/// Loads the hooks, after the baselines that are not among them.
pub fn load(hooks: &[PathBuf], options: &OptionFlags) -> Result<Vec<Candidate>> {
    let mut paths: Vec<&Path> = BASELINES.map(Path::new).into();
    paths.retain(|baseline| !hooks.iter().any(|hook| hook == baseline));
    for hook in hooks {
        if !paths.contains(&hook.as_path()) {
            paths.push(hook);
        }
    }
    let candidates: Vec<Candidate> = paths
        .into_iter()
        .map(|path| Candidate::new(path, &options.pairs, Ok))
        .collect::<Result<_>>()?;

    let known = || candidates.iter().flat_map(|candidate| &candidate.hook.description.options);
    match options.pairs.iter().find(|(name, _)| !known().any(|option| option.name == *name)) {
        Some((name, _)) => Err(Error::Config(format!(
            "none of the hooks has an option `{}`; {}",
            text::printable(name),
            text::suggest(name, known().map(|option| option.name.as_str()))
        ))),
        None => Ok(candidates),
    }
}

/// What the configs' `[run]` tables say of the workload. Each keeps its own `lr` and `momentum`.
pub fn common_run(candidates: &[Candidate], arguments: &CompareArguments) -> Result<RunSection> {
    let flags = &arguments.workload;
    Ok(RunSection {
        trace: agreed(candidates, "workload", "--replay", &flags.replay, |run| run.trace.clone())?,
        ranks: agreed(candidates, "ranks", "--ranks", &flags.ranks, |run| run.ranks)?,
        steps: agreed(candidates, "steps", "--steps", &flags.steps, |run| run.steps)?,
        seed: agreed(candidates, "seed", "--seed", &flags.seed, |run| run.seed)?,
        device: agreed(candidates, "device", "--device", &flags.device, |run| run.device)?,
        ..RunSection::default()
    })
}

fn agreed<T: PartialEq>(
    candidates: &[Candidate],
    key: &str,
    flag: &str,
    given: &Option<impl Sized>,
    read: impl Fn(&RunSection) -> Option<T>,
) -> Result<Option<T>> {
    let mut set = candidates
        .iter()
        .filter_map(|candidate| Some((&candidate.label, read(&candidate.config.run)?)));
    let Some((first, value)) = set.next().filter(|_| given.is_none()) else { return Ok(None) };
    match set.find(|(_, other)| *other != value) {
        Some((second, _)) => Err(Error::Config(format!(
            "{first} and {second} differ in `run.{key}`, and a comparison needs one workload; choose with {flag}"
        ))),
        None => Ok(Some(value)),
    }
}
