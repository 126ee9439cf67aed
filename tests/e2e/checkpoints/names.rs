//! A parameter answers to all of its names.

use gradhook::Between;

use super::{load, run, save, snapshots};
use crate::support::*;

fn named(name: impl Fn(usize) -> String) -> Vec<Parameter> {
    let parameter = |(at, shape): (_, &&[usize])| Parameter::new(name(at), shape, DType::F32);
    MIXED.iter().enumerate().map(parameter).collect()
}

fn plain() -> Vec<Parameter> {
    named(|at| format!("layers.{at}.weight"))
}

fn wrapped() -> Vec<Parameter> {
    named(|at| format!("layers.{at}._checkpoint_wrapped_module.weight"))
}

fn tied(name: &str, alias: &str) -> Vec<Parameter> {
    let mut all = model(MIXED);
    all[0] = Parameter::new(name, MIXED[0], DType::F32).with_aliases([alias]);
    all
}

/// The hook of the first parameter.
fn hook_for(config: Config, model: &[Parameter]) -> String {
    let mut group = Group::new(&config.measure_every(1), model, 2);
    group.seeded_step(0);
    assert_eq!(group.logged(0, Level::Warning), [""; 0]);
    group.ranks[0].layers().remove(0).hook
}

#[test]
fn exclusions_and_rules_take_any_name_with_or_without_wrappers() {
    let tied = tied("embed.weight", "lm_head.weight");
    let cases = [
        (&tied, "embed.*"),
        (&tied, "lm_head.*"),
        (&plain(), "layers.0._checkpoint_wrapped_module.weight"),
        (&wrapped(), "layers.0._checkpoint_wrapped_module.weight"),
        (&wrapped(), "layers.0.weight"),
    ];
    for (model, pattern) in cases {
        assert_eq!(hook_for(builtin("topk").exclude(pattern), model), "dense", "{pattern}");
        let rule = Rule::matching([pattern]).hook("int8");
        assert_eq!(hook_for(builtin("topk").rule(rule), model), "int8", "{pattern}");
    }
}

#[test]
fn a_tied_parameters_state_loads_under_its_other_name() {
    let [mut first, mut second] = [("embed", "head"), ("head", "embed")]
        .map(|(name, alias)| Group::new(&builtin("topk"), &tied(name, alias), 2));
    first.seeded_step(0);
    let all = snapshots(&mut first);
    second.each(|_, reducer| reducer.restore(&all).unwrap());
    assert_eq!(
        second.state("embed", "residual").unwrap(),
        first.state("embed", "residual").unwrap()
    );
    assert!(run(&mut second, 1..3) == run(&mut first, 1..3));
}

#[test]
fn two_saved_parameters_are_not_taken_for_one_tied_one() {
    let parameter = |name| Parameter::new(name, &[4], DType::F32);
    let saved = snapshots(&mut Group::new(&builtin("dense"), &["a", "b"].map(parameter), 1));
    let mut group = Group::new(&builtin("dense"), &[parameter("c").with_aliases(["a", "b"])], 1);
    assert_mentions(group.ranks[0].restore(&saved).unwrap_err(), &["another model"]);
}

#[test]
fn state_of_buckets_rules_and_shares_follows_the_names() {
    let batched = Rule::matching(["*.2.*", "*.5.*"]).hook("powersgd-batched");
    let of_model = Rule::matching(["*.4.*"]).hook(test_hook("misbehaving"));
    let config = builtin("powersgd-batched")
        .exclude("*.1.*")
        .rule(batched.option("start_powerSGD_iter", 0))
        .rule(of_model.option("fault", "model_state"));
    for (between, order) in
        [(Between::Ranks, [0, 1, 2, 3, 4, 5]), (Between::Nodes, [5, 4, 3, 2, 1, 0])]
    {
        let [mut old, mut new] = [wrapped(), plain()].map(|model| {
            let (config, settings) = (config.clone().between(between), Settings::default());
            let mut group =
                Group::with_settings(&config, &model, 4, settings.ranks_per_node(2)).unwrap();
            group.buckets = vec![order.into()];
            group
        });
        let folder = tempfile::tempdir().unwrap();
        run(&mut old, 0..3);
        save(&mut old, folder.path());
        load(&mut new, folder.path());
        let keys = snapshots(&mut new).into_iter().flat_map(|own| own.into_parts().1.into_keys());
        assert_mentions(String::from_iter(keys), &["<bucket", "<rule", "layers.0.weight/residual"]);
        assert!(run(&mut new, 3..6) == run(&mut old, 3..6));
        assert!(
            (0..4).all(|rank| new.logged(rank, Level::Warning) == old.logged(rank, Level::Warning))
        );
    }
}
