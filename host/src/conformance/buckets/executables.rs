//! A plan is compiled once, and runs with the bindings of any plan like it.

use std::hash::{BuildHasher, RandomState};

use crate::agreement::Bound;
use crate::conformance::harness::{Tensor, Twin, of, on_ranks, once};
use crate::plan::{Distribution, Kind, Reduction, Unary};
use crate::{DType, Kernels};

/// Records a bucket in which each kind of binding depends on `variant`. Returns the random state.
fn record(twin: &mut Twin, variant: usize, len: usize) -> Tensor {
    let number = variant as f64;
    let state = twin.state(Kind::PerRankState, DType::F32, &[100], |rank| number + rank as f64);
    let random = twin.state(Kind::PerRankState, DType::F32, &[9], |_| 0.0);
    let (part, uploaded) = (state.slice(0, 4 * variant, len, 1), twin.scratch(DType::F32, &[len]));
    let mut next = number;
    twin.upload(&uploaded, |_| {
        next += 1.0;
        next
    });
    twin.assign(&part, of(&part) * (2.0 + number) + &uploaded);
    twin.sum_over_ranks(&part);
    let distributions = [
        Distribution::Uniform { low: number, high: 2.0 + 5.0 * number },
        Distribution::Normal { mean: number, deviation: 1.0 + number },
        Distribution::Integers { low: -9 * variant as i64, count: 1000 << variant },
    ];
    for (third, distribution) in distributions.into_iter().enumerate() {
        let target = random.slice(0, 3 * third, 3, 1).view;
        twin.rig.recorder.random(target, distribution, variant as u64).unwrap();
    }
    random
}

fn plan(twin: &mut Twin) -> Bound {
    let ops = twin.rig.recorder.take_partial();
    twin.rig.lane.plan(ops, &mut twin.rig.recorder.buffers, false).unwrap()
}

#[test]
fn other_addresses_offsets_constants_uploads_and_random_numbers_need_no_other_plan() {
    on_ranks(2, |twin, _| {
        let hasher = RandomState::new();
        let hash = |bound: &Bound| hasher.hash_one(&bound.executable.plan);
        let random = record(twin, 1, 40);
        let expected = twin.adopt(&random);
        twin.check_all();

        twin.begin(None);
        record(twin, 0, 40);
        let mut kept = plan(twin);
        twin.begin(None);
        record(twin, 0, 44);
        assert_ne!(hash(&plan(twin)), hash(&kept));

        twin.begin(None);
        // Moves the scratch memory along.
        twin.constant(DType::F32, &[1000], &[1.0]);
        twin.check_all();
        let random = record(twin, 1, 40);
        let fresh = plan(twin);
        assert_eq!(hash(&fresh), hash(&kept));
        assert_ne!(fresh.bindings.addresses, kept.bindings.addresses);
        kept.bindings = fresh.bindings;
        // SAFETY: the bindings are of this bucket, and of a plan with the same hash.
        unsafe { twin.rig.lane.run(&kept) }.unwrap();
        assert_eq!(twin.adopt(&random), expected);
        twin.check_all();
    });
}

#[test]
fn ranks_all_interpret_once_one_does() {
    on_ranks(2, |twin, dice| {
        if twin.rig.lane.backend.kernels() != Kernels::Generated {
            return;
        }
        if twin.rank == 1 {
            twin.rig.lane.backend.follow_peer_to_interpreter();
        }
        let values = twin.state(Kind::PerRankState, DType::F32, &[50], |_| dice.integer(9));
        let total = twin.evaluate(of(&values).reduce(Reduction::Sum, None));
        twin.sum_over_ranks(&total);
        twin.check_all();
        let lane = &mut twin.rig.lane;
        assert_eq!((lane.backend.kernels(), lane.stats.agreements), (Kernels::Interpreted, 2));
        assert!(lane.backend.take_warning().unwrap().contains("another rank"));
    });
}

#[test]
fn a_hook_with_too_many_different_formulas_is_interpreted_until_the_next_hook() {
    once(|twin, dice| {
        if twin.rig.lane.backend.kernels() != Kernels::Generated {
            return;
        }
        for formula in 0..260 {
            let values = twin.state(Kind::PerRankState, DType::F32, &[5], |_| dice.real());
            let op = |bit: u32| if formula >> bit & 1 == 0 { Unary::Negate } else { Unary::Abs };
            twin.assign(&values, (0..9).map(op).fold(of(&values), |tree, op| tree.unary(op)));
        }
        twin.finish();
        let backend = &mut twin.rig.lane.backend;
        assert_eq!(backend.kernels(), Kernels::Interpreted);
        assert!(backend.take_warning().unwrap().contains("over 256 different kernels"));
        backend.forget_hook();
        assert_eq!(backend.kernels(), Kernels::Generated);
    });
}
