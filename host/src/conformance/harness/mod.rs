//! Runs a test on every backend, beside a reference.

mod generate;
mod reference;
mod rig;
mod tensor;
mod tree;
mod twin;

use std::time::Duration;

pub use generate::{Dice, SPECIAL_VALUES};
pub use reference::narrow;
pub use tensor::Tensor;
pub use tree::{BINARY, REDUCTIONS, Tree, UNARY, of};
pub use twin::Twin;

use crate::backend::cpu::{Cpu, Level};
use crate::backend::cuda::Cuda;
use crate::backend::{Backend, Options};
use crate::executor::Lane;
use crate::transport::SharedTransport;
use crate::{DType, Kernels, LocalTransport, standin};
use rig::Rig;

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const INDEXES: [DType; 2] = [DType::I32, DType::I64];
/// The most that one rounding to f32 changes a value by, relative to it.
pub const ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

const USUAL_GENERATED_CASES: u64 = 8;

struct Candidate {
    name: String,
    /// Backends of one family must give the same bits.
    family: &'static str,
    open: Box<dyn Fn() -> Box<dyn Backend>>,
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
pub fn cases_on_ranks(ranks: usize, count: u64, test: impl Fn(&mut Twin, &mut Dice) + Sync) {
    let mut seen: Vec<(Candidate, Vec<Vec<u64>>)> = Vec::new();
    for backend in backends() {
        let digests = run_cases(&backend, ranks, count, &test);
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

/// By default a slow backend runs only a test's first cases. With generated kernels nearly every
/// case has some of its own to compile, and emulation is slow with any.
fn cases_for(backend: &Candidate, count: u64) -> u64 {
    let usual = match backend.family {
        "generated cuda" => USUAL_GENERATED_CASES,
        "interpreted cuda" if !standin::is_real_gpu() => USUAL_GENERATED_CASES.max(count / 4),
        _ => return count,
    };
    count.min(std::env::var("GRADHOOK_TEST_CASES").map_or(usual, |most| most.parse().unwrap()))
}

/// Returns a digest of what was read, for each rank and case.
fn run_cases(
    backend: &Candidate,
    ranks: usize,
    count: u64,
    test: &(impl Fn(&mut Twin, &mut Dice) + Sync),
) -> Vec<Vec<u64>> {
    let count = cases_for(backend, count);
    std::thread::scope(|scope| {
        let spawn = |transport: LocalTransport| {
            let lane = Lane::new((backend.open)(), SharedTransport::new(Box::new(transport)));
            let name = format!("{}, rank {}", backend.name, lane.transport.rank);
            let generates = backend.family == "generated cuda";
            let run = move || {
                let mut twin = Twin::new(Rig::new(lane));
                let case = |seed| {
                    twin.begin(None);
                    twin.may_be_too_long = false;
                    test(&mut twin, &mut Dice::new(seed));
                    let backend = &mut twin.rig.lane.backend;
                    if generates {
                        let is_expected =
                            |text: &String| twin.may_be_too_long && text.contains("too long");
                        assert_eq!(
                            backend.take_warning().filter(|text| !is_expected(text)),
                            None,
                            "case {seed}"
                        );
                        backend.forget_hook();
                    }
                    twin.rig.take_digest()
                };
                (0..count).map(case).collect()
            };
            std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap()
        };
        let group = LocalTransport::group(ranks, Duration::from_secs(120)).unwrap();
        let threads: Vec<_> = group.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a rank failed")).collect()
    })
}
