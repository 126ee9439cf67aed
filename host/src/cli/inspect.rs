//! `gradhook inspect`.

use std::path::Path;

use serde::Serialize;

use super::output::print;
use super::stored;
use crate::inspection::{Inspection, as_flags};
use crate::sandbox::{Description, builtin_names};
use crate::text::{short, table};
use crate::{Claims, Config, Result};

fn render(hook: &Inspection) -> String {
    let Description { name, version, summary, options, trial_options, provenance } =
        &hook.description;
    let mut facts =
        vec![["source".into(), hook.source.clone()], ["sha256".into(), hook.sha256.clone()]];
    let stated = [
        ("stated author", &provenance.author),
        ("stated licence", &provenance.license),
        ("stated source", &provenance.source),
    ];
    facts
        .extend(stated.into_iter().filter_map(|(label, text)| Some([label.into(), text.clone()?])));
    facts.extend(claim_rows(hook.claims).map(|(label, text)| [label.into(), text]));
    if !trial_options.is_empty() {
        facts.push(["to try it".into(), as_flags(trial_options)]);
    }
    let mut text = format!("{name} {version}: {summary}\n\n{}\n", table(facts));
    if options.is_empty() {
        text.push_str("It has no options.");
    }
    for option in options {
        let default =
            option.default.as_ref().map_or("no default".into(), |value| format!("default {value}"));
        let set =
            hook.settings.get(&option.name).map(|value| format!(" = {value}")).unwrap_or_default();
        text.push_str(&format!(
            "{}{set} ({}, {default})\n    {}\n",
            option.name,
            option.kind.name(),
            option.help
        ));
    }
    text
}

fn claim_rows(claims: Claims) -> [(&'static str, String); 10] {
    // In full, so that a new claim doesn't compile until it is shown.
    let Claims {
        applies_momentum,
        conserves,
        rescales,
        learning_rate,
        first_compressed_step,
        repeats,
        is_linear,
        small_residual,
        reads_timings,
        may_gather,
        compresses: _,
    } = claims;
    let yes_or_no = |yes| if yes { "yes" } else { "no" }.to_owned();
    [
        ("applies momentum", yes_or_no(applies_momentum)),
        ("conserves", yes_or_no(conserves)),
        ("rescales", yes_or_no(rescales)),
        ("repeats its calls", yes_or_no(repeats)),
        ("reads timings", yes_or_no(reads_timings)),
        ("linear", yes_or_no(is_linear)),
        ("small residual", yes_or_no(small_residual)),
        ("may gather", yes_or_no(may_gather)),
        ("first compressed step", first_compressed_step.to_string()),
        ("learning rate", learning_rate.map_or("none suggested".into(), short)),
    ]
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
            _ => print(&Inspection::new(&Config::new(path)?)?, json, render),
        };
    }
    let hooks =
        builtin_names().map(|name| Inspection::new(&Config::new(name)?)).collect::<Result<_>>()?;
    print(&Builtins { hooks }, json, |Builtins { hooks }| {
        let rows = hooks.iter().map(|hook| [hook.source.clone(), hook.description.summary.clone()]);
        format!("{}\n`gradhook inspect NAME` shows a hook's options.", table(rows))
    })
}
