//! Guarantee 4.

use crate::support::*;

#[track_caller]
fn assert_void_then_normal(group: &mut Group, inputs: &[Vec<f32>], case: &str) {
    assert!(group.step(inputs).iter().all(|value| !value.is_finite()), "{case}");
    for reducer in &mut group.ranks {
        for parameter in &group.parameters {
            for slot in ["residual", "momentum", "q"] {
                let state = reducer.state(parameter.name(), slot).unwrap_or_default();
                assert!(state.iter().all(|value| value.is_finite()), "{case}: {slot}");
            }
        }
    }
    let next = group.seeded_step(9);
    assert!(next.iter().all(|value| value.abs() < 10.0), "{case}: the next step is not normal");
    assert!(next[group.span(0)].iter().any(|&value| value != 0.0), "{case}: the next step is 0");
}

#[test]
fn one_bad_element_on_one_rank_voids_the_bucket_everywhere() {
    let poisons = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for hook in BUILTINS {
        for dtype in FLOATS {
            for parameter in 0..MIXED.len() {
                let mut group =
                    Group::new(&builtin(hook).exclude("p4"), &model_of(dtype, MIXED), 3);
                group.loss_scale = (parameter % 2 == 0).then_some(8.0);
                group.seeded_step(0);
                let mut inputs = group.gradients(1);
                inputs[parameter % 3][group.span(parameter).end - 1] = poisons[parameter / 2];
                let case = format!("{hook} in {dtype}, p{parameter}");
                assert_void_then_normal(&mut group, &inputs, &case);
            }
        }
    }
}

#[test]
fn it_holds_when_the_host_is_ready_to_fall_back() {
    for hook in BUILTINS {
        let config = without_momentum(hook);
        let mut group = Group::new(&config.on_failure(OnFailure::Dense), &model(MIXED), 2);
        let mut inputs = group.gradients(0);
        inputs[1][7] = f32::NAN;
        assert_void_then_normal(&mut group, &inputs, hook);
        assert_eq!(group.logged(0, Level::Warning), [""; 0]);
    }
}

#[test]
fn other_buckets_of_the_step_are_untouched() {
    for hook in BUILTINS {
        let [mut clean, mut poisoned] =
            [(); 2].map(|()| Group::new(&builtin(hook), &model(MIXED), 2));
        clean.buckets = vec![vec![0, 1], vec![2, 3, 4, 5]];
        poisoned.buckets = clean.buckets.clone();
        let mut inputs = clean.gradients(0);
        let expected = clean.step(&inputs);
        inputs[1][0] = f32::INFINITY;
        let rest = clean.span(2).start;
        assert_eq!(poisoned.step(&inputs)[rest..], expected[rest..], "{hook}");
    }
}

#[test]
fn overflow_in_the_hooks_own_arithmetic_voids_the_bucket_everywhere() {
    let cases = [
        (builtin("fp16"), DType::F32, 1e6),
        (builtin("powersgd"), DType::F32, f32::MAX),
        (builtin("powersgd").option("use_error_feedback", false), DType::F32, f32::MAX),
        (builtin("powersgd-batched"), DType::F32, f32::MAX),
        (builtin("dgc").option("nesterov", true), DType::F32, f32::MAX),
        (builtin("dgc").option("nesterov", true).option("compress_ratio", 0.99), DType::F16, 6e4),
    ];
    for (index, (config, dtype, huge)) in cases.into_iter().enumerate() {
        let mut group = Group::new(&config, &model_of(dtype, MIXED), 2);
        let mut inputs = group.gradients(0);
        inputs[1][group.span(0)].fill(huge);
        if dtype == DType::F16 {
            inputs[0][group.span(0)].fill(huge);
        }
        assert_void_then_normal(&mut group, &inputs, &format!("case {index}"));
    }
}
