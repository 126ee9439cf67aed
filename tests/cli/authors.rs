//! `--profile` and `--debug`.

use serde_json::{Value, json};

use crate::{Folder, assert_mentions, number};

fn passes(report: &Value) -> &[Value] {
    report["profile"]["passes"].as_array().unwrap()
}

#[track_caller]
fn pass_that_starts_with<'a>(report: &'a Value, op: &str) -> &'a Value {
    let pass = passes(report).iter().find(|pass| pass["ops"][0] == op);
    pass.unwrap_or_else(|| panic!("no pass starts with {op}: {:#}", report["profile"]))
}

#[test]
fn a_profile_names_the_fused_ops_and_why_others_are_apart() {
    let folder = Folder::with_test_hook("passes");
    let profile =
        |work| folder.json(&format!("run passes.wasm --steps 2 --profile -o work={work}"));
    let report = profile("fused");
    let fused = pass_that_starts_with(&report, "assign(abs)");
    assert_eq!((&fused["ops"][1], &fused["count"]), (&json!("assign(sqrt)"), &json!(3.0)));

    for (work, op, reason) in [
        ("fused", "assign(abs)", "no earlier pass"),
        ("transposed", "assign(sqrt)", "in another order"),
        ("sliced", "assign(sqrt)", "another number of elements"),
        ("long", "assign(sqrt)", "full, with 12 ops"),
        ("selected", "assign(sqrt)", "nothing can fuse after"),
        ("orthonormal", "orthonormalize", "never fuses"),
        ("awaited", "assign(sqrt)", "another op waits"),
        ("sent", "assign(sqrt)", "waits for a collective"),
    ] {
        let report = profile(work);
        let pass = pass_that_starts_with(&report, op);
        assert_mentions(format!("{work}: {}", pass["not_fused_because"]), &[reason]);
        assert_eq!(pass["after_messages"], u8::from(work == "sent"), "{work}");
    }
}

#[test]
fn a_profile_changes_no_result_and_finds_the_costly_pass() {
    let (folder, run) = (Folder::with_test_hook("passes"), "run --ranks 1 --steps 20");
    let (plain, profiled) = (folder.json(run), folder.json(&format!("{run} --profile")));
    assert_eq!(plain["weights_sha256"], profiled["weights_sha256"]);
    assert!(plain.get("profile").is_none());

    let report = folder.json(&format!("{run} passes.wasm -o work=orthonormal --profile"));
    let (profile, costly) = (&report["profile"], pass_that_starts_with(&report, "orthonormalize"));
    assert_eq!(profile["gradient_bytes"], 4 * 85_002);
    let total: f64 = passes(&report).iter().map(|pass| number(pass, "seconds")).sum();
    assert!(number(costly, "seconds") > 0.5 * total && number(costly, "copies") > 5.0, "{profile}");
    assert!(20.0 * total < number(&report, "wall_seconds"));

    let text = folder.run(&format!("{run} --profile")).stdout;
    assert_mentions(text, &["gradients' 340.01 kB", "copies", "matmul", "a new pass: "]);
    folder.refuses("run --profile --device cuda", &["add --device cpu"]);
}

#[test]
fn debug_shows_each_ranks_log_in_which_a_tensor_has_its_shape_and_dtype() {
    let (folder, run) =
        (Folder::with_test_hook("passes"), "run passes.wasm --steps 1 -o work=logged");
    let line = "passes: Tensor(shape=[10, 256], dtype=F32) and Tensor(shape=[256, 10], dtype=BF16)";
    let [first, last] = [0, 3].map(|rank| format!("debug, rank {rank}: {line}\n"));
    assert_mentions(folder.run(&format!("{run} --debug")).stderr, &[&first, &last]);
    assert!(!folder.run(run).stderr.contains("Tensor"));
}
