//! `gradhook inspect`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::output::{print, table};
use super::stored;
use crate::job::Job;
use crate::sandbox::{Description, Guest, HookFile, builtin_names};
use crate::{Claims, Config, Result, Value, text};

/// A hook under a config's options.
#[derive(Serialize)]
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
            Guest::start(&file, config, &mut Job::of(&[]))?;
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

    fn render(&self) -> String {
        let Description { name, version, summary, options, trial_options } = &self.description;
        let yes_or_no = |yes| if yes { "yes" } else { "no" }.to_owned();
        let mut facts = vec![
            ["source".into(), self.source.clone()],
            ["sha256".into(), self.sha256.clone()],
            ["applies momentum".into(), yes_or_no(self.claims.applies_momentum)],
            ["conserves".into(), yes_or_no(self.claims.conserves)],
            ["rescales".into(), yes_or_no(self.claims.rescales)],
            ["repeats its calls".into(), yes_or_no(self.claims.repeats)],
        ];
        if !trial_options.is_empty() {
            facts.push(["to try it".into(), as_flags(trial_options)]);
        }
        let mut text = format!("{name} {version}: {summary}\n\n{}\n", table(facts));
        if options.is_empty() {
            text.push_str("It has no options.");
        }
        for option in options {
            let default = option
                .default
                .as_ref()
                .map_or("no default".into(), |value| format!("default {value}"));
            let set = self
                .settings
                .get(&option.name)
                .map(|value| format!(" = {value}"))
                .unwrap_or_default();
            text.push_str(&format!(
                "{}{set} ({}, {default})\n    {}\n",
                option.name,
                option.kind.name(),
                option.help
            ));
        }
        text
    }
}

/// Options as `gradhook run` takes them.
pub fn as_flags(options: &BTreeMap<String, Value>) -> String {
    let flags: Vec<String> =
        options.iter().map(|(name, value)| format!("-o {name}={value}")).collect();
    text::printable(&flags.join(" "))
}

#[derive(Serialize)]
struct Builtins {
    hooks: Vec<Inspection>,
}

pub fn inspect(subject: Option<&Path>, json: bool) -> anyhow::Result<()> {
    if let Some(path) = subject {
        // A built-in's name counts before a folder's, such as that of the hook's source.
        let is_builtin = builtin_names().any(|name| path.as_os_str().eq_ignore_ascii_case(name));
        return match path.extension() {
            _ if path.is_dir() && !is_builtin => stored::checkpoint(path, json),
            Some(end) if end.eq_ignore_ascii_case("safetensors") => stored::trace(path, json),
            _ => print(&Inspection::new(&Config::new(path)?)?, json, Inspection::render),
        };
    }
    let hooks =
        builtin_names().map(|name| Inspection::new(&Config::new(name)?)).collect::<Result<_>>()?;
    print(&Builtins { hooks }, json, |Builtins { hooks }| {
        let rows = hooks.iter().map(|hook| [hook.source.clone(), hook.description.summary.clone()]);
        format!("{}\n`gradhook inspect NAME` shows a hook's options.", table(rows))
    })
}
