//! Gets one rank ready, and describes it for the others to compare.

use std::collections::{BTreeMap, HashSet};

use wildmatch::WildMatch;

use crate::agreement::Manifest;
use crate::checkpoint::Identity;
use crate::job::Job;
use crate::log::Logger;
use crate::sandbox::{Guest, HookFile};
use crate::{Claims, Config, Error, Level, OnFailure, Parameter, Result, text};

/// A hook that has started.
pub struct Loaded {
    pub guest: Guest,
    pub identity: Identity,
    pub config: Config,
}

impl Loaded {
    /// Whether it can't go on from each rank's own residual, as the hook `earlier` has left it.
    pub fn needs_mean_residual(&self, earlier: &Identity, was_linear: bool) -> bool {
        earlier.name != self.identity.name || (was_linear && !self.guest.claims.is_linear)
    }
}

/// Starts the hook in a new job, and returns that too.
pub fn load_hook(config: &Config, mut job: Job) -> Result<(Loaded, Job, Manifest)> {
    let _mode = crate::float_mode::standard();
    let parameters = &job.parameters.clone()[..];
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
    let included = included(config, parameters, &job.logger);
    let is_visible =
        |&index: &usize| included[index] && job.share[index] && !job.topology.is_exact();
    job.visible = (0..parameters.len()).filter(is_visible).collect();
    let guest = Guest::start(&file, config, &mut job)?;
    if config.on_failure == OnFailure::Dense && guest.claims.applies_momentum {
        return Err(Error::Config(format!(
            "{}the hook {} applies momentum, which falling back to plain averaging would silently drop; use on_failure = \"raise\"",
            config.cite("hook.on_failure"),
            guest.description.name
        )));
    }
    if job.topology.is_exact() && guest.claims.applies_momentum {
        return Err(Error::Config(format!(
            "{}the hook {} applies momentum, which exact averaging on one node would silently drop; use between = \"ranks\"",
            config.cite("hook.between"),
            guest.description.name
        )));
    }
    let identity = identify(&guest, &job, &included, file.sha256);
    let manifest = Manifest::new(
        parameters,
        &identity.sha256,
        shared_settings(config, &identity, guest.claims, job.seed),
    );
    Ok((Loaded { guest, identity, config: config.clone() }, job, manifest))
}

/// For each parameter, whether no pattern excludes it.
fn included(config: &Config, parameters: &[Parameter], log: &Logger) -> Vec<bool> {
    let mut included = vec![true; parameters.len()];
    for pattern in &config.exclude {
        let matcher = WildMatch::new(pattern);
        for (is_included, parameter) in included.iter_mut().zip(parameters) {
            *is_included &= !matcher.matches(parameter.name());
        }
        if let Some(first) =
            parameters.first().filter(|_| !parameters.iter().any(|p| matcher.matches(p.name())))
        {
            let message = format!(
                "the exclude pattern `{pattern}` matches no parameter; it must match whole names, such as `{}`",
                first.name()
            );
            log(Level::Warning, &text::printable(&message));
        }
    }
    included
}

/// An option that is set to its default equals one left out.
fn identify(guest: &Guest, job: &Job, included: &[bool], sha256: String) -> Identity {
    let description = &guest.description;
    let options = description.options.iter().filter_map(|spec| {
        let value = guest.options.get(&spec.name).or(spec.default.as_ref())?;
        Some((spec.name.clone(), value.to_string()))
    });
    let excluded =
        (0..job.parameters.len()).filter(|&index| !included[index] || job.topology.is_exact());
    Identity {
        name: description.name.clone(),
        version: description.version.clone(),
        sha256,
        options: options.collect(),
        excluded: excluded.map(|index| job.parameters[index].name().into()).collect(),
        applies_momentum: guest.claims.applies_momentum,
    }
}

/// What must be the same on all ranks.
fn shared_settings(
    config: &Config,
    hook: &Identity,
    claims: Claims,
    seed: u64,
) -> BTreeMap<String, String> {
    let options =
        hook.options.iter().map(|(name, value)| (format!("the option `{name}`"), value.clone()));
    let others = [
        (
            "the excluded parameters",
            text::list(hook.excluded.iter().map(|name| format!("`{name}`"))),
        ),
        ("on_failure", config.on_failure.to_string()),
        ("check_every", config.check_every.to_string()),
        ("hold_bytes", config.hold_bytes.to_string()),
        ("the claim `repeats`", claims.repeats.to_string()),
        ("the step that the hook starts to compress at", claims.first_compressed_step.to_string()),
        ("the claim `linear`", claims.is_linear.to_string()),
        ("the seed", seed.to_string()),
        ("gradhook's version", env!("CARGO_PKG_VERSION").into()),
    ];
    options.chain(others.map(|(key, value)| (key.into(), value))).collect()
}
