//! The keys of `gradhook.toml`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::section::{ConfigEntry, Document, Section};
use super::{Between, Config, OnFailure, Rule, Source, Value, has_extension, pin};
use crate::limits::{Limit, Limits};
use crate::{Error, Result, text};

/// A larger file is something else, such as a trace given in the wrong place.
const LARGEST_FILE: u64 = 1 << 20;
const HOOK_KEYS: [&str; 9] = [
    "use",
    "sha256",
    "between",
    "on_failure",
    "exclude",
    "check_every",
    "measure_every",
    "hold_bytes",
    "options",
];
const RULE_KEYS: [&str; 5] = ["match", "use", "sha256", "options", "limits"];
const RUN_KEYS: [&str; 7] = ["workload", "ranks", "steps", "seed", "lr", "momentum", "device"];

/// `[run]`, which only the command line uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunSection {
    /// None for the digits.
    pub trace: Option<PathBuf>,
    pub ranks: Option<u64>,
    pub steps: Option<u64>,
    pub seed: Option<u64>,
    pub lr: Option<f64>,
    pub momentum: Option<f64>,
    pub device: Option<&'static str>,
}

pub fn read(path: &Path) -> Result<Config> {
    let refuse =
        |problem: &str| Error::Config(text::printable(&format!("{} {problem}", path.display())));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("can't be read: {error}; check the path")))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(refuse("is too large to be a config; give a TOML file with a [hook] table"));
    }
    // A byte-order mark decides, since PowerShell's `>` writes UTF-16.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(refuse("is not UTF-8 text; save it as UTF-8"));
    }
    parse(&text.replace("\r\n", "\n").replace('\r', "\n"), path)
}

pub fn parse(text: &str, path: &Path) -> Result<Config> {
    let _mode = crate::float_mode::standard();
    let newlines: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let name = text::printable(&path.to_string_lossy());
    let document = Document { name: &name, text, newlines: &newlines };
    let table = toml::de::DeTable::parse(text).map_err(|error| syntax_error(document, &error))?;
    let top = Section::top(document, table.get_ref());
    top.allow_only(&["hook", "rule", "limits", "run"], |key| match key {
        "options" => Some("the table is called [hook.options]".into()),
        _ => home_of(key),
    })?;
    let (hook, limits, run) = (top.section("hook")?, top.section("limits")?, top.section("run")?);
    let options = hook.section("options")?;
    let folder = path.parent().unwrap_or(Path::new(""));

    hook.allow_only(&HOOK_KEYS, |key| {
        let for_options = || {
            format!(
                "{}; a hook's own options go under [hook.options]",
                text::suggest(key, HOOK_KEYS)
            )
        };
        home_of(key).or_else(|| Some(for_options().replace("?;", "?")))
    })?;
    let (source, sha256) = pinned_source(&hook, folder)?;
    let source = source.ok_or_else(|| {
        Error::Config(format!(
            "{}: `hook.use` is missing; under [hook], add a line such as use = \"powersgd\"",
            document.name
        ))
    })?;
    let mut config = Config::of(source);
    config.sha256 = sha256;
    let on_failure = hook.read("on_failure", |entry| {
        entry.choice(&[("raise", OnFailure::Raise), ("dense", OnFailure::Dense)])
    })?;
    config.on_failure = on_failure.unwrap_or(config.on_failure);
    config.between = hook.read("between", |entry| {
        entry.choice(&[("ranks", Between::Ranks), ("nodes", Between::Nodes)])
    })?;
    config.exclude = hook.read("exclude", ConfigEntry::texts)?.unwrap_or_default();
    let check_every = hook.read("check_every", |entry| entry.whole(0..=u64::MAX))?;
    config.check_every = check_every.unwrap_or(config.check_every);
    let measure_every = hook.read("measure_every", |entry| entry.whole(0..=u64::MAX))?;
    config.measure_every = measure_every.unwrap_or(config.measure_every);
    let hold_bytes = hook.read("hold_bytes", |entry| entry.whole(0..=u64::MAX))?;
    config.hold_bytes = hold_bytes.map_or(config.hold_bytes, |bytes| bytes as usize);
    config.options = options_section(&options)?;
    config.limits = limits_section(&limits)?;
    for (start, section) in top.sections("rule")? {
        config.rules.push(rule_section(&start, &section, folder)?);
    }
    config.run = run_section(&run, folder)?;
    for (table, section) in [("hook", hook), ("hook.options", options), ("run", run)] {
        section.note_locations(table, &mut config.locations);
    }
    Ok(config)
}

fn options_section(options: &Section) -> Result<BTreeMap<String, Value>> {
    let option = |entry: ConfigEntry| {
        // The usual slip is to add one of these at the end of the file.
        match home_of(entry.name).filter(|_| HOOK_KEYS.contains(&entry.name)) {
            Some(fix) => Err(entry.error(&format!("is in the wrong table; {fix}"))),
            None => Ok((entry.name.into(), entry.value()?)),
        }
    };
    options.entries().map(option).collect()
}

fn limits_section(section: &Section) -> Result<Limits> {
    section.allow_only(&Limit::ALL.map(Limit::key), home_of)?;
    let mut limits = Limits::default();
    for limit in Limit::ALL {
        let range = limit.range();
        let wanted = format!("a number from {} to {:e}", range.start(), range.end());
        if let Some(value) = section
            .read(limit.key(), |entry| entry.number(|value| range.contains(value), &wanted))?
        {
            limits.set(limit, value);
        }
    }
    Ok(limits)
}

fn rule_section(start: &ConfigEntry, section: &Section, folder: &Path) -> Result<Rule> {
    section.allow_only(&RULE_KEYS, |key| {
        home_of(key).or_else(|| {
            let fix = text::suggest(key, RULE_KEYS);
            Some(format!("{fix}; a hook's own options go under [rule.options]").replace("?;", "?"))
        })
    })?;
    let (options, limits) = (section.section("options")?, section.section("limits")?);
    if let Some(timeout) = limits.get(Limit::TimeoutSeconds.key()) {
        return Err(timeout.error("is the whole job's; move it under [limits]"));
    }
    let patterns =
        section.read("match", ConfigEntry::texts)?.filter(|patterns| !patterns.is_empty());
    let no_patterns = || start.error("has no patterns; add a line such as match = [\"*embed*\"]");
    let (source, sha256) = pinned_source(section, folder)?;
    let mut rule = Rule {
        patterns: patterns.ok_or_else(no_patterns)?,
        source,
        sha256,
        options: options_section(&options)?,
        limits: limits_section(&limits)?,
        ..Rule::default()
    };
    section.note_locations("hook", &mut rule.locations);
    options.note_locations("hook.options", &mut rule.locations);
    Ok(rule)
}

fn run_section(run: &Section, folder: &Path) -> Result<RunSection> {
    run.allow_only(&RUN_KEYS, home_of)?;
    let trace = run.read("workload", |entry| match entry.text()? {
        name if name.eq_ignore_ascii_case("digits") => Ok(None),
        path if has_extension(Path::new(&path), "safetensors") => Ok(Some(folder.join(path))),
        _ => Err(entry.wrong("\"digits\" or the path of a .safetensors trace")),
    })?;
    Ok(RunSection {
        trace: trace.flatten(),
        ranks: run.read("ranks", |entry| entry.whole(1..=64))?,
        steps: run.read("steps", |entry| entry.whole(1..=u64::MAX))?,
        seed: run.read("seed", |entry| entry.whole(0..=u64::MAX))?,
        lr: run.read("lr", |entry| entry.number(|&lr| lr > 0.0, "a number above 0"))?,
        momentum: run.read("momentum", |entry| {
            entry.number(|value| (0.0..1.0).contains(value), "at least 0 and below 1")
        })?,
        device: run.read("device", |entry| entry.choice(&[("cpu", "cpu"), ("cuda", "cuda")]))?,
    })
}

/// `use`, and the pin that is in it or in `sha256`.
fn pinned_source(section: &Section, folder: &Path) -> Result<(Option<Source>, Option<String>)> {
    let (source, in_use) = section.read("use", |entry| source(entry, folder))?.unzip();
    let in_use = in_use.flatten();
    let own = section.read("sha256", |entry| {
        let digest = pin::digest(&entry.text()?).ok_or_else(|| entry.wrong(pin::DIGEST))?;
        match &in_use {
            Some(other) if *other != digest => {
                Err(entry.error("differs from the pin in `use`; keep one of them"))
            }
            _ => Ok(digest),
        }
    })?;
    Ok((source, own.or(in_use)))
}

fn source(entry: &ConfigEntry, folder: &Path) -> Result<(Source, Option<String>)> {
    let given = entry.text()?;
    let (name, pin) = pin::split(Path::new(&given));
    if name.as_os_str().is_empty() || has_extension(name, "toml") {
        return Err(entry.wrong("a built-in hook's name or the path of a .wasm or .py file"));
    }
    let bad_pin = || entry.error(&format!("has a bad pin; give {}", pin::DIGEST));
    let sha256 = pin.map(|pin| pin::digest(pin).ok_or_else(bad_pin)).transpose()?;
    Ok((Source::new(name, folder), sha256))
}

/// The fix for a real key in the wrong table.
fn home_of(key: &str) -> Option<String> {
    let tables =
        [("hook", &HOOK_KEYS[..]), ("run", &RUN_KEYS), ("limits", &Limit::ALL.map(Limit::key))];
    tables
        .iter()
        .find(|(_, keys)| keys.contains(&key))
        .map(|(table, _)| format!("move it under [{table}]"))
}

fn syntax_error(document: Document, error: &toml::de::Error) -> Error {
    let number = error.span().map_or(1, |span| document.line_of(&span));
    let line = document.text.lines().nth(number - 1).unwrap_or_default().trim();
    let value = line.split_once('=').map_or("", |(_, value)| value.trim());
    let hint = if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if line.contains('\u{a0}') {
        "; replace the no-break space with a plain one"
    } else if value.starts_with("True") || value.starts_with("False") {
        "; write true and false in lower case"
    } else if value.starts_with("None") {
        "; for no value, leave the key out"
    } else if value.starts_with('"') && value.contains('\\') {
        "; write a path with / or in 'single quotes'"
    } else if value.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        "; write a number as in 4, 0.01 or 1e-3"
    } else {
        ""
    };
    let message = format!(
        "{}:{number}: `{line}` is not valid TOML: {}{hint}",
        document.name,
        error.message().trim()
    );
    Error::Config(text::printable(&message))
}
