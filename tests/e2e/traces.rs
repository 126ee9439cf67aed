//! A recording that ends early leaves the whole steps that it has, and says so.

use std::path::PathBuf;

use gradhook::engine::Worker;
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::support::*;

const RANKS: usize = 2;

struct Recording {
    group: Group,
    folder: TempDir,
    path: PathBuf,
}

impl Recording {
    /// One of 12 steps, that has had `steps`.
    fn after(steps: u64, config: &Config) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("trace.safetensors");
        let mut group = Group::new(config, &model(&[&[3, 4], &[0], &[5]]), RANKS);
        group.buckets = vec![vec![0], vec![1, 2]];
        group.each(|_, reducer| reducer.record(&path, 12).unwrap());
        (0..steps).for_each(|step| drop(group.seeded_step(step)));
        Self { group, folder, path }
    }

    #[track_caller]
    fn assert_has(&self, steps: u64) {
        let bytes = std::fs::read(&self.path).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(tensors.len(), steps as usize * RANKS * 3);
        for (step, rank) in (0..steps).flat_map(|step| (0..RANKS).map(move |rank| (step, rank))) {
            let given = &gradients(&self.group.parameters, RANKS, step)[rank];
            let data = |index| tensors.tensor(&format!("{step}/{rank}/p{index}")).unwrap().data();
            assert_eq!([0, 1, 2].map(data).concat(), bytemuck::cast_slice::<f32, u8>(given));
        }
        let [warning] = &self.group.logged(0, Level::Warning)[..] else {
            panic!("not one warning")
        };
        assert_mentions(warning, &["ended early", &format!("{steps} of the 12 steps")]);
        assert_eq!(self.group.logged(1, Level::Warning), [""; 0]);
    }
}

#[test]
fn a_dropped_reducer_leaves_its_whole_steps() {
    let mut recording = Recording::after(2, &builtin("dense"));
    recording.group.buckets.truncate(1);
    recording.group.try_step(&recording.group.gradients(2));
    recording.group.ranks.clear();
    recording.assert_has(2);
}

#[test]
fn a_failure_leaves_the_steps_before_it_at_once() {
    let mut recording = Recording::after(3, &misbehaving("trap").option("step", 3));
    recording.group.failing_step(3);
    recording.assert_has(3);
}

#[test]
fn the_step_that_fails_is_kept_if_it_is_whole() {
    let config = misbehaving("trap").option("step", 1).option("parameter", 2);
    let mut recording = Recording::after(1, &config);
    same_error(recording.group.try_step(&recording.group.gradients(1)).0);
    recording.assert_has(2);
}

#[test]
fn a_load_ends_the_recording() {
    let mut recording = Recording::after(1, &builtin("dense"));
    let saved = recording.folder.path().join("saved");
    recording
        .group
        .each(|_, reducer| reducer.save(&saved).and_then(|()| reducer.load(&saved)).unwrap());
    recording.group.seeded_step(7);
    recording.assert_has(1);
}

#[test]
fn a_front_end_can_end_it_unless_the_reducer_is_in_use() {
    let mut recording = Recording::after(2, &builtin("dense"));
    let worker = Worker::new(recording.group.ranks.remove(0), false);
    assert_eq!(worker.with(|_| worker.finish_trace()), Ok(false));
    assert!(!recording.path.exists() && worker.finish_trace());
    recording.assert_has(2);
}

#[test]
fn without_a_whole_step_nothing_is_written() {
    let mut recording = Recording::after(0, &builtin("dense"));
    recording.group.ranks.clear();
    assert_eq!(recording.folder.path().read_dir().unwrap().count(), 0);
    assert_mentions(&recording.group.logged(0, Level::Warning)[0], &["was not written"]);
}
