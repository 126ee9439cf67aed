//! Who a hook says has made it. The interface's description can't grow, so this comes with the claims.

use serde::Serialize;

use super::wit::types::{Setting, Value};
use crate::text::printable;

/// Nothing checks it, and the host only shows it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Provenance {
    pub author: Option<String>,
    pub license: Option<String>,
    pub source: Option<String>,
}

impl Provenance {
    pub(super) fn new(claims: &[Setting]) -> Self {
        let stated = |name: &str| match &claims.iter().rfind(|claim| claim.name == name)?.value {
            Value::Text(text) if !text.is_empty() => Some(printable(text)),
            _ => None,
        };
        Self { author: stated("author"), license: stated("license"), source: stated("source") }
    }
}
