//! What a hook says about itself. All of its text is made printable here.

use serde::{Deserialize, Serialize};

use super::Provenance;
use super::options::OptionKind;
use super::wit::{policy, types};
use crate::text::printable;
use crate::{Result, Value};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub options: Vec<OptionSpec>,
    pub trial_options: std::collections::BTreeMap<String, Value>,
    /// Empty until the hook has its options.
    pub provenance: Provenance,
}

#[derive(Clone, Debug, Serialize)]
pub struct OptionSpec {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: OptionKind,
    pub default: Option<Value>,
    pub help: String,
}

/// What a hook promises under its options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claims {
    /// Its output already holds momentum, so the optimizer must not add its own.
    pub applies_momentum: bool,
    /// Outputs so far + mean residual = mean inputs so far.
    pub conserves: bool,
    /// Its output is not meant to have the mean's size: it is signs or a sum, say, or clipped.
    pub rescales: bool,
    /// A learning rate that suits it on the digits workload.
    pub learning_rate: Option<f64>,
    /// Steps before this one are not compressed.
    pub first_compressed_step: u64,
    /// It makes the same calls from step to step, so the host may replay them.
    pub repeats: bool,
    /// Its results depend on the ranks' residuals only through their mean.
    pub is_linear: bool,
    /// Its residual stays within a few percent of one input, so outer momentum is safe with it.
    pub small_residual: bool,
    /// It reads the host's timings, so its results may differ from run to run.
    #[serde(default)]
    pub reads_timings: bool,
    /// It may use other collectives than all-reduces, even if it starts with those.
    #[serde(default)]
    pub may_gather: bool,
    /// It has claimed a first compressed step, and so means to compress.
    #[serde(skip)]
    pub(crate) compresses: bool,
}

impl Description {
    pub(super) fn new(given: policy::Description) -> Result<Self> {
        let spec = |spec: policy::OptionSpec| {
            Ok(OptionSpec {
                name: printable(&spec.name),
                kind: OptionKind::from_code(spec.kind)?,
                default: spec.default.map(from_wit),
                help: printable(&spec.help),
            })
        };
        let setting = |setting: types::Setting| (printable(&setting.name), from_wit(setting.value));
        Ok(Self {
            name: printable(&given.name),
            version: printable(&given.version),
            summary: printable(&given.summary),
            options: given.options.into_iter().map(spec).collect::<Result<_>>()?,
            trial_options: given.trial_options.into_iter().map(setting).collect(),
            provenance: Provenance::default(),
        })
    }
}

impl Claims {
    pub(super) fn new(given: Vec<types::Setting>) -> Self {
        let mut claims = Self::default();
        for setting in given {
            match (setting.name.as_str(), from_wit(setting.value)) {
                ("applies-momentum", Value::Boolean(yes)) => claims.applies_momentum = yes,
                ("conserves", Value::Boolean(yes)) => claims.conserves = yes,
                ("rescales", Value::Boolean(yes)) => claims.rescales = yes,
                ("repeats", Value::Boolean(yes)) => claims.repeats = yes,
                ("linear", Value::Boolean(yes)) => claims.is_linear = yes,
                ("small-residual", Value::Boolean(yes)) => claims.small_residual = yes,
                ("reads-timings", Value::Boolean(yes)) => claims.reads_timings = yes,
                ("may-gather", Value::Boolean(yes)) => claims.may_gather = yes,
                ("learning-rate", Value::Number(rate)) if rate > 0.0 && rate.is_finite() => {
                    claims.learning_rate = Some(rate)
                }
                ("first-compressed-step", Value::Integer(step)) => {
                    (claims.first_compressed_step, claims.compresses) = (step.max(0) as u64, true)
                }
                _ => {}
            }
        }
        claims
    }

    /// What two hooks promise together, each with some of the parameters.
    pub(crate) fn combine(self, other: Self) -> Self {
        Self {
            applies_momentum: self.applies_momentum || other.applies_momentum,
            conserves: self.conserves && other.conserves,
            rescales: self.rescales || other.rescales,
            learning_rate: self.learning_rate,
            first_compressed_step: self.first_compressed_step.max(other.first_compressed_step),
            repeats: self.repeats && other.repeats,
            is_linear: self.is_linear && other.is_linear,
            small_residual: self.small_residual && other.small_residual,
            reads_timings: self.reads_timings || other.reads_timings,
            may_gather: self.may_gather || other.may_gather,
            compresses: self.compresses || other.compresses,
        }
    }
}

fn from_wit(value: types::Value) -> Value {
    match value {
        types::Value::Boolean(value) => Value::Boolean(value),
        types::Value::Integer(value) => Value::Integer(value),
        types::Value::Number(value) => Value::Number(value),
        types::Value::Text(value) => Value::Text(value),
        types::Value::Numbers(value) => Value::Numbers(value),
    }
}

pub(super) fn to_wit(value: Value) -> types::Value {
    match value {
        Value::Boolean(value) => types::Value::Boolean(value),
        Value::Integer(value) => types::Value::Integer(value),
        Value::Number(value) => types::Value::Number(value),
        Value::Text(value) => types::Value::Text(value),
        Value::Numbers(value) => types::Value::Numbers(value),
    }
}
