//! Makes each fallible call of a step fail, on one rank or on all, and checks what ranks then get. A
//! run without a failure counts those calls, so a new one is covered as soon as a step makes it.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Reducer, Settings, Worker};
use crate::backend::{self, Backend, Executable, Gain, LossScale, Memory, Segment};
use crate::comm::{AgreedError, LocalError};
use crate::message::Message;
use crate::plan::{Bindings, Faults, Operands, Plan, View};
use crate::{
    Between, Bucket, Config, DType, Error, Kernels, LocalTransport, OnFailure, Operator, Parameter,
    Result, Transport, random,
};

const SEED: u64 = 21;
const CAUSE: &str = "a planted failure";
const TIMEOUT: Duration = Duration::from_secs(20);
const SHAPES: [&[usize]; 4] = [&[24, 16], &[16], &[16, 20], &[20, 18]];
const BUCKETS: [&[usize]; 3] = [&[0, 1], &[2], &[3]];

/// Those that replay the step before, and that ranks may agree on as a whole.
const STEADY_STEPS: RangeInclusive<u64> = 208..=210;

type ErrorKind = fn(String) -> Error;

/// A kind of call, and how many such calls the rank has made before.
type Point = (&'static str, usize);

/// What one rank has done.
#[derive(Default)]
struct Log {
    /// None outside the part of the run that is tested.
    step: Option<u64>,
    points: Vec<Point>,
    failed_in_step: Option<u64>,
    timeouts: usize,
}

/// Counts one rank's fallible calls, and fails the chosen one.
#[derive(Clone, Default)]
struct Tripwire {
    log: Arc<Mutex<Log>>,
    fails: Option<(Point, ErrorKind)>,
}

impl Tripwire {
    fn pass(&self, call: &'static str) -> Result<()> {
        let log = &mut *self.log.lock().unwrap();
        let point = (call, log.points.iter().filter(|(earlier, _)| *earlier == call).count());
        log.points.extend(log.step.map(|_| point));
        let Some((_, kind)) = self.fails.filter(|&(at, _)| at == point && log.step.is_some())
        else {
            return Ok(());
        };
        log.failed_in_step = log.step;
        Err(if call == "collective" { Error::Transport(CAUSE.into()) } else { kind(CAUSE.into()) })
    }

    fn count_timeout(&self, error: &Error) {
        let is_timeout = error.to_string().contains("did not join a collective within");
        self.log.lock().unwrap().timeouts += usize::from(is_timeout);
    }
}

struct Wired<T: ?Sized>(Tripwire, Box<T>);

/// Passes methods on to what is wrapped, behind the tripwire.
macro_rules! wired {
    ($($label:literal: [$($safety:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($safety)? fn $name(&mut self, $($argument: $type),*) -> Result<$output> {
            self.0.pass($label)?;
            // SAFETY: the caller's contract is the same.
            let outcome = $($safety)? { self.1.$name($($argument),*) };
            outcome.inspect_err(|error| self.0.count_timeout(error))
        }
    )*};
}

impl Backend for Wired<dyn Backend> {
    wired! {
        "begin": [unsafe] begin(control: usize, scale: LossScale) -> ();
        "compile": [] compile(plan: Plan) -> Executable;
        "run": [unsafe] run(code: &Executable, bindings: &Bindings, segment: usize) -> ();
        "reserve": [] reserve_together(segments: &[Segment]) -> ();
        "exchange": [unsafe] exchange(message: &Message, transport: &mut dyn Transport) -> ();
        "read": [unsafe] read(views: &[View], operands: &Operands, bindings: &Bindings) -> Vec<f64>;
        "checksum": [unsafe] checksum(regions: &[Range<usize>]) -> u64;
        "wait": [] wait(transport: &mut dyn Transport) -> ();
        "copy": [unsafe] copy(to: usize, from: usize, bytes: usize) -> ();
        "copy_in": [unsafe] copy_in(address: usize, bytes: &[u8]) -> ();
        "copy_out": [unsafe] copy_out(address: usize, bytes: &mut [u8]) -> ();
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.0.pass("allocate").and_then(|()| self.1.allocate(bytes))
    }

    /// As on a GPU, so that buckets run in lockstep.
    fn gain_together(&self, _: &Executable, _: usize) -> Gain {
        Gain::Small
    }

    fn kernels(&self) -> Kernels {
        self.1.kernels()
    }

    fn take_bad_index(&mut self, waits: bool) -> bool {
        self.1.take_bad_index(waits)
    }

    fn take_faults(&mut self, waits: bool) -> Faults {
        self.1.take_faults(waits)
    }
}

impl Transport for Wired<dyn Transport> {
    wired! {
        "collective": [] all_reduce(data: &mut [u8], dtype: DType, operator: Operator) -> ();
        "collective": [] all_gather(send: &[u8], receive: &mut [u8]) -> ();
        "collective": [] all_to_all(send: &[u8], receive: &mut [u8]) -> ();
        "collective": [] broadcast(data: &mut [u8], root: usize) -> ();
    }

    fn rank(&self) -> usize {
        self.1.rank()
    }

    fn world_size(&self) -> usize {
        self.1.world_size()
    }

    fn split(&mut self, ranks: &[usize]) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Wired(self.0.clone(), self.1.split(ranks)?)))
    }

    fn abort(&mut self, error: &Error) {
        self.1.abort(error);
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// How many ranks each has.
    nodes: Option<&'static [usize]>,
    /// As under DDP, two have a thread each, and a single one is gated. With none, gradients share
    /// the transport of the headers.
    lanes: usize,
    /// If not, ranks exchange a header for each group, as when DDP may skip a bucket.
    agrees_on_steps: bool,
    on_failure: OnFailure,
}

/// What one rank has come to.
struct RankOutcome {
    first_error: Option<Error>,
    /// The last step's, if the job has gone on to its end.
    results: Option<Vec<Vec<f32>>>,
    log: Log,
    /// It keeps the transports open, as a process does that has caught the error.
    _worker: Worker,
}

impl Case {
    fn ranks(self) -> usize {
        self.nodes.map_or(3, |nodes| nodes.iter().sum())
    }

    fn node_of(self, rank: usize) -> u64 {
        let nodes = (0..).zip(self.nodes.unwrap_or_default());
        nodes.flat_map(|(node, &size)| vec![node; size]).nth(rank).unwrap_or(0)
    }

    fn config(self, hook: &str) -> Config {
        let between = if self.nodes.is_some() { Between::Nodes } else { Between::Ranks };
        let config = Config::new(hook).unwrap().between(between).on_failure(self.on_failure);
        config.measure_every(4).hold_bytes(300)
    }

    /// Each of the `failing` ranks fails at its point. No rank may run into its timeout.
    fn run(self, failing: &[(usize, Point)], kind: ErrorKind) -> Vec<RankOutcome> {
        let folder = tempfile::tempdir().unwrap();
        let trace = &folder.path().join("trace");
        let patience = if failing.len() == 1 { Duration::from_millis(1) } else { TIMEOUT };
        let ended: Vec<_> = std::thread::scope(|scope| {
            let start = |transport: LocalTransport| {
                let own = failing.iter().find(|(rank, _)| *rank == transport.rank());
                let fails = own.map(|&(_, point)| (point, kind));
                let tripwire = Tripwire { fails, ..Tripwire::default() };
                scope.spawn(move || self.run_rank(transport, tripwire, patience, trace))
            };
            let ranks = LocalTransport::group(self.ranks(), TIMEOUT).unwrap();
            let threads = Vec::from_iter(ranks.into_iter().map(start));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let timeouts: usize = ended.iter().map(|rank| rank.log.timeouts).sum();
        assert_eq!(timeouts, 0, "{self:?}: {failing:?}");
        ended
    }

    /// Each rank's.
    fn points(self) -> Vec<Vec<Point>> {
        let healthy = self.run(&[], Error::Device);
        assert!(healthy.iter().all(|rank| rank.first_error.is_none()));
        healthy.into_iter().map(|rank| rank.log.points).collect()
    }

    fn run_rank(
        self,
        transport: LocalTransport,
        tripwire: Tripwire,
        patience: Duration,
        trace: &std::path::Path,
    ) -> RankOutcome {
        let name =
            |(at, shape): (usize, &&[usize])| Parameter::new(format!("p{at}"), shape, DType::F32);
        let (model, rank) = (Vec::from_iter(SHAPES.iter().enumerate().map(name)), transport.rank());
        let config = self.config("powersgd").option("start_powerSGD_iter", 0);
        let world = Box::new(Wired::<dyn Transport>(tripwire.clone(), Box::new(transport)));
        let settings = Settings::default().node(self.node_of(rank));
        let mut reducer =
            Reducer::join(Ok((&config, &model)), world, self.lanes, &mut Ok, settings).unwrap();
        for lane in reducer.rt.lanes.idle() {
            lane.backend =
                Box::new(Wired(tripwire.clone(), backend::open(&Default::default()).unwrap()));
        }
        // Residuals are looked at in step 210.
        reducer.rt.job.steps.restart_at(206);

        reducer.rt.comm.patience = patience;

        let worker = Worker::new(reducer, self.lanes == 1);
        let (first_error, results) = std::thread::scope(|scope| {
            let worker = &worker;
            (0..worker.threads())
                .for_each(|thread| drop(scope.spawn(move || worker.serve(thread))));
            let (errors, results) = self.train(worker, &tripwire, rank, trace);
            tripwire.log.lock().unwrap().step = None;
            // A failure after a step's last header is heard of in the next.
            let last = worker.between_steps(Reducer::synchronize).err();
            worker.close();
            let results = last.is_none().then_some(results);
            (errors.into_iter().chain(last).next(), results)
        });
        let log = std::mem::take(&mut *tripwire.log.lock().unwrap());
        RankOutcome { first_error, results, log, _worker: worker }
    }

    /// Every guard has work in one of these steps.
    fn train(
        self,
        worker: &Worker,
        tripwire: &Tripwire,
        rank: usize,
        trace: &std::path::Path,
    ) -> (Vec<Error>, Vec<Vec<f32>>) {
        let (mut errors, mut gradients) = (Vec::new(), Vec::new());
        for step in 206..214 {
            tripwire.log.lock().unwrap().step = Some(step);
            let prepared = worker.between_steps(|reducer| match step {
                211 => reducer.swap(&self.config("topk")),
                212 => reducer.record(trace, 1),
                _ => Ok(()),
            });
            errors.extend(prepared.err());
            gradients = Vec::from_iter(BUCKETS.iter().map(|parameters| {
                let len: usize =
                    parameters.iter().map(|&at| SHAPES[at].iter().product::<usize>()).sum();
                let stream = random::stream(SEED, step, len as u64, Some(rank));
                Vec::from_iter(
                    (0..len as u64).map(|at| (random::bits(stream, at) % 99) as f32 - 49.0),
                )
            }));
            if step == 208 {
                gradients[1][0] = f32::INFINITY;
            }
            for (parameters, gradients) in BUCKETS.iter().zip(&mut gradients) {
                let bucket =
                    Bucket::new(parameters, gradients).unused(false, !self.agrees_on_steps);
                let bucket = match step {
                    212 => bucket.with_used(&[true; 2][..parameters.len()]),
                    213 => bucket.with_loss_scale(2.0).joined(rank == 0),
                    _ => bucket,
                };
                // SAFETY: the gradients outlast the wait below.
                let bucket = tripwire.pass("bucket").map(|()| unsafe { bucket.into_owned() });
                let tripwire = tripwire.clone();
                let prelude = Box::new(move || tripwire.pass("prelude"));
                // SAFETY: as above.
                unsafe { worker.submit(bucket, usize::MAX, Some(prelude)) }.unwrap();
            }
            errors.extend(worker.wait(worker.end_step(), Duration::MAX).unwrap().err());
        }
        (errors, gradients)
    }

    fn fail_one_rank_at_every_point(self) {
        let by_rank = self.points();
        let points = BTreeSet::from_iter(by_rank.iter().flatten().copied());
        let mut fallbacks = 0;
        for (at, &point) in points.iter().enumerate() {
            let draw = random::bits(SEED, at as u64) as usize;
            let has_point = |&rank: &usize| by_rank[rank].contains(&point);
            let ranks = Vec::from_iter((0..self.ranks()).filter(has_point));
            // Where there is a fallback, each point gets a failure that allows it.
            let kinds = [Error::OutOfMemory, Error::Hook, Error::Device];
            let kind =
                kinds[(draw >> 20) % if self.on_failure == OnFailure::Dense { 2 } else { 3 }];
            fallbacks += usize::from(self.fail_one_rank(ranks[draw % ranks.len()], point, kind));
        }
        let calls =
            "allocate begin compile reserve run exchange read checksum wait copy_out collective";
        let backs_up = (self.on_failure == OnFailure::Dense).then_some("copy");
        for call in calls.split(' ').chain(backs_up) {
            assert!(points.contains(&(call, 0)), "{self:?}: no step calls `{call}`");
        }
        assert_eq!(fallbacks > 0, self.on_failure == OnFailure::Dense);
    }

    /// Returns whether the job has fallen back.
    fn fail_one_rank(self, failing: usize, point: Point, kind: ErrorKind) -> bool {
        let ended = self.run(&[(failing, point)], kind);
        let errors = Vec::from_iter(ended.iter().map(|rank| rank.first_error.as_ref()));
        let (call, step) = (point.0, ended[failing].log.failed_in_step.unwrap());
        let what = format!("{self:?}: {point:?} on rank {failing} in step {step}: {errors:#?}");
        assert!(ended.iter().all(|rank| rank.results == ended[0].results), "{what}");
        if errors.iter().all(Option::is_none) {
            assert_eq!(self.on_failure, OnFailure::Dense, "{what}");
            return true;
        }
        let names_it = |error: &Error| {
            let text = error.to_string();
            let names_rank = text.contains(&format!("rank {failing} ")) || call == "collective";
            text.contains(CAUSE) && (names_rank || *error == kind(CAUSE.into()))
        };
        assert!(errors.iter().all(|error| error.is_some_and(names_it)), "{what}");
        assert!(ended[0].results.is_none(), "{what}");
        // Ranks that are in collectives read no header, so their transport gives them the cause.
        let may_differ = ["run", "exchange"].contains(&call)
            || call != "collective" && self.agrees_on_steps && STEADY_STEPS.contains(&step);
        assert!(may_differ || errors.iter().all(|error| *error == errors[0]), "{what}");
        false
    }

    /// The job goes on if all ranks refuse a bucket, or run out of memory where it can fall back.
    fn fail_all_ranks_alike(self, calls: &[&str]) {
        let by_rank = self.points();
        let is_common = |point: &&Point| by_rank.iter().all(|points| points.contains(point));
        for &point in by_rank[0].iter().filter(is_common).filter(|point| calls.contains(&point.0)) {
            let failing = Vec::from_iter((0..self.ranks()).map(|rank| (rank, point)));
            let ended = self.run(&failing, Error::OutOfMemory);
            let errors = Vec::from_iter(ended.iter().map(|rank| rank.first_error.as_ref()));
            let step = ended[0].log.failed_in_step;
            let what = format!("{self:?}: {point:?} in step {step:?}: {errors:#?}");
            assert!(errors.iter().all(|error| *error == errors[0]), "{what}");
            if ["bucket", "prelude"].contains(&point.0) {
                let words = format!("at step {}: {CAUSE}", step.unwrap());
                assert!(
                    errors[0].is_some_and(|error| error.to_string().contains(&words)),
                    "{what}"
                );
                assert!(ended.iter().all(|rank| rank.results.is_some()), "{what}");
            } else if step.is_some_and(|step| STEADY_STEPS.contains(&step)) {
                assert!(errors[0].is_none(), "{what}");
                assert!(ended.iter().all(|rank| rank.results == ended[0].results), "{what}");
            }
        }
    }
}

/// The lanes, whether ranks agree on steps, and what follows a failure.
const CASES: [(usize, bool, OnFailure); 4] = {
    use OnFailure::{Dense, Raise};
    [(0, false, Raise), (1, true, Raise), (2, false, Dense), (2, true, Dense)]
};

fn fail_in_every_case(nodes: Option<&'static [usize]>) {
    for (lanes, agrees_on_steps, on_failure) in CASES {
        Case { nodes, lanes, agrees_on_steps, on_failure }.fail_one_rank_at_every_point();
    }
}

#[test]
fn a_failure_at_any_point_reaches_all_ranks_at_once() {
    fail_in_every_case(None);
}

#[test]
fn a_failure_at_any_point_reaches_all_nodes_at_once() {
    fail_in_every_case(Some(&[2, 2]));
}

#[test]
fn a_failure_at_any_point_reaches_unequal_nodes_at_once() {
    fail_in_every_case(Some(&[2, 3]));
}

/// A spare has no peers to tell, and a rank that is alone in its node has no others.
#[test]
fn a_failure_at_any_point_of_a_spare_or_a_lone_rank_reaches_all_ranks() {
    for (lanes, agrees_on_steps, on_failure) in CASES {
        let case = Case { nodes: Some(&[1, 2]), lanes, agrees_on_steps, on_failure };
        let kind = if on_failure == OnFailure::Dense { Error::OutOfMemory } else { Error::Device };
        let by_rank = case.points();
        for rank in [0, 2] {
            by_rank[rank].iter().for_each(|&point| _ = case.fail_one_rank(rank, point, kind));
        }
    }
}

#[test]
fn ranks_that_all_run_out_of_memory_in_an_agreed_step_fall_back() {
    for lanes in [0, 2] {
        let case = Case { nodes: None, lanes, agrees_on_steps: true, on_failure: OnFailure::Dense };
        case.fail_all_ranks_alike(&["allocate", "begin", "compile", "reserve", "copy"]);
    }
    let case = Case {
        nodes: Some(&[2, 2]),
        lanes: 2,
        agrees_on_steps: true,
        on_failure: OnFailure::Dense,
    };
    case.fail_all_ranks_alike(&["copy"]);
}

#[test]
fn ranks_that_all_refuse_a_bucket_of_an_agreed_step_go_on() {
    let in_nodes = [&[2, 2][..], &[2, 3], &[3, 1]].map(|nodes| (Some(nodes), 2));
    for (nodes, lanes) in [(None, 1), (None, 2)].into_iter().chain(in_nodes) {
        let case = Case { nodes, lanes, agrees_on_steps: true, on_failure: OnFailure::Raise };
        case.fail_all_ranks_alike(&["bucket", "prelude"]);
    }
}

/// Some have launched a group by then that the other never will, so none may wait for its lanes.
#[test]
fn ranks_that_refuse_different_groups_of_an_agreed_step_stop() {
    let case = Case { nodes: None, lanes: 2, agrees_on_steps: true, on_failure: OnFailure::Raise };
    let (first, last) = (("bucket", 10), ("bucket", 11));
    for rank in case.run(&[(0, first), (1, last), (2, last)], Error::Usage) {
        assert_eq!(rank.log.failed_in_step, Some(209));
        assert!(rank.first_error.unwrap().to_string().contains(CAUSE));
        assert!(rank.results.is_none());
    }
}

/// On two nodes, a ring sends as many bytes as it is given.
#[test]
fn a_spare_does_not_shrink_the_share_that_timings_are_of() {
    let model = [Parameter::new("p0", &[100], DType::F32), Parameter::new("p1", &[60], DType::F32)];
    let config = Config::new("auto").unwrap().between(Between::Nodes);
    let run_rank = |transport| {
        let settings = Settings::default().ranks_per_node(3);
        let mut reducer = Reducer::new(&config, &model, transport, settings).unwrap();
        reducer.reduce(Bucket::new(&[0, 1], &mut [1f32; 160])).unwrap();
        let timings = &reducer.rt.job.timings;
        assert_eq!(timings["gradhook/dense_link_bytes"], 4.0 * 80.0);
        assert_eq!(timings["gradhook/element_bytes"], 4.0);
    };
    std::thread::scope(|scope| {
        for transport in LocalTransport::group(5, TIMEOUT).unwrap() {
            scope.spawn(move || run_rank(transport));
        }
    });
}

/// The inherent constant takes the trait's place where its bound holds.
#[test]
fn no_error_converts_to_an_agreed_one_and_that_to_no_local_one() {
    struct Conversion<From, To>(From, To);
    trait Missing {
        const EXISTS: bool = false;
    }
    impl<From, To> Missing for Conversion<From, To> {}
    impl<From: Into<To>, To> Conversion<From, To> {
        const EXISTS: bool = true;
    }
    let found = [
        Conversion::<Error, LocalError>::EXISTS,
        Conversion::<Error, AgreedError>::EXISTS,
        Conversion::<LocalError, AgreedError>::EXISTS,
        Conversion::<AgreedError, LocalError>::EXISTS,
    ];
    assert_eq!(found, [true, false, false, false]);
}
