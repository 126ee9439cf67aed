//! Each misbehaving hook through `check`, and through `run` with either `on_failure`.

use crate::check::findings;
use crate::{Folder, assert_mentions, number};

const STEPS: &str = "--ranks 3 --steps 4";

/// The configs raise.toml and dense.toml.
fn configs(hook: &str, limits: &str) -> Folder {
    let folder = Folder::with_test_hook(hook);
    for choice in ["raise", "dense"] {
        let config = format!(
            "[hook]\nuse = '{hook}.wasm'\non_failure = '{choice}'\ncheck_every = 1\n[limits]\n{limits}"
        );
        folder.write(&format!("{choice}.toml"), config);
    }
    folder
}

/// The fault strikes rank 1. Where the hook runs at all, it returns twice the mean.
#[track_caller]
fn assert_contained(folder: &Folder, options: &str, cause: &str) {
    let options = format!("-o rank=1 -o gain=2 -o fault={options}");
    let checked = folder.failing(&format!("check raise.toml {options}"), 1);
    let failures = findings(&checked, "fail");
    assert!(matches!(failures[..], [("finishing", _)]), "{failures:?}");
    assert_mentions(failures[0].1, &["on 2 ranks", "rank 1", cause]);
    assert_contained_in_a_run(folder, &options, cause);
}

#[track_caller]
fn assert_contained_in_a_run(folder: &Folder, options: &str, cause: &str) {
    let raised = folder.failing(&format!("run raise.toml {STEPS} {options}"), 1);
    assert_mentions(raised["error"].as_str().unwrap(), &["misbehaving", "rank 1", cause]);

    let averaged = folder.json(&format!("run dense.toml {STEPS} {options}"));
    let exact = folder.json(&format!("run dense {STEPS}"));
    assert_eq!(averaged["replicas_identical"], true);
    assert!((number(&averaged, "loss") - number(&exact, "loss")).abs() < 1e-6, "{averaged}");
    let [warning] = &averaged["warnings"].as_array().unwrap()[..] else { panic!("{averaged}") };
    assert_mentions(warning.as_str().unwrap(), &["rank 1", cause, "residual was dropped"]);
}

macro_rules! contained {
    ($($name:ident: $options:literal => $cause:literal,)*) => {$(
        #[test]
        fn $name() {
            assert_contained(&configs("misbehaving", ""), $options, $cause);
        }
    )*};
}

contained! {
    recursion: "recursion" => "guest_stack_bytes",
    panic: "panic" => "on purpose",
    memory_hog: "memory_hog" => "guest_memory_bytes",
    tensor_hog: "tensor_hog" => "tensor_bytes",
    log_flood: "log_flood" => "log_bytes_per_bucket",
    bad_handle: "bad_handle" => "is not a tensor handle",
    stale_handle: "stale_handle" => "kept from an earlier call",
    bad_shape: "bad_shape" => "[2, 3] and [4, 5]",
    bad_index: "bad_index" => "index out of range",
    trap_before_collectives: "trap" => "unreachable",
    trap_after_collectives: "trap -o when=after_collectives" => "unreachable",
    trap_after_collectives_have_run: "trap -o when=after_read" => "unreachable",
    different_collective: "different_collective" => "an all-gather of 4 f32",
    different_count: "different_count" => "of 5 f32",
    different_dtype: "different_dtype" => "of 4 i32",
}

#[test]
fn endless_loop() {
    let folder = configs("misbehaving", "guest_seconds = 0.5");
    assert_contained(&folder, "endless_loop", "guest_seconds = 0.5");
}

#[test]
fn drift() {
    let (folder, options) = (configs("misbehaving", ""), "-o rank=1 -o gain=2 -o fault=drift");
    let checked = folder.failing(&format!("check raise.toml {options}"), 1);
    assert_eq!(findings(&checked, "fail")[0].0, "agreement");
    assert_contained_in_a_run(&folder, options, "result");
}

#[test]
fn drift_between_two_comparisons_still_fails_the_run() {
    let folder = Folder::with_test_hook("misbehaving");
    let report =
        folder.failing(&format!("run misbehaving.wasm {STEPS} -o fault=drift -o step=1"), 1);
    assert_eq!(report["replicas_identical"], false);
}

#[test]
fn forbidden_import() {
    const IMPORT: &str = "`wasi_snapshot_preview1.clock_time_get`";
    let folder = configs("forbidden-import", "");
    assert_mentions(findings(&folder.failing("check raise.toml", 2), "fail")[0].1, &[IMPORT]);
    folder.refuses("run raise.toml", &[IMPORT]);
    folder.refuses("run dense.toml", &[IMPORT]);
}

#[test]
fn a_crash_while_starting_is_a_bad_hook_file() {
    let arguments = "run dense.toml -o fault=panic -o when=configure";
    configs("misbehaving", "").refuses(arguments, &["fails as it starts", "on purpose"]);
}

#[track_caller]
fn assert_escapes(folder: &Folder, arguments: &str, escaped: &str) {
    let output = folder.run(arguments);
    let shown = output.stdout + &output.stderr;
    let is_unsafe = |c: char| c.is_control() && c != '\n' || c == '\u{202e}';
    assert!(!shown.contains(is_unsafe), "{arguments}: {shown:?}");
    assert_mentions(shown, &[escaped]);
}

#[test]
fn control_characters_in_a_failure_are_escaped() {
    let folder = configs("misbehaving", "");
    for command in ["check", "run --steps 1", "compare --steps 1"] {
        for config in ["raise.toml", "dense.toml"] {
            let arguments = format!("{command} {config} -o fault=control_characters");
            assert_escapes(&folder, &arguments, r"one\u{1b}[2J\ntwo");
        }
    }
}

#[test]
fn control_characters_in_names_options_logs_and_metrics_are_escaped() {
    let folder = Folder::with_test_hook("markup");
    for arguments in [
        "inspect markup.wasm",
        "check markup.wasm",
        "compare markup.wasm --steps 1",
        "run markup.wasm -o unknown=1",
        "run markup.wasm --steps 1 --save saved",
        "run dense --steps 1 --resume saved",
        "run --resume saved",
    ] {
        assert_escapes(&folder, arguments, r"\u{1b}[2J\r\u{9b}\u{202e}");
    }
}
