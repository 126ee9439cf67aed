mod lost;
mod names;

use std::path::Path;

use gradhook::Snapshot;

use crate::support::*;

fn run(group: &mut Group, steps: std::ops::Range<u64>) -> Vec<Vec<u32>> {
    steps.map(|step| bits(&group.seeded_step(step)).to_vec()).collect()
}

fn save(group: &mut Group, folder: &Path) {
    group.each(|_, reducer| reducer.save(folder).unwrap());
}

fn load(group: &mut Group, folder: &Path) {
    group.each(|_, reducer| reducer.load(folder).unwrap());
}

fn snapshots(group: &mut Group) -> Vec<Snapshot> {
    group.each(|_, reducer| reducer.snapshot().unwrap())
}

fn files(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// PowerSGD after three steps, saved.
fn saved(ranks: usize) -> (Group, tempfile::TempDir) {
    let (mut group, folder) =
        (Group::new(&builtin("powersgd"), &model(MIXED), ranks), tempfile::tempdir().unwrap());
    run(&mut group, 0..3);
    save(&mut group, folder.path());
    (group, folder)
}

fn mean_residual(group: &mut Group) -> Vec<f64> {
    let residuals = group.residuals();
    let mean = |index| {
        residuals.iter().map(|residual| residual[index]).sum::<f64>() / residuals.len() as f64
    };
    (0..residuals[0].len()).map(mean).collect()
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() {
    for name in BUILTINS {
        let start = || {
            let mut group = Group::new(&builtin(name), &model(MIXED), 3);
            group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
            group
        };
        let (mut unbroken, mut resumed, folder) = (start(), start(), tempfile::tempdir().unwrap());
        unbroken.set_epoch(3);
        run(&mut unbroken, 0..10);
        save(&mut unbroken, folder.path());
        load(&mut resumed, folder.path());
        assert!(run(&mut resumed, 10..20) == run(&mut unbroken, 10..20), "{name}");
        let totals = |group: &Group| {
            let stats = group.stats();
            (stats.steps, stats.sent_bytes, stats.metrics)
        };
        assert_eq!(totals(&resumed), totals(&unbroken), "{name}");
        assert_eq!(resumed.logged(0, Level::Warning), [""; 0], "{name}");
    }
}

#[test]
fn other_buckets_get_the_same_state() {
    let (mut group, folder) = saved(2);
    let mut rebucketed = Group::new(&builtin("powersgd"), &model(MIXED), 2);
    rebucketed.buckets = (0..MIXED.len()).rev().map(|index| vec![index]).collect();
    load(&mut rebucketed, folder.path());
    assert!(run(&mut rebucketed, 3..6) == run(&mut group, 3..6));
}

#[test]
fn another_world_size_keeps_the_mean_residual() {
    let (mut group, folder) = saved(3);
    let (expected, all) = (mean_residual(&mut group), snapshots(&mut group));
    assert!(expected.iter().any(|value| value.abs() > 0.1));
    for (ranks, from_disk) in [(1, true), (2, false), (5, true)] {
        let mut resized = Group::new(&builtin("powersgd"), &model(MIXED), ranks);
        match from_disk {
            true => load(&mut resized, folder.path()),
            false => drop(resized.each(|_, reducer| reducer.restore(&all).unwrap())),
        }
        for (kept, expected) in mean_residual(&mut resized).iter().zip(&expected) {
            assert!((kept - expected).abs() < 1e-5, "{kept} and {expected} at {ranks} ranks");
        }
        assert_eq!(resized.state("p0", "q"), group.state("p0", "q"));
        resized.seeded_step(3);
        assert_eq!(resized.stats().steps, 4);
    }
}

#[test]
fn a_residual_follows_its_parameter_into_another_memory_order() {
    let plain = Parameter::new("w", &[16, 3, 2, 5], DType::F32);
    let channels_last = plain.clone().with_strides(&[30, 1, 15, 3]);
    let mut first = Group::new(&builtin("powersgd"), &[plain], 1);
    let mut second = Group::new(&builtin("powersgd"), &[channels_last], 1);
    first.seeded_step(0);
    second.ranks[0].restore(&snapshots(&mut first)).unwrap();
    let [before, after] =
        [&mut first, &mut second].map(|group| group.state("w", "residual").unwrap());
    // Element [7, 2, 1, 3].
    assert_eq!(before[7 * 30 + 2 * 10 + 5 + 3], after[7 * 30 + 2 + 15 + 3 * 3]);
    first.ranks[0].restore(&snapshots(&mut second)).unwrap();
    assert_eq!(first.state("w", "residual").unwrap(), before);
}

#[test]
fn a_later_save_replaces_the_files_and_leaves_others_alone() {
    let (mut group, folder) = saved(2);
    std::fs::write(folder.path().join("model.safetensors"), "mine").unwrap();
    save(&mut group, folder.path());
    let expected = [
        "gradhook-2-rank-0.safetensors",
        "gradhook-2-rank-1.safetensors",
        "gradhook-checkpoint.json",
        "model.safetensors",
    ];
    assert_eq!(files(folder.path()), expected);
}

#[test]
fn files_that_a_kill_left_behind_are_ignored_and_then_cleared() {
    let (mut group, folder) = saved(2);
    let before = group.residuals();
    for name in ["gradhook-2-rank-0.safetensors", ".gradhook-2-rank-1.safetensors.partial-abc123"] {
        std::fs::write(folder.path().join(name), "half").unwrap();
    }
    group.seeded_step(3);
    load(&mut group, folder.path());
    assert_eq!((group.stats().steps, group.residuals()), (3, before));
    save(&mut group, folder.path());
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn ranks_need_not_share_a_folder() {
    let (mut group, shared) = saved(2);
    let own = |rank: usize| shared.path().join(format!("machine {rank}"));
    group.each(|rank, reducer| reducer.save(own(rank)).unwrap());
    let expected = run(&mut group, 3..5);
    group.each(|rank, reducer| reducer.load(own(rank)).unwrap());
    assert!(run(&mut group, 3..5) == expected);
}

#[test]
fn a_save_that_fails_on_one_rank_keeps_the_last_checkpoint() {
    let (mut group, folder) = saved(2);
    let before = files(folder.path());
    group.seeded_step(3);
    let under_a_file = folder.path().join("gradhook-checkpoint.json/x");
    let error =
        same_error(group.each(|rank, reducer| reducer.save([folder.path(), &under_a_file][rank])));
    assert_mentions(error, &["on rank 1", "can't be written"]);
    assert_eq!(files(folder.path()), before);
    load(&mut group, folder.path());
    assert_eq!(group.stats().steps, 3);
}

#[test]
fn a_bad_checkpoint_is_refused_on_all_ranks_with_the_live_state_untouched() {
    const FILE: &str = "gradhook-1-rank-1.safetensors";
    const INDEX: &str = "gradhook-checkpoint.json";
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let cases: [(&str, Damage, &str); 6] = [
        (FILE, |bytes| Some(bytes[..bytes.len() - 9].into()), "is truncated"),
        (FILE, |_| Some(Vec::new()), "is truncated"),
        (
            FILE,
            |mut bytes| {
                *bytes.last_mut()? ^= 1;
                Some(bytes)
            },
            "checksum",
        ),
        (FILE, |_| Some(b"\x08\0\0\0\0\0\0\0{}      ".into()), "not a gradhook checkpoint"),
        (INDEX, |_| None, "holds no checkpoint"),
        (
            INDEX,
            |_| Some(br#"{"format": "gradhook-checkpoint", "version": 3}"#.into()),
            "upgrade gradhook",
        ),
    ];
    for (name, damage, cause) in cases {
        let ((mut group, folder), (mut twin, _)) = (saved(2), saved(2));
        let path = folder.path().join(name);
        match damage(std::fs::read(&path).unwrap()) {
            Some(bytes) => std::fs::write(&path, bytes).unwrap(),
            None => std::fs::remove_file(&path).unwrap(),
        }
        assert!(run(&mut group, 3..4) == run(&mut twin, 3..4));
        let error = same_error(group.each(|_, reducer| reducer.load(folder.path())));
        assert!(matches!(error, Error::Checkpoint(_)), "{error:?}");
        assert_mentions(error, &[name, cause]);
        assert!(run(&mut group, 4..6) == run(&mut twin, 4..6), "{cause}");
    }
}

#[test]
fn a_checkpoint_of_another_model_is_refused() {
    let (_, folder) = saved(1);
    let longer = [MIXED, &[&[2]]].concat();
    for (shapes, cause) in [
        (&[&[5usize, 5][..]][..], "its `p0` has the shape [37, 53], not [5, 5]"),
        (&MIXED[..2], "`p2`, which this model lacks"),
        (&longer, "no parameter `p6`"),
    ] {
        let error =
            Group::new(&builtin("powersgd"), &model(shapes), 1).ranks[0].load(folder.path());
        assert_mentions(error.unwrap_err(), &["another model", cause]);
    }
}

#[test]
fn state_is_not_saved_after_a_failure() {
    let mut group = Group::new(&misbehaving("trap").option("rank", 1), &model(MIXED), 2);
    group.failing_step(0);
    let folder = tempfile::tempdir().unwrap();
    let error = same_error(group.each(|_, reducer| reducer.save(folder.path())));
    assert_mentions(error, &["half updated", "failed on rank 1"]);
    assert_eq!(files(folder.path()), [""; 0]);
}

#[test]
fn a_save_on_one_rank_alone_is_an_error_on_all() {
    let (mut group, folder) = saved(2);
    let outcomes = group.each(|rank, reducer| match rank {
        0 => reducer.save(folder.path()),
        _ => reducer.reduce(gradhook::Bucket::new(&[3], &mut [1f32])),
    });
    assert_mentions(same_error(outcomes), &["every rank must make the same calls"]);
}
