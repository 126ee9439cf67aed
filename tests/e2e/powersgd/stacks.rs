//! Fused experts are a batch of matrices for the hooks that we recommend.

use super::*;

const EXPERTS: usize = 4;
const SIDES: [usize; 2] = [128, 256];

fn fused() -> Vec<Parameter> {
    model(&[&[EXPERTS, SIDES[0], SIDES[1]]])
}

fn configs() -> [Config; 2] {
    let adaptive = Config::new("powersgd-adaptive").unwrap().option("start_powerSGD_iter", 0);
    let quantized = Config::new("powersgd-quantized").unwrap().option("format", "int8");
    [
        adaptive.option("max_rank", 2).option("target_compression", 2),
        quantized.option("matrix_approximation_rank", 16),
    ]
}

#[test]
fn they_take_the_bytes_of_the_same_experts_held_apart() {
    for config in configs() {
        let [fused, apart] = [fused(), model(&[&SIDES[..]; EXPERTS])].map(|model| {
            let mut group = Group::new(&config, &model, 2);
            // The first step of `powersgd-adaptive` also has a sketch of each tensor.
            group.seeded_step(0);
            let before = group.stats().sent_bytes;
            group.seeded_step(1);
            group.stats().sent_bytes - before
        });
        assert_eq!(fused, apart);
    }
}

#[test]
fn each_expert_gets_factors_of_its_own_and_an_idle_one_gets_zeros() {
    let [n, m] = SIDES;
    let wave = |expert: usize, at: usize| ((at * at + 1000 * expert) as f32).sin();
    let value = |at: usize| match at / (n * m) {
        2 => 0.0,
        expert => wave(expert, at / m % n) * wave(expert, 500 + at % m),
    };
    let input = Vec::from_iter((0..EXPERTS * n * m).map(value));
    for config in configs() {
        let output = Group::new(&config, &fused(), 2).step(&[input.clone(), input.clone()]);
        assert_close(&output, &wide(&input), 0.05, "experts of rank 1");
        assert!(non_zero_indices(&output).iter().all(|at| at / (n * m) != 2));
    }
}

#[test]
fn convolutions_and_powersgd_keep_one_matrix() {
    let rows_of_q = |name: &str, shape: &[usize]| {
        let mut group = Group::new(&builtin(name), &model(&[shape]), 1);
        group.seeded_step(0);
        group.state("p0", "q").unwrap().len() / 2
    };
    assert_eq!(rows_of_q("powersgd-quantized", &[8, 40, 32]), 8 * 32);
    assert_eq!(rows_of_q("powersgd", &[8, 40, 32]), 40 * 32);
    for shape in [&[64, 40, 31][..], &[400, 48, 128], &[8, 32, 32, 32]] {
        assert_eq!(rows_of_q("powersgd-quantized", shape), shape[1..].iter().product::<usize>());
    }
}

/// `powersgd` has the state that those hooks had for a stack in earlier releases.
#[test]
fn a_residual_that_was_saved_for_one_matrix_is_sent() {
    let (folder, mut before) = (
        tempfile::tempdir().unwrap(),
        Group::new(&builtin("powersgd").option("matrix_approximation_rank", 1), &fused(), 2),
    );
    before.seeded_step(0);
    before.each(|_, reducer| reducer.save(folder.path()).unwrap());
    let saved = mean(&before.residuals());
    let mut after = Group::new(&configs()[0], &fused(), 2);
    after.each(|_, reducer| reducer.load(folder.path()).unwrap());
    let mut total = wide(&after.step(&vec![vec![0.0; saved.len()]; 2]));
    add(&mut total, &mean(&after.residuals()));
    assert_close(&total, &saved, TOLERANCE, "output and residual");
}
