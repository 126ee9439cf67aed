//! What a live job says of each parameter, and of its recent steps.

use gradhook::{Between, Bucket};

use crate::support::*;

/// With whole blocks of the sketch, whole rows, and neither.
const SHAPES: &[&[usize]] =
    &[&[300, 251], &[37, 53], &[37], &[16, 3, 3, 3], &[], &[0, 4], &[64, 9]];

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

#[track_caller]
fn assert_near(found: Option<f64>, expected: f64, case: &str) {
    let found = found.unwrap_or(0.0);
    assert!((found - expected).abs() <= 0.3 * expected + 1e-5, "{case}: {found}, not {expected}");
}

/// Checks the last of three steps against float64, and returns how many errors had a number.
#[track_caller]
fn check_third_step(group: &mut Group, inputs: impl Fn(&Group, u64) -> Vec<Vec<f32>>) -> usize {
    (0..2).for_each(|step| drop(group.step(&inputs(group, step))));
    assert_eq!(group.ranks[0].layers(), []);
    let (inputs, before) = (inputs(group, 2), group.each(|_, rank| rank.stats()));
    let (result, exact) = (group.step(&inputs), mean(&inputs));
    let layers = group.ranks[0].layers();
    assert!(group.ranks.iter().all(|rank| rank.layers() == layers));
    assert_eq!(layers.len(), group.parameters.len());

    // Between nodes, each parameter has a residual on one rank of each.
    let each = if before[0].intra_node_bytes > 0 { 2 } else { 1 };
    let residual = mean(&group.residuals());
    let scale = f64::from(group.loss_scale.unwrap_or(1.0)) * each as f64;
    for (index, layer) in layers.iter().enumerate() {
        let (span, case) = (group.span(index), format!("{} under {}", layer.name, layer.hook));
        assert_eq!((layer.step, layer.error.is_none()), (2, layer.note.is_some()), "{case}");
        let size = norm(span.clone().map(|at| exact[at]));
        if layer.error.is_some() {
            let error = norm(span.clone().map(|at| f64::from(result[at]) - exact[at]));
            assert_near(layer.error, error / size, &case);
        }
        if size > 0.0 {
            assert_near(layer.residual, norm(span.map(|at| residual[at] * scale)) / size, &case);
        }
    }
    let after = group.each(|_, rank| rank.stats());
    let node = || before.iter().zip(&after).take(each);
    let sent: u64 = node().map(|(before, after)| after.sent_bytes - before.sent_bytes).sum();
    let link: u64 = node().map(|(before, after)| after.link_bytes - before.link_bytes).sum();
    // Each layer's count is rounded, and a message of mixed dtypes has padding that is no layer's.
    let messages: u64 = node().map(|(before, after)| after.messages - before.messages).sum();
    let (rounding, padding) = (layers.len() as u64 / 2 + 1, 7 * messages);
    let found = layers.iter().fold([0; 2], |[a, b], one| [a + one.sent_bytes, b + one.link_bytes]);
    for (found, total, padding) in [(found[0], sent, padding), (found[1], link, 2 * padding)] {
        assert!(
            (found..=found + padding + 2 * rounding).contains(&(total + rounding)),
            "{found} of {total}"
        );
    }
    layers.iter().filter(|layer| layer.error.is_some()).count()
}

#[test]
fn each_builtins_errors_residuals_and_bytes_are_the_true_ones() {
    for hook in BUILTINS {
        for config in [builtin(hook), without_momentum(hook)] {
            let mut group = Group::new(&config.measure_every(3), &model(SHAPES), 3);
            group.buckets = vec![vec![6, 5, 4, 3], vec![2, 1, 0]];
            let numbers = check_third_step(&mut group, Group::uneven_gradients);
            let claims = group.ranks[0].claims();
            let is_mean = !claims.applies_momentum && !claims.rescales;
            assert_eq!(numbers, if is_mean { SHAPES.len() - 1 } else { 0 }, "{hook}");
        }
    }
}

#[test]
fn gradients_with_structure_do_not_fool_the_sketch() {
    let patterns: [fn(usize) -> f32; 4] = [
        |_| 1.0,
        |at| (at % 251) as f32 - 100.0,
        |at| (at / 251 % 127) as f32 + 1.0,
        |at| if at % 5000 == 0 { 1.0 } else { 1e-3 },
    ];
    for pattern in patterns {
        let mut group = Group::new(&builtin("topk").measure_every(3), &model(SHAPES), 2);
        let inputs = |group: &Group, _| vec![(0..group.span(6).end).map(pattern).collect(); 2];
        check_third_step(&mut group, inputs);
    }
}

#[test]
fn it_works_between_nodes_under_a_loss_scale_and_with_rules() {
    let rule = Rule::matching(["p1"]).hook("quantize");
    let config = builtin("powersgd").rule(rule).exclude("p6").between(Between::Nodes);
    let settings = Settings::default().ranks_per_node(2);
    let mut group =
        Group::with_settings(&config.measure_every(3), &model(SHAPES), 4, settings).unwrap();
    group.loss_scale = Some(64.0);
    check_third_step(&mut group, Group::gradients);
    let hooks = Vec::from_iter(group.ranks[3].layers().into_iter().map(|layer| layer.hook));
    assert_eq!([&hooks[0], &hooks[1], &hooks[6]], ["powersgd", "quantize", "dense"]);
}

#[test]
fn a_lone_node_counts_a_layer_once() {
    let config = builtin("powersgd").between(Between::Nodes).measure_every(1);
    let settings = Settings::default().ranks_per_node(2);
    let mut group = Group::with_settings(&config, &model(&[&[8, 8]]), 2, settings).unwrap();
    group.seeded_step(0);
    let layer = &group.ranks[1].layers()[0];
    assert_eq!((&*layer.hook, layer.dense_bytes, layer.error), ("dense", 256, Some(0.0)));
}

#[test]
fn a_layers_bytes_are_those_of_its_own_tensors() {
    let mut group = Group::new(&builtin("powersgd").measure_every(4), &model(MIXED), 2);
    (0..4).for_each(|step| drop(group.seeded_step(step)));
    assert!(group.stats().replays > 0);
    let sent = Vec::from_iter(group.ranks[0].layers().iter().map(|layer| layer.sent_bytes / 4));
    assert_eq!(sent, [2 * (37 + 53), 37, 2 * (16 + 27), 1, 12, 2 * (64 + 9)]);
}

#[test]
fn measuring_changes_no_result() {
    for hook in ["powersgd", "dgc", "quantize"] {
        let [mut measured, mut plain] =
            [1, 0].map(|every| Group::new(&builtin(hook).measure_every(every), &model(MIXED), 2));
        for step in 0..5 {
            assert_eq!(bits(&measured.seeded_step(step)), bits(&plain.seeded_step(step)));
        }
        assert_eq!(measured.stats().replays, plain.stats().replays);
        assert_eq!(plain.ranks[0].layers(), []);
    }
}

#[test]
fn an_unused_or_non_finite_layer_keeps_its_figures_and_a_swap_clears_them() {
    let mut group = Group::new(&builtin("int8").measure_every(1), &model(&[&[300], &[300]]), 2);
    group.seeded_step(0);
    let mut inputs = group.gradients(1);
    inputs[1][0] = f32::NAN;
    group.try_step(&inputs).0.into_iter().for_each(Result::unwrap);
    assert_eq!(group.ranks[0].layers()[0].step, 0);
    let before = group.ranks[0].layers();
    group.each(|_, rank| {
        rank.reduce(Bucket::new(&[0, 1], &mut [1f32; 600]).with_used(&[true, false])).unwrap()
    });
    let after = group.ranks[0].layers();
    assert_eq!((after[0].step, &after[1]), (2, &before[1]));
    group.each(|_, rank| rank.swap(&builtin("fp16")).unwrap());
    assert_eq!(group.ranks[0].layers(), []);
}

#[test]
fn recent_stats_cover_the_last_hundred_steps_or_those_since_a_swap() {
    let mut group = Group::new(&builtin("fp16"), &model(&[&[10]]), 2);
    assert_eq!(group.stats().compression, None);
    (0..120).for_each(|step| drop(group.seeded_step(step)));
    let (all, recent) = (group.stats(), group.stats().recent.unwrap());
    assert_eq!((recent.steps, recent.sent_bytes, recent.compression), (100, 2000, Some(2.0)));
    assert!(0.0 < recent.wait_seconds && recent.wait_seconds < all.wait_seconds);
    assert_eq!(group.ranks[0].layers()[0].step, 99);

    group.each(|_, rank| rank.swap(&builtin("dense")).unwrap());
    (0..60).for_each(|step| drop(group.seeded_step(step)));
    let (all, recent) = (group.stats(), group.stats().recent.unwrap());
    assert_eq!((recent.steps, recent.compression, all.compression), (60, Some(1.0), Some(1.5)));
}
