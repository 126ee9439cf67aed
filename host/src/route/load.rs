//! Gets one rank ready, and describes it for the others to compare.

use std::collections::{BTreeMap, HashSet};

use super::{Hooks, Route};
use crate::checkpoint::{Identity, RuleIdentity};
use crate::comm::Manifest;
use crate::job::Job;
use crate::job::scope::Scopes;
use crate::sandbox::{Guest, HookFile};
use crate::{Claims, Config, Error, OnFailure, Parameter, Result, text};

/// Starts the config's hooks in a new job, and returns that too.
pub fn load_hooks(config: &Config, job: Job) -> Result<(Hooks, Job, Manifest)> {
    start_all(config, job, |config, _| HookFile::load(config))
}

/// The same for hooks that are compiled already, whose files may be gone.
pub fn reload_hooks(hooks: &Hooks, job: Job) -> Result<(Hooks, Job, Manifest)> {
    start_all(&hooks.config, job, |_, route| Ok(hooks.routes[route].file.clone()))
}

fn start_all(
    config: &Config,
    mut job: Job,
    file: impl Fn(&Config, usize) -> Result<HookFile>,
) -> Result<(Hooks, Job, Manifest)> {
    let start =
        |config: &Config, route, job: &mut Job| start(file(config, route)?, config, route, job);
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

    let routes = assign_routes(config, &job)?;
    job.scopes = Scopes::new(routes, config.rules.len(), &job.share, parameters);
    let (main, mut identity) = start(config, 0, &mut job)?;
    let mut routes = vec![main];
    for (rule, number) in config.of_rules().zip(1..) {
        let (route, hook) = start(&rule, number, &mut job)
            .map_err(|error| error.reworded(|cause| format!("in rule {number}: {cause}")))?;
        let names = job.scopes.all[number].parameters.iter().map(|&index| parameters[index].name());
        let (parameters, is_linear) =
            (names.map(Into::into).collect(), route.guest.claims.is_linear);
        identity.rules.push(RuleIdentity { hook, parameters, is_linear });
        routes.push(route);
    }
    routes[0].is_idle &= routes[1..].iter().any(|route| !route.is_idle);
    let excluded = (0..parameters.len()).filter(|&index| job.scopes.route_of(index).is_none());
    identity.excluded = excluded.map(|index| parameters[index].name().into()).collect();

    let mut names = Vec::new();
    for route in routes.iter().filter(|route| !route.is_idle) {
        names.extend((!names.contains(&route.name())).then_some(route.name()));
    }
    let hooks = Hooks { name: names.join(" or ").into(), routes, identity, config: config.clone() };
    let settings = shared_settings(&hooks, job.seed);
    let manifest =
        Manifest::new(parameters, &hooks.identity.name, &hooks.identity.sha256, settings);
    Ok((hooks, job, manifest))
}

fn start(
    file: HookFile,
    config: &Config,
    route: usize,
    job: &mut Job,
) -> Result<(Route, Identity)> {
    let guest = Guest::start(&file, config, job.context(route, 0))?;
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
    let (identity, is_idle) =
        (identify(&guest, file.sha256.clone()), job.scopes.all[route].parameters.is_empty());
    Ok((Route { guest, file, config: config.clone(), has_fallen_back: false, is_idle }, identity))
}

/// Each parameter's route, or None if the host averages it.
fn assign_routes(config: &Config, job: &Job) -> Result<Vec<Option<usize>>> {
    let matches = |pattern: &str, what: &str| {
        let matcher = Parameter::matcher(pattern);
        let is_match = |&index: &usize| matcher(&job.parameters[index]);
        let found = Vec::from_iter((0..job.parameters.len()).filter(is_match));
        if let Some(first) = job.parameters.first().filter(|_| found.is_empty()) {
            job.warn(&format!(
                "{what} pattern `{pattern}` matches no parameter; it must match whole names, such as `{}`",
                first.name()
            ));
        }
        found
    };

    let mut routes = vec![Some(0); job.parameters.len()];
    for pattern in &config.exclude {
        matches(pattern, "the exclude").into_iter().for_each(|index| routes[index] = None);
    }
    for (rule, number) in config.rules.iter().zip(1..) {
        if rule.patterns.is_empty() {
            return Err(Error::Config(format!(
                "rule {number} has no patterns; give it one such as \"*embed*\""
            )));
        }
        let what = format!("rule {number}'s");
        let found =
            Vec::from_iter(rule.patterns.iter().flat_map(|pattern| matches(pattern, &what)));
        let free = Vec::from_iter(found.iter().copied().filter(|&index| routes[index] == Some(0)));
        if free.is_empty() && !found.is_empty() {
            job.warn(&format!(
                "rule {number} gets no parameter, since all that it matches are excluded or in an earlier rule; move it up, or remove it"
            ));
        }
        free.into_iter().for_each(|index| routes[index] = Some(number));
    }
    if job.topology.is_exact() {
        routes.fill(None);
    }
    Ok(routes)
}

/// An option that is set to its default equals one left out.
fn identify(guest: &Guest, sha256: String) -> Identity {
    let description = &guest.description;
    let options = description.options.iter().filter_map(|spec| {
        let value = guest.options.get(&spec.name).or(spec.default.as_ref())?;
        Some((spec.name.clone(), value.to_string()))
    });
    Identity {
        name: description.name.clone(),
        version: description.version.clone(),
        sha256,
        options: options.collect(),
        excluded: Vec::new(),
        applies_momentum: guest.claims.applies_momentum,
        rules: Vec::new(),
    }
}

/// What must be the same on all ranks.
fn shared_settings(
    Hooks { routes, identity, config, .. }: &Hooks,
    seed: u64,
) -> BTreeMap<String, String> {
    let list = |names: &[String]| text::list(names.iter().map(|name| format!("`{name}`")));
    let of_job = [
        ("the excluded parameters", list(&identity.excluded)),
        ("on_failure", config.on_failure.to_string()),
        ("check_every", config.check_every.to_string()),
        ("measure_every", config.measure_every.to_string()),
        ("hold_bytes", config.hold_bytes.to_string()),
        ("the seed", seed.to_string()),
        ("gradhook's version", env!("CARGO_PKG_VERSION").into()),
    ];
    let mut settings = BTreeMap::from(of_job.map(|(key, value)| (key.to_owned(), value)));
    settings.extend(settings_of_hook(identity, routes[0].guest.claims));
    for (rule, number) in identity.rules.iter().zip(1..) {
        let own = settings_of_hook(&rule.hook, routes[number].guest.claims);
        settings.extend(own.map(|(key, value)| (format!("{key} in rule {number}"), value)));
        let hook = format!("{} (sha256 {})", rule.hook.name, rule.hook.sha256);
        settings.insert(format!("rule {number}'s hook"), hook);
        settings.insert(format!("rule {number}'s parameters"), list(&rule.parameters));
    }
    settings
}

fn settings_of_hook(hook: &Identity, claims: Claims) -> impl Iterator<Item = (String, String)> {
    let options =
        hook.options.iter().map(|(name, value)| (format!("the option `{name}`"), value.clone()));
    let claims = [
        ("the hook's version", hook.version.clone()),
        ("the claim `repeats`", claims.repeats.to_string()),
        ("the step that the hook starts to compress at", claims.first_compressed_step.to_string()),
        ("the claim `reads_timings`", claims.reads_timings.to_string()),
        ("the claim `linear`", claims.is_linear.to_string()),
    ];
    options.chain(claims.map(|(key, value)| (key.into(), value)))
}
