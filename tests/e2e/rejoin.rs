//! Ranks that leave and join a live job.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use gradhook::{Between, LocalTransport, Operator, Reducer, Rejoined, Result, Transport};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(30);
const NEVER: i64 = i64::MAX;

/// A rank that dies once it has made so many collectives. The others finish that last one.
struct Mortal {
    inner: Option<LocalTransport>,
    place: (usize, usize),
    calls_left: Arc<AtomicI64>,
}

impl Mortal {
    fn new(inner: LocalTransport, calls_left: &Arc<AtomicI64>) -> Self {
        let place = (inner.rank(), inner.world_size());
        Self { inner: Some(inner), place, calls_left: calls_left.clone() }
    }

    fn call(&mut self, call: impl FnOnce(&mut LocalTransport) -> Result<()>) -> Result<()> {
        let outcome = self.inner.as_mut().map(call);
        if self.calls_left.fetch_sub(1, Ordering::SeqCst) <= 1 {
            self.inner = None;
        }
        outcome.filter(|_| self.inner.is_some()).unwrap_or(Err(Error::Transport("dead".into())))
    }
}

impl Transport for Mortal {
    fn rank(&self) -> usize {
        self.place.0
    }

    fn world_size(&self) -> usize {
        self.place.1
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        self.call(|inner| inner.all_reduce(data, dtype, operator))
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.call(|inner| inner.all_gather(send, receive))
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.call(|inner| inner.all_to_all(send, receive))
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        self.call(|inner| inner.broadcast(data, root))
    }
}

fn elastic() -> Settings {
    Settings::default().elastic()
}

fn alone(config: &Config, parameters: &[Parameter], settings: Settings) -> Reducer {
    let transport = LocalTransport::group(1, TIMEOUT).unwrap().remove(0);
    Reducer::new(config, parameters, transport, settings).unwrap()
}

fn try_rejoin(group: &mut Group) -> Vec<Result<Rejoined>> {
    let transports = LocalTransport::group(group.ranks.len(), TIMEOUT).unwrap();
    on_threads(group.ranks.iter_mut().zip(transports), |_, (reducer, link)| reducer.rejoin(link))
}

/// Returns the source, and those that are behind.
#[track_caller]
fn rejoin(group: &mut Group) -> (usize, Vec<usize>) {
    let all = Vec::from_iter(try_rejoin(group).into_iter().map(Result::unwrap));
    assert!(all.iter().enumerate().all(|(rank, each)| each.rank == rank));
    assert!(all.iter().all(|each| (each.source, &each.behind) == (all[0].source, &all[0].behind)));
    (all[0].source, all[0].behind.clone())
}

/// The last rank dies when the count that is returned runs out.
fn rejoin_with_a_mortal(group: &mut Group, calls: i64) -> Arc<AtomicI64> {
    let (size, calls_left) = (group.ranks.len(), Arc::new(AtomicI64::new(calls)));
    let transports = LocalTransport::group(size, TIMEOUT).unwrap();
    on_threads(group.ranks.iter_mut().zip(transports), |rank, (reducer, link)| {
        let outcome = match rank + 1 == size {
            true => reducer.rejoin(Mortal::new(link, &calls_left)),
            false => reducer.rejoin(link),
        };
        assert!(outcome.is_ok() || calls != NEVER);
    });
    calls_left
}

/// Three ranks after three steps, in two buckets.
fn trained(config: &Config, settings: Settings, one_by_one: bool) -> (Group, Arc<AtomicI64>) {
    let mut group = Group::with_settings(config, &model(MIXED), 3, settings).unwrap();
    (group.buckets, group.goes_one_by_one) = (vec![vec![5, 4, 3], vec![2, 1, 0]], one_by_one);
    let calls_left = rejoin_with_a_mortal(&mut group, NEVER);
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    (group, calls_left)
}

fn replace_the_last(group: &mut Group, config: &Config) -> (usize, Vec<usize>) {
    group.ranks[2] = alone(config, &group.parameters, elastic());
    rejoin(group)
}

fn next_results(group: &mut Group) -> Vec<u32> {
    (10..13).flat_map(|step| bits(&group.seeded_step(step)).to_vec()).collect()
}

#[test]
fn under_every_hook_a_step_that_fails_at_any_collective_leaves_no_trace() {
    for (name, one_by_one) in BUILTINS.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        // What `auto` measures would differ between the runs.
        let config = match name {
            "auto" => builtin(name).option("schedule", "0:low-rank-6"),
            _ => builtin(name),
        };
        let [before, after] = [0, 1].map(|steps| {
            let (mut group, _) = trained(&config, elastic(), one_by_one);
            (0..steps).for_each(|_| drop(group.seeded_step(3)));
            assert_eq!(replace_the_last(&mut group, &config), (0, vec![2]));
            assert_eq!(group.ranks[2].stats().steps, 3 + steps);
            next_results(&mut group)
        });
        for calls in 1.. {
            let (mut group, calls_left) = trained(&config, elastic(), one_by_one);
            calls_left.store(calls, Ordering::SeqCst);
            let (outcomes, _) = group.try_step(&group.gradients(3));
            replace_the_last(&mut group, &config);
            let expected = if outcomes[0].is_ok() { &after } else { &before };
            assert!(next_results(&mut group) == *expected, "{name}, dead after {calls}");
            if outcomes[0].is_ok() {
                assert!(calls > 1, "{name} never failed");
                break;
            }
        }
    }
}

#[test]
fn survivors_keep_their_residuals_and_a_newcomer_gets_the_shared_state() {
    let config = builtin("powersgd-quantized");
    let (mut group, _) = trained(&config, elastic(), false);
    group.set_epoch(7);
    let (residuals, q, sent) =
        (group.residuals(), group.state("p0", "q"), group.stats().sent_bytes);
    assert!(residuals[1].iter().any(|&value| value != 0.0) && q.is_some());
    replace_the_last(&mut group, &config);

    assert_eq!(group.residuals()[..2], residuals[..2]);
    assert!(group.residuals()[2].iter().all(|&value| value == 0.0));
    assert_eq!((group.ranks[2].state("p0", "q"), group.stats().sent_bytes), (q, sent));
    group.seeded_step(3);
    let folder = tempfile::tempdir().unwrap();
    group.each(|_, reducer| reducer.save(folder.path()).unwrap());
    let weights = group.each(|rank, reducer| {
        let mut weights = [rank as f32];
        reducer.broadcast_from(1, &mut weights).map(|()| weights[0]).unwrap()
    });
    assert_eq!(weights, [1.0; 3]);
}

#[test]
fn hooks_are_told_each_new_size_and_their_files_are_not_read_again() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("hook.wasm");
    std::fs::copy(repository().join("host/builtins/dense.wasm"), &file).unwrap();
    let (config, model) = (Config::new(&file).unwrap(), model(MIXED));
    let mut group = Group::new(&config, &model, 2);
    let mut spares = Vec::from_iter((0..3).map(|_| alone(&config, &model, elastic())));
    std::fs::remove_file(&file).unwrap();
    for (step, size) in [2, 5, 3, 1, 4].into_iter().enumerate() {
        group.ranks.append(&mut spares);
        spares = group.ranks.split_off(size);
        rejoin(&mut group);
        let inputs = group.gradients(step as u64);
        assert_close(&group.step(&inputs), &mean(&inputs), 1e-6, "dense");
        assert!(group.ranks.iter().all(|reducer| reducer.stats().steps == step as u64 + 1));
    }
}

#[test]
fn a_linear_hooks_residuals_outlast_a_join_and_not_a_leave() {
    let config = builtin("powersgd");
    let (mut group, _) = trained(&config, elastic(), false);
    let residuals = group.residuals();
    group.ranks.push(alone(&config, &group.parameters, elastic()));
    rejoin(&mut group);
    assert_eq!(group.residuals()[..3], residuals[..]);
    group.seeded_step(3);
    group.ranks.remove(0);
    rejoin(&mut group);
    assert!(group.residuals().concat().iter().all(|&value| value == 0.0));
    assert!(group.state("p0", "q").is_some());
}

#[test]
fn without_a_copy_state_lasts_unless_the_failed_step_had_begun_on_it() {
    let config = builtin("topk");
    let (mut group, _) = trained(&config, Settings::default(), false);
    let residuals = group.residuals();
    group.ranks.pop();
    assert!(group.try_step(&group.gradients(3)).0.iter().all(Result::is_err));
    rejoin(&mut group);
    assert_eq!(group.residuals(), residuals[..2]);
    assert!(group.logged(0, Level::Warning).is_empty());

    let (mut group, calls_left) = trained(&config, Settings::default(), false);
    calls_left.store(1, Ordering::SeqCst);
    assert!(group.try_step(&group.gradients(3)).0.iter().all(Result::is_err));
    group.ranks.pop();
    rejoin(&mut group);
    assert!(group.residuals().concat().iter().all(|&value| value == 0.0));
    assert_mentions(group.logged(0, Level::Warning).concat(), &["start anew", "elastic"]);
    group.seeded_step(3);
    assert_eq!(group.stats().steps, 4);
}

#[test]
fn a_rank_that_has_missed_the_last_step_is_behind_and_keeps_its_residual() {
    let config = builtin("topk");
    let (mut group, calls_left) = trained(&config, elastic(), false);
    let before = group.residuals();
    // The step's header, and then its only message.
    calls_left.store(2, Ordering::SeqCst);
    let (outcomes, _) = group.try_step(&group.gradients(3));
    assert_eq!(Vec::from_iter(outcomes.iter().map(Result::is_ok)), [true, true, false]);
    group.ranks.rotate_right(1);
    assert_eq!(rejoin(&mut group), (1, vec![0]));
    assert_eq!((group.stats().steps, &group.residuals()[0]), (4, &before[2]));
    group.seeded_step(4);
    assert_eq!(rejoin(&mut group), (0, vec![]));
}

#[test]
fn ranks_that_have_trained_apart_for_as_long_are_not_taken_for_equal() {
    let config = builtin("topk");
    let (mut group, _) = trained(&config, elastic(), false);
    let (mut other, _) = trained(&config, elastic(), false);
    other.ranks = group.ranks.split_off(1);
    for each in [&mut group, &mut other] {
        rejoin(each);
        (3..5).for_each(|step| drop(each.seeded_step(step)));
    }
    group.ranks.append(&mut other.ranks);
    assert_eq!(rejoin(&mut group), (1, vec![0]));
    assert!(group.residuals()[0].iter().all(|&value| value == 0.0));
}

#[test]
fn a_rejoin_that_fails_at_any_collective_can_be_made_again() {
    let config = builtin("powersgd-quantized");
    let with_newcomer = || {
        let (mut group, _) = trained(&config, elastic(), false);
        group.ranks.insert(0, alone(&config, &group.parameters, elastic()));
        group
    };
    let go_on = |mut group: Group| {
        group.ranks.pop();
        assert_eq!(rejoin(&mut group), (1, vec![0]), "the newcomer still lacks the weights");
        next_results(&mut group)
    };
    let expected = go_on(with_newcomer());
    for calls in 1.. {
        let mut group = with_newcomer();
        let has_outlived_it = rejoin_with_a_mortal(&mut group, calls).load(Ordering::SeqCst) > 0;
        assert!(go_on(group) == expected, "dead after {calls}");
        if has_outlived_it {
            break;
        }
    }
}

#[test]
fn newcomers_that_differ_are_refused_by_name_however_many_they_are() {
    let (config, usual) = (builtin("topk"), model(MIXED));
    let other_model = model(&[&[&[37, 54][..]], &MIXED[1..]].concat());
    for (odd, parameters, settings, words) in [
        (config.clone(), &other_model, elastic(), "for the parameter `p0`"),
        (builtin("int8"), &usual, elastic(), "the hook int8"),
        (config.clone().option("compress_ratio", 0.5), &usual, elastic(), "`compress_ratio`"),
        (config.clone(), &usual, elastic().seed(1), "the seed"),
    ] {
        let mut group = Group::with_settings(&config, &usual, 1, elastic()).unwrap();
        group.seeded_step(0);
        group.ranks.splice(..0, (0..3).map(|_| alone(&odd, parameters, settings.clone())));
        group.ranks.push(alone(&config, &usual, elastic()));
        let outcomes = try_rejoin(&mut group);
        for (rank, refused) in outcomes[..3].iter().enumerate() {
            let Err(Error::Mismatch(message)) = refused else { panic!("{refused:?}") };
            assert_mentions(message, &[&format!("rank {rank} can't join"), words]);
        }
        let last = outcomes[4].as_ref().unwrap();
        assert_eq!((last.rank, &last.members, &last.behind), (1, &vec![3, 4], &vec![1]));
        assert_mentions(group.logged(0, Level::Warning).concat(), &[words, "others go on"]);
        group.ranks.drain(..3);
        group.seeded_step(1);
    }
}

#[test]
fn nodes_leave_and_join() {
    let (config, model) = (builtin("topk").between(Between::Nodes), model(MIXED));
    let of_node = |node| elastic().node(node);
    let mut group = Group::placed(&config, &model, &[0, 0, 1, 1].map(of_node)).unwrap();
    (0..2).for_each(|step| drop(group.seeded_step(step)));
    let residuals = group.residuals();
    group.ranks.truncate(2);
    group.ranks.extend([2, 2, 2].map(|node| alone(&config, &model, of_node(node))));
    assert_eq!(rejoin(&mut group), (0, vec![2, 3, 4]));
    assert_eq!(group.residuals()[..2], residuals[..2]);
    group.seeded_step(2);

    // The last node's ranks go on between themselves.
    group.ranks.drain(..2);
    assert_eq!(rejoin(&mut group), (0, vec![]));
    assert!(non_zero_indices(&group.seeded_step(3)).len() < 2000);
    assert_eq!(group.stats().steps, 4);
}

#[test]
fn a_released_file_follows_a_change_of_size() {
    let config = Config::new(repository().join("tests/frozen/1.0.0.wasm")).unwrap();
    let mut group = Group::new(&config, &model(MIXED), 2);
    for step in 0..2 {
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "output");
        group.ranks.push(alone(&config, &group.parameters, elastic()));
        rejoin(&mut group);
    }
}

#[test]
fn a_hook_that_has_fallen_back_stays_so() {
    let config = misbehaving("panic").option("step", 1).on_failure(OnFailure::Dense);
    let mut group = Group::new(&config, &model(MIXED), 2);
    (0..4).for_each(|step| drop(group.seeded_step(step)));
    assert_eq!(group.logged(0, Level::Warning).len(), 1);
    group.ranks.push(alone(&config, &group.parameters, elastic()));
    rejoin(&mut group);
    for step in 4..8 {
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &mean(&inputs), 1e-6, "the host's mean");
    }
    assert_eq!(group.logged(0, Level::Warning).len(), 1);
}
