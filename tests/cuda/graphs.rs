//! A segment, which is a plan's compute between two collectives, is one graph launch once it recurs.

use cudarc::driver::{CudaContext, result};
use gradhook::{Bucket, Device, Reducer, bucket_ranges};

use crate::counts::{BUCKET_BYTES, WARM_UP, counting, shapes_of};
use crate::standin::{self, Counters, Options};
use crate::support::*;
use crate::{Link, on_gpus};

#[derive(Debug)]
pub struct Step {
    pub used: Counters,
    pub messages: u64,
    /// Launches of a kernel that every orthonormalisation has once.
    pub orthonormalizations: u64,
}

/// A bucket on a GPU where no kernel runs. Its memory lasts as long as the process.
struct Placed {
    indices: Vec<usize>,
    address: usize,
    len: usize,
}

fn place(rank: usize, model: &[Parameter], indices: Vec<usize>) -> Placed {
    let _context = CudaContext::new(rank).unwrap();
    let len = indices.iter().map(|&at| model[at].numel()).sum();
    // SAFETY: no kernel runs, so nothing reads it.
    let address = unsafe { result::malloc_sync(len * size_of::<f32>()) }.unwrap();
    Placed { indices, address: address as usize, len }
}

fn count_step(rank: usize, reducer: &mut Reducer, buckets: &[Placed]) -> Step {
    let (before, messages) = (standin::counters(rank), reducer.stats().messages);
    let names = [c"orthonormalize_thin", c"invert_gram"];
    let launched = || names.map(|name| standin::kernels_named(rank, name)).iter().sum::<u64>();
    let launched_before = launched();
    // SAFETY: each has memory of its own, of this length.
    let all = buckets.iter().map(|Placed { indices, address, len }| unsafe {
        Bucket::at(indices, *address, DType::F32, *len)
    });
    reducer.reduce_all(all).unwrap();
    Step {
        used: standin::counters(rank) - before,
        messages: reducer.stats().messages - messages,
        orthonormalizations: launched() - launched_before,
    }
}

/// Rank 0's first steps.
fn steps(config: &Config, model: &[Parameter], bucket_bytes: usize, count: usize) -> Vec<Step> {
    steps_on(2, config, model, bucket_bytes, count)
}

pub fn steps_on(
    ranks: usize,
    config: &Config,
    model: &[Parameter],
    bucket_bytes: usize,
    count: usize,
) -> Vec<Step> {
    let mut by_rank = on_gpus(config, model, ranks, Link::Nccl).each(|rank, reducer| {
        let ranges = bucket_ranges(model, bucket_bytes).into_iter();
        let buckets: Vec<_> = ranges.map(|range| place(rank, model, range.collect())).collect();
        let steps = (0..count).map(|_| count_step(rank, reducer, &buckets)).collect();
        reducer.synchronize().unwrap();
        steps
    });
    by_rank.swap_remove(0)
}

#[test]
fn each_segment_of_a_steady_step_is_one_launch() {
    counting(|| {
        let model = shapes_of("resnet50");
        let buckets = bucket_ranges(&model, BUCKET_BYTES).len() as u64;
        assert!(buckets > 2);
        let row = |name: &str| {
            let config = if name == "dgc" { Config::new(name).unwrap() } else { builtin(name) };
            let steady = |config: Config| {
                let step = steps(&config, &model, BUCKET_BYTES, WARM_UP + 1).remove(WARM_UP);
                let Counters { allocations, instantiations, compilations, device_syncs, .. } =
                    step.used;
                let made = [allocations, instantiations, compilations, device_syncs];
                assert_eq!(made, [0; 4], "{name}: {step:#?}");
                step
            };
            let (apart, held) = (steady(config.clone().hold_bytes(0)), steady(config));
            let reads = match name {
                "dgc" => buckets,
                "powersgd-adaptive" => 1,
                _ => 0,
            };
            assert_eq!([apart.used.syncs, held.used.syncs], [reads; 2], "{name}");
            let segments = buckets + apart.messages;
            match name {
                // It samples from a random start, so only what follows its read recurs.
                "dgc" => assert_eq!(apart.used.graph_launches, segments),
                // A read ends a segment too, and has a launch of its own.
                _ => assert_eq!(apart.used.launches, segments + 2 * reads, "{name}"),
            }
            // Messages that travel as one take a segment to pack them, and one to unpack them.
            assert!(held.used.launches <= apart.used.launches + 2 * held.messages, "{name}");
            let (Counters { kernels, launches, graph_launches, .. }, sent) =
                (held.used, held.messages);
            format!("| `{name}` | {sent} | {kernels} | {launches} | {graph_launches} |")
        };
        let table = BUILTINS.map(row).join("\n");
        assert!(
            include_str!("../../docs/gpu-internals.md").contains(&table),
            "the counts are:\n{table}"
        );
    });
}

#[test]
fn the_first_two_runs_make_no_graph() {
    counting(|| {
        let steps = steps(&builtin("topk"), &model(MIXED), usize::MAX, WARM_UP);
        let made: Vec<_> = steps.iter().map(|step| step.used.instantiations).collect();
        assert!(made[..2] == [0, 0] && made.iter().any(|&count| count > 0), "{made:?}");
    });
}

/// The stand-in ends the process if a graph that names freed memory is launched.
#[test]
fn graphs_are_made_again_when_a_larger_bucket_moves_the_backends_memory() {
    counting(|| {
        let model = model(&[&[300, 260], &[1 << 14, 1 << 14]]);
        // Memory that came back at its old address would rightly keep its graphs. The stand-in uses
        // no address twice while it has room ahead of the large buckets.
        standin::load();
        let contexts = [0, 1].map(|gpu| CudaContext::new(gpu).unwrap());
        contexts[0].bind_to_thread().unwrap();
        // SAFETY: nothing uses it.
        let room = unsafe { result::malloc_sync(60 << 20) }.unwrap();
        let placed = [0, 1].map(|rank| [0, 1].map(|index| [place(rank, &model, vec![index])]));
        contexts[0].bind_to_thread().unwrap();
        // SAFETY: as above.
        unsafe { result::free_sync(room) }.unwrap();
        for name in ["dense", "topk"] {
            on_gpus(&builtin(name), &model, 2, Link::Nccl).each(|rank, reducer| {
                let [small, large] = &placed[rank];
                let mut step = |buckets: &[_]| count_step(rank, reducer, buckets).used;
                let [.., before] = [(); WARM_UP + 1].map(|()| step(small));
                assert!(step(large).allocations > 0, "{name}");
                let [first, .., after] = [(); WARM_UP + 1].map(|()| step(small));
                assert!(before.graph_launches > 0 && first.graph_launches == 0, "{name}");
                assert_eq!(after.graph_launches, before.graph_launches, "{name}");
                reducer.synchronize().unwrap();
            });
        }
    });
}

/// A reducer that has just loaded a checkpoint has no graphs yet.
#[test]
fn a_step_with_graphs_gives_the_same_bits_as_one_without() {
    let test = || {
        let link = Link::best_for(2);
        for name in BUILTINS {
            let [mut steady, mut fresh] =
                [(); 2].map(|()| on_gpus(&builtin(name), &model(MIXED), 2, link));
            steady.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
            fresh.buckets = steady.buckets.clone();
            (0..WARM_UP as u64).for_each(|step| drop(steady.seeded_step(step)));
            let folder = tempfile::tempdir().unwrap();
            steady.each(|_, reducer| reducer.save(folder.path()).unwrap());
            fresh.each(|_, reducer| reducer.load(folder.path()).unwrap());

            let [with, without] = [(&mut steady, true), (&mut fresh, false)].map(|(group, has)| {
                let before = (!standin::is_real_gpu()).then(|| standin::counters(0));
                let result = bits(&group.seeded_step(WARM_UP as u64)).to_vec();
                if let Some(before) = before {
                    assert_eq!((standin::counters(0) - before).graph_launches > 0, has, "{name}");
                }
                (result, group.residuals())
            });
            assert!(with == without, "{name}");
        }
    };
    if standin::is_real_gpu() { test() } else { standin::isolated(Options::default(), test) }
}

/// With no state, they share a plan, and differ in where their flags are.
#[test]
fn an_overflow_in_one_of_several_like_buckets_voids_no_other() {
    let (config, model) = (builtin("fp16"), model(&[&[16usize, 8][..]; 4]));
    let (mut cpu, mut gpu) =
        (Group::new(&config, &model, 2), on_gpus(&config, &model, 2, Link::best_for(2)));
    cpu.buckets = (0..4).map(|index| vec![index]).collect();
    gpu.buckets = cpu.buckets.clone();
    for step in 0..WARM_UP + 4 {
        let mut inputs = cpu.gradients(step as u64);
        if let Some(bucket) = step.checked_sub(WARM_UP) {
            inputs[1][cpu.span(bucket).start] = f32::INFINITY;
        }
        let [found, expected] = [gpu.step(&inputs), cpu.step(&inputs)].map(|result| {
            Vec::from_iter(result.iter().map(|value| value.is_finite().then(|| value.to_bits())))
        });
        assert!(found == expected, "step {step}");
    }
}

#[test]
fn without_memory_for_a_graph_the_job_goes_on_with_one_warning() {
    standin::isolated(Options::default(), || {
        let (config, model) = (builtin("topk"), model(MIXED));
        let on_gpu = Settings::default().device(Device::Cuda(0));
        let mut cpu = Group::new(&config, &model, 2);
        let mut gpu = Group::with_settings(&config, &model, 2, on_gpu).unwrap();
        for step in 0..WARM_UP as u64 {
            if step == 2 {
                standin::set_memory(0, standin::counters(0).bytes_in_use as u64);
            }
            assert!(bits(&gpu.seeded_step(step)) == bits(&cpu.seeded_step(step)), "step {step}");
        }
        assert_eq!(standin::counters(0).graph_launches, 0);
        let [warning] = &gpu.logged(0, Level::Warning)[..] else { panic!("not one warning") };
        assert_mentions(warning, &["one by one", "too little memory"]);
    });
}
