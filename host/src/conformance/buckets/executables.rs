//! A plan is compiled once, and runs with the bindings of any plan like it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use crate::conformance::harness::{Tensor, Tree, Twin, of, on_ranks, once};
use crate::executor::Task;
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

fn plan(twin: &mut Twin) -> Task {
    twin.rig.plan(false).unwrap()
}

#[test]
fn other_addresses_offsets_constants_uploads_and_random_numbers_need_no_other_plan() {
    on_ranks(2, |twin, _| {
        let hasher = RandomState::new();
        let hash = |task: &Task| hasher.hash_one(task.plan());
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
        twin.rig.run_task(kept).unwrap();
        assert_eq!(twin.adopt(&random), expected);
        twin.check_all();
    });
}

#[test]
fn a_recording_that_recurs_is_planned_twice_and_then_runs_with_new_numbers() {
    on_ranks(2, |twin, _| {
        let mut compiled = Vec::new();
        for turn in 0..4 {
            twin.begin(None);
            let values = twin.constant(DType::F32, &[70], &[f64::from(turn), 5.0]);
            let total = twin.evaluate((of(&values) * f64::from(turn)).reduce(Reduction::Sum, None));
            twin.sum_over_ranks(&total);
            twin.check_all();
            compiled.push(twin.rig.plans[0].compiled.clone());
        }
        let are_same = compiled.windows(2).map(|pair| Arc::ptr_eq(&pair[0], &pair[1]));
        assert_eq!(Vec::from_iter(are_same), [false, true, true]);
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
        assert_eq!(
            (lane.backend.kernels(), twin.rig.comm.stats().agreements),
            (Kernels::Interpreted, 2)
        );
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
            twin.assign(&values, chain(of(&values), 9, formula));
        }
        twin.finish();
        let backend = &mut twin.rig.lane.backend;
        assert_eq!(backend.kernels(), Kernels::Interpreted);
        assert!(backend.take_warning().unwrap().contains("over 256 different kernels"));
        backend.forget_hook();
        assert_eq!(backend.kernels(), Kernels::Generated);
    });
}

/// `count` unary ops, which `bits` chooses. An update of state adds five statements.
fn chain(tree: Tree, count: usize, bits: u128) -> Tree {
    let op = |bit| if bits >> bit & 1 == 0 { Unary::Negate } else { Unary::Abs };
    (0..count).map(op).fold(tree, Tree::unary)
}

/// Runs what has been recorded, and checks that it left a pass to the interpreter, or none.
#[track_caller]
fn check_is_too_long(twin: &mut Twin, is_too_long: bool) {
    twin.check_all();
    let backend = &mut twin.rig.lane.backend;
    let warning = backend.take_warning();
    assert_eq!(warning.as_ref().map(|text| text.contains("too long")), is_too_long.then_some(true));
    assert_eq!(backend.kernels(), Kernels::Generated);
}

#[test]
fn only_an_op_with_too_many_statements_or_operands_is_interpreted() {
    once(|twin, dice| {
        if twin.rig.lane.backend.kernels() != Kernels::Generated {
            return;
        }
        let tensors: Vec<_> = (0..13)
            .map(|_| twin.state(Kind::PerRankState, DType::F32, &[20], |_| dice.integer(9)))
            .collect();
        let values = &tensors[0];
        for (statements, is_too_long) in [(64, false), (65, true)] {
            twin.assign(values, chain(of(values), statements - 5, 0));
            check_is_too_long(twin, is_too_long);
        }
        for (operands, is_too_long) in [(12, false), (13, true)] {
            twin.assign(values, tensors[1..operands].iter().fold(of(values), |sum, x| sum + x));
            check_is_too_long(twin, is_too_long);
        }

        // Each of these fits alone, so their pass is cut in two.
        twin.assign(values, chain(of(values), 51, 0));
        twin.evaluate(chain(of(values), 51, 0).reduce(Reduction::Sum, None));
        check_is_too_long(twin, false);

        // This formula is evaluated on the way to an embedded kernel.
        let [indices, count] = [5, 1].map(|len| twin.scratch(DType::I32, &[len]));
        twin.compact(&indices, &count, chain(of(values), 100, 0), 3.0.into());
        check_is_too_long(twin, true);
    });
}

#[test]
fn a_hook_with_too_many_statements_in_all_is_interpreted_until_the_next_hook() {
    once(|twin, dice| {
        if twin.rig.lane.backend.kernels() != Kernels::Generated {
            return;
        }
        // The first bucket counts too, since the second has just 4,096.
        for (formulas, expected) in [(0..1, Kernels::Generated), (1..65, Kernels::Interpreted)] {
            twin.begin(None);
            for formula in formulas {
                let values = twin.state(Kind::PerRankState, DType::F32, &[5], |_| dice.real());
                twin.assign(&values, chain(of(&values), 59, formula));
            }
            twin.finish();
            assert_eq!(twin.rig.lane.backend.kernels(), expected);
        }
        let backend = &mut twin.rig.lane.backend;
        assert!(backend.take_warning().unwrap().contains("over 4096 statements"));
        backend.forget_hook();
        assert_eq!(backend.kernels(), Kernels::Generated);
    });
}
