//! Buckets that are refused, and parameters that go unused.

use gradhook::Bucket;

use crate::support::*;

#[test]
fn a_bucket_that_all_ranks_refuse_leaves_the_reducer_working() {
    let mut group = Group::new(&builtin("powersgd"), &model(MIXED), 2);
    let outcomes = group.each(|_, reducer| reducer.reduce(Bucket::new(&[1], &mut [0f32; 5])));
    assert_mentions(same_error(outcomes), &["has 5 elements", "have 37"]);
    group.seeded_step(0);
    assert_eq!(group.stats().steps, 1);
}

#[test]
fn a_parameter_that_no_rank_used_keeps_its_residual_and_its_memory() {
    let mut group = Group::new(&builtin("powersgd"), &model(&[&[20, 20], &[20, 20]]), 2);
    group.seeded_step(0);
    let before = ["p0", "p1"].map(|name| group.state(name, "residual"));
    let inputs = group.gradients(1);
    let outputs = group.each(|rank, reducer| {
        let mut flat = inputs[rank].clone();
        reducer.reduce(Bucket::new(&[0, 1], &mut flat).with_used(&[false, rank == 1])).unwrap();
        flat
    });
    assert_eq!(outputs[0][..400], inputs[0][..400]);
    assert_eq!(outputs[0][400..], outputs[1][400..]);
    assert_eq!(group.state("p0", "residual"), before[0]);
    assert_ne!(group.state("p1", "residual"), before[1]);
}
