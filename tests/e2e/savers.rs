//! A save never destroys another reducer's state, and never holds parts of two steps or runs.

use std::path::Path;

use gradhook::Result;

use crate::support::*;

fn stepped(shapes: &[&[usize]], group: u64) -> Group {
    let settings = Settings::default().group(group);
    let mut group = Group::with_settings(&builtin("topk"), &model(shapes), 2, settings).unwrap();
    group.seeded_step(0);
    group
}

fn save(group: &mut Group, folder: &Path) -> Result<()> {
    let outcomes = group.each(|_, reducer| reducer.save(folder));
    if outcomes.iter().all(Result::is_ok) { Ok(()) } else { Err(same_error(outcomes)) }
}

fn load(group: &mut Group, folder: &Path) {
    group.each(|_, reducer| reducer.load(folder).unwrap());
}

#[test]
fn a_folder_is_refused_to_another_saver_and_open_to_a_restart() {
    let (mut first, folder) = (stepped(MIXED, 0), tempfile::tempdir().unwrap());
    let (folder, saved) = (folder.path(), first.residuals());
    save(&mut first, folder).unwrap();
    let refusal = |mut other| save(&mut other, folder).unwrap_err();
    assert_mentions(refusal(stepped(MIXED, 0)), &["another hook in this process"]);
    drop(first);
    assert_mentions(refusal(stepped(MIXED, 2)), &["another group of ranks"]);
    assert_mentions(refusal(stepped(&[&[9, 9]], 0)), &["another model", "a folder of its own"]);

    let mut moved = stepped(MIXED, 2);
    load(&mut moved, folder);
    assert_eq!(moved.residuals(), saved);
    assert_mentions(&moved.logged(0, Level::Warning)[0], &["saved by another group"]);
    drop(moved);
    save(&mut stepped(MIXED, 0), folder).unwrap();
}

#[test]
fn a_reducer_that_resumes_takes_the_folder_over() {
    let (mut first, mut second) = (stepped(MIXED, 0), stepped(MIXED, 0));
    let folder = tempfile::tempdir().unwrap();
    save(&mut first, folder.path()).unwrap();
    load(&mut second, folder.path());
    save(&mut second, folder.path()).unwrap();
    assert_mentions(save(&mut first, folder.path()).unwrap_err(), &["another hook"]);
}

#[test]
fn of_two_saves_at_once_one_is_refused() {
    let mut groups = [stepped(MIXED, 0), stepped(MIXED, 2)];
    groups[1].seeded_step(1);
    for _ in 0..10 {
        let folder = tempfile::tempdir().unwrap();
        let outcomes = on_threads(&mut groups, |_, group| save(group, folder.path()).is_ok());
        assert_ne!(outcomes[0], outcomes[1]);
        let winner = &mut groups[usize::from(outcomes[1])];
        let saved = winner.residuals();
        load(winner, folder.path());
        assert_eq!(winner.residuals(), saved);
    }
}

#[test]
fn a_save_after_some_of_a_steps_buckets_is_refused() {
    let (mut group, folder) = (stepped(MIXED, 0), tempfile::tempdir().unwrap());
    let reduce = |group: &mut Group, bucket: [usize; 3]| {
        group.buckets = vec![bucket.into()];
        group.try_step(&group.gradients(1)).0.into_iter().for_each(Result::unwrap);
    };
    reduce(&mut group, [0, 1, 2]);
    assert_mentions(save(&mut group, folder.path()).unwrap_err(), &["only some", "end_step"]);
    assert!(group.ranks[0].snapshot().is_err());
    reduce(&mut group, [3, 4, 5]);
    assert_eq!(group.ranks[0].snapshot().unwrap().step(), 2);

    // A caller that leaves the same parameters out again has ended its step.
    reduce(&mut group, [0, 1, 2]);
    group.each(|_, reducer| reducer.end_step().unwrap());
    assert_eq!(group.ranks[0].snapshot().unwrap().step(), 3);
    reduce(&mut group, [0, 1, 2]);
    assert_eq!(group.ranks[0].snapshot().unwrap().step(), 4);
}

#[test]
fn states_of_different_runs_are_refused() {
    let (mut first, mut second) = (stepped(MIXED, 0), stepped(MIXED, 0));
    let own = first.each(|_, reducer| reducer.snapshot().unwrap());
    first.each(|_, reducer| reducer.restore(&own).unwrap());
    for other in [&mut second, &mut first] {
        let mixed = [own[0].clone(), other.ranks[1].snapshot().unwrap()];
        for ranks in [2, 3] {
            let mut group = Group::new(&builtin("topk"), &model(MIXED), ranks);
            let error = same_error(group.each(|_, reducer| reducer.restore(&mixed)));
            assert_mentions(error, &["different steps or runs"]);
        }
    }
}

#[test]
fn a_resume_under_another_hook_or_other_options_says_so() {
    let folder = tempfile::tempdir().unwrap();
    save(&mut Group::new(&builtin("powersgd"), &model(MIXED), 2), folder.path()).unwrap();
    for (config, words) in [
        (builtin("topk"), "the hook topk in place of powersgd"),
        (builtin("powersgd").option("random_seed", 7), "random_seed = 7 in place of 0"),
        (builtin("powersgd").exclude("p0"), "other excluded parameters"),
    ] {
        let mut group = Group::new(&config, &model(MIXED), 2);
        load(&mut group, folder.path());
        assert_mentions(group.logged(0, Level::Warning).join("\n"), &[words]);
    }
}

#[test]
fn after_a_restart_a_twin_is_refused_the_folder_that_the_other_has_loaded() {
    let folder = tempfile::tempdir().unwrap();
    save(&mut stepped(MIXED, 0), folder.path()).unwrap();
    let (mut first, mut twin) = (stepped(MIXED, 0), stepped(MIXED, 0));
    load(&mut first, folder.path());
    assert_mentions(save(&mut twin, folder.path()).unwrap_err(), &["another hook in this process"]);
    save(&mut first, folder.path()).unwrap();
}
