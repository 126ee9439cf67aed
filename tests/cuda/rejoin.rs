//! Ranks on GPUs that leave and join.

use gradhook::{Device, LocalTransport, NcclTransport, Reducer};

use crate::support::*;
use crate::{Closing, Link, TIMEOUT};

/// None is the CPU.
fn elastic(link: Option<Link>, rank: usize) -> Settings {
    let gpu = |link| Device::Cuda(if link == Link::Nccl { rank } else { 0 });
    Settings::default().elastic().device(link.map_or(Device::Cpu, gpu))
}

fn rejoin(group: &mut Group, link: Option<Link>) {
    let transports = LocalTransport::group(group.ranks.len(), TIMEOUT).unwrap();
    on_threads(group.ranks.iter_mut().zip(transports), |rank, (reducer, local)| match link {
        Some(Link::Nccl) => reducer.rejoin(NcclTransport::connect(local, rank, TIMEOUT)?),
        _ => reducer.rejoin(local),
    })
    .into_iter()
    .for_each(|outcome| drop(outcome.unwrap()));
}

/// The results after the last of three ranks has failed in a step, and has been replaced.
fn after_a_replacement(config: &Config, link: Option<Link>) -> Vec<f32> {
    let model = model(MIXED);
    let alone = |rank| {
        let transport = LocalTransport::group(1, TIMEOUT).unwrap().remove(0);
        Reducer::new(config, &model, transport, elastic(link, rank)).unwrap()
    };
    let mut group = Closing(Group::new(config, &model, 3));
    group.ranks = Vec::from_iter((0..3).map(alone));
    (group.buckets, group.goes_one_by_one) = (vec![vec![5, 4, 3], vec![2, 1, 0]], true);
    rejoin(&mut group, link);
    (0..3).for_each(|step| drop(group.seeded_step(step)));

    // The first bucket has changed the state by the time that the step fails.
    let inputs = group.gradients(3);
    let second = group.buckets.pop().unwrap();
    group.try_step(&inputs).0.into_iter().for_each(Result::unwrap);
    let leaver = group.ranks.pop();
    let first = std::mem::replace(&mut group.buckets, vec![second]);
    std::thread::scope(|scope| {
        let leave =
            |mut leaver: Reducer| leaver.rejoin(LocalTransport::group(1, TIMEOUT)?.remove(0));
        scope.spawn(move || leaver.map(leave));
        assert!(group.try_step(&inputs).0.iter().all(Result::is_err));
    });
    group.buckets.splice(..0, first);
    group.ranks.push(alone(2));
    rejoin(&mut group, link);
    assert!(group.ranks.iter().all(|reducer| reducer.stats().steps == 3));
    (3..5).flat_map(|step| group.seeded_step(step)).collect()
}

#[test]
fn a_failed_step_is_undone_and_a_newcomer_joins_as_on_the_cpu() {
    for (hook, link) in [("topk", Link::best_for(3)), ("powersgd", Link::MainMemory)] {
        let [on_gpus, on_cpu] =
            [Some(link), None].map(|link| after_a_replacement(&builtin(hook), link));
        assert_close(&on_gpus, &wide(&on_cpu), 1e-4, hook);
    }
}
