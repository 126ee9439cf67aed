//! `--save` and `--resume`. Each command is a new process.

use std::path::PathBuf;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use crate::replay::{folder_with, tensors};
use crate::{Folder, assert_mentions, builtin_names, number};

const POWERSGD: &str = "powersgd -o start_powerSGD_iter=0";
const DGC: &str = "dgc -o momentum=0 -o compress_ratio=0.01";
const INDEX: &str = "saved/gradhook-checkpoint.json";
const RANK_FILES: [&str; 2] =
    ["saved/gradhook-1-rank-0.safetensors", "saved/gradhook-1-rank-1.safetensors"];

fn saved_after_ten_steps(hook: &str) -> Folder {
    let folder = Folder::new();
    folder.json(&format!("run {hook} --ranks 2 --steps 10 --save saved"));
    folder
}

fn files_in(folder: PathBuf) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(paths.map(|path| (path.clone(), std::fs::read(path).unwrap())));
    files.sort();
    files
}

#[test]
fn ten_steps_and_ten_more_are_twenty_for_every_built_in() {
    for name in builtin_names() {
        let folder = Folder::new();
        let trial = folder.json(&format!("inspect {name}"))["trial_options"].take();
        let flag = |(name, value): (&String, &Value)| {
            format!(" -o {name}={}", value.to_string().trim_matches('"'))
        };
        let options: String = trial.as_object().unwrap().iter().map(flag).collect();
        let run = |more: &str| folder.json(&format!("run {name}{options} {more}"));

        let unbroken = run("--ranks 3 --seed 7 --steps 20");
        let first_half = run("--ranks 3 --seed 7 --steps 10 --save saved");
        let resumed = run("--steps 10 --resume saved");
        for key in ["weights_sha256", "loss", "steps", "sent_bytes", "dense_bytes", "metrics"] {
            assert_eq!(resumed[key], unbroken[key], "{key} of {name}");
        }
        assert_eq!(first_half["notes"], serde_json::json!([]), "{name} must compress by then");
        assert_eq!(resumed["first_step"], 10);
    }
}

#[test]
fn a_replay_resumes_where_it_stopped() {
    let folder = folder_with(&tensors(), &[]);
    let run =
        |more: &str| folder.json(&format!("run {POWERSGD} --replay trace.safetensors {more}"));
    run("--steps 1 --save saved");
    assert_eq!(run("--resume saved --save saved")["output_sha256"], run("")["output_sha256"]);
    folder.refuses(
        &format!("run {POWERSGD} --replay trace.safetensors --resume saved"),
        &["has 3 steps, and the checkpoint is at step 3"],
    );
}

/// Every step's batch is the same 128 images on 1, 2 or 4 ranks, and PowerSGD is linear.
#[test]
fn another_number_of_ranks_keeps_the_mean_residual() {
    let folder = saved_after_ten_steps(POWERSGD);
    let resume =
        |more: &str| folder.json(&format!("run {POWERSGD} --steps 3 --resume saved {more}"));
    let loss = number(&resume(""), "loss");
    for ranks in [1, 4] {
        let report = resume(&format!("--ranks {ranks}"));
        assert!((number(&report, "loss") / loss - 1.0).abs() < 1e-4, "{loss}, and {report}");
        assert_mentions(&report["notes"], &[&format!("with {ranks} rank"), "in place of 2"]);
    }
    let without_residual = number(&resume("-o use_error_feedback=false"), "loss");
    assert!((without_residual / loss - 1.0).abs() > 1e-2, "the loss must depend on the residual");
}

#[test]
fn state_follows_its_parameter_into_other_buckets() {
    for hook in [POWERSGD, DGC] {
        let folder = saved_after_ten_steps(hook);
        let resume =
            |more: &str| folder.json(&format!("run {hook} --steps 3 --resume saved {more}"));
        let same_buckets = resume("");
        for size in ["25", "0.000001"] {
            let report = resume(&format!("--bucket-mb {size}"));
            assert_eq!(report["weights_sha256"], same_buckets["weights_sha256"], "{hook}");
            assert_ne!(report["plans"], same_buckets["plans"]);
        }
    }
}

#[test]
fn another_hook_takes_over_and_says_what_it_dropped() {
    let folder = saved_after_ten_steps(POWERSGD);
    let report = folder.json(&format!("run {DGC} --steps 10 --resume saved --save saved"));
    assert_mentions(&report["notes"], &["the hook dgc in place of powersgd"]);
    assert_mentions(&report["warnings"], &["dropped state that no longer fits"]);
    assert!(!report["warnings"].to_string().contains("residual"), "{report}");

    let report = folder.json("run dense --steps 60 --resume saved");
    assert_eq!((&report["steps"], &report["replicas_identical"]), (&80.into(), &true.into()));
    assert!(number(&report, "accuracy") > 0.9, "{report}");
}

#[test]
fn other_options_are_named() {
    let folder = saved_after_ten_steps(POWERSGD);
    let report = folder
        .json(&format!("run {POWERSGD} -o matrix_approximation_rank=3 --steps 1 --resume saved"));
    assert_mentions(&report["notes"], &["matrix_approximation_rank = 3 in place of 1"]);
}

#[test]
fn likely_accidents_are_refused() {
    let folder = saved_after_ten_steps("bf16");
    folder.refuses("run --resume saved", &["saved under the hook bf16", "name the hook"]);
    folder.refuses("run bf16 --resume saved --seed 1", &["saved with the seed 0, not 1"]);
    folder.refuses("run bf16 --resume gone", &["gone holds no checkpoint"]);
    folder.refuses(&format!("run bf16 --save {INDEX}"), &["can't be saved to"]);
}

#[test]
fn a_run_that_fails_leaves_the_last_checkpoint() {
    let folder = saved_after_ten_steps("dense");
    let before = files_in(folder.path("saved"));
    folder.write("fast.toml", "[hook]\nuse = 'dense'\n[run]\nlr = 1e30");
    folder.write("tight.toml", "[hook]\nuse = 'dense'\n[limits]\nops_per_bucket = 1");
    for config in ["fast.toml", "tight.toml"] {
        folder.failing(&format!("run {config} --steps 5 --resume saved --save saved"), 1);
        assert!(files_in(folder.path("saved")) == before, "{config} changed the checkpoint");
    }
}

#[test]
fn a_foreign_checkpoint_is_refused() {
    const RESUME: &str = "run dense --steps 1 --resume saved";
    let folder = folder_with(&tensors(), &[]);
    folder.json("run dense --replay trace.safetensors --save saved");
    folder.refuses(RESUME, &["of another model", "`fc1.weight`"]);

    folder.write(RANK_FILES[0], folder.read(RANK_FILES[1]));
    folder.refuses(RESUME, &[RANK_FILES[0], "was saved by rank 1 of 2"]);
    folder.write(RANK_FILES[0], folder.read("trace.safetensors"));
    folder.refuses(RESUME, &[RANK_FILES[0], "not a gradhook checkpoint"]);
    folder.write(INDEX, r#"{"format": "gradhook-checkpoint", "version": 3}"#);
    folder.refuses(RESUME, &[INDEX, "version 3", "upgrade gradhook"]);
}

#[test]
fn a_file_from_another_run_is_refused() {
    let (folder, other) = (saved_after_ten_steps("dense"), saved_after_ten_steps("bf16"));
    folder.write(RANK_FILES[1], other.read(RANK_FILES[1]));
    for ranks in [2, 3] {
        folder.refuses(
            &format!("run dense --resume saved --ranks {ranks}"),
            &["different steps or runs"],
        );
    }
}

#[test]
fn a_truncated_damaged_or_missing_file_is_named() {
    const RESUME: &str = "run dense --steps 1 --resume saved";
    let (folder, mut random) = (saved_after_ten_steps(POWERSGD), ChaCha8Rng::seed_from_u64(0));
    for name in RANK_FILES {
        let whole = folder.read(name);
        for length in [0, 7, 100, whole.len() / 2, whole.len() - 1] {
            folder.write(name, &whole[..length]);
            folder.refuses(RESUME, &[name, "is truncated"]);
        }
        let mut flipped = whole.clone();
        flipped[random.random_range(whole.len() / 2..whole.len())] ^= 1;
        folder.write(name, flipped);
        folder.refuses(RESUME, &[name, "checksum"]);
        std::fs::remove_file(folder.path(name)).unwrap();
        // Rank 0's file has the weights.
        match name == RANK_FILES[0] {
            true => folder.refuses(RESUME, &[name, "whole folder"]),
            false => {
                let report = folder.json(RESUME);
                assert_mentions(&report["warnings"], &["lacks the state of rank 1 of 2"]);
                assert_eq!(report["replicas_identical"], true);
            }
        }
        folder.write(name, whole);
    }
    folder.json(RESUME);
}
