//! Which hooks have made some state.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// State passes unchanged between hooks that are equal in this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub version: String,
    pub sha256: String,
    /// With defaults, as a config would write them.
    pub options: BTreeMap<String, String>,
    pub excluded: Vec<String>,
    pub applies_momentum: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleIdentity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleIdentity {
    pub hook: Identity,
    pub parameters: Vec<String>,
    pub is_linear: bool,
}

impl Identity {
    pub fn of_route(&self, route: usize) -> &Self {
        route.checked_sub(1).map_or(self, |rule| &self.rules[rule].hook)
    }

    /// The route of each parameter that a rule has.
    pub fn routes(&self) -> BTreeMap<&str, usize> {
        let rules = self.rules.iter().zip(1..);
        rules
            .flat_map(|(rule, route)| rule.parameters.iter().map(move |name| (&**name, route)))
            .collect()
    }

    /// What differs from `earlier`, each in words that can follow "with".
    pub fn changes_from(&self, earlier: &Self) -> Vec<String> {
        if self.name != earlier.name {
            return vec![format!("the hook {} in place of {}", self.name, earlier.name)];
        }
        let mut changes = Vec::new();
        // A Python hook's version includes its runtime's.
        if (&self.sha256, &self.version) != (&earlier.sha256, &earlier.version) {
            changes.push(format!("another build of the hook {}", self.name));
        }
        for name in BTreeSet::from_iter(self.options.keys().chain(earlier.options.keys())) {
            let [now, was] =
                [self, earlier].map(|hook| hook.options.get(name).map_or("unset", String::as_str));
            changes.extend((now != was).then(|| format!("{name} = {now} in place of {was}")));
        }
        if self.excluded != earlier.excluded {
            changes.push("other excluded parameters".into());
        }
        if self.rules != earlier.rules {
            changes.push("other rules".into());
        }
        changes
    }
}
