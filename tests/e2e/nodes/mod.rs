//! Exact averaging inside a node, and the hook between nodes.

mod by_default;
mod failures;
mod results;
mod state;
mod unequal;

use gradhook::Between;

use crate::support::*;

#[track_caller]
fn in_nodes(config: &Config, parameters: &[Parameter], nodes: usize, each: usize) -> Group {
    let (config, settings) = (config.clone().between(Between::Nodes), Settings::default());
    Group::with_settings(&config, parameters, nodes * each, settings.ranks_per_node(each)).unwrap()
}

fn mean_residual(group: &mut Group, nodes: usize) -> Vec<f64> {
    let ranks = group.ranks.len() as f64;
    mean(&group.residuals()).into_iter().map(|mean| mean * ranks / nodes as f64).collect()
}

/// The indices of the parameters that a rank compresses.
fn share(group: &mut Group, rank: usize) -> Vec<usize> {
    let (header, _) = group.ranks[rank].snapshot().unwrap().into_parts();
    let header: serde_json::Value = serde_json::from_str(&header).unwrap();
    let is_own = |&index: &usize| !header["part"]["regions"][format!("p{index}")].is_null();
    (0..group.parameters.len()).filter(is_own).collect()
}

/// A job with one rank for each of the group's `nodes`, that has only a share, in the same buckets.
fn one_level(config: &Config, group: &Group, share: &[usize], nodes: usize) -> Group {
    let parameters = Vec::from_iter(share.iter().map(|&at| group.parameters[at].clone()));
    let mut alone = Group::new(config, &parameters, nodes);
    let own =
        |bucket: &Vec<_>| bucket.iter().filter_map(|at| share.binary_search(at).ok()).collect();
    alone.buckets = group.buckets.iter().map(own).filter(|own: &Vec<_>| !own.is_empty()).collect();
    alone
}
