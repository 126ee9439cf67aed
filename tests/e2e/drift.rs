use crate::support::*;

fn drifting_from_step_3(on_failure: OnFailure, every: u64) -> Group {
    let config = misbehaving("drift").option("rank", 1).option("step", 3);
    Group::new(&config.on_failure(on_failure).check_every(every), &model(MIXED), 3)
}

fn survives(group: &mut Group, steps: std::ops::Range<u64>) -> bool {
    steps.into_iter().all(|step| group.try_step(&group.gradients(step)).0.iter().all(Result::is_ok))
}

#[test]
fn a_different_result_fails_all_ranks_at_the_next_check() {
    let mut group = drifting_from_step_3(OnFailure::Raise, 5);
    assert!(survives(&mut group, 0..5));
    let error = same_error(group.try_step(&group.gradients(5)).0);
    assert!(matches!(error, Error::Hook(_)));
    assert_mentions(error, &["gave rank 1 another result than ranks 0 and 2 at step 5"]);
}

#[test]
fn with_a_fallback_the_checked_bucket_gets_the_exact_mean() {
    let mut group = drifting_from_step_3(OnFailure::Dense, 5);
    assert!(survives(&mut group, 0..5));
    let mut dense = Group::new(&builtin("dense").exclude("*"), &model(MIXED), 3);
    assert!(bits(&group.seeded_step(5)) == bits(&dense.seeded_step(5)));
    assert_mentions(
        group.logged(2, Level::Warning).concat(),
        &["another result", "averaged exactly"],
    );
}

#[test]
fn the_check_can_be_turned_off() {
    assert!(survives(&mut drifting_from_step_3(OnFailure::Raise, 0), 0..8));
}
