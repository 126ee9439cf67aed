//! A hook that takes part in a comparison.

use std::path::Path;

use crate::config::is_config;
use crate::inspection::{Inspection, as_flags};
use crate::{Config, Result, Value, text};

/// What a user would run in place of a compressing hook.
pub const BASELINES: [&str; 2] = ["dense", "bf16"];

/// A hook with the options that it is compared under.
#[derive(Clone)]
pub struct Candidate {
    /// As the user wrote it.
    pub label: String,
    /// What its trial runs.
    pub config: Config,
    pub(crate) hook: Inspection,
    /// The step at which its defaults would have started to compress.
    hastened_from: Option<u64>,
}

impl Candidate {
    /// A config runs as it is written. A bare hook whose defaults put off compression, which
    /// would make it look like `dense`, gets its trial options. `adapt` has its say before that.
    pub(crate) fn new(
        given: &Path,
        options: &[(String, String)],
        adapt: impl FnOnce(Config) -> Result<Config>,
    ) -> Result<Self> {
        let (path, own) = split_options(given);
        let mut config = adapt(Config::new(path)?)?;
        let as_given = Inspection::new(&config)?;
        let is_bare = !is_config(path);
        let start = as_given.claims.first_compressed_step;
        let hastens = is_bare && start > 0 && !as_given.description.trial_options.is_empty();
        if hastens {
            config = as_given.with_trial_options(config);
        }
        let is_known = |name: &str| as_given.description.options.iter().any(|own| own.name == name);
        for (name, value) in options.iter().filter(|(name, _)| is_known(name)).chain(&own) {
            config = config.option(name, value.as_str());
        }
        Ok(Self {
            label: text::printable(&given.to_string_lossy()),
            hook: Inspection::new(&config)?,
            config,
            hastened_from: hastens.then_some(start),
        })
    }

    pub(crate) fn baseline(&self) -> Option<&'static str> {
        BASELINES.into_iter().find(|name| self.label == *name)
    }

    /// Sets options of its own, which its label then shows as the command line takes them.
    pub(crate) fn with_options(mut self, options: &[(String, Value)]) -> Result<Self> {
        for (name, value) in options {
            self.config = self.config.option(name, value.clone());
            self.label += &text::printable(&format!(":{name}={}", value.unquoted()));
        }
        if !options.is_empty() {
            self.hook = Inspection::new(&self.config)?;
        }
        Ok(self)
    }

    pub(crate) fn trial_options_note(&self) -> Option<String> {
        self.hastened_from.map(|start| {
            format!(
                "it ran with {}, since its defaults wait until step {start} to compress",
                as_flags(&self.hook.settings)
            )
        })
    }
}

/// Takes `H:KEY=VALUE:KEY=VALUE` apart, unless a file has that very name.
pub(crate) fn split_options(given: &Path) -> (&Path, Vec<(String, String)>) {
    let (mut path, mut pairs) = (given, Vec::new());
    while let Some((rest, last)) = path.to_str().and_then(|text| text.rsplit_once(':'))
        && let Ok(pair) = text::key_and_value(last)
        // What follows `hf:` has the pin's `=`.
        && !pair.0.contains('#')
        && !path.exists()
    {
        pairs.insert(0, pair);
        path = Path::new(rest);
    }
    (path, pairs)
}
