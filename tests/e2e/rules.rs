//! Rules give some parameters another hook.

use gradhook::Between;

use crate::support::*;

const RULED: [usize; 2] = [2, 5];
const OTHERS: [usize; 4] = [0, 1, 3, 4];

/// A rule for `RULED`, whose options are those of `builtin`.
fn rule(hook: &str) -> Rule {
    let rule = Rule::matching(["p2", "p5"]).hook(hook);
    builtin_options(hook).into_iter().fold(rule, |rule, (name, value)| rule.option(name, value))
}

fn in_two_buckets(config: &Config, ranks: usize) -> Group {
    let mut group = Group::new(config, &model(MIXED), ranks);
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    group
}

/// A reducer of its own for some of a group's parameters.
struct Separate {
    group: Group,
    places: Vec<usize>,
}

impl Separate {
    fn new(config: &Config, whole: &Group, share: &[usize]) -> Self {
        let parameters = Vec::from_iter(share.iter().map(|&at| whole.parameters[at].clone()));
        let mut group = Group::new(config, &parameters, whole.ranks.len());
        let own = |bucket: &Vec<_>| bucket.iter().flat_map(|at| share.binary_search(at)).collect();
        group.buckets = whole.buckets.iter().map(own).collect();
        Self { group, places: share.iter().flat_map(|&index| whole.span(index)).collect() }
    }

    #[track_caller]
    fn assert_gives(&mut self, inputs: &[Vec<f32>], result: &[f32], case: &str) {
        let own = |all: &[f32]| Vec::from_iter(self.places.iter().map(|&at| all[at]));
        let expected = self.group.step(&Vec::from_iter(inputs.iter().map(|input| own(input))));
        assert_eq!(bits(&own(result)), bits(&expected), "{case}");
    }
}

/// Agreements and messages in a step.
fn exchanges(group: &mut Group) -> [u64; 2] {
    let before = group.stats();
    group.seeded_step(9);
    [group.stats().agreements - before.agreements, group.stats().messages - before.messages]
}

#[test]
fn each_route_gives_what_a_separate_reducer_does() {
    for shift in [0, 3, 7] {
        for (main, ruled) in BUILTINS.into_iter().zip(BUILTINS.into_iter().cycle().skip(shift)) {
            let case = format!("{main} with {ruled}");
            let mut group = in_two_buckets(&builtin(main).rule(rule(ruled)), 3);
            let mut parts = [(main, &OTHERS[..]), (ruled, &RULED)]
                .map(|(hook, share)| Separate::new(&builtin(hook), &group, share));
            for step in 0..5 {
                let inputs = group.gradients(step);
                let result = group.step(&inputs);
                parts.iter_mut().for_each(|part| part.assert_gives(&inputs, &result, &case));
            }
            let [own, rules] = [0, 1].map(|part| parts[part].group.stats());
            let named = rules.metrics.into_iter().map(|(name, at)| (format!("rule1/{name}"), at));
            assert_eq!(group.stats().metrics, own.metrics.into_iter().chain(named).collect());
            assert_eq!(group.stats().sent_bytes, own.sent_bytes + rules.sent_bytes, "{case}");

            let [together, own, rules] = {
                let [own, rules] = &mut parts;
                [&mut group, &mut own.group, &mut rules.group].map(exchanges)
            };
            assert!(together[0] <= own[0].max(rules[0]), "{case}: {together:?} {own:?} {rules:?}");
            // Messages of different kinds stay apart. The adaptive hook has each bucket run alone.
            let most = match (main, ruled) {
                _ if main == ruled => own[1].max(rules[1]),
                ("powersgd-adaptive", _) => own[1] + 2 * rules[1],
                (_, "powersgd-adaptive") => 2 * own[1] + rules[1],
                _ => own[1] + rules[1],
            };
            assert!(together[1] <= most, "{case}: {together:?} {own:?} {rules:?}");
        }
    }
}

#[test]
fn messages_of_one_kind_are_shared_between_hooks() {
    for (main, ruled) in [("powersgd", "dense"), ("quantize", "int8"), ("topk", "signsgd")] {
        let mut group = in_two_buckets(&builtin(main).rule(rule(ruled)), 3);
        let [mut own, mut rules] = [(main, &OTHERS[..]), (ruled, &RULED)]
            .map(|(hook, share)| Separate::new(&builtin(hook), &group, share).group);
        let [together, own, rules] = [&mut group, &mut own, &mut rules].map(|group| {
            (0..3).for_each(|step| drop(group.seeded_step(step)));
            exchanges(group)
        });
        assert_eq!(together, [0, 1].map(|at| own[at].max(rules[at])), "{main} with {ruled}");
    }
}

#[test]
fn a_file_gives_rules_in_order_and_one_without_a_hook_changes_options() {
    let config = config_file(
        r#"
        [hook]
        use = "powersgd"
        exclude = ["p1"]
        measure_every = 1
        options = { start_powerSGD_iter = 0, matrix_approximation_rank = 1 }
        [[rule]]
        match = "p0"
        options = { matrix_approximation_rank = 3 }
        [[rule]]
        match = ["p0", "p1", "p2", "q*"]
        use = "FP16"
        [[rule]]
        match = ["p2"]
        use = "int8"
        "#,
    );
    let mut group = Group::new(&config, &model(MIXED), 2);
    let sent = |group: &mut Group| {
        group.seeded_step(0);
        let layers = group.ranks[0].layers();
        [0, 1, 2, 5].map(|at| format!("{} {}", layers[at].hook, layers[at].sent_bytes))
    };
    assert_eq!(sent(&mut group), ["powersgd 1080", "dense 148", "fp16 864", "powersgd 292"]);
    let warnings = group.logged(0, Level::Warning);
    assert_eq!(warnings.len(), 2);
    assert_mentions(&warnings[0], &["rule 2's pattern `q*` matches no parameter"]);
    assert_mentions(&warnings[1], &["rule 3 gets no parameter"]);

    let other = config.clone().replaced_by(builtin("bf16"));
    group.each(|_, rank| rank.swap(&other).unwrap());
    assert_eq!(sent(&mut group), ["powersgd 1080", "dense 148", "fp16 864", "bf16 1152"]);
}

#[test]
fn a_bad_rule_is_refused_with_its_line() {
    let cases = [
        ("[rule]\nmatch = 'a'", ["[[rule]]", ":3"]),
        ("[[rule]]\nuse = 'int8'", ["has no patterns", ":3"]),
        ("[[rule]]\nmatches = 'a'", ["did you mean `match`", ":4"]),
        ("[[rule]]\nmatch = 'a'\non_failure = 'dense'", ["move it under [hook]", ":5"]),
        ("[[rule]]\nmatch = 'a'\nuse = 'int9'", [":5: rule.use", "did you mean `int8`"]),
        ("[[rule]]\nmatch = 'a'\noptions = { rank = 1 }", ["in rule 1", ":5"]),
    ];
    for (text, parts) in cases {
        let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
        std::fs::write(&file, format!("[hook]\nuse = 'dense'\n{text}\n")).unwrap();
        assert_mentions(
            Config::new(&file).map_or_else(|error| error, |config| Group::refusal(&config)),
            &parts,
        );
    }
    let outcomes = connect(2, |rank| {
        let config = builtin("dense").rule(rule(["fp16", "bf16"][rank]));
        (config, model(MIXED), Settings::default())
    });
    assert_mentions(same_error(outcomes), &["rule 1's hook", "fp16", "bf16"]);
}

#[test]
fn a_rule_has_limits_of_its_own() {
    let config = |limits: &str, rules: &str| {
        config_file(&format!(
            "[hook]\nuse = 'topk'\n[limits]\n{limits}\n[[rule]]\nmatch = 'p1'\n[rule.limits]\n{rules}"
        ))
    };
    // Each residual fits the limit, and both together would not.
    let group = |config| Group::new(&config, &model(&[&[1000], &[1000]]), 2);
    group(config("state_bytes = 5000", "")).seeded_step(0);
    let error = group(config("", "state_bytes = 100")).failing_step(0);
    assert_mentions(error, &["in topk, of rule 1", "state_bytes = 100"]);
    let error = group(config("ops_per_bucket = 1", "ops_per_bucket = 1000")).failing_step(0);
    assert_mentions(error, &["in topk, outside the rules", "ops_per_bucket = 1"]);
}

#[test]
fn a_checkpoint_with_rules_resumes_exactly() {
    for (main, ruled) in [("powersgd-adaptive", "powersgd-adaptive"), ("dgc", "powersgd-batched")] {
        let (config, folder) = (builtin(main).rule(rule(ruled)), tempfile::tempdir().unwrap());
        let [mut saved, mut resumed] = [0; 2].map(|_| in_two_buckets(&config, 2));
        (0..3).for_each(|step| drop(saved.seeded_step(step)));
        saved.each(|_, rank| rank.save(&folder).unwrap());
        resumed.each(|_, rank| rank.load(&folder).unwrap());
        for step in 3..6 {
            assert_eq!(bits(&resumed.seeded_step(step)), bits(&saved.seeded_step(step)));
        }
        assert_eq!(resumed.stats().metrics, saved.stats().metrics);
        assert_eq!(resumed.logged(0, Level::Warning), saved.logged(0, Level::Warning));
    }
}

#[test]
fn a_swap_leaves_alone_a_rule_that_stays() {
    for ruled in ["powersgd", "powersgd-adaptive", "powersgd-batched", "dgc"] {
        let mut group = in_two_buckets(&builtin("topk").rule(rule(ruled)), 2);
        let mut alone = Separate::new(&builtin(ruled), &group, &RULED);
        let earlier_rule = Rule::matching(["p0"]).hook("fp16");
        let next = builtin("int8").rule(earlier_rule).rule(rule(ruled));
        for step in 0..6 {
            if step == 3 {
                group.each(|_, rank| rank.swap(&next).unwrap());
            }
            let inputs = group.gradients(step);
            alone.assert_gives(&inputs, &group.step(&inputs), ruled);
        }
    }
}

#[test]
fn the_gradient_is_conserved_as_parameters_move_between_routes() {
    let configs = [
        builtin("powersgd"),
        builtin("powersgd").rule(rule("topk")),
        builtin("topk").rule(rule("powersgd-batched")),
        builtin("powersgd").rule(rule("dense")),
        builtin("dense"),
    ];
    let mut group = in_two_buckets(&configs[0], 3);
    let (mut given, mut got) = (vec![0.0; group.span(5).end], vec![0.0; group.span(5).end]);
    for (round, config) in configs.iter().enumerate() {
        group.each(|_, rank| rank.swap(config).unwrap());
        // The last is there until all is paid out.
        for step in 0..if round + 1 < configs.len() { 3 } else { 40 } {
            let inputs = group.gradients(3 * round as u64 + step);
            add(&mut given, &mean(&inputs));
            add(&mut got, &group.step(&inputs));
        }
    }
    assert_close(&got, &given, 1e-5, "the sum of results");
}

#[test]
fn only_the_hook_that_fails_falls_back() {
    for when in ["begin_step", "before_collectives", "after_collectives", "after_read"] {
        for (main, hold_bytes) in [("powersgd", 0), ("topk", 1 << 20), ("powersgd-adaptive", 0)] {
            let faulty = Rule::matching(["p2", "p5"]).hook(test_hook("misbehaving"));
            let faulty = faulty.option("fault", "trap").option("when", when).option("gain", 2);
            // It strikes one rank, in the second bucket.
            let faulty = faulty.option("step", 2).option("rank", 1).option("parameter", 0);
            let config = builtin(main).hold_bytes(hold_bytes);
            let both = config.clone().rule(faulty).on_failure(OnFailure::Dense);
            let mut group = in_two_buckets(&both, 3);
            let mut healthy = Separate::new(&config, &group, &OTHERS);
            let mut exact = Separate::new(&builtin("dense"), &group, &RULED);
            for step in 0..5 {
                let inputs = group.gradients(step);
                let result = group.step(&inputs);
                healthy.assert_gives(&inputs, &result, when);
                if step >= 2 {
                    exact.assert_gives(&inputs, &result, when);
                }
            }
            assert_eq!(group.stats().metrics, healthy.group.stats().metrics);
            let warnings = group.logged(0, Level::Warning);
            assert_eq!(warnings.len(), 1, "{warnings:?}");
            assert_mentions(
                &warnings[0],
                &["on rank 1", "in misbehaving, of rule 1", "That hook's"],
            );
        }
    }
}

#[test]
fn a_hook_that_hears_of_the_failure_in_a_read_goes_on() {
    let reader = Rule::matching(["p2", "p5"]).hook(test_hook("misbehaving")).option("gain", 2);
    let reader = reader.option("fault", "trap").option("when", "after_read").option("step", 1000);
    let faulty = misbehaving("trap").option("rank", 1).option("step", 1);
    let mut group = in_two_buckets(&faulty.rule(reader).on_failure(OnFailure::Dense), 2);
    for step in 0..3 {
        let (inputs, span) = (group.gradients(step), group.span(2));
        let twice = mean(&scaled(&inputs, 2.0));
        assert_close(&group.step(&inputs)[span.clone()], &twice[span], 4e-7, "the rule's");
    }
    assert_eq!(group.logged(0, Level::Warning).len(), 1);
}

#[test]
fn all_nodes_hear_which_hook_has_failed() {
    let faulty = Rule::matching(["p2"]).hook(test_hook("misbehaving")).option("fault", "trap");
    let config = builtin("powersgd").between(Between::Nodes).measure_every(1);
    let failing = config.clone().rule(faulty.option("step", 1).option("rank", 1));
    let configs =
        [failing.on_failure(OnFailure::Dense), config.rule(Rule::matching(["p2"]).hook("dense"))];
    let [mut group, mut reference] = configs.map(|config| {
        Group::with_settings(&config, &model(MIXED), 4, Settings::default().ranks_per_node(2))
            .unwrap()
    });
    for step in 0..3 {
        assert_eq!(group.seeded_step(step), reference.seeded_step(step));
    }
    assert!(group.ranks.iter().all(|rank| rank.layers() == reference.ranks[0].layers()));
}
