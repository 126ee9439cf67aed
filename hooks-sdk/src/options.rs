use crate::bindings::exports::gradhook::hook::policy::OptionSpec;
use crate::host::types::{self, Setting};

/// An option's value, as a config file gives it.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// `true` or `false`.
    Boolean(bool),
    /// A whole number.
    Integer(i64),
    /// Any number.
    Number(f64),
    /// A string.
    Text(String),
    /// A list of numbers.
    Numbers(Vec<f64>),
}

impl Value {
    pub(crate) fn into_wit(self) -> types::Value {
        match self {
            Self::Boolean(value) => types::Value::Boolean(value),
            Self::Integer(value) => types::Value::Integer(value),
            Self::Number(value) => types::Value::Number(value),
            Self::Text(value) => types::Value::Text(value),
            Self::Numbers(value) => types::Value::Numbers(value),
        }
    }

    fn from_wit(value: types::Value) -> Self {
        match value {
            types::Value::Boolean(value) => Self::Boolean(value),
            types::Value::Integer(value) => Self::Integer(value),
            types::Value::Number(value) => Self::Number(value),
            types::Value::Text(value) => Self::Text(value),
            types::Value::Numbers(value) => Self::Numbers(value),
        }
    }
}

/// An option that takes one number or a list of them.
#[derive(Clone, Debug, PartialEq)]
pub enum NumberOrList {
    /// `option = 0.25`
    Number(f64),
    /// `option = [1, 0.25]`
    List(Vec<f64>),
}

/// Why a hook refuses an option's value.
#[derive(Clone, Debug, PartialEq)]
pub struct OptionError {
    pub(crate) name: String,
    pub(crate) message: String,
}

/// Refuses `option` unless `holds`. The `requirement` follows the option's name in the
/// message, as in "must be at least 1".
pub fn ensure(holds: bool, option: &str, requirement: &str) -> Result<(), OptionError> {
    if holds {
        return Ok(());
    }
    Err(OptionError { name: option.into(), message: requirement.into() })
}

/// A type that an option can have: `bool`, `i64`, `u64`, `u32`, `usize`, `f64`, `String`,
/// `Vec<f64>`, [`NumberOrList`], [`Format`](crate::Format), or an `Option` of one, for an option with no default.
pub trait OptionType: Sized {
    #[doc(hidden)]
    const KIND: u32;
    #[doc(hidden)]
    fn from_value(value: Value) -> Result<Self, String>;
    #[doc(hidden)]
    fn into_value(self) -> Option<Value>;
}

// The host checks kinds before it calls the hook, so only ranges can be wrong here.
const WRONG_KIND: &str = "has the wrong type";

macro_rules! plain_options {
    ($($type:ty: $kind:literal $variant:ident),*) => {$(
        impl OptionType for $type {
            const KIND: u32 = $kind;

            fn from_value(value: Value) -> Result<Self, String> {
                match value {
                    Value::$variant(value) => Ok(value),
                    _ => Err(WRONG_KIND.into()),
                }
            }

            fn into_value(self) -> Option<Value> {
                Some(Value::$variant(self))
            }
        }
    )*};
}

plain_options!(bool: 0 Boolean, i64: 1 Integer, f64: 2 Number, String: 3 Text, Vec<f64>: 4 Numbers);

macro_rules! unsigned_options {
    ($($type:ty),*) => {$(
        impl OptionType for $type {
            const KIND: u32 = i64::KIND;

            fn from_value(value: Value) -> Result<Self, String> {
                match i64::from_value(value)? {
                    ..0 => Err("must not be negative".into()),
                    value => Self::try_from(value).map_err(|_| format!("must be at most {}", Self::MAX)),
                }
            }

            fn into_value(self) -> Option<Value> {
                i64::try_from(self).unwrap_or(i64::MAX).into_value()
            }
        }
    )*};
}

unsigned_options!(u32, u64, usize);

impl OptionType for NumberOrList {
    const KIND: u32 = 5;

    fn from_value(value: Value) -> Result<Self, String> {
        match value {
            Value::Number(number) => Ok(Self::Number(number)),
            other => Vec::from_value(other).map(Self::List),
        }
    }

    fn into_value(self) -> Option<Value> {
        match self {
            Self::Number(number) => number.into_value(),
            Self::List(list) => list.into_value(),
        }
    }
}

impl<T: OptionType> OptionType for Option<T> {
    const KIND: u32 = T::KIND;

    fn from_value(value: Value) -> Result<Self, String> {
        T::from_value(value).map(Some)
    }

    fn into_value(self) -> Option<Value> {
        self.and_then(T::into_value)
    }
}

#[allow(missing_docs)]
pub trait Options: Sized {
    fn specs() -> Vec<OptionSpec>;
    fn parse(given: &[Setting]) -> Result<Self, OptionError>;
}

#[allow(missing_docs)]
pub fn spec<T: OptionType>(name: &str, default: T, help: &str) -> OptionSpec {
    OptionSpec {
        name: name.into(),
        kind: T::KIND,
        default: default.into_value().map(Value::into_wit),
        help: help.trim().into(),
    }
}

#[allow(missing_docs)]
pub fn take<T: OptionType>(given: &[Setting], name: &str, default: T) -> Result<T, OptionError> {
    let Some(setting) = given.iter().find(|setting| setting.name == name) else {
        return Ok(default);
    };
    T::from_value(Value::from_wit(setting.value.clone()))
        .map_err(|message| OptionError { name: name.into(), message })
}
