//! Low-rank hooks at high ranks: a group's buckets share the launches that orthonormalise, and
//! products use tensor cores where ranks' bits may differ.

use std::time::Duration;

use gradhook::{Device, LocalTransport, Reducer, bucket_ranges};

use crate::counts::{BUCKET_BYTES, WARM_UP, counting};
use crate::graphs::steps_on;
use crate::standin::{self, Counters, Options};
use crate::support::*;
use crate::{Link, on_gpus};

const HOOKS: [&str; 2] = ["powersgd", "powersgd-quantized"];

fn at_rank(name: &str, rank: usize) -> Config {
    let config = Config::new(name).unwrap().option("start_powerSGD_iter", 0);
    let config = config.option("matrix_approximation_rank", rank as f64);
    if name == "powersgd" { config.option("min_compression_rate", 1) } else { config }
}

/// The shapes of Llama 1.1B, with some of its 22 layers.
fn llama(layers: usize) -> Vec<Parameter> {
    let attention: [&[usize]; 5] =
        [&[2048], &[2048, 2048], &[256, 2048], &[256, 2048], &[2048, 2048]];
    let mlp: [&[usize]; 4] = [&[2048], &[5632, 2048], &[5632, 2048], &[2048, 5632]];
    model(&[&attention[..], &mlp].concat().repeat(layers))
}

#[test]
fn a_groups_matrices_are_orthonormalised_in_one_launch_for_q_and_one_for_p() {
    counting(|| {
        let model = llama(1);
        let buckets = bucket_ranges(&model, BUCKET_BYTES).len() as u64;
        assert!(buckets >= 4);
        for (name, rank, ranks) in [(HOOKS[0], 64, 2), (HOOKS[1], 64, 2), (HOOKS[1], 160, 1)] {
            let [apart, held] = [0, usize::MAX].map(|hold_bytes| {
                let config = at_rank(name, rank).hold_bytes(hold_bytes);
                steps_on(ranks, &config, &model, BUCKET_BYTES, WARM_UP + 1).remove(WARM_UP)
            });
            let counts = [apart.orthonormalizations, held.orthonormalizations];
            assert_eq!(counts, [2 * buckets, 2], "{name} at rank {rank}");
            let Counters { allocations, instantiations, syncs, launches, .. } = held.used;
            assert_eq!([allocations, instantiations, syncs], [0; 3], "{name}: {held:#?}");
            assert!(launches < apart.used.launches + 2 * held.messages, "{name}: {held:#?}");
        }
    });
}

#[test]
fn llamas_step_has_the_counts_in_the_manual() {
    let options =
        Options { mode: standin::Mode::CountOnly, memory: 64 << 30, ..Options::default() };
    standin::isolated(options, || {
        let model = llama(22);
        let row = |(name, rank)| {
            let [apart, held] =
                [at_rank(name, rank).hold_bytes(0), at_rank(name, rank)].map(|config| {
                    steps_on(2, &config, &model, BUCKET_BYTES, WARM_UP + 1).remove(WARM_UP)
                });
            assert_eq!([held.used.allocations, held.used.instantiations], [0; 2], "{name}");
            let [apart, held] = [apart, held].map(|step| step.orthonormalizations);
            format!("| `{name}` | {rank} | {apart} | {held} |")
        };
        let cases = [(HOOKS[0], 4), (HOOKS[0], 32), (HOOKS[1], 64), (HOOKS[1], 256)];
        let table = cases.map(row).join("\n");
        assert!(
            include_str!("../../docs/gpu-internals.md").contains(&table),
            "the counts are:\n{table}"
        );
    });
}

/// One matrix is too narrow for the rank, so a launch also has thin ones beside the others. The last
/// steps are scripted, and have graphs.
#[test]
fn results_have_the_same_bits_however_buckets_are_grouped() {
    let (model, link) =
        (model(&[&[70, 40], &[9], &[300, 4], &[30, 50], &[20, 64]]), Link::best_for(2));
    let all = |rank| at_rank(HOOKS[0], rank).option("min_compression_rate", 0);
    for (case, config) in [all(3), all(8), at_rank(HOOKS[1], 8)].into_iter().enumerate() {
        let [apart, held] = [0, usize::MAX].map(|hold_bytes| {
            let mut group = on_gpus(&config.clone().hold_bytes(hold_bytes), &model, 2, link);
            group.buckets = vec![vec![4], vec![3, 2], vec![1], vec![0]];
            let results =
                Vec::from_iter((0..WARM_UP as u64).flat_map(|step| group.seeded_step(step)));
            (bits(&results).to_vec(), group.residuals())
        });
        assert!(apart == held, "case {case}");
    }
}

/// Its P is then not finite, in a launch that has the others' too.
#[test]
fn an_overflow_in_one_bucket_of_a_group_voids_no_other() {
    let (config, model) = (at_rank(HOOKS[0], 8), model(&[&[40usize, 30][..]; 3]));
    let mut gpus = on_gpus(&config, &model, 2, Link::best_for(2));
    gpus.buckets = vec![vec![0], vec![1], vec![2]];
    gpus.seeded_step(0);
    let mut inputs = gpus.gradients(1);
    inputs.iter_mut().for_each(|input| input[gpus.span(1)].fill(3e38));
    let result = gpus.step(&inputs);
    let finite = |index| result[gpus.span(index)].iter().filter(|value| value.is_finite()).count();
    assert_eq!([0, 1, 2].map(finite), [1200, 0, 1200]);
}

/// Gram-Schmidt would hide a fault in the panels, and is far slower. It runs in `invert_gram`, which
/// otherwise stores only a triangle of f64 for each of Q and P.
#[test]
fn a_rank_above_128_is_eliminated_in_panels_and_needs_no_gram_schmidt() {
    standin::isolated(Options::default(), || {
        const RANK: u64 = 150;
        let config = at_rank(HOOKS[0], RANK as usize);
        on_gpus(&config, &model(&[&[320, 310]]), 1, Link::Nccl).seeded_step(0);
        assert_eq!(standin::kernels_named(0, c"eliminate_panel"), 2 * RANK.div_ceil(64));
        assert_eq!(standin::stored_by(0, c"invert_gram"), 2 * 8 * (RANK * (RANK + 1) / 2));
    });
}

/// Two ranks on these GPUs.
fn on_devices(config: &Config, model: &[Parameter], devices: [usize; 2]) -> Group {
    let mut group = Group::new(config, model, 2);
    let transports = LocalTransport::group(2, Duration::from_secs(120)).unwrap();
    group.ranks = on_threads(transports, |rank, transport| {
        let settings = Settings::default().device(Device::Cuda(devices[rank]));
        Reducer::new(config, model, transport, settings).unwrap()
    });
    group
}

/// The stand-in's even and odd GPUs have tensor cores that round differently. Every step checks that
/// ranks get the same bits.
#[test]
fn replicas_stay_identical_on_gpus_whose_tensor_cores_differ() {
    standin::isolated(Options::default(), || {
        let model = model(&[&[200, 136], &[2, 96, 100]]);
        for name in HOOKS {
            let run = |devices| {
                let mut group = on_devices(&at_rank(name, 40), &model, devices);
                let results = [0, 1, 2].map(|step| group.seeded_step(step)).concat();
                let [first, second] =
                    [0, 1].map(|rank| group.ranks[rank].state("p0", "q").unwrap());
                assert!(first == second, "{name}: ranks have different Qs");
                (bits(&results).to_vec(), group.residuals())
            };
            let [alike, also_alike, mixed] = [[0, 0], [0, 2], [0, 1]].map(run);
            assert!(alike == also_alike && alike != mixed, "{name}");
        }
    });
}

#[test]
fn powersgd_on_tensor_cores_matches_the_cpu_and_conserves_the_gradient() {
    let (config, model) = (at_rank(HOOKS[0], 40), model(&[&[200, 136]]));
    let (mut cpu, mut gpus) =
        (Group::new(&config, &model, 2), on_gpus(&config, &model, 2, Link::best_for(2)));
    let inputs = cpu.gradients(0);
    let (expected, found) = (wide(&cpu.step(&inputs)), gpus.step(&inputs));
    let largest = wide(&inputs.concat()).iter().fold(0.0, |largest, x| x.abs().max(largest));
    // Unsplit TF32 is off by about 1e-3.
    assert_close(&found, &expected, 1e-5 * largest, "the output");
    for (input, residual) in inputs.iter().zip(gpus.residuals()) {
        let sum =
            Vec::from_iter(found.iter().zip(residual).map(|(&sent, left)| f64::from(sent) + left));
        assert_close(&sum, &wide(input), 1e-6 * largest, "output and residual");
    }
}
