//! Makes each fallible call of a step fail on one rank, and checks what all ranks then get. A run
//! without a failure counts those calls, so a new one is covered as soon as a step makes it.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Reducer, Settings, Worker};
use crate::backend::{self, Backend, Executable, LossScale, Memory, Segment};
use crate::comm::{AgreedError, LocalError};
use crate::message::Message;
use crate::plan::{Bindings, Faults, Operands, Plan, View};
use crate::{
    Between, Bucket, Config, DType, Error, Kernels, LocalTransport, OnFailure, Operator, Parameter,
    Result, Transport, random,
};

const SEED: u64 = 21;
const CAUSE: &str = "a planted failure";
/// A rank that waits this long fails with words of its own, which no assertion here accepts.
const TIMEOUT: Duration = Duration::from_secs(20);
const SHAPES: [&[usize]; 4] = [&[24, 16], &[16], &[16, 20], &[20, 18]];
const BUCKETS: [&[usize]; 3] = [&[0, 1], &[2], &[3]];

type ErrorKind = fn(String) -> Error;

/// Counts one rank's fallible calls, and fails the chosen one.
#[derive(Clone, Default)]
struct Tripwire {
    /// None outside the part of the run that is tested.
    calls: Arc<Mutex<Option<Vec<&'static str>>>>,
    fails: Option<(usize, ErrorKind)>,
}

impl Tripwire {
    fn pass(&self, call: &'static str) -> Result<()> {
        let mut calls = self.calls.lock().unwrap();
        let Some(calls) = &mut *calls else { return Ok(()) };
        calls.push(call);
        match self.fails.filter(|&(at, _)| at == calls.len() - 1) {
            Some(_) if call == "collective" => Err(Error::Transport(CAUSE.into())),
            Some((_, kind)) => Err(kind(CAUSE.into())),
            None => Ok(()),
        }
    }
}

struct Wired<T: ?Sized>(Tripwire, Box<T>);

/// Passes methods on to what is wrapped, behind the tripwire.
macro_rules! wired {
    ($($label:literal: [$($safety:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($safety)? fn $name(&mut self, $($argument: $type),*) -> Result<$output> {
            self.0.pass($label)?;
            // SAFETY: the caller's contract is the same.
            $($safety)? { self.1.$name($($argument),*) }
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
    nodes: Option<usize>,
    /// With two, each has a thread and a transport of its own, as under DDP.
    lanes: usize,
    /// If not, ranks exchange a header for each group, as when DDP may skip a bucket.
    agrees_on_steps: bool,
    on_failure: OnFailure,
}

/// What one rank has come to.
struct RankOutcome {
    /// Its first error, or else its last step's result.
    outcome: Result<Vec<Vec<f32>>>,
    calls: Vec<&'static str>,
    /// It keeps the transports open, as a process does that has caught the error.
    _worker: Worker,
}

impl Case {
    fn ranks(self) -> usize {
        self.nodes.map_or(3, |nodes| 2 * nodes)
    }

    fn config(self, hook: &str) -> Config {
        let between = if self.nodes.is_some() { Between::Nodes } else { Between::Ranks };
        let config = Config::new(hook).unwrap().between(between).on_failure(self.on_failure);
        config.measure_every(4).hold_bytes(300)
    }

    /// `failing` is the rank whose tripwire that is.
    fn run(self, failing: usize, tripwire: Tripwire) -> Vec<RankOutcome> {
        let folder = tempfile::tempdir().unwrap();
        let trace = &folder.path().join("trace");
        std::thread::scope(|scope| {
            let start = |transport: LocalTransport| {
                let own = if transport.rank() == failing {
                    tripwire.clone()
                } else {
                    Tripwire::default()
                };
                scope.spawn(move || self.run_rank(transport, own, trace))
            };
            let ranks = LocalTransport::group(self.ranks(), TIMEOUT).unwrap();
            let threads = Vec::from_iter(ranks.into_iter().map(start));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn run_rank(
        self,
        transport: LocalTransport,
        tripwire: Tripwire,
        trace: &std::path::Path,
    ) -> RankOutcome {
        let name =
            |(at, shape): (usize, &&[usize])| Parameter::new(format!("p{at}"), shape, DType::F32);
        let (model, rank) = (Vec::from_iter(SHAPES.iter().enumerate().map(name)), transport.rank());
        let config = self.config("powersgd").option("start_powerSGD_iter", 0);
        let world = Box::new(Wired::<dyn Transport>(tripwire.clone(), Box::new(transport)));
        let settings = Settings::default().ranks_per_node(2);
        let mut reducer =
            Reducer::join(Ok((&config, &model)), world, self.lanes, &mut Ok, settings).unwrap();
        for lane in reducer.rt.lanes.idle() {
            lane.backend =
                Box::new(Wired(tripwire.clone(), backend::open(&Default::default()).unwrap()));
        }
        // Residuals are looked at in step 210.
        reducer.rt.job.steps.restart_at(206);

        let worker = Worker::new(reducer, false);
        let (outcome, calls) = std::thread::scope(|scope| {
            let worker = &worker;
            (0..worker.threads())
                .for_each(|thread| drop(scope.spawn(move || worker.serve(thread))));
            *tripwire.calls.lock().unwrap() = Some(Vec::new());
            let outcome = self.train(worker, rank, trace);
            let calls = tripwire.calls.lock().unwrap().take().unwrap();
            // A failure after a step's last header is heard of in the next.
            let last = |result| worker.between_steps(Reducer::synchronize).map(|()| result);
            let outcome = outcome.and_then(last);
            worker.close();
            (outcome, calls)
        });
        RankOutcome { outcome, calls, _worker: worker }
    }

    /// Every guard has work in one of these steps.
    fn train(self, worker: &Worker, rank: usize, trace: &std::path::Path) -> Result<Vec<Vec<f32>>> {
        let mut gradients = Vec::new();
        for step in 206..214 {
            match step {
                211 => worker.between_steps(|reducer| reducer.swap(&self.config("topk")))?,
                212 => worker.between_steps(|reducer| reducer.record(trace, 1))?,
                _ => {}
            }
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
                // SAFETY: the gradients outlast the wait below, and `submit` fails only if nested.
                unsafe { worker.submit(Ok(bucket.into_owned()), usize::MAX, None) }?;
            }
            worker.wait(worker.end_step(), Duration::MAX).unwrap()?;
        }
        Ok(gradients)
    }

    fn fail_at_every_point(self) {
        let healthy = self.run(0, Tripwire::default());
        assert!(healthy.iter().all(|rank| rank.outcome.is_ok()));
        let most_calls = healthy.iter().map(|rank| rank.calls.len()).max().unwrap();
        let (mut agreed, mut fallbacks, mut tripped) = (0, 0, Vec::new());
        for at in 0..most_calls {
            let (draw, has_call) = (random::bits(SEED, at as u64) as usize, |&rank: &usize| {
                at < healthy[rank].calls.len()
            });
            let ranks = Vec::from_iter((0..self.ranks()).filter(has_call));
            let kind: ErrorKind =
                if draw >> 20 & 1 == 0 { Error::Device } else { Error::OutOfMemory };
            let failing = ranks[draw % ranks.len()];
            let ended =
                self.run(failing, Tripwire { fails: Some((at, kind)), ..Tripwire::default() });

            let outcomes = Vec::from_iter(ended.iter().map(|rank| &rank.outcome));
            let call = ended[failing].calls[at];
            let errors = Vec::from_iter(outcomes.iter().map(|outcome| outcome.as_ref().err()));
            let what = format!("{self:?}: call {at}, `{call}`, on rank {failing}: {errors:#?}");
            tripped.push(call);
            if outcomes.iter().all(|outcome| outcome.is_ok()) {
                assert_eq!(
                    (self.on_failure, kind(String::new())),
                    (OnFailure::Dense, Error::OutOfMemory(String::new())),
                    "{what}"
                );
                assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{what}");
                fallbacks += 1;
                continue;
            }
            let names_it = |error: &Error| {
                let text = error.to_string();
                let names_rank = text.contains(&format!("rank {failing} ")) || call == "collective";
                text.contains(CAUSE) && (names_rank || *error == kind(CAUSE.into()))
            };
            assert!(errors.iter().all(|error| error.is_some_and(names_it)), "{what}");
            if errors.iter().all(|error| *error == errors[0]) {
                agreed += 1;
                continue;
            }
            // Ranks that are in collectives read no header, so their transport gives them the cause.
            assert!(self.agrees_on_steps || ["run", "exchange"].contains(&call), "{what}");
        }
        println!("{self:?}: {most_calls} points, {agreed} with one error, {fallbacks} fallbacks");
        for call in [
            "allocate",
            "begin",
            "compile",
            "run",
            "exchange",
            "read",
            "checksum",
            "wait",
            "copy_out",
            "collective",
        ] {
            assert!(tripped.contains(&call), "no step calls `{call}`");
        }
        assert!(agreed + fallbacks > most_calls / 2);
        assert_eq!(fallbacks > 0, self.on_failure == OnFailure::Dense);
    }
}

fn fail_in_every_case(nodes: Option<usize>) {
    let cases =
        [(0, false, OnFailure::Raise), (2, true, OnFailure::Raise), (2, false, OnFailure::Dense)];
    for (lanes, agrees_on_steps, on_failure) in cases {
        Case { nodes, lanes, agrees_on_steps, on_failure }.fail_at_every_point();
    }
}

#[test]
fn a_failure_at_any_point_reaches_all_ranks_at_once() {
    fail_in_every_case(None);
}

#[test]
fn a_failure_at_any_point_reaches_all_nodes_at_once() {
    fail_in_every_case(Some(2));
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
