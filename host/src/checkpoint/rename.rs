//! Gives saved state the names that its parameters have now.
//!
//! A checkpoint may name a parameter with a wrapper's level, or by another name that it is tied to.

use std::collections::{BTreeMap, HashMap};

use super::{CheckpointHeader, SavedOwner, Snapshot};
use crate::job::bucket::layout_digest;
use crate::parameter::without_wrappers;
use crate::{DType, Parameter};

impl Snapshot {
    /// The state of another model stays as it is, and is refused later.
    pub(crate) fn rename_for(&mut self, model: &[Parameter]) {
        let Some(names) = new_names(&self.header, model) else { return };
        let rename = |name: &String| names.get(name).unwrap_or(name).clone();
        let digests = new_digests(&self.header, model, &rename);
        let redigest = |digest: u64| digests.get(&digest).copied().unwrap_or(digest);

        let CheckpointHeader { hook, part, parameters, tensor_parts, slots, layouts, .. } =
            &mut self.header;
        rename_keys(tensor_parts, &rename);
        rename_keys(parameters, &rename);
        rename_keys(layouts, &rename);
        layouts.values_mut().for_each(|digest| *digest = redigest(*digest));
        part.iter_mut().for_each(|part| rename_keys(&mut part.regions, &rename));
        let of_rules = hook.rules.iter_mut().flat_map(|rule| &mut rule.parameters);
        of_rules.chain(&mut hook.excluded).for_each(|name| *name = rename(name));

        let mut keys = HashMap::new();
        for (key, info) in slots.iter_mut() {
            match &mut info.owner {
                SavedOwner::Parameter(name) => *name = rename(name),
                SavedOwner::Layout(digest) | SavedOwner::Rule(digest) => {
                    *digest = redigest(*digest);
                }
                SavedOwner::Model => {}
            }
            keys.insert(key.clone(), info.key());
        }
        let rekey = |key: &String| keys.get(key).unwrap_or(key).clone();
        rename_keys(slots, &rekey);
        rename_keys(&mut self.tensors, &rekey);
    }
}

type Rename<'a> = &'a dyn Fn(&String) -> String;

/// By saved name. None if all are as they were, or if two would become one.
fn new_names(saved: &CheckpointHeader, model: &[Parameter]) -> Option<HashMap<String, String>> {
    if model.iter().all(|parameter| saved.parameters.contains_key(parameter.name())) {
        return None;
    }
    let known = HashMap::<_, _>::from_iter(model.iter().flat_map(|parameter| {
        parameter.names().map(move |name| (without_wrappers(name), parameter.name()))
    }));
    let mut old_names = HashMap::new();
    for old in saved.parameters.keys() {
        let new = known.get(&without_wrappers(old)).copied().unwrap_or(old);
        if old_names.insert(new.to_owned(), old.clone()).is_some() {
            return None;
        }
    }
    Some(old_names.into_iter().map(|(new, old)| (old, new)).collect())
}

/// Rules and layouts go by digests of names, as [`Scope`](crate::job::scope::Scope) makes them.
fn new_digests(saved: &CheckpointHeader, model: &[Parameter], rename: Rename) -> HashMap<u64, u64> {
    let old_and_new =
        |names: &[String]| (digest(names.iter().cloned()), digest(names.iter().map(rename)));
    let rules = Vec::from_iter(saved.hook.rules.iter().map(|rule| old_and_new(&rule.parameters)));
    let mut digests = HashMap::from_iter(rules.iter().copied());

    let places = HashMap::<_, _>::from_iter(model.iter().map(Parameter::name).zip(0..));
    let mut buckets = BTreeMap::<u64, Vec<String>>::new();
    for (name, &layout) in &saved.layouts {
        buckets.entry(layout).or_default().push(name.clone());
    }
    let routes = saved.hook.routes();
    for mut names in buckets.into_values() {
        let (old_rule, new_rule) = routes.get(&*names[0]).map_or((0, 0), |route| rules[route - 1]);
        // The order in a bucket was not saved. A new job starts with the model's, or its reverse.
        names.sort_by_cached_key(|name| places.get(&*rename(name)).copied());
        for _ in 0..2 {
            let (old, new) = old_and_new(&names);
            digests.insert(old ^ old_rule.rotate_left(1), new ^ new_rule.rotate_left(1));
            names.reverse();
        }
    }
    digests
}

fn digest(names: impl Iterator<Item = String>) -> u64 {
    let parameters = Vec::from_iter(names.map(|name| Parameter::new(name, &[], DType::F32)));
    layout_digest(&Vec::from_iter(0..parameters.len()), &parameters)
}

fn rename_keys<T>(map: &mut BTreeMap<String, T>, rename: Rename) {
    *map = std::mem::take(map).into_iter().map(|(key, value)| (rename(&key), value)).collect();
}
