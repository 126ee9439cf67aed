//! The plain hooks, and what every built-in must do with dtypes, scales and odd models.

use crate::support::*;

#[test]
fn plain_hooks_give_the_mean_to_their_precision() {
    for (hook, wire) in [("dense", DType::F32), ("fp16", DType::F16), ("bf16", DType::BF16)] {
        for ranks in 1..=4 {
            let mut group = Group::new(&builtin(hook), &model(MIXED), ranks);
            let inputs = group.gradients(0);
            let output = group.step(&inputs);
            assert_close(&output, &mean(&inputs), epsilon(wire), hook);
            assert!(output.iter().all(|&value| rounded(value, wire) == value));
            let stats = group.stats();
            assert_eq!(stats.dense_bytes, 4 * output.len() as u64);
            assert_eq!(stats.sent_bytes, (wire.size() * output.len()) as u64);
            assert_eq!((stats.received_bytes, stats.messages), (stats.sent_bytes, 1));
        }
    }
}

#[test]
fn fp16_divides_before_it_sums() {
    let mut group = Group::new(&builtin("fp16"), &model(&[&[1]]), 4);
    assert_eq!(group.step(&vec![vec![60_000.0]; 4]), [60_000.0]);
}

#[test]
fn fp16_keeps_the_loss_scale_on_the_wire() {
    let mut group = Group::new(&builtin("fp16"), &model(&[&[1]]), 2);
    group.loss_scale = Some(2f32.powi(30));
    assert_eq!(group.step(&[vec![0.5], vec![1.0]]), [0.75]);
}

/// Only the first step is compared, since the output's rounding then enters the residual.
#[test]
fn half_precision_gradients_give_the_f32_result_rounded() {
    for hook in BUILTINS {
        for dtype in [DType::F16, DType::BF16] {
            let mut half = Group::new(&builtin(hook), &model_of(dtype, MIXED), 3);
            let inputs = half.gradients(0);
            let expected = Group::new(&builtin(hook), &model(MIXED), 3).step(&inputs);
            let case = format!("{hook} in {dtype}");
            assert_close(&half.step(&inputs), &wide(&expected), epsilon(dtype), &case);
            assert_eq!(half.stats().dense_bytes, 2 * expected.len() as u64);
        }
    }
}

#[test]
fn a_changing_loss_scale_changes_neither_results_nor_state() {
    for hook in BUILTINS {
        let config = builtin(hook).exclude("p4");
        let [mut plain, mut with_scale] = [(); 2].map(|()| Group::new(&config, &model(MIXED), 2));
        for (scale, step) in [1024.0, 2.0, 4096.0].into_iter().zip(0..) {
            let inputs = plain.gradients(step);
            with_scale.loss_scale = Some(scale);
            let unscaled = scaled(&[with_scale.step(&scaled(&inputs, scale))], 1.0 / scale);
            // Unscaled, the smallest values are subnormal in f16.
            let tolerance = if hook == "fp16" { 2f64.powi(-22) } else { 0.0 };
            assert_close(&unscaled[0], &wide(&plain.step(&inputs)), tolerance, hook);
            assert_eq!(with_scale.residuals(), plain.residuals(), "{hook}");
        }
    }
}

#[test]
fn excluded_parameters_are_averaged_exactly_and_unseen() {
    for hook in BUILTINS {
        let mut group = Group::new(&builtin(hook).exclude("*0").exclude("?5"), &model(MIXED), 3);
        group.buckets = vec![vec![5], vec![1, 2, 0, 3, 4]];
        let mut without = Group::new(&builtin(hook), &model(MIXED)[1..5], 3);
        let (first, last) = (group.span(0), group.span(5));
        for step in 0..2 {
            let inputs = group.gradients(step);
            let (output, exact) = (group.step(&inputs), mean(&inputs));
            assert_close(&output[first.clone()], &exact[first.clone()], 2e-7, hook);
            assert_close(&output[last.clone()], &exact[last.clone()], 2e-7, hook);
            let rest: Vec<_> = inputs.iter().map(|all| all[first.end..last.start].into()).collect();
            assert_eq!(output[first.end..last.start], without.step(&rest), "{hook}");
        }
        assert_eq!(group.state("p0", "residual"), None);
    }
}

#[test]
fn an_exclusion_that_matches_nothing_is_warned_about() {
    let group = Group::new(&builtin("dense").exclude("wte"), &model(MIXED), 1);
    assert_mentions(group.logged(0, Level::Warning).concat(), &["`wte` matches no parameter"]);
}

#[test]
fn scalar_and_empty_parameters_work_alone_and_together() {
    for hook in BUILTINS {
        let mut group = Group::new(&builtin(hook), &model(&[&[0], &[], &[3, 0], &[0, 3]]), 2);
        let [first, second] = match hook {
            "dgc" => [2.0, 0.9 * 2.0 + 2.0],
            "demo" => [1.0; 2],
            _ => [2.0; 2],
        };
        assert_eq!(wide(&group.step(&[vec![1.0], vec![3.0]])), [first], "{hook}");
        group.buckets = vec![vec![0], vec![], vec![3, 2], vec![1]];
        assert_close(&group.step(&[vec![1.0], vec![3.0]]), &[second], 1e-6, hook);
        assert_eq!(group.stats().steps, 2);
    }
}

#[test]
fn zeros_come_back_as_zeros_in_every_dtype() {
    for hook in BUILTINS {
        for dtype in FLOATS {
            let mut group = Group::new(&builtin(hook), &model_of(dtype, MIXED), 3);
            let zeros = scaled(&group.gradients(0), 0.0);
            for _ in 0..3 {
                assert_eq!(group.step(&zeros), zeros[0], "{hook} in {dtype}");
            }
        }
    }
}

#[test]
fn one_model_may_mix_dtypes() {
    let parameters = FLOATS.map(|dtype| Parameter::new(dtype.to_string(), &[9, 7], dtype));
    let mut group = Group::new(&builtin("dense"), &parameters, 2);
    group.buckets =
        gradhook::bucket_ranges(&parameters, 1 << 20).into_iter().map(Vec::from_iter).collect();
    let inputs = group.gradients(0);
    assert_close(&group.step(&inputs), &mean(&inputs), epsilon(DType::BF16), "output");
    assert_eq!(group.stats().sent_bytes, 63 * (4 + 2 + 2));
}
