//! What a steady step asks of the driver, for ResNet-50 on two GPUs. No kernel runs.

use cudarc::driver::{CudaContext, result};
use gradhook::{Bucket, bucket_ranges};

use crate::standin::{self, Counters, Mode, Options};
use crate::support::*;
use crate::{Link, on_gpus};

/// As in DDP.
pub const BUCKET_BYTES: usize = 25 << 20;
/// Steps until plans are kept, scratch memory has settled, and segments have their graphs.
/// `powersgd-adaptive` takes longest, with two plans in turn, and reads in the step after these.
pub const WARM_UP: usize = 9;

pub fn counting(test: impl FnOnce()) {
    standin::isolated(Options { mode: Mode::CountOnly, ..Options::default() }, test);
}

pub fn shapes_of(model: &str) -> Vec<Parameter> {
    parameters_in(&vectors(&format!("{model}.json"))["parameters"])
}

fn resnet50(dtype: DType) -> Vec<Parameter> {
    let parameters = shapes_of("resnet50");
    parameters.iter().map(|p| Parameter::new(p.name(), p.shape(), dtype)).collect()
}

pub fn steady_step(config: &Config, model: &[Parameter], bucket_bytes: usize) -> Vec<Counters> {
    step_after(WARM_UP, config, model, bucket_bytes, 2)
}

/// Rank 0's counts for each bucket.
pub fn step_after(
    steps: usize,
    config: &Config,
    model: &[Parameter],
    bucket_bytes: usize,
    ranks: usize,
) -> Vec<Counters> {
    let dtype = model[0].dtype();
    let mut group = on_gpus(config, model, ranks, Link::Nccl);
    let mut by_rank = group.each(|rank, reducer| {
        let _context = CudaContext::new(rank).unwrap();
        let elements =
            |indices: &[usize]| indices.iter().map(|&at| model[at].numel()).sum::<usize>();
        let buckets: Vec<Vec<usize>> =
            bucket_ranges(model, bucket_bytes).into_iter().map(Iterator::collect).collect();
        let largest = buckets.iter().map(|indices| elements(indices)).max().unwrap();
        // SAFETY: no kernel runs, so nothing reads it.
        let address = unsafe { result::malloc_sync(largest * dtype.size()) }.unwrap();
        let mut reduce = |indices: &Vec<usize>| {
            let before = standin::counters(rank);
            // SAFETY: the memory is large enough for any bucket.
            let bucket = unsafe { Bucket::at(indices, address as usize, dtype, elements(indices)) };
            reducer.reduce(bucket).unwrap();
            standin::counters(rank) - before
        };
        let mut step = || buckets.iter().map(&mut reduce).collect::<Vec<_>>();
        (0..steps).for_each(|_| drop(step()));
        let last = step();
        reducer.synchronize().unwrap();
        // SAFETY: the reducer is done with it.
        unsafe { result::free_sync(address) }.unwrap();
        last
    });
    by_rank.swap_remove(0)
}

fn most(buckets: &[Counters], count: fn(&Counters) -> u64) -> u64 {
    buckets.iter().map(count).max().unwrap()
}

/// Above rank 4, each of its two orthonormalisations takes four kernels.
#[test]
fn powersgd_takes_few_kernels_a_bucket_and_never_waits() {
    counting(|| {
        for dtype in [DType::F32, DType::BF16] {
            for (rank, most_kernels) in [(1, 17), (32, 21)] {
                for bucket_bytes in [BUCKET_BYTES, usize::MAX] {
                    let config = builtin("powersgd").option("matrix_approximation_rank", rank);
                    let buckets = steady_step(&config, &resnet50(dtype), bucket_bytes);
                    let kernels = most(&buckets, |bucket| bucket.kernels);
                    let case = format!("{dtype}, rank {rank}, {} buckets", buckets.len());
                    println!("{case}: {kernels} kernels");
                    assert!((1..=most_kernels).contains(&kernels), "{case}: {buckets:#?}");
                    assert_eq!(most(&buckets, |bucket| bucket.syncs), 0, "{case}");
                }
            }
        }
    });
}

#[test]
fn a_steady_step_allocates_and_compiles_nothing_and_has_the_counts_in_the_manual() {
    counting(|| {
        let row = |name: &str| {
            let config = if name == "dgc" { Config::new(name).unwrap() } else { builtin(name) };
            let buckets = steady_step(&config, &resnet50(DType::F32), BUCKET_BYTES);
            assert_eq!(most(&buckets, |bucket| bucket.allocations), 0, "{name}");
            assert_eq!(most(&buckets, |bucket| bucket.device_syncs), 0, "{name}");
            assert_eq!(most(&buckets, |bucket| bucket.compilations), 0, "{name}");
            assert_eq!(most(&buckets, |bucket| bucket.instantiations), 0, "{name}");
            let kernels = most(&buckets, |bucket| bucket.kernels);
            let launches = most(&buckets, |bucket| bucket.launches);
            let waits = most(&buckets, |bucket| bucket.syncs);
            format!("| `{name}` | {kernels} | {launches} | {waits} |")
        };
        let table = BUILTINS.map(row).join("\n");
        assert!(
            include_str!("../../docs/gpu-internals.md").contains(&table),
            "the counts are:\n{table}"
        );
    });
}

#[test]
fn kernels_do_not_grow_with_the_number_of_layers() {
    counting(|| {
        let block: [&[usize]; 3] = [&[256, 64, 3, 3], &[256], &[64, 64]];
        for name in BUILTINS {
            let [few, many] = [2, 20].map(|blocks| {
                steady_step(&builtin(name), &model(&block.repeat(blocks)), usize::MAX)[0].kernels
            });
            assert_eq!(few, many, "{name}");
        }
    });
}

#[test]
fn what_a_step_uploads_does_not_grow_with_the_size_of_its_layers() {
    counting(|| {
        for name in ["dense", "quantize", "powersgd-quantized"] {
            let [small, large] = [1024, 8192].map(|side| {
                steady_step(&builtin(name), &model(&[&[side, side]]), usize::MAX)[0].uploaded_bytes
            });
            assert!(small > 0 && large <= 2 * small, "{name}: {small} and {large} bytes");
        }
    });
}

#[test]
fn a_dropped_reducer_gives_all_its_memory_back() {
    counting(|| {
        steady_step(&builtin("dgc"), &model(MIXED), usize::MAX);
        assert!(standin::counters(0).allocations > 0 && standin::counters(0).instantiations > 0);
        assert_eq!(standin::counters(0).bytes_in_use, 0);
    });
}
