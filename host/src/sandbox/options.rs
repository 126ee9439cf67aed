//! Fits the options that a user gave to the types that a hook declares.

use std::collections::BTreeMap;

use super::Description;
use crate::{Config, Error, Result, Value, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionKind {
    Boolean,
    Integer,
    Number,
    Text,
    Numbers,
    NumberOrNumbers,
}

impl OptionKind {
    pub fn from_code(code: u32) -> Result<Self> {
        let all = [
            Self::Boolean,
            Self::Integer,
            Self::Number,
            Self::Text,
            Self::Numbers,
            Self::NumberOrNumbers,
        ];
        super::decode::pick(&all, code, "option type")
    }

    pub fn name(self) -> &'static str {
        ["boolean", "integer", "number", "text", "list", "number or list"][self as usize]
    }

    fn fit(self, value: &Value) -> Result<Value, &'static str> {
        let number = || value.as_number().map(Value::Number);
        let numbers = || value.as_numbers().map(Value::Numbers);
        match self {
            Self::Boolean => value.as_boolean().map(Value::Boolean).ok_or("true or false"),
            Self::Integer => value.as_integer().map(Value::Integer).ok_or("a whole number"),
            Self::Number => number().ok_or("a finite number, such as 0.01"),
            Self::Text => {
                matches!(value, Value::Text(_)).then(|| value.clone()).ok_or("text in quotes")
            }
            Self::Numbers => numbers().ok_or("a list of numbers, such as [1, 0.25]"),
            Self::NumberOrNumbers => {
                number().or_else(numbers).ok_or("a number, or a list such as [1, 0.25]")
            }
        }
    }
}

impl serde::Serialize for OptionKind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The options that the config sets, each with the type that the hook wants.
pub fn fit(config: &Config, hook: &Description) -> Result<BTreeMap<String, Value>> {
    // Of two with one name, the first counts.
    let specs: BTreeMap<_, _> = hook.options.iter().rev().map(|spec| (&spec.name, spec)).collect();
    let fit_one = |(name, value): (&String, &Value)| {
        let Some(spec) = specs.get(name) else {
            let fix = text::suggest(name, hook.options.iter().map(|spec| spec.name.as_str()));
            let (place, name) = (config.cite_option(name), text::printable(name));
            return Err(Error::Config(format!(
                "{place}the hook {} has no option `{name}`; {fix}",
                hook.name
            )));
        };
        let fitted = spec
            .kind
            .fit(value)
            .map_err(|wanted| refusal(config, name, &format!("must be {wanted}"), Some(value)))?;
        Ok((name.clone(), fitted))
    };
    config.options.iter().map(fit_one).collect()
}

pub fn refusal(config: &Config, name: &str, requirement: &str, value: Option<&Value>) -> Error {
    let given = value.map(|value| format!(", and is {value}")).unwrap_or_default();
    let problem = text::printable(&format!("the option `{name}` {requirement}{given}"));
    Error::Config(format!("{}{problem}", config.cite_option(name)))
}
