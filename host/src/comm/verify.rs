//! Checks at the start that all ranks have the same model, hook and options.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::gather::{contrast_among, share};
use crate::transport::Transport;
use crate::{Error, Parameter, Result, text};

/// What one rank is about to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// A front end's, from which its parameters may follow.
    facts: BTreeMap<String, String>,
    /// Each one's name, shape, dtype and strides, in words.
    parameters: Vec<[String; 4]>,
    hook_name: String,
    hook_digest: String,
    /// Options and the like, as a config would write them.
    settings: BTreeMap<String, String>,
}

impl Manifest {
    pub fn new(
        parameters: &[Parameter],
        hook_name: &str,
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
            facts: BTreeMap::new(),
            parameters: parameters.iter().map(describe).collect(),
            hook_name: hook_name.into(),
            hook_digest: hook_digest.into(),
            settings,
        }
    }

    pub fn with_facts(self, facts: BTreeMap<String, String>) -> Self {
        Self { facts, ..self }
    }

    pub fn digest(&self) -> u64 {
        xxh3_64(&serde_json::to_vec(self).unwrap_or_default())
    }

    /// Says how the manifests of these ranks differ.
    pub fn mismatch(ranks: &[usize], all: &[&Self]) -> Error {
        let other_version = || "all ranks must run the same gradhook version".into();
        Error::Mismatch(difference(ranks, all).unwrap_or_else(other_version))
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

    let ranks = Vec::from_iter(0..transport.world_size());
    Ok(share(transport, own)?
        .and_then(|all| Err(Manifest::mismatch(&ranks, &Vec::from_iter(&all)))))
}

fn difference(ranks: &[usize], manifests: &[&Manifest]) -> Option<String> {
    const SAME_MODEL: &str = "build the same model on every rank";
    let compare = |value: &dyn Fn(&Manifest) -> String, unit| {
        contrast_among(ranks, manifests.iter().copied().map(value), unit)
    };

    let first_of = |table: fn(&Manifest) -> &BTreeMap<String, String>, fix| {
        manifests.iter().flat_map(|manifest| table(manifest).keys()).find_map(|key| {
            let value = |each: &Manifest| table(each).get(key).map_or("none".into(), String::clone);
            Some(format!("for {}, {}; {fix}", text::printable(key), compare(&value, "")?))
        })
    };

    if let Some(found) = first_of(|manifest| &manifest.facts, "set every rank up alike") {
        return Some(found);
    }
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
        let names = compare(&|manifest| format!("the hook {}", manifest.hook_name), "");
        let names = names.map(|names| format!("{names}, so ")).unwrap_or_default();
        return Some(format!(
            "{names}the hook's sha256 differs: {digests}; give every rank the same hook file"
        ));
    }
    first_of(|manifest| &manifest.settings, "give every rank the same config")
}
