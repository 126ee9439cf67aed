//! Seeded nonsense in place of a hook's calls or of a checkpoint. `loading.rs` damages hook files,
//! and fuzz/ searches further.

use gradhook::Snapshot;
use rand::Rng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::support::*;

const LIMITS: &str = include_str!("../hooks/random-calls/limits.toml");

/// Each program either runs or fails alike on all ranks, leaving the gradients whole.
fn run_programs(ranks: usize, on_failure: OnFailure, count: u64) {
    let config = config_file(&format!("[hook]\nuse = {:?}\n{LIMITS}", test_hook("random-calls")));
    let mut survivors = 0;
    for seed in 0..count {
        let mut random = random(seed << 8 | ranks as u64);
        let program: Vec<f64> = (0..2000).map(|_| random.random::<u8>().into()).collect();
        let config =
            config.clone().option("program", program).on_failure(on_failure).check_every(0);
        let model = model_of(FLOATS[seed as usize % 3], &[&[9, 17], &[5], &[]]);
        let mut group = Group::new(&config, &model, ranks);
        group.loss_scale = random.random_bool(0.3).then_some(4.0);

        let survives = (0..2).all(|step| {
            let inputs = group.gradients(step);
            let (outcomes, outputs) = group.try_step(&inputs);
            if outcomes.iter().all(Result::is_ok) {
                return group
                    .logged(0, Level::Warning)
                    .iter()
                    .all(|line| !line.contains("dropped"));
            }
            let error = same_error(outcomes);
            assert!(matches!(error, Error::Hook(_)), "seed {seed}: {error:?}");
            assert!(on_failure == OnFailure::Raise && outputs == inputs, "seed {seed}: {error}");
            false
        });
        survivors += u64::from(survives);
    }
    assert!((count / 10..count * 9 / 10).contains(&survivors), "{survivors} of {count} ran");
}

#[test]
fn random_calls_on_one_rank() {
    run_programs(1, OnFailure::Raise, 2000);
}

#[test]
fn random_calls_fail_on_all_ranks_or_none() {
    run_programs(3, OnFailure::Raise, 300);
}

#[test]
fn random_calls_can_always_be_replaced_by_averaging() {
    run_programs(2, OnFailure::Dense, 300);
}

fn group_with_state(ranks: usize) -> Group {
    let mut group = Group::new(&builtin("powersgd"), &model(&[&[9, 17], &[5]]), ranks);
    group.seeded_step(0);
    group
}

fn snapshots(group: &mut Group) -> Vec<Snapshot> {
    group.each(|_, reducer| reducer.snapshot().unwrap())
}

/// Returns whether `load` was refused. If so, the live state must be as it was.
fn is_refused(
    group: &mut Group,
    load: impl Fn(&mut gradhook::Reducer) -> gradhook::Result<()> + Sync,
) -> bool {
    let state =
        |group: &mut Group| (group.residuals(), group.state("p0", "q"), group.stats().steps);
    let before = state(group);
    let outcomes = group.each(|_, reducer| load(reducer));
    let is_refused = outcomes.iter().any(Result::is_err);
    if is_refused {
        let error = same_error(outcomes);
        assert!(matches!(error, Error::Checkpoint(_)), "{error:?}");
        assert!(state(group) == before, "the state changed: {error}");
    }
    is_refused
}

#[test]
fn a_damaged_checkpoint_is_refused_or_loads_as_it_was_saved() {
    let (mut group, folder) = (group_with_state(2), tempfile::tempdir().unwrap());
    group.each(|_, reducer| reducer.save(&folder).unwrap());
    let saved = group.residuals();
    let mut paths = Vec::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().path()));
    paths.sort();

    let mut refused = 0;
    for seed in 0..600 {
        let (mut random, path) = (random(seed), &paths[seed as usize % paths.len()]);
        let whole = std::fs::read(path).unwrap();
        let (mut bytes, at) = (whole.clone(), random.random_range(0..whole.len()));
        match random.random_range(0..5) {
            0 => bytes.truncate(at),
            1 => bytes[at..].fill(0),
            2 => bytes.insert(at, b'9'),
            _ => bytes[at] ^= 1 << random.random_range(0..8),
        }
        std::fs::write(path, bytes).unwrap();
        group.seeded_step(seed);
        if is_refused(&mut group, |reducer| reducer.load(&folder)) {
            refused += 1;
        } else {
            assert!(group.residuals() == saved && group.stats().steps == 1, "seed {seed}");
        }
        std::fs::write(path, whole).unwrap();
    }
    assert!(refused > 500, "{refused} of 600 were refused");
}

/// JSON pointers to everything inside `value`.
fn places_in(value: &Value, place: &str, places: &mut Vec<String>) {
    let members = value.as_object().into_iter().flatten().map(|(key, it)| (key.clone(), it));
    let items =
        value.as_array().into_iter().flatten().zip(0..).map(|(it, at)| (format!("{at}"), it));
    for (key, inner) in members.chain(items) {
        let place = format!("{place}/{}", key.replace('/', "~1"));
        places_in(inner, &place, places);
        places.push(place);
    }
}

/// A state that travels in a framework's checkpoint has no checksum to protect its header.
#[test]
fn any_value_in_a_states_header_is_refused_or_harmless() {
    let odd_values = [
        json!(0),
        json!(3),
        json!(i64::MAX),
        json!(u64::MAX),
        json!(null),
        json!(true),
        json!("residual"),
        json!("shared"),
        json!("model"),
        json!([0, u64::MAX]),
        json!([153]),
        json!({}),
    ];
    let parts =
        Vec::from_iter(snapshots(&mut group_with_state(2)).into_iter().map(Snapshot::into_parts));
    let mut places = Vec::new();
    places_in(&serde_json::from_str(&parts[0].0).unwrap(), "", &mut places);

    let mut accepted = 0;
    for seed in 0..1000 {
        let mut random = random(seed);
        let (place, value) = (places.choose(&mut random).unwrap(), odd_values.choose(&mut random));
        let forge = |(header, tensors): &(String, std::collections::BTreeMap<_, _>)| {
            let mut header: Value = serde_json::from_str(header).unwrap();
            *header.pointer_mut(place).unwrap() = value.unwrap().clone();
            Snapshot::from_parts(&header.to_string(), tensors.clone())
        };
        let Ok(forged) = parts.iter().map(forge).collect::<Result<Vec<_>, _>>() else { continue };
        let mut group = group_with_state(random.random_range(1..=2));
        if !is_refused(&mut group, |reducer| reducer.restore(&forged)) {
            accepted += 1;
            assert!(group.seeded_step(1).iter().all(|value| value.is_finite()), "{place}");
        }
    }
    assert!((20..900).contains(&accepted), "{accepted} of 1000 were accepted");
}
