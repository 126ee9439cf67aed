//! Outputs so far + mean residual = mean inputs so far.

use rand::Rng;
use rand::seq::SliceRandom;

use crate::support::*;

const STEPS: u64 = 6;

fn random_model(random: &mut impl Rng, dtype: DType) -> Vec<Parameter> {
    let parameter = |index| {
        let axes = random.random_range(0..=4);
        let longest = [0, 300, 70, 16, 8][axes];
        let shape: Vec<usize> = (0..axes).map(|_| random.random_range(0..=longest)).collect();
        Parameter::new(format!("p{index}"), &shape, dtype)
    };
    (0..7).map(parameter).collect()
}

fn random_buckets(random: &mut impl Rng, parameters: usize) -> Vec<Vec<usize>> {
    let mut order = Vec::from_iter(0..parameters);
    order.shuffle(random);
    order.chunks(random.random_range(1..=parameters)).map(Vec::from).collect()
}

fn assert_conserves(config: impl Fn(u64) -> Config) {
    for seed in 0..36 {
        let mut random = random(seed);
        let dtype = if seed < 24 { DType::F32 } else { FLOATS[1 + seed as usize % 2] };
        let parameters = random_model(&mut random, dtype);
        let mut group = Group::new(&config(seed), &parameters, random.random_range(1..=4));
        assert!(group.ranks[0].claims().conserves);

        let length = parameters.iter().map(Parameter::numel).sum();
        let (mut given, mut returned) = (vec![0.0; length], vec![0.0; length]);
        for step in 0..STEPS {
            if step % 2 == 1 {
                group.buckets = random_buckets(&mut random, parameters.len());
            }
            group.set_epoch(step);
            let inputs = group.gradients(seed * STEPS + step);
            add(&mut given, &mean(&inputs));
            add(&mut returned, &group.step(&inputs));
            let mut accounted = mean(&group.residuals());
            add(&mut accounted, &returned);
            // Each step rounds an output, and does a few f32 operations on values up to STEPS.
            let tolerance = (step + 1) as f64 * (epsilon(dtype) + 8.0 * epsilon(DType::F32));
            assert_close(&accounted, &given, tolerance, &format!("seed {seed}, step {step}"));
        }
        assert_eq!(group.stats().steps, STEPS);
    }
}

fn low_rank(hook: &str, seed: u64) -> Config {
    builtin(hook)
        .option("matrix_approximation_rank", 1 + seed as i64 % 5)
        .option("start_powerSGD_iter", seed as i64 % 3)
        .option("warm_start", !seed.is_multiple_of(4))
}

#[test]
fn dense_conserves() {
    assert_conserves(|_| builtin("dense"));
}

#[test]
fn powersgd_conserves() {
    assert_conserves(|seed| low_rank("powersgd", seed));
}

#[test]
fn batched_powersgd_conserves() {
    assert_conserves(|seed| low_rank("powersgd-batched", seed));
}

#[test]
fn dgc_without_momentum_conserves() {
    assert_conserves(|seed| {
        builtin("dgc")
            .option("momentum", 0)
            .option("resample", seed & 1 == 0)
            .option("strided_sample", seed & 2 == 0)
            .option("int32_indices", seed & 4 == 0)
            .option("warmup_epochs", 4)
            .option("warmup_coeff", vec![1.0, 0.5, 1.0, 0.1])
    });
}

#[test]
fn adaptive_powersgd_conserves_while_ranks_change() {
    assert_conserves(|seed| {
        builtin("powersgd-adaptive")
            .option("start_powerSGD_iter", seed as i64 % 2)
            .option("period", 1 + seed as i64 % 3)
    });
}

#[test]
fn topk_conserves() {
    assert_conserves(|seed| builtin("topk").option("compress_ratio", 0.5f64.powi(seed as i32 % 7)));
}

#[test]
fn signsgd_conserves() {
    assert_conserves(|_| builtin("signsgd"));
}

#[test]
fn int8_conserves() {
    assert_conserves(|seed| {
        builtin("int8").option("block_size", [1, 7, 64, 512, 1 << 30][seed as usize % 5])
    });
}
