//! Gets one rank ready, and describes it for the others to compare.

use std::collections::{BTreeMap, HashSet};

use wildmatch::WildMatch;

use super::Settings;
use crate::agreement::Manifest;
use crate::sandbox::{Guest, HookFile, Job};
use crate::transport::Transport;
use crate::{Config, Error, Level, OnFailure, Parameter, Result, text};

pub fn start_guest(
    config: &Config,
    parameters: &[Parameter],
    transport: &dyn Transport,
    settings: &Settings,
) -> Result<(Guest, Manifest)> {
    let mut names = HashSet::new();
    for parameter in parameters {
        parameter.check()?;
        if !names.insert(parameter.name()) {
            let name = text::printable(parameter.name());
            return Err(Error::Usage(format!(
                "two parameters are called `{name}`; state is kept by name, so rename one"
            )));
        }
    }

    let file = HookFile::load(config)?;
    let job = Job {
        rank: transport.rank(),
        world_size: transport.world_size(),
        seed: settings.seed,
        parameters: parameters.into(),
        visible: visible(config, parameters, settings),
        logger: settings.logger.clone(),
        ..Job::idle()
    };
    let guest = Guest::start(&file, config, job)?;
    if config.on_failure == OnFailure::Dense && guest.claims.applies_momentum {
        return Err(Error::Config(format!(
            "{}the hook {} applies momentum, which falling back to plain averaging would silently drop; use on_failure = \"raise\"",
            config.cite("hook.on_failure"),
            guest.description.name
        )));
    }
    let manifest = Manifest::new(parameters, &file.sha256, shared_settings(config, &guest));
    Ok((guest, manifest))
}

fn visible(config: &Config, parameters: &[Parameter], settings: &Settings) -> Vec<usize> {
    let mut visible: Vec<usize> = (0..parameters.len()).collect();
    for pattern in &config.exclude {
        let matcher = WildMatch::new(pattern);
        visible.retain(|&index| !matcher.matches(parameters[index].name()));
        if let Some(first) =
            parameters.first().filter(|_| !parameters.iter().any(|p| matcher.matches(p.name())))
        {
            let message = format!(
                "the exclude pattern `{pattern}` matches no parameter; it must match whole names, such as `{}`",
                first.name()
            );
            (settings.logger)(Level::Warning, &text::printable(&message));
        }
    }
    visible
}

/// What must be the same on all ranks. An option that is set to its default equals one left out.
fn shared_settings(config: &Config, guest: &Guest) -> BTreeMap<String, String> {
    let job = guest.job();
    let options = guest.description.options.iter().filter_map(|spec| {
        let value = guest.options.get(&spec.name).or(spec.default.as_ref())?;
        Some((format!("the option `{}`", spec.name), value.to_string()))
    });
    let excluded = job
        .parameters
        .iter()
        .enumerate()
        .filter(|(index, _)| job.visible.binary_search(index).is_err());
    let others = [
        (
            "the excluded parameters",
            text::list(excluded.map(|(_, parameter)| format!("`{}`", parameter.name()))),
        ),
        ("on_failure", config.on_failure.to_string()),
        ("the seed", job.seed.to_string()),
        ("gradhook's version", env!("CARGO_PKG_VERSION").into()),
    ];
    options.chain(others.map(|(key, value)| (key.into(), value))).collect()
}
