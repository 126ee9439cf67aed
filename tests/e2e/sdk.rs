//! The `tour` hook checks each op itself. These tests check what only the caller knows.

use crate::support::*;

fn tour() -> Config {
    Config::new(test_hook("tour")).unwrap()
}

#[test]
fn every_sdk_call_means_the_same_to_the_host() {
    for ranks in [1, 2, 5] {
        let mut group = Group::new(&tour(), &model(MIXED), ranks);
        let inputs = group.gradients(0);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "output");
        assert_eq!(group.stats().metrics["checks"], 123.0);
    }
}

#[test]
fn the_hook_sees_the_job_as_the_trainer_set_it() {
    let parameters = [
        Parameter::new("conv", &[2, 3, 4, 5], DType::BF16).with_strides(&[60, 1, 15, 3]),
        Parameter::new("hidden", &[1], DType::BF16),
        Parameter::new("scalar", &[], DType::BF16),
    ];
    let mut group = Group::new(&tour().exclude("hidden"), &parameters, 2);
    group.seeded_step(0);
    assert_eq!(group.stats().metrics["lr"], -1.0);
    let described = ["tour: conv [2, 4, 5, 3] BF16 120 [2, 60]", "tour: scalar [] BF16 1 [1, 1]"];
    assert_eq!(group.logged(1, Level::Info), described);
    let warnings = group.logged(1, Level::Warning);
    assert_eq!((warnings.len(), &*warnings[1]), (3, "tour: conv"));
    assert_mentions(&warnings[0], &["whole gradients until step 1"]);
    assert_mentions(&warnings[2], &["moves more bytes than plain averaging"]);

    group.set_epoch(7);
    group.ranks[1].set_value("lr", 0.25);
    group.loss_scale = Some(8.0);
    group.step(&vec![vec![24.0; 122]; 2]);
    let metrics = group.ranks[1].stats().metrics;
    let names = ["rank", "world_size", "step", "epoch", "loss_scale", "lr", "largest_input"];
    assert_eq!(names.map(|name| metrics[name]), [1.0, 2.0, 1.0, 7.0, 8.0, 0.25, 3.0]);
    assert_eq!(group.ranks[1].state("conv", "own"), Some(vec![1.0; 2]));
}

#[test]
fn only_a_layouts_state_ends_with_the_layout() {
    let mut group = Group::new(&tour(), &model(&[&[3], &[3]]), 2);
    let mut counts_after = |buckets: &[&[usize]]| {
        group.buckets = buckets.iter().map(|bucket| bucket.to_vec()).collect();
        group.seeded_step(0);
        let metrics = group.stats().metrics;
        ["steps_begun", "model_claims", "parameter_claims", "layout_claims"].map(|key| metrics[key])
    };
    assert_eq!(counts_after(&[&[0, 1]]), [1.0, 1.0, 1.0, 1.0]);
    assert_eq!(counts_after(&[&[0, 1]]), [2.0, 2.0, 2.0, 2.0]);
    assert_eq!(counts_after(&[&[1], &[0]]), [3.0, 4.0, 3.0, 1.0]);
    assert_eq!(counts_after(&[&[0, 1]]), [4.0, 5.0, 4.0, 1.0]);
}

#[test]
fn options_of_every_type_arrive_and_claims_come_back() {
    let config = tour()
        .option("flag", true)
        .option("signed", -5)
        .option("count", 4.0)
        .option("number", 2)
        .option("text", "é")
        .option("list", vec![1.0, 0.25])
        .option("either", 0.5);
    let group = Group::new(&config, &model(MIXED), 1);
    let expected = "tour: Options { flag: true, signed: -5, count: 4, number: 2.0, text: \"é\", \
                    list: [1.0, 0.25], either: Some(Number(0.5)), draw_below: None, \
                    misfit: None }";
    assert_eq!(group.logged(0, Level::Debug), [expected]);
    let claims = group.ranks[0].claims();
    assert!(claims.applies_momentum && claims.conserves);
    assert_eq!((claims.learning_rate, claims.first_compressed_step), (Some(2.0), 4));

    let too_large = Group::refusal(&tour().option("count", 1i64 << 32));
    assert_mentions(too_large, &["`count` must be at most 4294967295"]);
}

#[test]
fn a_number_outside_an_options_range_is_refused_with_the_range() {
    let cases = [
        (tour().option("draw_below", 0), "`draw_below` must be at least 1"),
        (tour().option("number", 0), "`number` must be above 0 and below 10"),
        (tour().option("number", 10), "`number` must be above 0 and below 10"),
        (tour().option("list", vec![1.0, 1.5]), "`list` must be from 0 to 1"),
        (tour().option("text", ""), "`text` must not be empty"),
    ];
    for (config, message) in cases {
        assert_mentions(Group::refusal(&config), &[message]);
    }
}

#[test]
fn what_fp8_and_blocks_cant_do_is_refused_with_a_fix() {
    let cases = [
        ("fp8_sum", "f8e4m3 is too coarse to reduce; cast to bf16"),
        ("fp8_state", "state can't be f8e5m2; keep it in bf16"),
        ("to_blocks", "[6] can't be cut into blocks of [2, 2]; that takes a matrix"),
    ];
    for (op, message) in cases {
        let mut group = Group::new(&tour().option("misfit", op), &model(&[&[3]]), 2);
        assert_mentions(group.failing_step(0), &[message]);
    }
}

#[test]
fn a_wrong_shape_is_reported_with_the_op_the_shapes_and_the_hooks_function() {
    let cases: [(&str, &[&str]); 20] = [
        ("assign", &["assign:", "[4, 5]", "[2, 3]"]),
        ("add", &["assign: in an addition", "[2, 3] and [4, 5]"]),
        ("compare", &["evaluate: in a comparison", "[2, 3] and [4, 5]"]),
        ("select", &["in a select", "[2, 3] and [4, 5]"]),
        ("matmul", &["matmul", "[2, 3] and [4, 5]"]),
        ("hadamard", &["hadamard needs", "[2, 3]"]),
        ("bucketize", &["a table is a vector", "[4, 5]"]),
        ("reduce", &["[2, 3] has no axis 2 to reduce"]),
        ("reshape", &["reshape:", "[2, 3]", "[4, 5]"]),
        ("slice", &["slice:", "2..4", "[2, 3]"]),
        ("permute", &["permute:", "[0, 0]", "[2, 3]"]),
        ("broadcast", &["broadcast:", "[2, 3]", "[4, 5]"]),
        ("orthonormalize", &["orthonormalize:", "[2, 3]"]),
        ("select_above", &["compact:", "[4, 5]", "[2, 1]"]),
        ("top_k", &["top-k:", "4 elements from rows of 3"]),
        ("gather", &["gather:", "[2, 3] and [4, 5]"]),
        ("scatter", &["scatter:", "[2, 3]", "[4, 5]"]),
        ("unpack", &["unpack:", "take 4 bytes, not 3"]),
        ("upload", &["upload:", "[2, 3]"]),
        ("all_to_all", &["all-to-all:", "2 ranks", "[4, 5]"]),
    ];
    for (op, parts) in cases {
        let error = Group::new(&tour().option("misfit", op), &model(&[&[3]]), 2).failing_step(0);
        assert_mentions(&error, parts);
        assert_mentions(&error, &["(in tour::misfits::call)"]);
    }
}
