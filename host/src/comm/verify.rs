//! Checks at the start that all ranks have the same model, hook and options.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::gather::{contrast, share};
use crate::transport::Transport;
use crate::{Error, Parameter, Result, text};

/// What one rank is about to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// Each one's name, shape, dtype and strides, in words.
    parameters: Vec<[String; 4]>,
    hook_digest: String,
    /// Options and the like, as a config would write them.
    settings: BTreeMap<String, String>,
}

impl Manifest {
    pub fn new(
        parameters: &[Parameter],
        hook_digest: &str,
        settings: BTreeMap<String, String>,
    ) -> Self {
        let describe = |parameter: &Parameter| {
            let strides = match parameter.shard() {
                Some(shard) => format!("shards along axis {}", shard.axis),
                None => format!("the strides {:?}", parameter.effective_strides()),
            };
            let shape = format!("the shape {:?}", parameter.whole_shape());
            [format!("`{}`", parameter.name()), shape, parameter.dtype().to_string(), strides]
        };
        Self {
            parameters: parameters.iter().map(describe).collect(),
            hook_digest: hook_digest.into(),
            settings,
        }
    }
}

/// A rank that could not get ready takes part with its error, so that no other waits for it.
/// The outer error is the link's.
pub fn verify(transport: &mut dyn Transport, own: Result<Manifest>) -> Result<Result<()>> {
    let digest = xxh3_128(&serde_json::to_vec(&own).unwrap_or_default()).to_le_bytes();
    let mut digests = vec![0; digest.len() * transport.world_size()];
    transport.all_gather(&digest, &mut digests)?;
    if digests.chunks(digest.len()).all(|other| other == digest) {
        return Ok(own.map(drop));
    }

    let other_version = || "all ranks must run the same gradhook version".into();
    Ok(share(transport, own)?
        .and_then(|all| Err(Error::Mismatch(difference(&all).unwrap_or_else(other_version)))))
}

fn difference(manifests: &[Manifest]) -> Option<String> {
    const SAME_MODEL: &str = "build the same model on every rank";
    let compare =
        |value: &dyn Fn(&Manifest) -> String, unit| contrast(manifests.iter().map(value), unit);

    if let Some(counts) = compare(&|manifest| manifest.parameters.len().to_string(), " parameters")
    {
        return Some(format!("{counts}; {SAME_MODEL}"));
    }
    for (index, [name, ..]) in manifests.first()?.parameters.iter().enumerate() {
        let field = |at: usize| compare(&|manifest| manifest.parameters[index][at].clone(), "");
        if let Some(names) = field(0) {
            return Some(format!("as parameter {index}, {names}; {SAME_MODEL}"));
        } else if let Some(layouts) = (1..4).find_map(field) {
            let name = text::printable(name);
            return Some(format!("for the parameter {name}, {layouts}; {SAME_MODEL}"));
        }
    }
    if let Some(digests) = compare(&|manifest| manifest.hook_digest.clone(), "") {
        return Some(format!(
            "the hook's sha256 differs: {digests}; give every rank the same hook file"
        ));
    }
    manifests.iter().flat_map(|manifest| manifest.settings.keys()).find_map(|key| {
        let values = compare(
            &|manifest| manifest.settings.get(key).map_or("none".into(), String::clone),
            "",
        )?;
        Some(format!("for {}, {values}; give every rank the same config", text::printable(key)))
    })
}
