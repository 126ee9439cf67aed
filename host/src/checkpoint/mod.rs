//! A hook's state outside a live job: in memory, in a file per rank, and in a folder.

mod file;
mod folder;
mod holdings;
mod identity;
mod lost;
mod merge;
mod part;
mod rename;
mod saver;
mod state;
mod transfer;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use folder::{Folder, Generation};
pub use holdings::{Held, Holdings};
pub use identity::{Identity, RuleIdentity};
pub use merge::{Selected, merge};
pub use part::Part;
pub use saver::{Run, Saver};
pub use state::Origin;
pub use transfer::pass_on;

use crate::job::norm_schedule::NormSchedule;
use crate::job::splitter::StepBytes;
use crate::job::state::Role;
use crate::stats::Payload;
use crate::{DType, Error, Result, Stats, text};

const FORMAT: &str = "gradhook-checkpoint";
/// It adds [`CheckpointHeader::part`] and [`Identity::rules`]. A checkpoint that has neither is still written as version 1.
const VERSION: u64 = 2;

/// A copy of one rank's state, from [`Reducer::snapshot`](crate::Reducer::snapshot).
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub(crate) header: CheckpointHeader,
    /// By `<owner>/<slot>`.
    pub(crate) tensors: BTreeMap<String, Tensor>,
    /// The caller's own, such as weights, which are saved in the same atomic step.
    pub(crate) extras: BTreeMap<String, Tensor>,
}

/// Little-endian and row-major.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its elements.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointHeader {
    pub format: String,
    pub version: u64,
    pub hook: Identity,
    pub step: u64,
    pub epoch: u64,
    pub rank: usize,
    pub world_size: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) part: Option<Part>,
    /// Each one's logical shape, with all of its shards.
    pub parameters: BTreeMap<String, Vec<usize>>,
    /// For those that tensor parallelism splits, which part of the layer that is.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tensor_parts: BTreeMap<String, String>,
    pub slots: BTreeMap<String, SlotInfo>,
    /// For parameters whose bucket has state, the digest of that bucket's layout.
    pub layouts: BTreeMap<String, u64>,
    /// These two hold numbers as text, since JSON has no infinity.
    pub values: BTreeMap<String, String>,
    pub metrics: BTreeMap<String, String>,
    pub stats: Stats,
    /// It decides which messages are merged, and so how some transports round their sums.
    #[serde(default)]
    pub pace: StepBytes,
    #[serde(default)]
    pub upkeep: NormSchedule,
    /// The last step was not applied, and the state has not been looked at since.
    #[serde(default)]
    pub is_suspect: bool,
    /// The hook claimed to be linear, so each rank's own residual may be large. The first
    /// checkpoints don't say.
    #[serde(default)]
    pub is_linear: Option<bool>,
    pub(crate) payload: Payload,
    #[serde(default)]
    pub saver: Saver,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotInfo {
    pub owner: SavedOwner,
    pub name: String,
    pub role: Role,
    /// As the hook claimed it. None stands for the parameter's own, in any memory order.
    pub shape: Option<Vec<usize>>,
    pub inherited: bool,
    /// These five are as in a live slot.
    #[serde(default)]
    pub is_mean: bool,
    #[serde(default)]
    pub shares_left: u64,
    #[serde(default)]
    pub has_equal_shares: bool,
    #[serde(default)]
    pub usual_norm: f64,
    #[serde(default)]
    pub age: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedOwner {
    Parameter(String),
    Model,
    Layout(u64),
    Rule(u64),
}

/// The start of both a header and a folder's index, which every version can read.
#[derive(Deserialize)]
struct Stamp {
    format: String,
    version: u64,
}

/// The error completes a sentence about the thing that holds `json`.
fn parse_stamped<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, String> {
    match serde_json::from_str::<Stamp>(json) {
        Ok(stamp) if stamp.format == FORMAT && (1..=VERSION).contains(&stamp.version) => {
            serde_json::from_str(json)
                .map_err(|error| format!("is damaged ({error}); use an earlier checkpoint"))
        }
        Ok(Stamp { format, version }) if format == FORMAT => Err(format!(
            "is a checkpoint of version {version}, and this gradhook reads up to version {VERSION}; upgrade gradhook"
        )),
        _ => Err("is damaged, or not a gradhook checkpoint; use one that gradhook saved".into()),
    }
}

fn refusal(problem: impl AsRef<str>) -> Error {
    Error::Checkpoint(text::printable(problem.as_ref()))
}

pub fn mixed_origins() -> Error {
    refusal(
        "the ranks' states are from different steps or runs; load the same checkpoint on every rank",
    )
}

impl SlotInfo {
    /// What its tensor is saved under.
    fn key(&self) -> String {
        let name = &self.name;
        match &self.owner {
            SavedOwner::Parameter(parameter) => format!("{parameter}/{name}"),
            SavedOwner::Model => format!("<model>/{name}"),
            SavedOwner::Layout(digest) => format!("<bucket {digest:016x}>/{name}"),
            SavedOwner::Rule(digest) => format!("<rule {digest:016x}>/{name}"),
        }
    }
}

impl Snapshot {
    /// The number of steps that had been completed.
    pub fn step(&self) -> u64 {
        self.header.step
    }

    /// Its header as JSON, and its tensors.
    #[doc(hidden)]
    pub fn into_parts(self) -> (String, BTreeMap<String, Tensor>) {
        (self.header_json(), self.tensors)
    }

    #[doc(hidden)]
    pub fn from_parts(header: &str, tensors: BTreeMap<String, Tensor>) -> Result<Self> {
        let _mode = crate::float_mode::standard();
        let header =
            parse_stamped(header).map_err(|problem| refusal(format!("the state {problem}")))?;
        Ok(Self { header, tensors, extras: BTreeMap::new() })
    }

    fn header_json(&self) -> String {
        serde_json::to_string(&self.header).unwrap_or_default()
    }
}
