//! Two levels on GPUs.

use gradhook::{Between, Device, LocalTransport, NcclTransport, Reducer};

use crate::support::*;
use crate::{Closing, Link, TIMEOUT, standin};

#[test]
fn two_levels_follow_the_cpu_through_steps_and_an_overflow() {
    follow_the_cpu(2);
}

#[test]
fn unequal_nodes_follow_the_cpu_through_steps_and_an_overflow() {
    follow_the_cpu(3);
}

/// On four ranks.
fn follow_the_cpu(ranks_per_node: usize) {
    standin::load();
    let in_nodes = Settings::default().ranks_per_node(ranks_per_node);
    for (hook, link) in
        [("dense", Link::MainMemory), ("powersgd", Link::best_for(4)), ("topk", Link::best_for(4))]
    {
        let (config, model) = (builtin(hook).between(Between::Nodes), model(MIXED));
        let [mut on_cpu, mut on_gpus] = [(); 2]
            .map(|()| Closing(Group::with_settings(&config, &model, 4, in_nodes.clone()).unwrap()));
        on_gpus.ranks = on_threads(LocalTransport::group(4, TIMEOUT).unwrap(), |rank, local| {
            let on = |gpu| in_nodes.clone().device(Device::Cuda(gpu));
            match link {
                Link::Nccl => Reducer::new(
                    &config,
                    &model,
                    NcclTransport::connect(local, rank, TIMEOUT).unwrap(),
                    on(rank),
                ),
                Link::MainMemory => Reducer::new(&config, &model, local, on(0)),
            }
            .unwrap()
        });
        for group in [&mut on_cpu, &mut on_gpus] {
            group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
        }
        for step in 0..4 {
            assert_close(&on_gpus.seeded_step(step), &wide(&on_cpu.seeded_step(step)), 1e-4, hook);
        }
        let mut inputs = on_gpus.gradients(4);
        inputs[3][0] = f32::INFINITY;
        assert!(on_gpus.try_step(&inputs).1.iter().all(|own| own[0].is_nan()));
        assert!(on_gpus.seeded_step(5).iter().all(|value| value.is_finite()));
    }
}
