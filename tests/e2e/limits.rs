//! Each key of `[limits]`, obeyed and violated. `lockstep.rs` has the collective timeout.

use crate::support::*;

fn start(key: &str, limit: u64, fault: &str, repeats: i64) -> Group {
    let config = limited(test_hook("misbehaving"), &format!("{key} = {limit}"));
    Group::new(&config.option("fault", fault).option("repeats", repeats), &model(&[&[8]]), 2)
}

macro_rules! limits {
    ($($key:ident = $limit:expr, $fault:literal: $within:expr => $past:expr;)*) => {$(
        mod $key {
            use super::*;

            #[test]
            fn obeyed() {
                let mut group = start(stringify!($key), $limit, $fault, $within);
                let inputs = group.gradients(0);
                assert_close(&group.step(&inputs), &mean(&inputs), 1e-7, "output");
            }

            #[test]
            fn violated() {
                let error = start(stringify!($key), $limit, $fault, $past).failing_step(0);
                assert_mentions(error, &[&format!("{} = {};", stringify!($key), $limit), "[limits]"]);
            }
        }
    )*};
}

limits! {
    guest_memory_bytes = 8 << 20, "memory_hog": 4 => 8;
    guest_stack_bytes = 64 << 10, "recursion": 100 => 5000;
    guest_seconds = 1, "endless_loop": 1_000_000 => i64::MAX;
    handles_per_bucket = 100, "handle_hog": 90 => 101;
    ops_per_bucket = 100, "op_hog": 90 => 101;
    tensor_bytes = 4 << 20, "tensor_hog": 3 => 5;
    state_bytes = 4 << 20, "state_hog": 3 => 5;
    work_per_bucket = 10_000_000, "work_hog": 2 => 11;
    sent_bytes_per_bucket = 4 << 20, "send_hog": 3 => 5;
    read_bytes_per_bucket = 4 << 20, "read_hog": 4 => 5;
    log_bytes_per_bucket = 10_000, "log_flood": 9 => 11;
}

#[test]
fn file_bytes_allows_a_file_of_that_size_and_no_larger() {
    let size = test_hook("misbehaving").metadata().unwrap().len();
    assert_eq!(start("file_bytes", size, "none", 0).step(&[vec![1.0; 8], vec![3.0; 8]]), [2.0; 8]);
    let config = limited(test_hook("misbehaving"), &format!("file_bytes = {}", size - 1));
    assert_mentions(Group::refusal(&config), &["misbehaving.wasm is too large", "file_bytes"]);
}

#[test]
fn a_limit_per_bucket_starts_again_with_each_bucket() {
    let mut group = start("ops_per_bucket", 100, "op_hog", 90);
    for step in 0..3 {
        group.seeded_step(step);
    }
    assert_eq!(group.stats().steps, 3);
}

#[test]
fn reading_nothing_for_ever_is_work() {
    let mut group = Group::new(&misbehaving("empty_reads"), &model(&[&[8]]), 1);
    assert_mentions(group.failing_step(0), &["work_per_bucket"]);
}

#[test]
fn waiting_for_a_peer_in_a_read_is_not_guest_time() {
    let config = limited(test_hook("misbehaving"), "guest_seconds = 0.5");
    let mut group = Group::new(&config.option("when", "after_read"), &model(&[&[1]]), 2);
    let outcomes = group.each(|rank, reducer| {
        std::thread::sleep(std::time::Duration::from_secs(rank as u64));
        reducer.reduce(gradhook::Bucket::new(&[0], &mut [1f32]))
    });
    assert_eq!(outcomes, [Ok(()), Ok(())]);
}
