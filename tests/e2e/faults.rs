//! Guarantees 2 and 3, when it is the hook that goes wrong.

use crate::support::*;

const RANKS: usize = 3;
const MOMENTS: [&str; 4] = ["begin_step", "before_collectives", "after_collectives", "after_read"];

/// Until the fault strikes at step 1, the hook returns twice the mean.
fn healthy_for_a_step(config: &Config, on_failure: OnFailure) -> Group {
    let config = config.clone().option("step", 1).option("gain", 2).on_failure(on_failure);
    let mut group = Group::new(&config, &model(MIXED), RANKS);
    let inputs = group.gradients(0);
    assert_close(&group.step(&inputs), &mean(&scaled(&inputs, 2.0)), 4e-7, "the healthy step");
    group
}

#[track_caller]
fn assert_raises(config: &Config, cause: &[&str]) {
    let mut group = healthy_for_a_step(config, OnFailure::Raise);
    let error = group.failing_step(1);
    assert!(matches!(error, Error::Hook(_)), "{error:?}");
    assert_mentions(&error, &["the hook misbehaving", "at step 1"]);
    assert_mentions(&error, cause);
    assert_eq!(group.failing_step(2), error);
}

#[track_caller]
fn assert_falls_back(config: &Config, cause: &[&str]) {
    let mut group = healthy_for_a_step(config, OnFailure::Dense);
    assert!(group.state("p0", "residual").is_some());
    for step in 1..3 {
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, &cause.join(" "));
    }
    assert_eq!((group.state("p0", "residual"), group.stats().steps), (None, 3));
    let warnings = group.logged(0, Level::Warning);
    assert_eq!(warnings.len(), 1);
    assert_mentions(&warnings[0], cause);
    assert_mentions(&warnings[0], &["residual was dropped"]);
    assert!((1..RANKS).all(|rank| group.logged(rank, Level::Warning) == warnings));
}

#[track_caller]
fn assert_contained(config: &Config, cause: &[&str]) {
    assert_raises(config, cause);
    assert_falls_back(config, cause);
}

#[test]
fn a_crash_on_any_rank_at_any_moment_is_contained() {
    for when in MOMENTS {
        let config = |fault| misbehaving(fault).option("when", when);
        for rank in 0..RANKS as i64 {
            let culprit = format!("on rank {rank} ");
            assert_contained(&config("trap").option("rank", rank), &[&culprit, "unreachable"]);
        }
        assert_contained(&config("panic"), &["on ranks 0, 1 and 2", "faults.rs", "on purpose"]);
    }
}

#[test]
fn an_endless_loop_is_stopped() {
    let config = limited(test_hook("misbehaving"), "guest_seconds = 0.5");
    let config = config.option("fault", "endless_loop").option("rank", 1);
    assert_contained(&config, &["on rank 1", "guest_seconds = 0.5"]);
}

#[test]
fn the_default_limits_stop_every_hog() {
    let cases = [
        ("recursion", "guest_stack_bytes"),
        ("memory_hog", "guest_memory_bytes"),
        ("tensor_hog", "tensor_bytes"),
        ("state_hog", "state_bytes"),
        ("handle_hog", "handles_per_bucket"),
        ("op_hog", "ops_per_bucket"),
        ("work_hog", "work_per_bucket"),
        ("send_hog", "sent_bytes_per_bucket"),
        ("read_hog", "read_bytes_per_bucket"),
        ("log_flood", "log_bytes_per_bucket"),
    ];
    for (fault, limit) in cases {
        assert_contained(&misbehaving(fault).option("rank", 2), &["on rank 2", limit]);
    }
}

#[test]
fn a_rejected_call_is_explained() {
    let cases: [(&str, &[&str]); 6] = [
        ("bad_handle", &["0x3039 is not a tensor handle"]),
        ("stale_handle", &["kept from an earlier call"]),
        ("bad_shape", &["matmul", "[2, 3] and [4, 5]", "in misbehaving::faults::multiply_misfits"]),
        ("bad_slice", &["slice:", "[4]"]),
        ("bad_root", &["broadcast: there is no rank 3 among 3"]),
        ("no_output", &["it wrote no output for `p0`"]),
    ];
    for (fault, cause) in cases {
        for when in MOMENTS {
            assert_contained(&misbehaving(fault).option("rank", 1).option("when", when), cause);
        }
    }
}

#[test]
fn different_collectives_are_shown_side_by_side() {
    let cases = [
        (
            "different_collective",
            "rank 1 has an all-gather of 4 f32 and ranks 0 and 2 have an all-reduce (sum) of 4 f32",
        ),
        ("different_count", "rank 1 has an all-reduce (sum) of 5 f32 and"),
        ("different_dtype", "rank 1 has an all-reduce (sum) of 4 i32 and"),
        ("extra_collective", "rank 1 has an all-reduce (sum) of 4 f32 and"),
    ];
    for (fault, cause) in cases {
        for when in MOMENTS {
            assert_contained(&misbehaving(fault).option("rank", 1).option("when", when), &[cause]);
        }
    }
}

#[test]
fn a_bad_index_is_reported_by_the_next_agreement() {
    let cause = ["on rank 1", "index out of range"];
    for when in MOMENTS {
        let config = misbehaving("bad_index").option("rank", 1).option("when", when);
        let [mut stepping, mut finishing] = [(); 2].map(|()| {
            let mut group = healthy_for_a_step(&config, OnFailure::Raise);
            group.seeded_step(1);
            group
        });
        assert_mentions(stepping.failing_step(2), &cause);
        assert_mentions(same_error(finishing.each(|_, reducer| reducer.synchronize())), &cause);
        assert_falls_back(&config, &cause);
    }
}

#[test]
fn text_from_a_hook_is_escaped() {
    const SHOWN: &str = r"one\u{1b}[2J\ntwo";
    let config = misbehaving("control_characters");
    assert_contained(&config, &[SHOWN]);
    let mut group = Group::new(&config, &model(MIXED), 1);
    group.failing_step(0);
    assert_eq!(group.logged(0, Level::Info), [format!("misbehaving: {SHOWN}")]);
    assert_eq!(Vec::from_iter(group.stats().metrics.keys()), [SHOWN]);
}

#[test]
fn falling_back_covers_every_bucket_dtype_and_scale() {
    let config = misbehaving("trap").option("when", "after_read").option("rank", 0);
    let config = config.option("gain", 2).exclude("p1").on_failure(OnFailure::Dense);
    for dtype in FLOATS {
        let mut group = Group::new(&config, &model_of(dtype, MIXED), RANKS);
        (group.buckets, group.loss_scale) = (vec![vec![5, 4, 1], vec![3, 2, 0]], Some(64.0));
        let inputs = scaled(&group.gradients(0), 64.0);
        assert_close(&group.step(&inputs), &mean(&inputs), 64.0 * epsilon(dtype), "output");
        assert_eq!(group.stats().dense_bytes, (inputs[0].len() * dtype.size()) as u64);
    }
}

#[test]
fn falling_back_is_refused_for_a_hook_that_applies_momentum() {
    let error = Group::refusal(&builtin("dgc").on_failure(OnFailure::Dense));
    assert_mentions(error, &["dgc applies momentum", "on_failure = \"raise\""]);
}

#[test]
fn ranks_may_do_different_local_work_between_the_same_collectives() {
    for work in ["chained_collectives", "local_read"] {
        for (dtype, loss_scale) in [(DType::F32, None), (DType::F16, Some(4.0))] {
            for on_failure in [OnFailure::Raise, OnFailure::Dense] {
                let config = misbehaving(work).option("rank", 1).on_failure(on_failure);
                let mut group = Group::new(&config, &model_of(dtype, MIXED), RANKS);
                group.loss_scale = loss_scale;
                let mut inputs = group.gradients(0);
                assert_close(&group.step(&inputs), &mean(&inputs), epsilon(dtype), work);
                inputs[2][0] = f32::NAN;
                assert!(group.step(&inputs).iter().all(|value| value.is_nan()), "{work}");
                assert_eq!(group.logged(0, Level::Warning), [""; 0]);
            }
        }
    }
}
