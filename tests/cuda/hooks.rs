//! Every built-in hook does on a GPU what it does on the CPU.

use crate::support::*;
use crate::{Link, on_gpus};

/// Nothing in these sums more than two floats, so the order of additions can't show.
const EXACT: [&str; 7] = ["dense", "fp16", "bf16", "dgc", "topk", "int8", "quantize"];

/// Relative to the largest value. The backends add a product's terms in different orders, and
/// each step's Q carries the difference on to the next.
fn tolerance(name: &str, dtype: DType) -> f64 {
    if EXACT.contains(&name) { 0.0 } else { 1e-4 + 2.0 * epsilon(dtype) }
}

#[track_caller]
fn assert_alike(found: &[impl Copy + Into<f64>], expected: &[f64], tolerance: f64, case: &str) {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert_close(found, expected, tolerance * largest, case);
}

fn compare(name: &str, config: &Config, model: &[Parameter], link: Link, loss_scale: Option<f32>) {
    let (mut cpu, mut gpu) = (Group::new(config, model, 2), on_gpus(config, model, 2, link));
    (cpu.loss_scale, gpu.loss_scale) = (loss_scale, loss_scale);
    let dtype = model[0].dtype();
    let (tolerance, case) = (tolerance(name, dtype), format!("{name} in {dtype} by {link:?}"));
    for step in 0..3 {
        let inputs = scaled(&cpu.gradients(step), loss_scale.unwrap_or(1.0));
        assert_alike(&gpu.step(&inputs), &wide(&cpu.step(&inputs)), tolerance, &case);
    }
    for (found, expected) in gpu.residuals().iter().zip(cpu.residuals()) {
        assert_alike(found, &expected, tolerance, &case);
    }
    assert_eq!(gpu.stats().sent_bytes, cpu.stats().sent_bytes, "{case}");
}

#[test]
fn results_and_residuals_match_the_cpu_in_each_dtype() {
    let link = Link::best_for(2);
    for name in BUILTINS {
        for dtype in FLOATS {
            let loss_scale = (dtype == DType::F16).then_some(64.0);
            compare(name, &builtin(name), &model_of(dtype, MIXED), link, loss_scale);
        }
    }
}

#[test]
fn ranks_that_share_a_gpu_match_the_cpu() {
    for name in ["powersgd", "dgc", "int8"] {
        compare(name, &builtin(name), &model(MIXED), Link::MainMemory, None);
    }
}

#[test]
fn layers_that_take_many_blocks_match_the_cpu() {
    let (model, link) = (model(&[&[300, 260], &[5], &[3, 35_000]]), Link::best_for(2));
    for rank in [1, 4, 6] {
        let config = builtin("powersgd").option("matrix_approximation_rank", rank);
        compare("powersgd", &config, &model, link, None);
    }
    compare("dgc", &builtin("dgc").option("compress_ratio", 0.01), &model, link, None);
}

/// `on_gpus` also fails if one of these is too long for a generated kernel.
#[test]
fn every_format_matches_the_cpu() {
    let (model, link) = (model(&[&[37, 53], &[7]]), Link::best_for(2));
    for format in FORMATS {
        let config =
            builtin("quantize").option("format", format).option("use_error_feedback", true);
        compare("quantize", &config, &model, link, None);
    }
}

#[test]
fn gradients_of_1e36_give_what_ordinary_ones_do() {
    let (model, link, factor) = (model(&[&[9, 600], &[7]]), Link::best_for(2), 2f32.powi(120));
    let hooks = ["signsgd", "sparseloco", "powersgd-adaptive", "int8"].map(builtin);
    let formats = ["int2", "sign"].map(|format| builtin("quantize").option("format", format));
    for (case, config) in hooks.iter().chain(&formats).enumerate() {
        let (mut cpu, mut gpu) = (Group::new(config, &model, 2), on_gpus(config, &model, 2, link));
        for step in 0..3 {
            let inputs = cpu.gradients(step);
            let found = scaled(&[gpu.step(&scaled(&inputs, factor))], 1.0 / factor);
            assert_alike(&found[0], &wide(&cpu.step(&inputs)), 1e-4, &format!("case {case}"));
        }
    }
}

#[test]
fn whole_tiles_and_those_that_shards_share_match_the_cpu() {
    let model = model(&[&[300, 384], &[2, 32, 130]]);
    compare("quantize", &builtin("quantize"), &model, Link::best_for(2), None);
}

#[test]
fn blocks_of_one_element_match_the_cpu() {
    let config = builtin("int8").option("block_size", 1);
    compare("int8", &config, &model(&[&[6, 5], &[7]]), Link::best_for(2), None);
}

#[test]
fn three_ranks_agree_and_a_second_run_gives_the_same_bits() {
    let link = Link::best_for(3);
    for name in BUILTINS {
        let run = || {
            let mut group = on_gpus(&builtin(name), &model(MIXED), 3, link);
            group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
            [0, 1].map(|step| group.seeded_step(step)).concat()
        };
        assert!(bits(&run()) == bits(&run()), "{name}");
    }
}

#[test]
fn a_non_finite_gradient_voids_its_step_on_all_ranks_and_no_other() {
    let link = Link::best_for(2);
    for name in BUILTINS {
        let mut group = on_gpus(&builtin(name), &model(MIXED), 2, link);
        let mut inputs = group.gradients(0);
        inputs[1][100] = f32::INFINITY;
        assert!(group.step(&inputs).iter().all(|value| !value.is_finite()), "{name}");
        assert!(group.seeded_step(1).iter().all(|value| value.is_finite()), "{name}");
        assert!(group.residuals().concat().iter().all(|value| value.is_finite()), "{name}");
    }
}

#[test]
fn a_checkpoint_moves_from_the_cpu_to_a_gpu_and_back() {
    let (config, model) = (builtin("dgc"), model(MIXED));
    let [mut steady, mut first, mut last] = [(); 3].map(|()| Group::new(&config, &model, 2));
    let (mut moved, mut gpus) = (&mut first, on_gpus(&config, &model, 2, Link::best_for(2)));
    assert_eq!(moved.seeded_step(0), steady.seeded_step(0));
    for (next, step) in [&mut *gpus, &mut last].into_iter().zip(1..) {
        let folder = tempfile::tempdir().unwrap();
        moved.each(|_, reducer| reducer.save(folder.path()).unwrap());
        next.each(|_, reducer| reducer.load(folder.path()).unwrap());
        moved = next;
        assert_eq!(moved.seeded_step(step), steady.seeded_step(step));
    }
}
