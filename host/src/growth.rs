//! A benchmark: ten times the ops or keys take about ten times as long. It needs private items, so
//! it runs as `cargo test --release --lib -- --ignored --nocapture growth::`.

use std::time::Duration;

use crate::backend::{self, LossScale};
use crate::comm::Comm;
use crate::executor::{Lane, Task};
use crate::limits::Meter;
use crate::message::{Operator, Pattern};
use crate::plan::{Placement, Recorder, Reduction, Token, View};
use crate::transport::SharedTransport;
use crate::{Config, DType, LocalTransport};

/// Linear work gives 10, and a little more once it leaves the cache. Quadratic work gives 100.
const MOST_GROWTH: f64 = 30.0;

/// Of this thread alone, so that other work on the machine doesn't count.
fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Noise passes, and a quadratic cost doesn't, so one good try is enough.
#[track_caller]
fn assert_linear(name: &str, size: usize, work: impl Fn(usize)) {
    let seconds = |size| {
        let start = cpu_seconds();
        work(size);
        cpu_seconds() - start
    };
    let is_linear = |_| {
        let (small, large) = (seconds(size).min(seconds(size)), seconds(10 * size));
        println!("{name}: {size} take {small:.4} s, and ten times as many {large:.4} s");
        large < MOST_GROWTH * small
    };
    assert!((0..5).any(is_linear), "{name}");
}

/// One of two ranks, which never needs the other.
fn lane() -> Lane {
    let transport = LocalTransport::group(2, Duration::from_secs(1)).unwrap().remove(0);
    Lane::new(
        backend::open(&Default::default()).unwrap(),
        SharedTransport::new(Box::new(transport)),
    )
}

fn begin(lane: &mut Lane) -> (Recorder, Placement) {
    // SAFETY: the scale is not given by address.
    let placement = unsafe { lane.begin(0, LossScale::Value(1.0)) }.unwrap();
    (Recorder::new(Meter::unlimited()), placement)
}

fn task(lane: &mut Lane, record: impl FnOnce(&mut Recorder)) -> Task {
    let (mut recorder, mut placement) = begin(lane);
    record(&mut recorder);
    let recorded = recorder.take_final();
    lane.plan(recorded, &mut recorder.buffers, true, &mut placement).unwrap()
}

fn fill(recorder: &mut Recorder, target: View) {
    recorder.assign(target, vec![Token::Constant(1.0)]).unwrap();
}

fn sum(recorder: &mut Recorder, source: View) -> View {
    recorder.evaluate(vec![Token::Tensor(source), Token::Reduce(Reduction::Sum, None)]).unwrap()
}

fn all_reduce(recorder: &mut Recorder, target: View) {
    recorder.collective(Pattern::AllReduce(Operator::Sum), target.clone(), target, 2).unwrap();
}

fn element(all: &View, at: usize) -> View {
    all.slice(0, at, 1, 1).unwrap()
}

#[test]
#[ignore = "a benchmark"]
fn planning_grows_with_the_ops() {
    /// Each gets a tensor with an element for each turn, and the turn.
    type Turn = fn(&mut Recorder, &View, usize);
    const CASES: [(&str, Turn); 8] = [
        ("a chain", |recorder, all, _| fill(recorder, all.clone())),
        ("slices backward", |recorder, all, at| fill(recorder, element(all, all.len() - 1 - at))),
        ("a slice, then the whole", |recorder, all, at| {
            fill(recorder, element(all, at));
            sum(recorder, all.clone());
        }),
        ("all slices, then wholes", |recorder, all, at| match 2 * at < all.len() {
            true => fill(recorder, element(all, 2 * at)),
            false => drop(sum(recorder, all.clone())),
        }),
        ("ever longer reads", |recorder, all, at| {
            sum(recorder, all.slice(0, 0, at + 1, 1).unwrap());
        }),
        ("ever shorter reads", |recorder, all, at| {
            sum(recorder, all.slice(0, at, all.len() - at, 1).unwrap());
        }),
        ("collectives in one round", |recorder, all, at| all_reduce(recorder, element(all, at))),
        ("a round for each", |recorder, all, _| all_reduce(recorder, element(all, 0))),
    ];
    for (name, turn) in CASES {
        assert_linear(name, 3000, |turns| {
            task(&mut lane(), |recorder| {
                let all = recorder.scratch(DType::F32, &[turns]).unwrap();
                (0..turns).for_each(|at| turn(recorder, &all, at));
            });
        });
    }
}

#[test]
#[ignore = "a benchmark"]
fn a_read_costs_the_same_after_many_others() {
    assert_linear("reads", 3000, |reads| {
        let mut lane = lane();
        let (mut recorder, mut placement) = begin(&mut lane);
        for _ in 0..reads {
            let tensor = recorder.scratch(DType::F32, &[1]).unwrap();
            fill(&mut recorder, tensor);
            let recorded = recorder.take_partial();
            lane.plan(recorded, &mut recorder.buffers, false, &mut placement).unwrap();
        }
    });
}

#[test]
#[ignore = "a benchmark"]
fn ordering_messages_passes_over_finished_buckets() {
    assert_linear("messages", 1000, |count| {
        let mut lane = lane();
        let bucket = |index| {
            task(&mut lane, |recorder| {
                let tensor = recorder.scratch(DType::F32, &[1]).unwrap();
                let messages = if index == 0 { count } else { 1 };
                (0..messages).for_each(|_| all_reduce(recorder, tensor.clone()));
            })
        };
        let mut tasks = (0..count).map(bucket).collect();
        let mut comm = Comm::flat(lane.transport.clone());
        comm.is_step_agreed = true;
        lane.negotiate_batch(&mut comm, &mut tasks, 0).unwrap();
    });
}

#[test]
#[ignore = "a benchmark"]
fn reading_a_config_grows_with_its_keys() {
    type Line = fn(usize) -> String;
    const CASES: [(&str, &str, Line, bool); 4] = [
        ("options", "[hook.options]", |key| format!("k{key} = 1\n"), true),
        ("dotted options", "", |key| format!("options.k{key} = 1\n"), true),
        ("unknown limits", "[limits]", |key| format!("k{key} = 1\n"), false),
        ("unknown tables", "", |key| format!("[t{key}]\n"), false),
    ];
    for (name, table, line, is_valid) in CASES {
        assert_linear(name, 4000, |keys| {
            let lines: String = (0..keys).map(line).collect();
            let text = format!("[hook]\nuse = 'dense'\n{table}\n{lines}");
            assert_eq!(Config::from_text(&text, "many.toml").is_ok(), is_valid);
        });
    }
}
