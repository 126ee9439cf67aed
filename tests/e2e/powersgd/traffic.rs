use gradhook::{Bucket, bucket_ranges};

use super::*;

#[test]
fn a_step_takes_two_messages_and_one_agreement() {
    for hook in ["powersgd", "powersgd-batched"] {
        let mut group = Group::new(&builtin(hook), &model(MIXED), 3);
        group.buckets = vec![vec![0, 1, 2], vec![3, 4, 5]];
        // The first step also compares the ranks' results.
        group.seeded_step(0);
        let before = group.stats();
        group.seeded_step(1);
        let after = group.stats();
        let counts = (after.agreements - before.agreements, after.messages - before.messages);
        assert_eq!(counts, (1, 2), "{hook}");
    }
}

#[test]
fn resnet50_sends_what_pytorch_sends() {
    assert_sends_the_recorded_counts("resnet50.json");
}

#[test]
fn gpt2_sends_what_pytorch_sends() {
    assert_sends_the_recorded_counts("gpt2.json");
}

fn assert_sends_the_recorded_counts(file: &str) {
    let recorded = vectors(file);
    let parameters = parameters_in(&recorded["parameters"]);
    let mut zeros = Vec::new();
    for rank in [1, 2, 4, 32] {
        let config = powersgd(rank).option("use_error_feedback", false);
        let mut group = Group::new(&config, &parameters, 1);
        for range in bucket_ranges(&parameters, 25 << 20) {
            zeros.resize(parameters[range.clone()].iter().map(Parameter::numel).sum(), 0f32);
            group.ranks[0].reduce(Bucket::new(&Vec::from_iter(range), &mut zeros)).unwrap();
        }
        let stats = group.stats();
        let sent = &recorded["powersgd_elements_sent_by_rank_option"][rank.to_string()];
        assert_eq!(stats.sent_bytes, 4 * sent.as_u64().unwrap(), "rank {rank}");
        assert_eq!(Some(stats.metrics["elements_after_compression"]), sent.as_f64());
        assert_eq!(stats.dense_bytes, 4 * recorded["elements"].as_u64().unwrap());
    }
}
