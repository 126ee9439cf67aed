//! What a hook says of itself, found without running it on any gradient.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::job::Job;
use crate::sandbox::{Description, Guest, HookFile};
use crate::topology::Topology;
use crate::{Claims, Config, Result, Value, text};

/// A hook under a config's options.
#[derive(Clone, Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub description: Description,
    pub source: String,
    pub sha256: String,
    /// The options that the config sets.
    pub settings: BTreeMap<String, Value>,
    pub claims: Claims,
}

impl Inspection {
    /// Fails for a bad hook file or option, as a run would.
    pub fn new(config: &Config) -> Result<Self> {
        let file = HookFile::load(config)?;
        let Guest { description, options, claims, .. } =
            Guest::start(&file, config, Job::new(&[], Topology::flat(0, 1).into()).context(0, 0))?;
        Ok(Self {
            description,
            source: file.origin,
            sha256: file.sha256,
            settings: options,
            claims,
        })
    }

    pub fn with_trial_options(&self, config: Config) -> Config {
        let trial = self.description.trial_options.iter();
        trial.fold(config, |config, (name, value)| config.option(name, value.clone()))
    }
}

/// Options as `gradhook run` takes them.
pub fn as_flags(options: &BTreeMap<String, Value>) -> String {
    let flags: Vec<String> =
        options.iter().map(|(name, value)| format!("-o {name}={value}")).collect();
    text::printable(&flags.join(" "))
}
