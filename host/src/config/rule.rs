//! Another hook, or other options, for some parameters.

use std::collections::BTreeMap;
use std::path::Path;

use super::section::KeyLocations;
use super::{Config, Source, Value, pin};
use crate::limits::Limits;
use crate::text::printable;

/// What a `[[rule]]` holds. Without a hook of its own, it changes the config's hook's options.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub(crate) patterns: Vec<String>,
    pub(crate) source: Option<Source>,
    pub(crate) sha256: Option<String>,
    pub(super) options: BTreeMap<String, Value>,
    pub(super) limits: Limits,
    /// Under the keys that `[hook]` has for the same things.
    pub(super) locations: KeyLocations,
}

impl Rule {
    /// For the parameters whose whole name matches any pattern. See [`Config::exclude`].
    pub fn matching<T: Into<String>>(patterns: impl IntoIterator<Item = T>) -> Self {
        Self { patterns: patterns.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Takes a built-in hook's name, or the path of a `.wasm` or `.py` file, with a pin as for
    /// [`Config::new`].
    pub fn hook(self, hook: impl AsRef<Path>) -> Self {
        let (hook, pin) = pin::split(hook.as_ref());
        // A bad pin matches no file, and so is refused when the hook is loaded.
        let sha256 =
            pin.map(|pin| pin::digest(pin).unwrap_or_else(|| printable(&format!("`{pin}`"))));
        Self { source: Some(Source::new(hook, Path::new(""))), sha256, ..self }
    }

    /// Sets one of the hook's options.
    pub fn option(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.options.insert(name.into(), value.into());
        self
    }
}

impl Config {
    /// Gives some parameters another hook or other options. The first rule that matches takes a
    /// parameter, unless it is excluded.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Each rule's hook, as a config of its own.
    pub(crate) fn of_rules(&self) -> impl Iterator<Item = Self> {
        self.rules.iter().map(|rule| {
            let mut config = Self { rules: Vec::new(), ..self.clone() };
            if let Some(source) = &rule.source {
                config = Self { source: source.clone(), ..config.without_options() };
            }
            config.sha256 = rule.sha256.clone().or(config.sha256);
            config.options.extend(rule.options.clone());
            config.locations.extend(rule.locations.clone());
            config.limits.overlay(&rule.limits);
            config
        })
    }

    /// Has rules that only change options keep this hook, when the config takes another.
    pub(super) fn with_hook_in_rules(mut self) -> Self {
        let resolved = Vec::from_iter(self.of_rules());
        for (rule, Self { source, sha256, options, .. }) in self.rules.iter_mut().zip(resolved) {
            (rule.source, rule.sha256, rule.options) = (Some(source), sha256, options);
        }
        self
    }
}
