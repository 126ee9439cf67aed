//! What the hooks send with their defaults, on ResNet-50's shapes in PyTorch's bucket size.

use gradhook::{Bucket, Stats, bucket_ranges};

use super::*;

fn resnet50(config: &Config, ranks: usize) -> Group {
    Group::new(config, &parameters_in(&vectors("resnet50.json")["parameters"]), ranks)
}

/// Steps on noise, and returns the totals so far.
fn run(group: &mut Group, steps: usize) -> Stats {
    const BUCKET_BYTES: usize = 25 << 20;
    let parameters = group.parameters.clone();
    let noise = gradients(&model(&[&[BUCKET_BYTES / 2]]), 1, 0).remove(0);
    group.each(|rank, reducer| {
        let mut values = Vec::new();
        for step in 0..steps {
            for range in bucket_ranges(&parameters, BUCKET_BYTES) {
                let length = parameters[range.clone()].iter().map(Parameter::numel).sum();
                noise[rank + step..][..length].clone_into(&mut values);
                reducer.reduce(Bucket::new(&Vec::from_iter(range), &mut values)).unwrap();
            }
        }
    });
    group.stats()
}

#[test]
fn sparse_and_one_bit_hooks_send_a_small_share_of_f32() {
    for (hook, wanted) in [("signsgd", 30.0), ("topk", 45.0), ("demo", 30.0)] {
        let stats = run(&mut resnet50(&Config::new(hook).unwrap(), 1), 1);
        let ratio = stats.dense_bytes as f64 / stats.sent_bytes as f64;
        println!("{hook} sends {ratio:.2} times fewer bytes");
        assert!(ratio >= wanted, "{hook}: {ratio}");
    }
}

#[test]
fn adaptive_powersgd_settles_on_its_target() {
    const PERIOD: usize = 50;
    let config = Config::new("powersgd-adaptive").unwrap().option("start_powerSGD_iter", 0);
    let mut group = resnet50(&config, 1);
    let (first, last) = (run(&mut group, 1), run(&mut group, PERIOD));
    let ratio =
        (last.dense_bytes - first.dense_bytes) as f64 / (last.sent_bytes - first.sent_bytes) as f64;
    println!("powersgd-adaptive sends {ratio:.2} times fewer bytes");
    assert!((50.0..50.5).contains(&ratio), "{ratio}");
    assert_close(&[last.metrics["compression_rate"]], &[ratio], 1e-9, "the metric");
}

#[test]
fn int8_saves_as_much_on_16_ranks_as_on_2() {
    for ranks in [2, 16] {
        let stats = run(&mut resnet50(&Config::new("int8").unwrap(), ranks), 1);
        // Of a message of W shards, W - 1 leave in the all-to-all. A ring all-gather of one more
        // shard passes on W - 1 again.
        let shard = stats.sent_bytes / (ranks as u64 + 1);
        assert_eq!(stats.link_bytes, 2 * (ranks as u64 - 1) * shard);

        let dense_ring = 2.0 * (ranks - 1) as f64 / ranks as f64 * stats.dense_bytes as f64;
        let ratio = dense_ring / stats.link_bytes as f64;
        println!("int8 moves {ratio:.2} times fewer bytes on {ranks} ranks");
        assert!(ratio >= 3.5, "{ranks} ranks: {ratio}");
    }
}
