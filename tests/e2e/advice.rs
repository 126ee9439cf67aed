//! Users are told when a hook isn't doing what they think.

use crate::support::*;

fn powersgd(rank: i64) -> Config {
    Config::new("powersgd").unwrap().option("matrix_approximation_rank", rank)
}

#[test]
fn a_swap_that_puts_the_start_back_says_so_and_shows_no_old_rate() {
    let mut group = Group::new(&builtin("powersgd"), &model(&[&[64, 64]]), 2);
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    assert_eq!(group.stats().metrics["compression_rate"], 16.0);
    group.each(|_, reducer| reducer.swap(&powersgd(2)).unwrap());
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    assert_eq!(group.stats().metrics.get("compression_rate"), None);
    let [warning] = &group.logged(0, Level::Warning)[..] else { panic!("not one warning") };
    assert_mentions(warning, &["until step 1000", "at step 3"]);
}

#[test]
fn set_options_keeps_the_other_options_and_starts_the_rate_anew() {
    let mut group = Group::new(&builtin("powersgd"), &model(&[&[64, 64]]), 2);
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    let set =
        |name| move |_, reducer: &mut gradhook::Reducer| reducer.set_options([(name, 4.into())]);
    assert_mentions(same_error(group.each(set("matrix_rank"))), &["matrix_rank"]);
    assert_eq!(group.each(set("matrix_approximation_rank")), [Ok(()), Ok(())]);
    for step in 0..5 {
        group.seeded_step(step);
        assert_eq!(group.stats().metrics["compression_rate"], 8.0);
    }
}

#[test]
fn set_options_keeps_the_running_hook_when_its_file_has_changed_or_gone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, builtins) = (folder.path().join("mine.wasm"), repository().join("host/builtins"));
    std::fs::copy(builtins.join("powersgd.wasm"), &path).unwrap();
    let config = Config::new(&path).unwrap().option("start_powerSGD_iter", 0);
    let mut group = Group::new(&config, &model(&[&[64, 64]]), 2);
    std::fs::copy(builtins.join("topk.wasm"), &path).unwrap();
    for (step, rank) in [(0, 4), (1, 8)] {
        group.each(|_, reducer| {
            reducer.set_options([("matrix_approximation_rank", rank.into())]).unwrap()
        });
        group.seeded_step(step);
        assert_eq!(group.stats().metrics["compression_rate"], 32.0 / f64::from(rank));
        _ = std::fs::remove_file(&path);
    }
}

#[test]
fn a_hook_that_compresses_nothing_says_so_once() {
    for (rank, warnings) in [(4, 1), (1, 0)] {
        let config = powersgd(rank).option("start_powerSGD_iter", 0);
        let mut group = Group::new(&config, &model(&[&[8, 512], &[512, 8]]), 2);
        (0..4).for_each(|step| drop(group.seeded_step(step)));
        let said = group.logged(0, Level::Warning);
        assert_eq!(said.len(), warnings, "{said:?}");
        assert!(said.iter().all(|warning| warning.contains("compressed nothing")));
    }
}

#[test]
fn demo_weights_gradients_by_the_learning_rate_also_from_an_older_state() {
    let [mut told, mut weighted] = [(); 2].map(|()| Group::new(&builtin("demo"), &model(MIXED), 2));
    // Powers of two scale exactly. The first steps, with no rate, count as at the first one.
    for (step, lr) in [0.5, 0.5, 0.5, 0.125, 0.25, 0.0, 1.0].into_iter().enumerate() {
        if step >= 2 {
            told.each(|_, reducer| reducer.set_value("lr", lr.into()));
        }
        let inputs = told.gradients(step as u64);
        assert_eq!(told.step(&inputs), weighted.step(&scaled(&inputs, lr)), "step {step}");
    }
}

#[test]
fn adaptive_measures_a_layer_that_is_idle_when_it_measures() {
    let config = builtin("powersgd-adaptive").option("period", 4).option("target_compression", 8);
    let mut group = Group::new(&config, &model(&[&[64, 64], &[64, 64]]), 2);
    for step in 0..9 {
        let inputs = group.gradients(step);
        let used = [true, step % 4 != 0];
        group.each(|rank, reducer| {
            let mut gradients = inputs[rank].clone();
            reducer.reduce(gradhook::Bucket::new(&[0, 1], &mut gradients).with_used(&used)).unwrap()
        });
    }
    group.seeded_step(9);
    let [busy, idle] = ["p0", "p1"].map(|name| group.state(name, "rank").unwrap()[0]);
    assert!(idle >= 3.0 && busy >= 3.0, "ranks {busy} and {idle}");
}
