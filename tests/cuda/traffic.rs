//! How many bytes a steady step moves, in copies. A copy loads and stores the gradient once.

use crate::standin::{self, Options};
use crate::support::*;
use crate::{Link, on_gpus};

const SIDE: usize = 1024;
const GRADIENT_BYTES: usize = SIDE * SIDE * size_of::<f32>();
/// The backend's tables and working memory stay below this. The hook's scratch memory does not.
const SCRATCH_BYTES: usize = 1 << 20;

/// What a steady step adds to some counts of bytes, in copies.
fn in_a_step<const N: usize>(
    config: &Config,
    ranks: usize,
    count: impl Fn() -> [u64; N],
) -> [f64; N] {
    let mut group = on_gpus(config, &model(&[&[SIDE, SIDE]]), ranks, Link::Nccl);
    // The first steps clear the memory for state and scratch, and measure the state.
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    let before = count();
    group.seeded_step(3);
    let after = count();
    std::array::from_fn(|at| (after[at] - before[at]) as f64 / (2 * GRADIENT_BYTES) as f64)
}

/// Counts every access to an allocation of at least `least_bytes`.
fn copies(config: &Config, ranks: usize, least_bytes: usize) -> f64 {
    in_a_step(config, ranks, || [standin::traffic(0, least_bytes)])[0]
}

/// The least is three loads of the residual and two stores, and the gradient's load and store.
#[test]
fn powersgd_moves_at_most_3_6_copies_at_every_rank_and_its_products_parts_a_quarter() {
    standin::isolated(Options::default(), || {
        for rank in [1, 4, 7, 32, 64, 128] {
            let config = builtin("powersgd").option("matrix_approximation_rank", rank);
            let sums = [c"thin_rows", c"thin_columns", c"tiled_rows", c"tiled_columns"];
            let stored = || sums.map(|name| standin::stored_by(0, name)).iter().sum();
            let [copies, stored] =
                in_a_step(&config, 1, || [standin::traffic(0, GRADIENT_BYTES), stored()]);
            // Those kernels store the residual once. The rest is parts, which are loaded again.
            let parts = 2.0 * stored - 1.0;
            println!("powersgd at rank {rank}: {copies:.2} copies, and {parts:.2} for parts");
            assert!((3.5..=3.6).contains(&copies), "rank {rank}: {copies}");
            assert!(parts > 0.0 && parts <= 0.25, "rank {rank}: {parts}");
        }
    });
}

/// It loads the residual as often, and stores the output in a walk of its own.
#[test]
fn quantized_factors_add_no_copy() {
    standin::isolated(Options::default(), || {
        for rank in [4, 16] {
            let config = Config::new("powersgd-quantized").unwrap();
            let copies =
                copies(&config.option("matrix_approximation_rank", rank), 1, GRADIENT_BYTES);
            println!("powersgd-quantized at rank {rank}: {copies:.2} copies");
            assert!((3.5..=3.6).contains(&copies), "rank {rank}: {copies}");
        }
    });
}

#[test]
fn quantize_moves_at_most_2_1_copies() {
    standin::isolated(Options::default(), || {
        for ranks in [2, 4, 8] {
            let copies = copies(&Config::new("quantize").unwrap(), ranks, SCRATCH_BYTES);
            println!("quantize on {ranks} ranks: {copies:.2} copies");
            assert!((1.0..=2.1).contains(&copies), "{ranks} ranks: {copies}");
        }
    });
}

#[test]
fn topk_moves_at_most_3_copies_and_int8_on_four_ranks_3_5() {
    standin::isolated(Options::default(), || {
        for (name, ranks, most) in [("topk", 2, 3.0), ("int8", 4, 3.5)] {
            let copies = copies(&Config::new(name).unwrap(), ranks, SCRATCH_BYTES);
            println!("{name} on {ranks} ranks: {copies:.2} copies");
            assert!((2.0..=most).contains(&copies), "{name}: {copies}");
        }
    });
}
