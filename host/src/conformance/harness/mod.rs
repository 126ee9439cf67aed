//! Runs a test on every backend, beside a reference.

mod coverage;
mod generate;
mod reference;
mod rig;
mod tensor;
mod tree;
mod twin;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

pub use coverage::pairs;
pub use generate::{Dice, LENGTHS, SPECIAL_VALUES};
pub use reference::narrow;
pub use tensor::Tensor;
pub use tree::{REDUCTIONS, Tree, of};
pub use twin::Twin;

use crate::backend::cpu::{Cpu, Level};
use crate::backend::cuda::Cuda;
use crate::backend::{Backend, Options};
use crate::executor::Lane;
use crate::transport::SharedTransport;
use crate::{DType, Kernels, LocalTransport, standin};
use coverage::Coverage;
use rig::Rig;

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const INDEXES: [DType; 2] = [DType::I32, DType::I64];
/// The most that one rounding to f32 changes a value by, relative to it.
pub const ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

const EMULATED_GENERATED_CASES: u64 = 8;
/// On a real GPU, this many cases are worth a thread of their own to compile on.
const CASES_OF_A_THREAD: u64 = 40;

struct Candidate {
    name: String,
    /// Backends of one family must give the same bits.
    family: &'static str,
    open: Box<dyn Fn() -> Box<dyn Backend> + Sync>,
}

fn backends() -> Vec<Candidate> {
    let cpu = |level: Level, threads| Candidate {
        name: format!("cpu ({}, {threads} threads)", level.name()),
        family: "cpu",
        open: Box::new(move || Box::new(Cpu::new(threads, level).unwrap())),
    };
    let cpus = Level::available().into_iter().flat_map(|level| [cpu(level, 1), cpu(level, 3)]);
    standin::load();
    let cuda = |family, kernels| Candidate {
        name: format!("{family}{}", if standin::is_real_gpu() { "" } else { ", emulated" }),
        family,
        open: Box::new(move || {
            let mut cuda = Cuda::new(0, &Options::default()).unwrap();
            if kernels == Kernels::Interpreted {
                cuda.follow_peer_to_interpreter();
            }
            Box::new(cuda)
        }),
    };
    let kinds =
        [("interpreted cuda", Kernels::Interpreted), ("generated cuda", Kernels::Generated)];
    cpus.chain(kinds.map(|(family, kernels)| cuda(family, kernels))).collect()
}

/// Runs `test` on each rank of each backend, in a bucket that has begun.
pub fn on_ranks(ranks: usize, test: impl Fn(&mut Twin, &mut Dice) + Sync) {
    cases_on_ranks(ranks, 1, test);
}

pub fn once(test: impl Fn(&mut Twin, &mut Dice) + Sync) {
    cases_on_ranks(1, 1, test);
}

pub fn cases(count: u64, test: impl Fn(&mut Twin, &mut Dice) + Sync) {
    cases_on_ranks(1, count, test);
}

/// Each case has its own bucket and seed. All ranks and backends roll the same dice.
///
/// An emulated backend may stop short of `count`, but only once the cases have taken every choice
/// of every list that they give to [`Dice::in_turn`]. If `count` is too few for that, the test fails.
pub fn cases_on_ranks(ranks: usize, count: u64, test: impl Fn(&mut Twin, &mut Dice) + Sync) {
    let mut seen: Vec<(Candidate, Vec<Vec<u64>>)> = Vec::new();
    for backend in backends() {
        let digests = run_on(&backend, ranks, count, &test);
        if let Some((first, expected)) = seen.iter().find(|(seen, _)| seen.family == backend.family)
        {
            for (rank, (digests, expected)) in digests.iter().zip(expected).enumerate() {
                let seed = digests.iter().zip(expected).position(|(a, b)| a != b);
                let (a, b) = (&backend.name, &first.name);
                assert_eq!(seed, None, "on rank {rank}, {a} and {b} differ for this seed");
            }
        }
        seen.push((backend, digests));
    }
}

/// The cases that run even if a test's lists need fewer. With generated kernels nearly every random
/// case has some of its own to compile, and emulation is slow with any.
fn least_cases(backend: &Candidate, count: u64) -> u64 {
    let usual = match backend.family {
        "cpu" => return count,
        _ if standin::is_real_gpu() => count,
        "generated cuda" => EMULATED_GENERATED_CASES,
        _ => EMULATED_GENERATED_CASES.max(count / 4),
    };
    count.min(std::env::var("GRADHOOK_TEST_CASES").map_or(usual, |least| least.parse().unwrap()))
}

/// Returns a digest of what was read, for each rank and case.
fn run_on(
    backend: &Candidate,
    ranks: usize,
    count: u64,
    test: &(impl Fn(&mut Twin, &mut Dice) + Sync),
) -> Vec<Vec<u64>> {
    let least = least_cases(backend, count);
    if backend.family != "generated cuda" || least < count || count <= CASES_OF_A_THREAD {
        let (digests, gaps): (_, Vec<_>) =
            run_cases(backend, ranks, 0..count, least, test).into_iter().unzip();
        if let Some(gap) = gaps.into_iter().flatten().next() {
            panic!("the test's {count} cases never take {gap}");
        }
        return digests;
    }
    // The CPU has shown that these cases cover the lists.
    std::thread::scope(|scope| {
        let spawn = |first| {
            let seeds = first..count.min(first + CASES_OF_A_THREAD);
            scope.spawn(move || run_cases(backend, ranks, seeds, count, test))
        };
        let threads: Vec<_> = (0..count).step_by(CASES_OF_A_THREAD as usize).map(spawn).collect();
        let parts: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        (0..ranks)
            .map(|rank| parts.iter().flat_map(|part| part[rank].0.clone()).collect())
            .collect()
    })
}

/// Goes on past the seed `least` only while a list has a choice left. Returns each rank's digests,
/// and a choice that is still left.
fn run_cases(
    backend: &Candidate,
    ranks: usize,
    seeds: Range<u64>,
    least: u64,
    test: &(impl Fn(&mut Twin, &mut Dice) + Sync),
) -> Vec<(Vec<u64>, Option<String>)> {
    std::thread::scope(|scope| {
        let spawn = |transport: LocalTransport| {
            let lane = Lane::new((backend.open)(), SharedTransport::new(Box::new(transport)));
            let name = format!("{}, rank {}", backend.name, lane.transport.rank);
            let seeds = seeds.clone();
            let run = move || {
                let mut twin = Twin::new(Rig::new(lane));
                let coverage = Rc::new(RefCell::new(Coverage::default()));
                let gap = || coverage.borrow().gap();
                let digests = seeds
                    .take_while(|&seed| seed < least.max(1) || gap().is_some())
                    .map(|seed| run_case(backend, &mut twin, Dice::new(seed, &coverage), test))
                    .collect();
                (digests, gap())
            };
            std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap()
        };
        let group = LocalTransport::group(ranks, Duration::from_secs(120)).unwrap();
        let threads: Vec<_> = group.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a rank failed")).collect()
    })
}

fn run_case(
    backend: &Candidate,
    twin: &mut Twin,
    mut dice: Dice,
    test: impl Fn(&mut Twin, &mut Dice),
) -> u64 {
    twin.begin(None);
    twin.may_be_too_long = false;
    test(twin, &mut dice);
    if backend.family == "generated cuda" {
        let is_expected = |text: &String| twin.may_be_too_long && text.contains("too long");
        assert_eq!(twin.rig.lane.backend.take_warning().filter(|text| !is_expected(text)), None);
        twin.rig.lane.backend.forget_hook();
    }
    twin.rig.take_digest()
}
