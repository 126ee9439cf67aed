//! The hook `auto`. Its timings are replaced by those of a pretended link, so no test depends on time.

use gradhook::Between;

use crate::support::*;

const LAYERS: &[&[usize]] = &[&[192, 160], &[160], &[96, 256]];
const COMPUTE_SECONDS: f64 = 0.02;
const SGD: f64 = 0.0;
const ADAM: f64 = 1.0;
const OUTER: f64 = 3.0;

fn auto() -> Config {
    Config::new("auto").unwrap()
}

fn scheduled(schedule: &str) -> Config {
    auto().option("schedule", schedule)
}

fn set(group: &mut Group, values: &[(&str, f64)]) {
    for (name, value) in values {
        group.ranks[0].set_value(&format!("gradhook/{name}"), *value);
    }
}

/// Only rank 0 is told of the link, and the others must follow it.
struct Job {
    group: Group,
    /// What a dense exchange takes, in steps' compute.
    slowness: f64,
    /// Waiting that is not the link's doing, in seconds.
    other_wait: f64,
    last_link_bytes: f64,
    results: Vec<Vec<f32>>,
}

impl Job {
    fn new(slowness: f64, optimizer: f64) -> Self {
        Self::of(Group::new(&auto(), &model(LAYERS), 2), slowness, optimizer)
    }

    fn of(mut group: Group, slowness: f64, optimizer: f64) -> Self {
        set(
            &mut group,
            &[("link_latency", 1e-5), ("copy_seconds", 1e-5), ("optimizer", optimizer)],
        );
        Self { group, slowness, other_wait: 0.0, last_link_bytes: 0.0, results: Vec::new() }
    }

    /// Returns the step and the rung of each change.
    fn run(&mut self, steps: u64) -> Vec<(u64, u64)> {
        let dense = 4.0 * self.group.parameters.iter().map(Parameter::numel).sum::<usize>() as f64;
        let rate = dense / (self.slowness * COMPUTE_SECONDS);
        let sent = |group: &Group| -> f64 {
            group.ranks.iter().map(|rank| rank.stats().link_bytes as f64 / 2.0).sum()
        };
        let mut changes = Vec::new();
        for _ in 0..steps {
            let (step, before) = (self.group.stats().steps, sent(&self.group));
            let wait = self.last_link_bytes / rate + self.other_wait;
            let link = [("link_rate", rate), ("dense_link_bytes", dense)];
            set(&mut self.group, &link);
            let times = [("wait_seconds", wait), ("step_seconds", COMPUTE_SECONDS + wait)];
            set(&mut self.group, &times);
            set(&mut self.group, &[("link_bytes", self.last_link_bytes)]);
            self.results.push(self.group.seeded_step(step));
            self.last_link_bytes = sent(&self.group) - before;
            let metrics = self.group.stats().metrics;
            // No hook runs on a rank that has no share.
            let all = self.group.ranks.iter().map(|rank| rank.stats());
            assert!(all.filter(|own| own.dense_bytes > 0).all(|own| own.metrics == metrics));
            if metrics["rung_since"] == step as f64 {
                changes.push((step, metrics["rung"] as u64));
            }
        }
        changes
    }

    fn rung(&self) -> String {
        let last = self.group.logged(0, Level::Info).pop().unwrap();
        last.split(' ').nth(1).unwrap().into()
    }

    fn printed_schedule(&self) -> String {
        self.group.logged(0, Level::Info).pop().unwrap().split('"').nth(1).unwrap().into()
    }
}

#[test]
fn it_settles_within_eight_steps_on_the_mildest_rung_that_is_soon_enough() {
    let cases = [
        (0.01, ADAM, "exact"),
        (0.25, ADAM, "int8"),
        (1.0, ADAM, "int4"),
        (40.0, ADAM, "low-rank-6"),
        (40.0, SGD, "low-rank-24"),
    ];
    for (slowness, optimizer, rung) in cases {
        let mut job = Job::new(slowness, optimizer);
        let changes = job.run(70);
        assert_eq!(job.rung(), rung, "{slowness} times: {changes:?}");
        assert!(changes.iter().all(|&(step, _)| step <= 8), "{slowness} times: {changes:?}");
    }
}

#[test]
fn on_a_very_slow_link_no_step_is_dense_and_local_steps_are_advised_once() {
    let mut job = Job::new(160.0, ADAM);
    job.run(1);
    assert!(job.group.stats().compression.unwrap() > 10.0);
    job.run(70);
    let warnings = job.group.logged(0, Level::Warning);
    let [low_rank, advice] = &warnings[..] else { panic!("{warnings:?}") };
    assert_mentions(low_rank, &["low rank from step 0", "INFO"]);
    assert_mentions(advice, &["gradhook.LocalSGD(model, optimizer, every=\"auto\")"]);
    assert!(job.group.logged(1, Level::Warning).is_empty());
}

#[test]
fn under_local_steps_it_keeps_no_residual_and_does_not_advise_them() {
    let mut job = Job::new(160.0, OUTER);
    job.run(25);
    assert_eq!(job.rung(), "int4");
    assert!(!job.group.ranks[0].has_state());
    assert!(job.group.logged(0, Level::Warning).is_empty());
}

#[test]
fn it_settles_as_quickly_after_a_swap_from_another_hook() {
    let mut group = Group::new(&builtin("dense"), &model(LAYERS), 2);
    (0..10).for_each(|step| drop(group.seeded_step(step)));
    group.each(|_, reducer| reducer.swap(&auto()).unwrap());
    let (mut late, mut early) = (Job::of(group, 0.25, ADAM), Job::new(0.25, ADAM));
    let expected = Vec::from_iter(early.run(10).into_iter().map(|(step, rung)| (step + 10, rung)));
    assert!(expected.len() > 1, "{expected:?}");
    assert_eq!(late.run(10), expected);
}

#[test]
fn waiting_that_the_link_does_not_explain_changes_nothing() {
    let mut job = Job::new(0.01, ADAM);
    job.other_wait = 10.0 * COMPUTE_SECONDS;
    assert_eq!(job.run(70), [(0, 1)]);
    assert!(job.group.logged(0, Level::Warning).is_empty());
}

#[test]
fn it_follows_a_link_that_slows_and_recovers_and_its_schedule_repeats_the_bits() {
    let mut job = Job::new(10.0, ADAM);
    job.run(50);
    let usual = job.rung();
    for (slowness, is_harsher) in [(100.0, true), (10.0, false)] {
        job.slowness = slowness;
        let (start, before) = (job.group.stats().steps, job.group.stats().metrics["rung"]);
        let changes = job.run(150);
        assert!(changes.last().unwrap().0 < start + 100, "{changes:?}");
        let rungs = [before as u64].into_iter().chain(changes.iter().map(|&(_, rung)| rung));
        assert!(rungs.is_sorted_by(|a, b| (a < b) == is_harsher), "{changes:?}");
    }
    assert_eq!(job.rung(), usual);

    let mut again = Group::new(&scheduled(&job.printed_schedule()), &model(LAYERS), 2);
    for (result, step) in job.results.iter().zip(0..) {
        assert_eq!(bits(&again.seeded_step(step)), bits(result), "step {step}");
    }
}

#[test]
fn a_link_that_wavers_by_a_fifth_changes_nothing() {
    for slowness in [0.1, 0.5, 2.0, 5.0, 20.0, 60.0] {
        let mut job = Job::new(slowness, ADAM);
        let mut late = Vec::new();
        for round in 0..8 {
            job.slowness = slowness * [0.9, 1.1][round % 2];
            late.extend(job.run(20).into_iter().filter(|&(step, _)| step > 80));
        }
        assert_eq!(late, [], "{slowness} times");
    }
}

#[test]
fn a_checkpoint_keeps_the_rung_and_the_flush() {
    let (mut job, folder) = (Job::new(40.0, ADAM), tempfile::tempdir().unwrap());
    job.run(30);
    job.slowness = 1.0;
    job.run(60);
    assert!(job.group.stats().metrics["flush_end"] > 100.0);
    job.group.each(|_, reducer| reducer.save(folder.path()).unwrap());
    let mut resumed = Job::new(1.0, ADAM);
    resumed.group.each(|_, reducer| reducer.load(folder.path()).unwrap());
    assert_eq!((job.run(25), resumed.run(25)), (vec![], vec![]));
    assert_eq!(job.results[90..], resumed.results);
}

#[test]
fn the_schedules_from_before_and_after_a_load_repeat_the_run_together() {
    let (mut job, folder) = (Job::new(10.0, ADAM), tempfile::tempdir().unwrap());
    job.run(50);
    job.group.each(|_, reducer| reducer.save(folder.path()).unwrap());
    let mut resumed = Job::new(100.0, ADAM);
    resumed.group.each(|_, reducer| reducer.load(folder.path()).unwrap());
    assert!(!resumed.run(10).is_empty());

    let whole = format!("{},{}", job.printed_schedule(), resumed.printed_schedule());
    let mut again = Group::new(&scheduled(&whole), &model(LAYERS), 2);
    for (result, step) in job.results.iter().chain(&resumed.results).zip(0..) {
        assert_eq!(bits(&again.seeded_step(step)), bits(result), "step {step}");
    }
}

#[test]
fn a_swap_to_the_same_hook_goes_on_with_the_flush() {
    let config = scheduled("0:low-rank-6,4:exact");
    let [mut swapped, mut plain] = [(); 2].map(|()| Group::new(&config, &model(LAYERS), 2));
    for step in 0..10 {
        if step == 6 {
            swapped.each(|_, reducer| reducer.swap(&config).unwrap());
        }
        assert_eq!(bits(&swapped.seeded_step(step)), bits(&plain.seeded_step(step)), "step {step}");
    }
}

#[test]
fn a_choice_outlasts_its_step_being_taken_back() {
    let mut job = Job::new(10.0, ADAM);
    job.run(60);
    let savepoints = job.group.each(|_, reducer| reducer.savepoint().unwrap());
    job.slowness = 100.0;
    let change = job.run(1);
    assert_eq!(change.len(), 1);
    job.group.each(|rank, reducer| reducer.roll_back(&savepoints[rank], None).unwrap());
    assert_eq!(job.run(1), change);
}

#[test]
fn a_step_that_is_taken_back_is_run_again_alike() {
    let mut group = Group::new(&scheduled("0:low-rank-6,4:bf16"), &model(LAYERS), 2);
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    let savepoints = group.each(|_, reducer| reducer.savepoint().unwrap());
    let first = Vec::from_iter((3..7).map(|step| group.seeded_step(step)));
    group.each(|rank, reducer| reducer.roll_back(&savepoints[rank], None).unwrap());
    assert_eq!(Vec::from_iter((3..7).map(|step| group.seeded_step(step))), first);
}

#[test]
fn the_residual_of_low_rank_arrives_whole_and_without_a_burst() {
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let mut group = Group::new(&scheduled("0:low-rank-24,40:exact"), &model(LAYERS), 2);
    (0..40).for_each(|step| drop(group.seeded_step(step)));
    let owed = mean(&group.residuals());
    let mut extra = vec![0.0; owed.len()];
    for step in 40..340 {
        let exact = Vec::from_iter(mean(&group.gradients(step)).iter().map(|&each| each as f32));
        let result = group.seeded_step(step);
        assert!(norm(&result) < 1.1 * norm(&exact), "step {step}");
        add(&mut extra, &Vec::from_iter(result.iter().zip(exact).map(|(all, own)| all - own)));
    }
    assert!(owed.iter().any(|owed| owed.abs() > 1.0));
    assert_close(&extra, &owed, 1e-3, "what was held back");
    assert!(group.residuals().concat().iter().all(|&left| left == 0.0));
}

#[test]
fn the_rank_doubles_a_rung_at_a_time() {
    let mut job = Job::new(100.0, SGD);
    job.run(50);
    set(&mut job.group, &[("optimizer", ADAM)]);
    job.slowness = 10.0;
    assert_eq!(job.run(40), [(60, 8), (66, 7), (72, 6)]);
}

#[test]
fn its_rungs_give_the_bits_of_the_hooks_that_they_stand_for() {
    let of_rank_8 =
        Config::new("powersgd-quantized").unwrap().option("matrix_approximation_rank", 8);
    let pairs = [
        ("exact", builtin("dense")),
        ("bf16", builtin("bf16")),
        ("int8", builtin("quantize").option("format", "int8")),
        ("int4", builtin("quantize")),
        ("low-rank-6", of_rank_8),
    ];
    for (rung, config) in pairs {
        let model = model(&[&[96, 96], &[7], &[], &[0, 3]]);
        let mut groups = [scheduled(rung), config].map(|config| Group::new(&config, &model, 3));
        for step in 0..4 {
            let [own, other] = groups.each_mut().map(|group| group.seeded_step(step));
            assert_eq!(bits(&own), bits(&other), "{rung}");
        }
    }
}

#[test]
fn steps_stay_replayed_and_agreed_and_only_timings_cost_exchanges() {
    let counts = |config: Config| {
        let mut job = Job::of(Group::new(&config, &model(LAYERS), 2), 0.01, ADAM);
        job.group.buckets = vec![vec![0], vec![1, 2]];
        for step in 0..60 {
            job.group.ranks.iter_mut().for_each(|rank| rank.set_value("lr", step as f64));
            set(&mut job.group, &[("link_rate", 1e12 + step as f64)]);
            job.group.seeded_step(step);
        }
        (job.group.stats().replays, job.group.stats().agreements)
    };
    let (dense, measured) = (counts(builtin("dense")), counts(auto()));
    assert_eq!(counts(scheduled("exact")), dense);
    assert_eq!(measured.0, dense.0);
    // A header for each of five publications, and another if the link is measured then.
    assert!((dense.1 + 6..=dense.1 + 10).contains(&measured.1), "{measured:?} and {dense:?}");
}

#[test]
fn nodes_whose_ranks_have_unlike_shares_decide_alike() {
    let (config, settings) =
        (auto().between(Between::Nodes), Settings::default().ranks_per_node(2));
    let group = Group::with_settings(&config, &model(LAYERS), 4, settings).unwrap();
    let mut job = Job::of(group, 40.0, ADAM);
    job.run(25);
    assert_eq!(job.rung(), "low-rank-6");
}

#[test]
fn unequal_nodes_decide_as_equal_ones_do() {
    for sizes in [[1, 3], [3, 2]] {
        let mut job = Job::of(Group::in_nodes_of(&auto(), &model(LAYERS), &sizes), 40.0, ADAM);
        job.run(25);
        assert_eq!(job.rung(), "low-rank-6", "{sizes:?}");
    }
}

#[test]
fn one_rank_is_exact_and_a_bad_schedule_is_refused() {
    let mut alone = Group::new(&auto(), &model(LAYERS), 1);
    assert_eq!(alone.seeded_step(0), alone.gradients(0)[0]);
    for schedule in ["", "int5", "5:int4,5:exact", "int4,int8", "-1:exact"] {
        assert_mentions(Group::refusal(&scheduled(schedule)), &["`schedule`", "low-rank-48"]);
    }
}
