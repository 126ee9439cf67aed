//! Which parameters each route has. Route 0 is the config's own hook, and route n its n-th rule.

use super::bucket::layout_digest;
use super::state::Owner;
use crate::Parameter;

/// One route's part of the model. Parameters are given by their index in it, in order.
#[derive(Default)]
pub struct Scope {
    /// On this rank or another.
    pub parameters: Vec<usize>,
    /// Those that the hook sees on this rank.
    pub visible: Vec<usize>,
    pub visible_elements: usize,
    /// What a rule's state goes by, so that it follows the rule to another place in the list.
    digest: Option<u64>,
}

impl Scope {
    /// Of the state that the hook keeps for its whole model.
    pub fn owner(&self) -> Owner {
        self.digest.map_or(Owner::Model, Owner::Rule)
    }

    /// The digest of the route's part of a bucket.
    pub fn layout(&self, present: &[usize], model: &[Parameter]) -> u64 {
        layout_digest(present, model) ^ self.digest.unwrap_or(0).rotate_left(1)
    }
}

pub struct Scopes {
    pub all: Vec<Scope>,
    /// None for a parameter that is excluded.
    routes: Vec<Option<usize>>,
}

impl Scopes {
    /// `routes` and `share` have an entry for each parameter.
    pub fn new(
        routes: Vec<Option<usize>>,
        rules: usize,
        share: &[bool],
        model: &[Parameter],
    ) -> Self {
        let scope = |route| {
            let parameters =
                Vec::from_iter((0..model.len()).filter(|&index| routes[index] == Some(route)));
            let visible = Vec::from_iter(parameters.iter().copied().filter(|&index| share[index]));
            Scope {
                digest: (route > 0).then(|| layout_digest(&parameters, model)),
                visible_elements: visible.iter().map(|&index| model[index].numel()).sum(),
                parameters,
                visible,
            }
        };
        Self { all: (0..=rules).map(scope).collect(), routes }
    }

    pub fn route_of(&self, parameter: usize) -> Option<usize> {
        self.routes[parameter]
    }

    pub fn is_rules_metric(&self, name: &str) -> bool {
        (1..self.all.len()).contains(&route_of_metric(name))
    }
}

pub fn route_of_metric(name: &str) -> usize {
    let number = name.strip_prefix("rule").and_then(|rest| rest.split_once('/'));
    number.and_then(|(number, _)| number.parse().ok()).unwrap_or(0)
}
