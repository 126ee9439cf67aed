use serde_json::Value;

use crate::{Folder, assert_mentions, builtin_names, number};

/// Each check with this status, and its reason.
pub fn findings<'a>(report: &'a Value, status: &str) -> Vec<(&'a str, &'a str)> {
    let checks = report["checks"].as_array().unwrap().iter();
    let found = checks.filter(|check| check["status"] == status);
    found
        .map(|check| (check["name"].as_str().unwrap(), check["reason"].as_str().unwrap()))
        .collect()
}

#[track_caller]
pub fn assert_fails(flaw: &str, expected: &[(&str, &str)]) {
    let folder = Folder::with_test_hook("flawed");
    let report = folder.failing(&format!("check flawed.wasm -o flaw={flaw}"), 1);
    let failures = findings(&report, "fail");
    let names = |list: &[(&str, &str)]| Vec::from_iter(list.iter().map(|pair| pair.0.to_owned()));
    assert_eq!(names(&failures), names(expected), "{failures:#?}");
    for ((name, reason), (_, part)) in failures.iter().zip(expected) {
        assert_mentions(reason, &[part]);
        assert_mentions(&report["error"], &[name]);
    }
    assert_eq!(report["passed"], false);
}

#[test]
fn every_built_in_passes_with_room_under_every_limit() {
    for name in builtin_names() {
        let report = Folder::new().json(&format!("check {name}"));
        assert_eq!(report["passed"], true);
        assert!(findings(&report, "skipped").iter().all(|(check, _)| *check == "conservation"));
        assert!(number(&report, "accuracy") > 0.9);
        assert_eq!(number(&report, "compression") > 1.5, name != "dense", "{name} must compress");
        assert_eq!(number(&report, "relative_error") > 1e-6, name != "dense", "{name}");

        let moves_zero_rows = ["powersgd-batched", "demo"].contains(&&*name);
        assert_eq!(number(&report, "zero_row_output") > 0.0, moves_zero_rows, "{name}");

        let usage = report["usage"].as_array().unwrap();
        assert_eq!(usage.len(), 12);
        for peak in usage.iter().filter(|peak| peak["limit"] != "guest_seconds") {
            assert!(number(peak, "used") < 0.1 * number(peak, "allowed"), "{name}: {peak}");
            assert!(number(peak, "share_at_size") < 0.25, "{name}: {peak}");
        }
    }
}

#[test]
fn a_sound_hook_from_a_file_passes_everything() {
    let output = Folder::with_test_hook("flawed").run("check flawed.wasm");
    assert_eq!((output.status, output.stdout.matches("\npass  ").count()), (0, 10));
    assert_mentions(output.stdout, &["at rate 0.2", "ops_per_bucket", "flawed passes."]);
}

#[test]
fn a_hook_that_sends_nothing_fails() {
    assert_fails("sends_nothing", &[("averaging", "have no effect"), ("training", "short of 90%")]);
}

#[test]
fn a_hook_that_returns_its_local_gradient_fails() {
    assert_fails(
        "local_gradient",
        &[("agreement", "ranks 0 and 1 get different results"), ("averaging", "rank 1's")],
    );
}

#[test]
fn a_hook_that_uses_one_ranks_gradient_fails() {
    assert_fails("first_rank_only", &[("averaging", "rank 1's gradients have no effect")]);
}

#[test]
fn a_wrong_scale_is_found() {
    for (flaw, reason) in [
        ("sums", "4 times the mean on 4 ranks"),
        ("divides_twice", "0.25 times the mean"),
        ("too_small", "0.8 times the mean"),
        ("too_large", "1.2 times the mean"),
        ("doubles_a_part", "2 times the mean"),
        ("sums_vectors", "times the mean for the gradient of shape [37]"),
        ("sums_momentum", "4 times that on 1 rank"),
    ] {
        let report = Folder::with_test_hook("flawed")
            .failing(&format!("check flawed.wasm -o flaw={flaw}"), 1);
        let (check, found) = findings(&report, "fail")[0];
        assert_eq!(check, "averaging", "{flaw}");
        assert_mentions(found, &[reason, "claim `rescales`"]);
    }
}

#[test]
fn a_wiped_residual_is_found_in_a_hook_that_does_not_claim_to_conserve() {
    for flaw in ["overwrites_residual", "zeroes_residual"] {
        assert_fails(flaw, &[("conservation", "the residual is wiped")]);
    }
    assert_fails("wipes_residual_once", &[("conservation", "at step 5 with a new bucket layout")]);
}

#[test]
fn noise_loss_and_a_claimed_scale_are_no_faults() {
    let folder = Folder::with_test_hook("flawed");
    for hook in [
        "flawed.wasm -o flaw=sums_on_purpose",
        "flawed.wasm -o flaw=is_unbiased",
        "flawed.wasm -o flaw=decays_residual",
        "dgc -o average=false",
        "dgc -o momentum=0 -o clip_value=0.1",
        "dgc -o momentum=0 -o fp16_values=true",
        "dgc -o nesterov=true -o warmup_epochs=2 -o warmup_coeff=[1,0.25]",
        "dgc -o use_error_feedback=false",
        "demo -o compression_decay=0",
        "powersgd -o use_error_feedback=false",
        "powersgd-batched -o use_error_feedback=false",
    ] {
        let report =
            serde_json::from_str(&folder.run(&format!("check {hook} --json")).stdout).unwrap();
        let failures = findings(&report, "fail");
        // Not all of these suit the digits.
        assert!(failures.iter().all(|(check, _)| *check == "training"), "{hook}: {failures:?}");
    }
}

#[test]
fn a_division_by_zero_is_found() {
    assert_fails("divides_by_zero", &[("finiteness", "with zero gradients")]);
}

#[test]
fn a_leak_of_a_ten_thousandth_is_found() {
    assert_fails("leaks", &[("conservation", "output + residual misses the input")]);
}

#[test]
fn state_in_guest_memory_fails_to_resume() {
    assert_fails(
        "counts_in_guest_memory",
        &[("averaging", "1.5 times the mean"), ("resuming", "keep what must last in state slots")],
    );
}

#[test]
fn a_broken_promise_is_found_however_late_and_on_whichever_rank() {
    assert_fails("breaks_promise", &[("promise", "at step 205: it promised to repeat")]);
    assert_fails("breaks_promise_on_rank_2", &[("promise", "on rank 2 at step 2")]);
    let report = Folder::with_test_hook("flawed").json("check flawed.wasm -o flaw=keeps_promise");
    assert!(findings(&report, "pass").iter().any(|(check, _)| *check == "promise"));
}

#[test]
fn a_hook_that_does_not_train_fails() {
    assert_fails(
        "ascends",
        &[("averaging", "-0.001 times the mean"), ("training", "short of 90%")],
    );
}

#[test]
fn a_failure_in_one_case_names_that_case() {
    assert_fails("needs_even_ranks", &[("finishing", "on 3 ranks in f32")]);
    assert_fails("needs_f32", &[("finishing", "on 1 rank in bf16")]);
}

#[test]
fn a_file_that_does_not_load_is_bad_input() {
    let folder = Folder::new();
    folder.write("text.wasm", "<html>");
    let report = folder.failing("check text.wasm", 2);
    assert!(matches!(findings(&report, "fail")[..], [("loading", _)]), "{report}");
    assert_eq!(findings(&report, "skipped").len(), 9);
    folder.refuses("check dgc -o ratio=1", &["did you mean"]);
    folder.refuses("check powersgd -o start_powerSGD_iter=500", &["waits until step 500"]);
}

#[test]
fn a_config_cannot_cover_for_its_hook() {
    let folder = Folder::with_test_hook("flawed");
    let config = "[hook]\nuse = 'flawed.wasm'\non_failure = 'dense'\nexclude = ['*']";
    folder.write("cover.toml", config);
    let report = folder.failing("check cover.toml -o flaw=needs_f32", 1);
    assert_eq!(report["error"], "flawed fails finishing");
}
