//! Which hook to run, and how.

mod file;
pub(crate) mod pin;
mod rule;
mod section;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use file::RunSection;
pub(crate) use pin::pinned;
pub use rule::Rule;
pub use value::Value;

use crate::limits::{Limit, Limits};
use crate::{Error, Result, hub, text};
use section::KeyLocations;

/// At 1 Gbit/s this takes 34 ms, which is about a round trip between far sites.
const HOLD_BYTES: usize = 4 << 20;

/// A hook with its options and limits: what a `gradhook.toml` holds.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) source: Source,
    pub(crate) sha256: Option<String>,
    pub(crate) on_failure: OnFailure,
    pub(crate) exclude: Vec<String>,
    /// None until the user chooses.
    #[doc(hidden)]
    pub between: Option<Between>,
    /// Steps between comparisons of the ranks' results. 0 is never.
    pub(crate) check_every: u64,
    /// Steps between measurements of each layer. 0 is never.
    pub(crate) measure_every: u64,
    pub(crate) hold_bytes: usize,
    #[doc(hidden)]
    pub rules: Vec<Rule>,
    pub(crate) options: BTreeMap<String, Value>,
    pub(crate) limits: Limits,
    pub(crate) run: RunSection,
    /// Files that a job has read, by their digests. A pin that is among them needs no file.
    pub(crate) contents: BTreeMap<String, Arc<[u8]>>,
    /// Of the keys whose value is still the file's.
    locations: KeyLocations,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Builtin(String),
    File(PathBuf),
    /// `hf://owner/repo@revision/file`.
    Hub(String),
}

/// What happens when a hook fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Every rank gets the same error.
    Raise,
    /// Every rank gets the exact mean of that bucket, and plain averaging from then on.
    Dense,
}

/// Where gradients are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Between {
    /// Between all ranks alike.
    Ranks,
    /// Only between nodes. Inside one they are averaged exactly.
    Nodes,
}

impl Config {
    /// Takes a built-in hook's name, the path of a `.wasm` or `.py` file, or that of a `.toml` file.
    /// A hook's name may end in a pin, `#sha256=...`. With one, it may also be
    /// `hf://owner/repo@revision/file`.
    pub fn new(hook: impl AsRef<Path>) -> Result<Self> {
        let given = hook.as_ref();
        let refuse = |problem: &str| {
            Error::Config(text::printable(&format!("{} {problem}", given.display())))
        };
        let (hook, pin) = pin::split(given);
        let sha256 = pin.map(|pin| {
            pin::digest(pin).ok_or_else(|| refuse(&format!("has a bad pin; give {}", pin::DIGEST)))
        });
        if !is_config(hook) {
            Ok(Self { sha256: sha256.transpose()?, ..Self::of(Source::new(hook, Path::new(""))) })
        } else if pin.is_some() || hub::name(hook).is_some() {
            Err(refuse(
                "is a config, and only a hook can be pinned or fetched; do that in its `use`",
            ))
        } else {
            file::read(hook)
        }
    }

    /// Sets one of the hook's options. The hook checks it when it is loaded.
    pub fn option(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.locations.remove(&option_key(name));
        self.options.insert(name.into(), value.into());
        self
    }

    /// Has the host average some parameters exactly, unseen by the hook. In `pattern`, which
    /// must match a whole name, `*` stands for any text and `?` for one character.
    pub fn exclude(mut self, pattern: &str) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Sets what happens when the hook fails.
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.locations.remove("hook.on_failure");
        Self { on_failure, ..self }
    }

    /// Sets where gradients are compressed, for as long as the reducer lasts. Nodes are given by
    /// [`Settings::ranks_per_node`](crate::Settings::ranks_per_node) or
    /// [`Settings::node`](crate::Settings::node).
    pub fn between(mut self, between: Between) -> Self {
        self.locations.remove("hook.between");
        Self { between: Some(between), ..self }
    }

    /// Has ranks compare a checksum of their results every so many steps, and treat a difference
    /// as the hook's failure. The default is 100, and 0 turns it off.
    pub fn check_every(self, steps: u64) -> Self {
        Self { check_every: steps, ..self }
    }

    /// Has the host estimate each parameter's error every so many steps, for
    /// [`Reducer::layers`](crate::Reducer::layers). The default is 100, and 0 turns it off.
    pub fn measure_every(self, steps: u64) -> Self {
        Self { measure_every: steps, ..self }
    }

    /// Has buckets wait for each other until their messages come to about this many bytes, and
    /// then travel together. The default is 4 MiB, and with 0 no bucket waits.
    pub fn hold_bytes(self, bytes: usize) -> Self {
        Self { hold_bytes: bytes, ..self }
    }

    /// How long a collective may wait for a peer, for transports that have no timeout of their own.
    pub fn collective_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.limits.get(Limit::TimeoutSeconds))
    }

    pub(crate) fn from_file(path: &Path) -> Result<Self> {
        file::read(path)
    }

    pub(crate) fn from_text(text: &str, name: &str) -> Result<Self> {
        file::parse(text, Path::new(name))
    }

    fn is_from_file(&self) -> bool {
        !self.locations.is_empty()
    }

    /// Runs another hook under this config's rules, exclusions, limits and run. The options and the
    /// pin stay only if it is the same hook. Of two files, the first gives only the run.
    pub(crate) fn with_hook_of(mut self, mut other: Self) -> Self {
        if other.is_from_file() {
            let is_of_run = |key: &str| key.starts_with("run.");
            other.locations.retain(|key, _| !is_of_run(key));
            other.locations.extend(self.locations.into_iter().filter(|(key, _)| is_of_run(key)));
            return Self { run: self.run, ..other };
        }
        if other.source != self.source {
            self = Self { source: other.source, ..self.with_hook_in_rules().without_options() };
        }
        if other.sha256.is_some() {
            self.locations.retain(|key, _| key != "hook.sha256" && key != "hook.use");
            self.sha256 = other.sha256;
        }
        self.options.extend(other.options);
        self
    }

    /// The same, and the hook starts from its defaults even if it is the same one.
    #[doc(hidden)]
    pub fn replaced_by(self, other: Self) -> Self {
        match other.source == self.source {
            true => self.without_options().with_hook_of(other),
            false => self.with_hook_of(other),
        }
    }

    /// The collective timeout in seconds, if it sets one.
    #[doc(hidden)]
    pub fn configured_timeout(&self) -> Option<f64> {
        self.limits.configured(Limit::TimeoutSeconds)
    }

    /// Forgets the hook's options and its pin.
    fn without_options(mut self) -> Self {
        self.locations.retain(|key, _| {
            !["hook.options.", "hook.use", "hook.sha256"].iter().any(|own| key.starts_with(own))
        });
        Self { sha256: None, options: BTreeMap::new(), ..self }
    }

    fn of(source: Source) -> Self {
        Self {
            source,
            sha256: None,
            on_failure: OnFailure::Raise,
            exclude: Vec::new(),
            between: None,
            check_every: 100,
            measure_every: 100,
            hold_bytes: HOLD_BYTES,
            rules: Vec::new(),
            options: BTreeMap::new(),
            limits: Limits::default(),
            run: RunSection::default(),
            contents: BTreeMap::new(),
            locations: BTreeMap::new(),
        }
    }

    /// The start of a message about a key: "gradhook.toml:3: hook.use: ", if a file set it.
    pub(crate) fn cite(&self, key: &str) -> String {
        self.locations
            .get(key)
            .map(|location| format!("{}: {}: ", location.line, text::printable(&location.key)))
            .unwrap_or_default()
    }

    pub(crate) fn cite_source(&self) -> String {
        self.cite("hook.use")
    }

    pub(crate) fn cite_pin(&self) -> String {
        self.cite(if self.locations.contains_key("hook.sha256") {
            "hook.sha256"
        } else {
            "hook.use"
        })
    }

    /// For messages that name the option themselves.
    pub(crate) fn cite_option(&self, name: &str) -> String {
        let location = self.locations.get(&option_key(name));
        location.map(|location| format!("{}: ", location.line)).unwrap_or_default()
    }
}

fn option_key(name: &str) -> String {
    format!("hook.options.{name}")
}

pub(crate) fn is_config(path: &Path) -> bool {
    has_extension(path, "toml")
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

impl Source {
    fn new(given: &Path, folder: &Path) -> Self {
        if let Some(name) = hub::name(given) {
            return Self::Hub(name.into());
        }
        if given.extension().is_some() || given.components().count() > 1 {
            Self::File(folder.join(given))
        } else {
            Self::Builtin(given.to_string_lossy().to_lowercase())
        }
    }

    pub fn is_python(&self) -> bool {
        match self {
            Self::Builtin(_) => false,
            Self::File(path) => has_extension(path, "py"),
            Self::Hub(name) => has_extension(Path::new(name), "py"),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(name) | Self::Hub(name) => f.write_str(&text::printable(name)),
            Self::File(path) => f.write_str(&text::printable(&path.to_string_lossy())),
        }
    }
}

impl fmt::Display for OnFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Raise => "raise",
            Self::Dense => "dense",
        })
    }
}

impl fmt::Display for Between {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ranks => "ranks",
            Self::Nodes => "nodes",
        })
    }
}

impl std::str::FromStr for OnFailure {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        one_of("on_failure", [Self::Raise, Self::Dense], given)
    }
}

impl std::str::FromStr for Between {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        one_of("between", [Self::Ranks, Self::Nodes], given)
    }
}

fn one_of<T: Copy + fmt::Display>(key: &str, choices: [T; 2], given: &str) -> Result<T> {
    let [first, second] = choices;
    let is_named = |choice: &T| choice.to_string().eq_ignore_ascii_case(given.trim());
    choices.into_iter().find(is_named).ok_or_else(|| {
        Error::Config(format!("{key} must be \"{first}\" or \"{second}\", and is {given:?}"))
    })
}
