//! The host pays an inherited residual out, whole, and in shares that clipping leaves alone.

use gradhook::{Between, Reducer};

use super::swap;
use crate::support::*;

const LONGEST_PAYOUT: u64 = 500;
/// Where the trainer clips, in norms of the mean gradient.
const CLIP: f64 = 1.3;

fn norm(values: &[impl Copy + Into<f64>]) -> f64 {
    wide(values).iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Mostly the same in each step, so that a residual piles up.
fn steady(group: &Group, step: u64) -> Vec<Vec<f32>> {
    let (steady, noise) = (group.gradients(1000), group.gradients(step));
    let mix = |(a, b): (&Vec<f32>, Vec<f32>)| a.iter().zip(b).map(|(a, b)| a + b / 8.0).collect();
    steady.iter().zip(noise).map(mix).collect()
}

fn grow(mut group: Group) -> Group {
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    (0..20).for_each(|step| drop(group.step(&steady(&group, step))));
    group
}

fn grown(config: &Config) -> Group {
    grow(Group::new(config, &model(MIXED), 2))
}

fn is_paying(group: &mut Group) -> bool {
    let has_one = |rank: &mut Reducer| {
        (0..MIXED.len()).any(|index| rank.state(&format!("p{index}"), "<payout>").is_some())
    };
    group.ranks.iter_mut().any(has_one)
}

/// Trains with clipping through a `change`. Returns the share of the residual that was lost.
fn lost_to_clipping(group: &mut Group, change: impl FnOnce(&mut Group)) -> f64 {
    let mut owed = mean(&group.residuals());
    let inherited = norm(&owed);
    assert!(inherited > 5.0 * norm(&mean(&steady(group, 0))), "the residual is too small to tell");
    change(group);
    for step in 20..130 {
        let inputs = steady(group, step);
        let (exact, result) = (mean(&inputs), group.step(&inputs));
        let kept = (CLIP * norm(&exact) / norm(&result)).min(1.0);
        add(&mut owed, &exact);
        add(&mut owed, &Vec::from_iter(wide(&result).iter().map(|value| -value * kept)));
    }
    assert!(!is_paying(group));
    let held = mean(&group.residuals());
    assert!(norm(&held) < inherited / 10.0, "the residual is still held");
    norm(&Vec::from_iter(owed.iter().zip(held).map(|(owed, held)| owed - held))) / inherited
}

fn changes() -> Vec<(Config, Config)> {
    let (topk, powersgd, dgc) = (builtin("topk"), builtin("powersgd"), without_momentum("dgc"));
    let dense_epoch = dgc.clone().option("warmup_epochs", 1).option("warmup_coeff", 1.0);
    let high_rank = powersgd.clone().option("matrix_approximation_rank", 37);
    let rule = |hook| builtin("dense").rule(Rule::matching(["p0", "p5"]).hook(hook));
    vec![
        (topk.clone(), builtin("dense")),
        (topk.clone(), builtin("int8")),
        (topk.clone(), topk.clone().option("compress_ratio", 0.9)),
        (topk.clone(), topk.clone().exclude("*")),
        (topk, Config::new("powersgd-batched").unwrap()),
        (powersgd.clone(), powersgd.clone().option("start_powerSGD_iter", 1000)),
        (powersgd.clone(), high_rank.clone()),
        (powersgd, high_rank.option("min_compression_rate", 0)),
        (dgc, dense_epoch),
        (rule("topk"), rule("powersgd")),
    ]
}

#[test]
fn clipping_takes_nothing_at_a_swap_or_a_load() {
    for (case, (old, new)) in changes().into_iter().enumerate() {
        let swapped = lost_to_clipping(&mut grown(&old), |group| swap(group, &new));
        let loaded = lost_to_clipping(&mut grown(&old), |group| {
            let snapshots = group.each(|_, reducer| reducer.snapshot().unwrap());
            *group = Group::new(&new, &model(MIXED), 2);
            group.each(|_, reducer| reducer.restore(&snapshots).unwrap());
        });
        assert!(swapped < 1e-5 && loaded < 1e-5, "case {case}: {swapped} and {loaded} were lost");
    }
}

#[test]
fn clipping_takes_most_of_what_is_handed_over_at_once() {
    for hook in ["dense", "int8"] {
        let lost = lost_to_clipping(&mut grown(&builtin("topk")), |group| {
            group.each(|_, reducer| reducer.swap_spread_over(&builtin(hook), 1).unwrap());
        });
        assert!(lost > 0.7, "{hook}: {lost}");
    }
}

#[test]
fn a_residual_that_a_checkpoint_holds_in_a_warm_up_is_paid_out() {
    let warm_up = builtin("powersgd").option("start_powerSGD_iter", 1000);
    let as_if_in_warm_up = |_, reducer: &mut Reducer| {
        let (header, tensors) = reducer.snapshot().unwrap().into_parts();
        let edited =
            header.replace(r#""start_powerSGD_iter":"0""#, r#""start_powerSGD_iter":"1000""#);
        gradhook::Snapshot::from_parts(&edited, tensors).unwrap()
    };
    let lost = lost_to_clipping(&mut grown(&builtin("powersgd")), |group| {
        let snapshots = group.each(as_if_in_warm_up);
        *group = Group::new(&warm_up, &model(MIXED), 2);
        group.each(|_, reducer| reducer.restore(&snapshots).unwrap());
        assert_eq!(group.logged(0, Level::Warning), [""; 0], "the options must be the same");
    });
    assert!(lost < 1e-5, "{lost}");
}

#[test]
fn options_that_send_little_more_leave_the_residual_with_the_hook() {
    for (ratio, pays) in [(0.01, false), (0.06, false), (0.1, true)] {
        let mut group = grown(&builtin("topk"));
        let own = group.state("p0", "residual");
        group.each(|_, reducer| reducer.set_options([("compress_ratio", ratio.into())]).unwrap());
        assert_eq!(group.state("p0", "<payout>").is_some(), pays, "{ratio}");
        assert_eq!(group.state("p0", "residual"), own.filter(|_| !pays), "{ratio}");
    }
}

#[test]
fn a_residual_that_the_same_hook_stops_keeping_is_paid_out() {
    let mut group = grown(&builtin("powersgd"));
    let mut owed = mean(&group.residuals());
    swap(&mut group, &builtin("powersgd").option("use_error_feedback", false));
    let zeros = scaled(&group.gradients(0), 0.0);
    (0..LONGEST_PAYOUT).for_each(|_| add(&mut owed, &scaled(&[group.step(&zeros)], -1.0)[0]));
    assert!(norm(&owed) < 1e-2 && !is_paying(&mut group), "{}", norm(&owed));
}

#[test]
fn a_payout_ends_in_time_if_gradients_vanish_and_outlasts_a_warm_up() {
    let warm_up = builtin("powersgd").option("start_powerSGD_iter", 23);
    for (new, decay) in [(builtin("dense"), 0.0), (builtin("dense"), 0.7), (warm_up, 0.9f32)] {
        let mut group = grown(&builtin("topk"));
        let mut owed = mean(&group.residuals());
        swap(&mut group, &new);
        for step in 1..=LONGEST_PAYOUT {
            let inputs = scaled(&steady(&group, step), decay.powi(step as i32));
            add(&mut owed, &mean(&inputs));
            add(&mut owed, &scaled(&[group.step(&inputs)], -1.0)[0]);
        }
        assert!(!is_paying(&mut group), "{decay}");
        assert_close(&mean(&group.residuals()), &owed, 1e-3, "what is left");
    }
}

#[test]
fn a_checkpoint_in_mid_payout_resumes_exactly() {
    for (hook, steps) in [("dense", 0), ("dense", 1), ("int8", 7)] {
        let (mut group, folder) = (grown(&builtin("topk")), tempfile::tempdir().unwrap());
        swap(&mut group, &builtin(hook));
        (0..steps).for_each(|step| drop(group.seeded_step(step)));
        group.each(|_, reducer| reducer.save(&folder).unwrap());
        let mut resumed = Group::new(&builtin(hook), &model(MIXED), 2);
        resumed.buckets = group.buckets.clone();
        resumed.each(|_, reducer| reducer.load(&folder).unwrap());
        assert!(is_paying(&mut resumed));
        for step in 0..80 {
            assert!(bits(&resumed.seeded_step(step)) == bits(&group.seeded_step(step)), "{step}");
        }
        assert!(!is_paying(&mut resumed));
    }
}

#[test]
fn a_step_that_is_not_finite_takes_none_of_it_and_a_spike_little() {
    for spread_over in [None, Some(3)] {
        let mut group = grown(&builtin("topk"));
        group.each(|_, reducer| match spread_over {
            None => reducer.swap(&builtin("dense")).unwrap(),
            Some(steps) => reducer.swap_spread_over(&builtin("dense"), steps).unwrap(),
        });
        (0..2).for_each(|step| drop(group.seeded_step(step)));
        let owed = mean(&group.residuals());
        // One bucket is still finite, and the trainer skips that too.
        let mut inputs = group.gradients(2);
        inputs[1][0] = f32::NAN;
        (0..2).for_each(|_| assert!(group.step(&inputs)[0].is_nan()));
        assert_eq!(mean(&group.residuals()), owed);

        group.step(&scaled(&group.gradients(3), 1e6));
        let left = norm(&mean(&group.residuals())) / norm(&owed);
        assert!(if spread_over.is_some() { left == 0.0 } else { left > 0.9 }, "{left}");
    }
}

#[test]
fn it_is_paid_in_16_bits_under_a_loss_scale_and_across_node_shares() {
    let in_nodes = Settings::default().ranks_per_node(2);
    let config = |hook| builtin(hook).between(Between::Nodes);
    let parameters = model_of(DType::BF16, MIXED);
    let mut group = grow(Group::with_settings(&config("topk"), &parameters, 4, in_nodes).unwrap());
    // Each element is with one of a node's two ranks.
    let owed = Vec::from_iter(mean(&group.residuals()).iter().map(|half| 2.0 * half));
    swap(&mut group, &config("dense"));
    group.loss_scale = Some(1024.0);
    let (ones, mut paid) = (vec![vec![1024.0; owed.len()]; 4], vec![0.0; owed.len()]);
    for _ in 0..60 {
        let share = Vec::from_iter(group.step(&ones).iter().map(|value| value / 1024.0 - 1.0));
        assert!(norm(&share) < 0.26 * (owed.len() as f64).sqrt());
        add(&mut paid, &share);
    }
    assert!(!is_paying(&mut group));
    assert_close(&paid, &owed, 30.0 * epsilon(DType::BF16), "the shares");
}

/// In its second epoch this hook sends too much of `p0`, which is in the second bucket.
#[test]
fn a_fallback_pays_out_the_residuals_that_the_failed_step_had_not_begun_on() {
    let config = config_file(
        "[hook]\nuse = 'dgc'\non_failure = 'dense'\n[limits]\nsent_bytes_per_bucket = 5000\n",
    );
    let config = config.option("momentum", 0).option("sample_ratio", 1).option("warmup_epochs", 2);
    let config = config.option("warmup_coeff", gradhook::Value::Numbers(vec![0.05, 1.0]));
    for (hold_bytes, lost, fate) in
        [(1 << 30, &[][..], "residual is paid out"), (0, &[0, 4, 5], "is paid out elsewhere")]
    {
        let mut group = grown(&config.clone().hold_bytes(hold_bytes));
        group.buckets = vec![vec![5, 4, 3], vec![1, 0], vec![2]];
        let mut owed = mean(&group.residuals());
        lost.iter().for_each(|&index| owed[group.span(index)].fill(0.0));
        group.set_epoch(1);
        for step in 0..80 {
            let inputs = group.gradients(step);
            add(&mut owed, &mean(&inputs));
            add(&mut owed, &scaled(&[group.step(&inputs)], -1.0)[0]);
        }
        assert!(norm(&owed) < 1e-3 && !is_paying(&mut group), "{}", norm(&owed));
        assert_mentions(group.logged(0, Level::Warning).concat(), &["averaged exactly", fate]);
    }
}
