//! Reads one table of a config file, with errors that give the file, the line and the key.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Value;
use crate::{Error, Result, text};

#[derive(Clone, Copy)]
pub struct Document<'a> {
    pub name: &'a str,
    pub text: &'a str,
    /// Where each of the text's lines ends.
    pub newlines: &'a [usize],
}

impl Document<'_> {
    pub fn line_of(&self, span: &Range<usize>) -> usize {
        1 + self.newlines.partition_point(|&newline| newline < span.start)
    }

    fn location(&self, span: &Range<usize>) -> String {
        format!("{}:{}", self.name, self.line_of(span))
    }
}

/// Where a file sets a key.
#[derive(Clone, Debug)]
pub struct KeyLocation {
    /// With the file's name.
    pub line: String,
    pub key: String,
}

/// By dotted key.
pub type KeyLocations = BTreeMap<String, KeyLocation>;

pub struct Section<'a> {
    document: Document<'a>,
    /// Its dotted name, and a dot, or nothing for the top level.
    prefix: String,
    table: Option<&'a DeTable<'a>>,
}

/// A key that the file sets.
pub struct ConfigEntry<'a> {
    document: Document<'a>,
    pub name: &'a str,
    key: String,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Section<'a> {
    pub fn top(document: Document<'a>, table: &'a DeTable<'a>) -> Self {
        Self { document, prefix: String::new(), table: Some(table) }
    }

    pub fn entries(&self) -> impl Iterator<Item = ConfigEntry<'a>> {
        self.table.into_iter().flatten().map(|(name, value)| {
            let name: &str = name.get_ref();
            ConfigEntry {
                document: self.document,
                name,
                key: format!("{}{name}", self.prefix),
                value,
            }
        })
    }

    pub fn get(&self, name: &str) -> Option<ConfigEntry<'a>> {
        self.entries().find(|entry| entry.name == name)
    }

    /// Reads a key if the file sets it.
    pub fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&ConfigEntry<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn section(&self, name: &str) -> Result<Self> {
        let table = self.read(name, |entry| {
            let refusal =
                || entry.error(&format!("must be a table; start it with the line [{}]", entry.key));
            entry.value.get_ref().as_table().ok_or_else(refusal)
        })?;
        Ok(Self { document: self.document, prefix: format!("{}{name}.", self.prefix), table })
    }

    /// The tables that each start with the line `[[name]]`.
    pub fn sections(&self, name: &str) -> Result<Vec<(ConfigEntry<'a>, Self)>> {
        let Some(list) = self.get(name) else { return Ok(Vec::new()) };
        let refusal = || {
            list.error(&format!("must be a list of tables; start each with the line [[{name}]]"))
        };
        let section = |value: &'a Spanned<DeValue<'a>>| {
            let table = Some(value.get_ref().as_table().ok_or_else(refusal)?);
            let (document, prefix) = (self.document, format!("{}.", list.key));
            let entry = ConfigEntry { document, name: list.name, key: list.key.clone(), value };
            Ok((entry, Self { document, prefix, table }))
        };
        list.value.get_ref().as_array().ok_or_else(refusal)?.iter().map(section).collect()
    }

    /// `elsewhere` gives the fix for a key that belongs in another table.
    pub fn allow_only(
        &self,
        known: &[&str],
        elsewhere: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        match self.entries().find(|entry| !known.contains(&entry.name)) {
            Some(entry) => {
                let fix = elsewhere(entry.name)
                    .unwrap_or_else(|| text::suggest(entry.name, known.iter().copied()));
                Err(entry.error(&format!("is not a known key; {fix}")))
            }
            None => Ok(()),
        }
    }

    /// Files its keys as those of the table `table`.
    pub fn note_locations(&self, table: &str, locations: &mut KeyLocations) {
        for ConfigEntry { name, key, value, .. } in self.entries() {
            let line = self.document.location(&value.span());
            locations.insert(format!("{table}.{name}"), KeyLocation { line, key });
        }
    }
}

impl ConfigEntry<'_> {
    pub fn error(&self, problem: &str) -> Error {
        Error::Config(text::printable(&format!(
            "{}: `{}` {problem}",
            self.document.location(&self.value.span()),
            self.key
        )))
    }

    pub fn wrong(&self, wanted: &str) -> Error {
        let given = self.document.text.get(self.value.span()).unwrap_or_default();
        self.error(&format!("must be {wanted}, and is {given}"))
    }

    pub fn value(&self) -> Result<Value> {
        convert(self.value.get_ref())
            .ok_or_else(|| self.wrong("a boolean, a number, text or a list of numbers"))
    }

    pub fn text(&self) -> Result<String> {
        self.value
            .get_ref()
            .as_str()
            .map(|text| text.trim().into())
            .ok_or_else(|| self.wrong("text in quotes"))
    }

    /// A lone text counts as a list of one.
    pub fn texts(&self) -> Result<Vec<String>> {
        let items = self
            .value
            .get_ref()
            .as_array()
            .map_or(std::slice::from_ref(self.value), |array| &array[..]);
        let texts = items
            .iter()
            .map(|item| item.get_ref().as_str().map(String::from))
            .collect::<Option<_>>();
        texts.ok_or_else(|| self.wrong("a list of texts in quotes"))
    }

    pub fn number(&self, allows: impl Fn(&f64) -> bool, wanted: &str) -> Result<f64> {
        let number = convert(self.value.get_ref()).and_then(|value| value.as_number());
        number.filter(allows).ok_or_else(|| self.wrong(wanted))
    }

    pub fn whole(&self, range: RangeInclusive<u64>) -> Result<u64> {
        let wanted = match *range.end() {
            u64::MAX => format!("a whole number, at least {}", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        let whole =
            convert(self.value.get_ref()).and_then(|value| u64::try_from(value.as_integer()?).ok());
        whole.filter(|whole| range.contains(whole)).ok_or_else(|| self.wrong(&wanted))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text()?;
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given));
        let names: Vec<String> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
        chosen.map(|&(_, choice)| choice).ok_or_else(|| self.wrong(&names.join(" or ")))
    }
}

fn convert(value: &DeValue) -> Option<Value> {
    Some(match value {
        DeValue::Boolean(value) => Value::Boolean(*value),
        DeValue::Integer(value) => {
            Value::Integer(i64::from_str_radix(value.as_str(), value.radix()).ok()?)
        }
        DeValue::Float(value) => Value::Number(value.as_str().parse().ok()?),
        DeValue::String(value) => Value::Text(value.to_string()),
        DeValue::Array(items) => Value::Numbers(
            items.iter().map(|item| convert(item.get_ref())?.as_number()).collect::<Option<_>>()?,
        ),
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
