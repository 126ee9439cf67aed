//! The hooks to compare, and the one workload that their configs must agree on.

use std::path::{Path, PathBuf};

use crate::cli::arguments::{CompareArguments, OptionFlags, key_and_value};
use crate::cli::inspect::{Inspection, as_flags};
use crate::cli::workload::Workload;
use crate::config::RunSection;
use crate::{Config, Error, Result, Value, text};

/// What a user would run in place of a compressing hook.
pub const BASELINES: [&str; 2] = ["dense", "bf16"];

pub struct Entrant {
    /// As the user wrote it.
    pub label: String,
    pub config: Config,
    pub hook: Inspection,
    /// The step at which its defaults would have started to compress.
    hastened_from: Option<u64>,
}

/// Loads the hooks, after the baselines that are not among them.
pub fn enter(hooks: &[PathBuf], options: &OptionFlags) -> Result<Vec<Entrant>> {
    let mut paths: Vec<&Path> = BASELINES.map(Path::new).into();
    paths.retain(|baseline| !hooks.iter().any(|hook| hook == baseline));
    for hook in hooks {
        if !paths.contains(&hook.as_path()) {
            paths.push(hook);
        }
    }
    let entrants: Vec<Entrant> =
        paths.into_iter().map(|path| Entrant::new(path, options, Ok)).collect::<Result<_>>()?;

    let known = || entrants.iter().flat_map(|entrant| &entrant.hook.description.options);
    match options.pairs.iter().find(|(name, _)| !known().any(|option| option.name == *name)) {
        Some((name, _)) => Err(Error::Config(format!(
            "none of the hooks has an option `{}`; {}",
            text::printable(name),
            text::suggest(name, known().map(|option| option.name.as_str()))
        ))),
        None => Ok(entrants),
    }
}

impl Entrant {
    /// A config runs as it is written. A bare hook whose defaults put off compression, which
    /// would make it look like `dense`, gets its trial options. `adapt` has its say before that.
    pub fn new(
        given: &Path,
        options: &OptionFlags,
        adapt: impl FnOnce(Config) -> Result<Config>,
    ) -> Result<Self> {
        let (path, own) = split_options(given);
        let mut config = adapt(Config::new(path)?)?;
        let as_given = Inspection::new(&config)?;
        let is_bare = !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
        let start = as_given.claims.first_compressed_step;
        let hastens = is_bare && start > 0 && !as_given.description.trial_options.is_empty();
        if hastens {
            config = as_given.with_trial_options(config);
        }
        let is_known = |name: &str| as_given.description.options.iter().any(|own| own.name == name);
        let pairs = options.pairs.iter().filter(|(name, _)| is_known(name)).cloned().collect();
        let config = own.apply_to(OptionFlags { pairs }.apply_to(config));
        Ok(Self {
            label: text::printable(&given.to_string_lossy()),
            hook: Inspection::new(&config)?,
            config,
            hastened_from: hastens.then_some(start),
        })
    }

    pub fn baseline(&self) -> Option<&'static str> {
        BASELINES.into_iter().find(|name| self.label == *name)
    }

    /// Sets options of its own, which its label then shows as the command line takes them.
    pub fn with_options(mut self, options: &[(String, Value)]) -> Result<Self> {
        for (name, value) in options {
            self.config = self.config.option(name, value.clone());
            let shown = if let Value::Text(text) = value { text } else { &value.to_string() };
            self.label += &text::printable(&format!(":{name}={shown}"));
        }
        if !options.is_empty() {
            self.hook = Inspection::new(&self.config)?;
        }
        Ok(self)
    }

    pub fn trial_options_note(&self) -> Option<String> {
        self.hastened_from.map(|start| {
            format!(
                "it ran with {}, since its defaults wait until step {start} to compress",
                as_flags(&self.hook.settings)
            )
        })
    }

    pub fn notes(&self, workload: &Workload) -> Vec<String> {
        let start = self.hook.claims.first_compressed_step;
        let diluted = (1..workload.steps.end).contains(&start).then(|| {
            format!("its bytes and times include {} before compression", text::count(start, "step"))
        });
        self.trial_options_note().into_iter().chain(diluted).collect()
    }
}

/// Takes `H:KEY=VALUE:KEY=VALUE` apart, unless a file has that very name.
fn split_options(given: &Path) -> (&Path, OptionFlags) {
    let (mut path, mut pairs) = (given, Vec::new());
    while let Some((rest, last)) = path.to_str().and_then(|text| text.rsplit_once(':'))
        && let Ok(pair) = key_and_value(last)
        && !path.exists()
    {
        pairs.insert(0, pair);
        path = Path::new(rest);
    }
    (path, OptionFlags { pairs })
}

/// What the configs' `[run]` tables say of the workload. Each keeps its own `lr` and `momentum`.
pub fn common_run(entrants: &[Entrant], arguments: &CompareArguments) -> Result<RunSection> {
    let flags = &arguments.workload;
    Ok(RunSection {
        trace: agreed(entrants, "workload", "--replay", &flags.replay, |run| run.trace.clone())?,
        ranks: agreed(entrants, "ranks", "--ranks", &flags.ranks, |run| run.ranks)?,
        steps: agreed(entrants, "steps", "--steps", &flags.steps, |run| run.steps)?,
        seed: agreed(entrants, "seed", "--seed", &flags.seed, |run| run.seed)?,
        device: agreed(entrants, "device", "--device", &flags.device, |run| run.device)?,
        ..RunSection::default()
    })
}

fn agreed<T: PartialEq>(
    entrants: &[Entrant],
    key: &str,
    flag: &str,
    given: &Option<impl Sized>,
    read: impl Fn(&RunSection) -> Option<T>,
) -> Result<Option<T>> {
    let mut set =
        entrants.iter().filter_map(|entrant| Some((&entrant.label, read(&entrant.config.run)?)));
    let Some((first, value)) = set.next().filter(|_| given.is_none()) else { return Ok(None) };
    match set.find(|(_, other)| *other != value) {
        Some((second, _)) => Err(Error::Config(format!(
            "{first} and {second} differ in `run.{key}`, and a comparison needs one workload; choose with {flag}"
        ))),
        None => Ok(Some(value)),
    }
}
