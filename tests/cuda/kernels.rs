//! The kernels that the built-ins generate for GPT-2, as NVIDIA's own compiler sees them.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::counts::{BUCKET_BYTES, shapes_of, steady_step, step_after};
use crate::standin::{self, Mode, Options};
use crate::support::*;

const CASE: &str = "GRADHOOK_TEST_HOOK";
const MODEL: &str = "GRADHOOK_TEST_MODEL";

/// In a process of its own, so that it compiles all that it needs.
#[test]
#[ignore = "other tests run it"]
fn generate_for_one_hook() {
    let Ok(case) = std::env::var(CASE) else { return standin::skip("it is part of another test") };
    let config = match case.split_once("-rank-") {
        Some(("powersgd", rank)) => builtin("powersgd").option("matrix_approximation_rank", rank),
        Some((name, rank)) => Config::new(name).unwrap().option("matrix_approximation_rank", rank),
        None if case.starts_with("powersgd") => builtin(&case),
        None if case == "rotated" => {
            Config::new(test_hook("passes")).unwrap().option("work", "rotated")
        }
        None => Config::new(&case).unwrap(),
    };
    let llama =
        model(&[&[2048, 2048], &[256, 2048], &[5632, 2048], &[2048], &[1536, 576], &[8, 512, 768]]);
    match &std::env::var(MODEL).unwrap()[..] {
        "llama" => step_after(1, &config, &llama, BUCKET_BYTES, 8),
        name => step_after(3, &config, &shapes_of(name), BUCKET_BYTES, 2),
    };
}

/// Sizes choose among a few variants of a formula's kernel, and so can't use up a hook's budget.
#[test]
fn hundreds_of_sizes_need_few_kernels() {
    standin::isolated(Options { mode: Mode::CountOnly, ..Options::default() }, || {
        let shapes: Vec<_> = (1..=400).map(|size| [size, 3 * size % 401]).collect();
        let model = model(&shapes.iter().map(|shape| &shape[..]).collect::<Vec<_>>());
        let needs = ["dense", "powersgd", "signsgd", "int8"].map(|name| {
            let before = standin::counters(0).compilations;
            steady_step(&builtin(name), &model, usize::MAX);
            format!("{} for `{name}`", standin::counters(0).compilations - before)
        });
        let text = needs.join(", ");
        assert!(include_str!("../../docs/gpu-internals.md").contains(&text), "{text}");
    });
}

/// Has each case generate its kernels, and returns a folder with a folder of sources for each.
fn sources_of(model: &str, cases: impl Iterator<Item = String>) -> PathBuf {
    let sources = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("generated-kernels-{model}"));
    let _ = std::fs::remove_dir_all(&sources);
    for case in cases {
        std::fs::create_dir_all(sources.join(&case)).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["kernels::generate_for_one_hook", "--exact", "--ignored"]).env(MODEL, model);
        Options { mode: Mode::CountOnly, ..Options::default() }.apply(&mut command);
        command.env("STANDIN_KEEP_SOURCES", sources.join(&case)).env(CASE, case);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    sources
}

/// Such an operand takes divisions for each element. The tests' other models have small ones.
#[test]
fn no_built_in_has_an_irregular_operand_on_eight_ranks() {
    if standin::is_real_gpu() {
        return standin::skip("it needs the stand-in");
    }
    let entries = |folder| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let others =
        BUILTINS.into_iter().filter(|&name| name != "powersgd-quantized").map(String::from);
    let quantized = [64, 256].map(|rank| format!("powersgd-quantized-rank-{rank}"));
    let sources = sources_of("llama", others.chain(quantized));
    let (irregular, regular): (Vec<_>, Vec<_>) = entries(sources)
        .flat_map(entries)
        .partition(|file| std::fs::read_to_string(file).unwrap().contains("IRREGULAR> Operand"));
    assert!(irregular.is_empty() && regular.len() > BUILTINS.len(), "{irregular:#?}");
}

#[test]
fn generated_kernels_compile_for_sm_90_to_the_listed_costs() {
    if standin::is_real_gpu() {
        return standin::skip("it needs the stand-in");
    }
    let others = BUILTINS.into_iter().filter(|&name| name != "powersgd").map(String::from);
    let plain = [4, 32, 64, 128].map(|rank| format!("powersgd-rank-{rank}"));
    let quantized = [64, 256].map(|rank| format!("powersgd-quantized-rank-{rank}"));
    // No built-in has a Hadamard transform, a table or signs.
    let others = others.chain(["rotated".into()]);
    let sources = sources_of("gpt2", plain.into_iter().chain(quantized).chain(others));
    let mut command = Command::new(repository().join("host/src/backend/cuda/kernels/with-nvrtc"));
    let output =
        command.arg(repository().join("tests/cuda/kernels.py")).arg(sources).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    println!("{table}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && !table.is_empty());
    assert!(include_str!("kernel-costs.md").contains(&table), "the table has changed");
}
