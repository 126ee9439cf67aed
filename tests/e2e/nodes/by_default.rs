//! Jobs whose launcher reports their nodes, and that don't say where to compress.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use gradhook::engine::{self, Location};
use gradhook::{Between, LocalTransport, Reducer};

use super::mean_residual;
use crate::support::*;

const TWO_BY_TWO: [u64; 4] = [0, 1, 0, 1];

struct Launched {
    group: Group,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Launched {
    /// As the Python package starts a job. `nodes` has each rank's.
    fn new(config: impl Fn(usize) -> Config + Sync, nodes: &[u64]) -> Self {
        let (model, warnings) = (model(MIXED), Arc::<Mutex<Vec<String>>>::default());
        let transports = LocalTransport::group(nodes.len(), Duration::from_secs(30)).unwrap();
        let mut group = Group::new(&builtin("dense"), &model, 1);
        group.ranks = on_threads(transports, |rank, mut transport| {
            let (config, warnings) = (config(rank), warnings.clone());
            let logged = Settings::default().logger(move |level, text| {
                warnings.lock().unwrap().extend((level == Level::Warning).then(|| text.into()));
            });
            let at = |prefers| logged.clone().locate(Location::Node(nodes[rank]), prefers);
            let job = Ok((&config, &model[..]));
            let prefers = engine::prefers_nodes(job, None, &mut transport, &at(false)).unwrap();
            Reducer::new(&config, &model, transport, at(prefers)).unwrap()
        });
        Self { group, warnings }
    }

    fn on_two_nodes(config: &Config) -> Self {
        Self::new(|_| config.clone(), &TWO_BY_TWO)
    }

    /// Takes a step to find out.
    fn is_between_nodes(&mut self) -> bool {
        let before = self.group.stats().intra_node_bytes;
        self.group.seeded_step(0);
        self.group.stats().intra_node_bytes > before
    }

    fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock().unwrap())
    }
}

#[test]
fn the_built_ins_that_do_not_all_reduce_compress_between_nodes() {
    let all_reduce = ["dense", "fp16", "bf16", "powersgd", "powersgd-batched", "powersgd-adaptive"];
    for hook in BUILTINS {
        let mut job = Launched::on_two_nodes(&builtin(hook));
        assert_eq!(job.take_warnings(), [""; 0], "{hook}");
        assert_eq!(job.is_between_nodes(), !all_reduce.contains(&hook), "{hook}");
    }
}

#[test]
fn a_hook_is_judged_by_what_it_does_after_its_warm_up_and_in_its_rules() {
    let quantized = || Rule::matching(["p5"]).hook("quantize");
    let configs = [
        (builtin("powersgd-quantized").option("start_powerSGD_iter", 1000), true),
        (builtin("powersgd").rule(quantized()), true),
        (builtin("powersgd").rule(quantized()).exclude("p5"), false),
        (builtin("quantize").rule(Rule::matching(["*"]).hook("bf16")), false),
        // It claims no warm-up, and from step 500 gathers more than it all-reduces for the scalar.
        (misbehaving("different_collective").option("step", 500), true),
        (misbehaving("none"), false),
    ];
    for (config, expected) in configs {
        assert_eq!(Launched::on_two_nodes(&config).is_between_nodes(), expected, "{config:?}");
    }
}

#[test]
fn a_job_stays_between_ranks_if_any_rank_says_so_or_it_has_only_one_level() {
    let quantize = builtin("quantize");
    for nodes in [[0, 0, 0, 0], [0, 1, 2, 3]] {
        let mut job = Launched::new(|_| quantize.clone(), &nodes);
        assert!(!job.is_between_nodes() && job.take_warnings().is_empty(), "{nodes:?}");
    }
    let config =
        |rank| if rank == 2 { quantize.clone().between(Between::Ranks) } else { quantize.clone() };
    assert!(!Launched::new(config, &TWO_BY_TWO).is_between_nodes());
}

#[test]
fn unequal_nodes_count_as_equal_ones_do() {
    for nodes in [&[0, 0, 0, 1][..], &[0, 1, 1, 1], &[0, 1, 0, 1, 1]] {
        for (hook, expected) in [("quantize", true), ("auto", true), ("powersgd", false)] {
            let mut job = Launched::new(|_| builtin(hook), nodes);
            assert_eq!(job.take_warnings(), [""; 0], "{hook} on {nodes:?}");
            job.group.seeded_step(0);
            let is_inside = job.group.ranks.iter().any(|rank| rank.stats().intra_node_bytes > 0);
            assert_eq!(is_inside, expected, "{hook} on {nodes:?}");
        }
    }
    let job = Launched::new(|_| misbehaving("bad_root").option("step", 500), &[0, 1, 1, 1]);
    assert_mentions(job.take_warnings().concat(), &["2 nodes of 1 to 3 ranks"]);
}

#[test]
fn a_hook_that_nodes_would_break_stays_between_ranks_with_a_warning() {
    let cases = [("model_state", 0, "could not divide"), ("bad_root", 500, "it fails there")];
    for (fault, step, words) in cases {
        let rule = Rule::matching(["p0"]).hook(test_hook("misbehaving"));
        let rule = rule.option("fault", fault).option("step", step);
        let mut job = Launched::on_two_nodes(&builtin("quantize").rule(rule));
        let [warning] = &job.take_warnings()[..] else { panic!("not one warning") };
        assert_mentions(warning, &["2 nodes of 2 ranks", words]);
        assert!(!job.is_between_nodes());
    }
}

#[test]
fn a_hook_that_fails_between_nodes_on_every_rank_also_gets_the_warning() {
    let mut job = Launched::on_two_nodes(&misbehaving("bad_root").option("step", 500));
    let [warning] = &job.take_warnings()[..] else { panic!("not one warning") };
    assert_mentions(warning, &["might send less between nodes", "it fails there"]);
    assert!(!job.is_between_nodes());
}

#[test]
fn a_swap_keeps_the_first_hooks_level_and_says_once_if_another_was_wanted() {
    let told = builtin("topk").between(Between::Ranks);
    let cases = [
        ("quantize", builtin("powersgd"), None),
        ("quantize", builtin("topk").between(Between::Nodes), None),
        ("quantize", told.clone(), Some("goes on between nodes")),
        ("dense", builtin("powersgd"), None),
        ("dense", told, None),
        ("dense", builtin("quantize"), Some("would send less between nodes")),
    ];
    for (first, next, words) in cases {
        let mut job = Launched::on_two_nodes(&builtin(first));
        for _ in 0..2 {
            job.group.each(|_, reducer| reducer.swap(&next).unwrap());
        }
        let warnings = job.take_warnings();
        assert_eq!(warnings.len(), words.iter().len(), "{first} to {next:?}: {warnings:?}");
        warnings.iter().for_each(|warning| assert_mentions(warning, words.as_slice()));
        assert_eq!(job.is_between_nodes(), first == "quantize");
    }
}

/// The mean over replicas of each slot, by its key.
fn mean_state(group: &mut Group) -> Vec<(String, Vec<f64>)> {
    let mut copies = std::collections::BTreeMap::<_, Vec<Vec<f64>>>::new();
    for reducer in &mut group.ranks {
        for key in reducer.snapshot().unwrap().into_parts().1.into_keys() {
            let (parameter, slot) = key.split_once('/').unwrap();
            let values = reducer.state(parameter, slot).unwrap();
            copies.entry(key).or_default().push(values);
        }
    }
    copies.into_iter().map(|(key, copies)| (key, mean(&copies))).collect()
}

#[test]
fn what_was_saved_between_ranks_loads_whole_though_each_rank_has_only_its_own() {
    for hook in ["powersgd-quantized", "dgc", "topk", "signsgd", "int8", "demo", "sparseloco"] {
        let mut old = Launched::on_two_nodes(&builtin(hook).between(Between::Ranks)).group;
        (0..3).for_each(|step| drop(old.seeded_step(step)));
        let (saved, folders) =
            (mean_state(&mut old), [(); 4].map(|()| tempfile::tempdir().unwrap()));
        let states = old.each(|rank, reducer| {
            reducer.save(folders[rank].path()).unwrap();
            reducer.snapshot().unwrap()
        });
        assert!(!saved.is_empty(), "{hook}");
        for is_in_files in [false, true] {
            let mut new = Launched::on_two_nodes(&builtin(hook));
            new.group.each(|rank, reducer| match is_in_files {
                true => reducer.load(folders[rank].path()).unwrap(),
                false => reducer.restore(&states[rank..=rank]).unwrap(),
            });
            let loaded = mean_state(&mut new.group);
            assert_eq!((loaded.len(), new.group.stats().steps), (saved.len(), 3), "{hook}");
            for ((key, loaded), (saved_key, saved)) in loaded.iter().zip(&saved) {
                assert_eq!(key, saved_key);
                assert_close(loaded, saved, 1e-6, &format!("{hook}'s {key}"));
            }
            assert!(new.is_between_nodes());
            assert_eq!(new.take_warnings(), [""; 0], "{hook}");
        }
    }
}

#[test]
fn as_many_ranks_in_other_nodes_each_need_only_their_own_state() {
    for hook in ["topk", "powersgd-quantized"] {
        let launch = |nodes: [u64; 6]| Launched::new(|_| builtin(hook), &nodes);
        let mut old = launch([0, 0, 0, 1, 1, 1]).group;
        (0..3).for_each(|step| drop(old.seeded_step(step)));
        let (owed, folders) =
            (mean_residual(&mut old, 2), [(); 6].map(|()| tempfile::tempdir().unwrap()));
        let states = old.each(|rank, reducer| {
            reducer.save(folders[rank].path()).unwrap();
            reducer.snapshot().unwrap()
        });
        assert!(owed.iter().any(|&value| value != 0.0), "{hook}");
        for (nodes, count) in [([0, 0, 1, 1, 2, 2], 3), ([0, 1, 0, 1, 0, 1], 2)] {
            for is_in_files in [false, true] {
                let mut new = launch(nodes);
                new.group.each(|rank, reducer| match is_in_files {
                    true => reducer.load(folders[rank].path()).unwrap(),
                    false => reducer.restore(&states[rank..=rank]).unwrap(),
                });
                assert_close(&mean_residual(&mut new.group, count), &owed, 1e-6, hook);
                assert!(new.is_between_nodes());
                assert_eq!(new.take_warnings(), [""; 0], "{hook}");
            }
        }
    }
}

#[test]
fn each_ranks_own_state_goes_back_to_a_hook_that_all_reduces() {
    let mut first = Launched::on_two_nodes(&builtin("topk")).group;
    first.seeded_step(0);
    let states = first.each(|_, reducer| reducer.snapshot().unwrap());
    let mut second = Launched::on_two_nodes(&builtin("powersgd")).group;
    second.each(|rank, reducer| reducer.restore(&states[rank..=rank]).unwrap());
    assert_close(&mean_residual(&mut second, 4), &mean_residual(&mut first, 2), 1e-6, "residual");
}

#[test]
fn one_ranks_state_from_another_step_is_refused_on_all_and_the_job_goes_on() {
    let mut old = Launched::on_two_nodes(&builtin("topk").between(Between::Ranks)).group;
    let states = [0, 1].map(|step| {
        old.seeded_step(step);
        old.each(|_, reducer| reducer.snapshot().unwrap())
    });
    let mut new = Launched::on_two_nodes(&builtin("topk"));
    let loads = new
        .group
        .each(|rank, reducer| reducer.restore(&states[usize::from(rank == 2)][rank..=rank]));
    assert_mentions(same_error(loads), &["different steps or runs"]);
    assert!(new.is_between_nodes());
}
