use std::fmt;

/// The value of a hook's option.
///
/// It is converted to the type that the hook declares wherever that loses nothing, so `4.0`
/// and `"4"` both do for `4`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
#[non_exhaustive]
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
    /// As `-o` takes it.
    pub(crate) fn unquoted(&self) -> String {
        if let Self::Text(text) = self { text.clone() } else { self.to_string() }
    }

    pub(crate) fn as_boolean(&self) -> Option<bool> {
        match self {
            Self::Boolean(value) => Some(*value),
            Self::Text(text) => text.trim().to_lowercase().parse().ok(),
            _ => None,
        }
    }

    pub(crate) fn as_integer(&self) -> Option<i64> {
        let exact = match self {
            Self::Integer(value) => Some(*value),
            Self::Text(text) => text.trim().parse().ok(),
            _ => None,
        };
        let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() <= 2f64.powi(53);
        exact.or_else(|| self.as_number().filter(is_whole).map(|number| number as i64))
    }

    pub(crate) fn as_number(&self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(*value as f64),
            Self::Number(value) => Some(*value).filter(|value| value.is_finite()),
            Self::Text(text) => parse_number(text),
            _ => None,
        }
    }

    pub(crate) fn as_numbers(&self) -> Option<Vec<f64>> {
        match self {
            Self::Numbers(values) => {
                values.iter().all(|value| value.is_finite()).then(|| values.clone())
            }
            Self::Text(text) => {
                let items = text.trim().strip_prefix('[')?.strip_suffix(']')?;
                items.trim().split_terminator(',').map(parse_number).collect()
            }
            _ => None,
        }
    }
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Number(value) => write!(f, "{value:?}"),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::Numbers(values) => write!(f, "{values:?}"),
        }
    }
}

macro_rules! conversions {
    ($($type:ty: $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(bool: Boolean, i32: Integer, i64: Integer, f64: Number, &str: Text, String: Text, Vec<f64>: Numbers);
