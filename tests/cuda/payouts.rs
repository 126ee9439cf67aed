//! A residual that the host pays out after a swap, on GPUs.

use crate::support::*;
use crate::{Link, on_gpus, standin};

#[test]
fn a_payout_follows_the_cpu_through_a_non_finite_step() {
    let (config, model) = (builtin("topk"), model(MIXED));
    let mut on_cpu = Group::new(&config, &model, 2);
    let mut on_gpus = on_gpus(&config, &model, 2, Link::best_for(2));
    for step in 0..16 {
        let mut inputs = on_cpu.gradients(step);
        if step == 5 {
            inputs[0][7] = f32::INFINITY;
        }
        let [expected, found] = [&mut on_cpu, &mut *on_gpus].map(|group| {
            if step == 2 {
                group.each(|_, reducer| reducer.swap(&builtin("dense")).unwrap());
            }
            group.step(&inputs)
        });
        if step != 5 {
            assert_close(&found, &wide(&expected), 1e-5, &format!("step {step}"));
        }
    }
    assert_eq!(on_gpus.state("p0", "<payout>"), None);
}

#[test]
fn most_of_its_steps_wait_for_the_device_no_more_than_steady_ones() {
    standin::isolated(standin::Options::default(), || {
        let mut group = on_gpus(&builtin("topk"), &model(&[&[16, 16]]), 1, Link::MainMemory);
        let inputs = group.gradients(0);
        (0..30).for_each(|_| drop(group.step(&inputs)));
        group.each(|_, reducer| reducer.swap(&builtin("dense")).unwrap());
        let mut waits = |steps| {
            let count = |_| {
                let before = standin::counters(0);
                group.step(&inputs);
                (standin::counters(0) - before).syncs
            };
            (Vec::from_iter((0..steps).map(count)), group.state("p0", "<payout>").is_some())
        };
        let [(paying, was_paying), (_, is_paying), (steady, _)] = [26, 60, 1].map(&mut waits);
        assert!(was_paying && !is_paying);
        assert!(paying.iter().filter(|&&count| count > steady[0]).count() <= 8, "{paying:?}");
    });
}
