//! Puts markup and a terminal's escape codes in every text that a hook can give the host.
#![cfg(target_family = "wasm")]

use bindings::exports::gradhook::hook::policy::{self, Description, OptionError, OptionSpec};
use bindings::gradhook::hook::types::{Setting, Term, Value};
use bindings::gradhook::hook::{collectives, context, ops};
use gradhook_sdk::bindings;

const TEXT: &str = "</td><u>&\"'\x1b[2J\r\u{9b}\u{202e}";

struct Markup;

bindings::export_policy!(Markup with_types_in bindings);

impl policy::Guest for Markup {
    fn describe() -> Description {
        let value = || Value::Text(TEXT.into());
        let option =
            OptionSpec { name: TEXT.into(), kind: 3, default: Some(value()), help: TEXT.into() };
        Description {
            name: TEXT.into(),
            version: TEXT.into(),
            summary: TEXT.into(),
            options: vec![option],
            trial_options: vec![Setting { name: TEXT.into(), value: value() }],
        }
    }

    fn configure(_: Vec<Setting>) -> Result<Vec<Setting>, OptionError> {
        let stated = ["author", "license", "source"].map(|name| (name, Value::Text(TEXT.into())));
        let claims = stated.into_iter().chain([("first-compressed-step", Value::Integer(1))]);
        Ok(claims.map(|(name, value)| Setting { name: name.into(), value }).collect())
    }

    fn begin_step() {
        context::log(2, TEXT);
        context::set_metric(TEXT, 1.0);
    }

    fn reduce(bucket: Vec<policy::Gradient>) {
        let ranks = f64::from(context::world_size()).to_bits();
        for gradient in bucket {
            let share = [(0, gradient.input), (1, ranks), (35, 0)];
            ops::assign(gradient.output, &share.map(|(op, operand)| Term { op, operand }));
            collectives::all_reduce(gradient.output, 0);
        }
    }
}
