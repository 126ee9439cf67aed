//! Guarantee 2, when it is the caller or a peer that goes wrong.

use gradhook::{Bucket, LocalTransport, Reducer, Result};

use crate::support::*;

fn group(on_failure: OnFailure) -> Group {
    Group::new(&builtin("dense").on_failure(on_failure), &model(&[&[4], &[4], &[4]]), 3)
}

fn reduce(reducer: &mut Reducer, parameters: &[usize]) -> Result<()> {
    reducer.reduce(Bucket::new(parameters, &mut vec![1f32; 4 * parameters.len()]))
}

/// These are not the hook's failures, so falling back must not hide them.
#[track_caller]
fn assert_fails_together(
    script: impl Fn(usize, &mut Reducer) -> Result<()> + Sync,
    sentence: &str,
) {
    for on_failure in [OnFailure::Raise, OnFailure::Dense] {
        let mut group = group(on_failure);
        let error = same_error(group.each(&script));
        assert_mentions(&error, &[sentence]);
        assert_eq!(group.failing_step(0), error);
    }
}

#[test]
fn a_rank_at_another_step_is_named() {
    let script = |rank, reducer: &mut Reducer| {
        reduce(reducer, &[0])?;
        reduce(reducer, if rank == 1 { &[0] } else { &[1] })
    };
    assert_fails_together(
        script,
        "rank 1 has reached step 1 and ranks 0 and 2 have reached step 0",
    );
}

#[test]
fn a_rank_in_another_epoch_is_named() {
    let script = |rank, reducer: &mut Reducer| {
        reducer.set_epoch(u64::from(rank == 0));
        reduce(reducer, &[0, 1, 2])
    };
    assert_fails_together(script, "rank 0 has epoch 1 and ranks 1 and 2 have epoch 0");
}

#[test]
fn a_rank_with_another_bucket_is_named() {
    assert_fails_together(
        |rank, reducer| reduce(reducer, if rank == 2 { &[1, 0] } else { &[0, 1] }),
        "rank 2 has a bucket of 2 parameters from `p1` to `p0`",
    );
}

#[test]
fn a_rank_that_finishes_early_is_named() {
    assert_fails_together(
        |rank, reducer| if rank == 2 { reducer.synchronize() } else { reduce(reducer, &[0]) },
        "rank 2 has no bucket to reduce and ranks 0 and 1 have a bucket of `p0`",
    );
}

#[test]
fn a_bad_bucket_on_one_rank_fails_on_all() {
    let cases: [(&[usize], usize, f32, &str); 4] = [
        (&[7], 4, 1.0, "a bucket names parameter 7"),
        (&[0, 0], 8, 1.0, "a bucket names the parameter `p0` twice"),
        (&[0], 5, 1.0, "a bucket has 5 elements, and its parameters have 4"),
        (&[0], 4, -1.0, "the loss scale must be finite and not negative"),
    ];
    for (parameters, length, scale, problem) in cases {
        let script = |rank, reducer: &mut Reducer| match rank {
            1 => reducer
                .reduce(Bucket::new(parameters, &mut vec![0f32; length]).with_loss_scale(scale)),
            _ => reduce(reducer, &[0]),
        };
        assert_fails_together(script, &format!("on rank 1 at step 0: {problem}"));
    }
}

#[test]
fn a_dead_peer_is_named() {
    for on_failure in [OnFailure::Raise, OnFailure::Dense] {
        let mut group = group(on_failure);
        group.seeded_step(0);
        group.ranks.pop();
        let error = group.failing_step(1);
        assert!(matches!(error, Error::Transport(_)), "{error:?}");
        assert_mentions(error, &["rank 2 left the group"]);
    }
}

#[test]
fn a_peer_that_never_starts_is_named_after_the_timeout() {
    let config = limited("dense", "collective_timeout_seconds = 0.05");
    let mut transports = LocalTransport::group(2, config.collective_timeout()).unwrap();
    let _absent = transports.pop();
    let error = same_error(on_threads(transports, |_, transport| {
        Reducer::new(&config, &model(MIXED), transport, Settings::default())
    }));
    assert_mentions(error, &["rank 1 did not join", "50ms", "collective_timeout_seconds"]);
}

#[test]
fn a_slow_peer_is_waited_for_within_the_timeout() {
    let config = limited("dense", "collective_timeout_seconds = 20");
    let outcomes = Group::new(&config, &model(&[&[4]]), 2).each(|rank, reducer| {
        std::thread::sleep(std::time::Duration::from_millis(200 * rank as u64));
        reduce(reducer, &[0])
    });
    assert_eq!(outcomes, [Ok(()), Ok(())]);
}

#[test]
fn a_peer_that_stalls_gets_the_error_that_the_others_got() {
    // Compiling the hook must not count against the short timeout.
    drop(group(OnFailure::Raise));
    let config = limited("dense", "collective_timeout_seconds = 2");
    let mut group = Group::new(&config, &model(&[&[4]]), 3);
    let mut outcomes = on_threads(&mut group.ranks[..2], |_, reducer| reduce(reducer, &[0]));
    outcomes.push(reduce(&mut group.ranks[2], &[0]));
    assert_mentions(same_error(outcomes), &["rank 2 did not join a collective within 2s"]);
}
