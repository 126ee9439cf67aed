use super::*;
use crate::DType;
use crate::limits::Meter;
use crate::message::{Operator, Pattern};
use crate::plan::{Binary, Buffer, Gradient, Recorder, Token};

const SHAPE: [usize; 2] = [6, 6];

/// A hook's calls, on square matrices.
struct Calls {
    recorder: Recorder,
    input: View,
    output: View,
}

impl Calls {
    fn new() -> Self {
        let mut recorder = Recorder::new(Meter::unlimited());
        let Gradient { input, output } = recorder.gradient(1 << 12, DType::F32, &SHAPE, false);
        Self { recorder, input, output }
    }

    fn state(&mut self, kind: Kind) -> View {
        let buffer = Buffer::new(kind, DType::F32, SHAPE.iter().product()).at(1 << 20);
        View::contiguous(self.recorder.attach(buffer), 0, &SHAPE)
    }

    fn product(&mut self, a: &View, b: &View) -> View {
        let formula = vec![Token::Tensor(a.clone()), Token::Tensor(b.clone()), Token::Matmul];
        self.recorder.evaluate(formula).unwrap()
    }

    fn copy(&mut self, target: &View, source: &View) {
        self.recorder.assign(target.clone(), vec![Token::Tensor(source.clone())]).unwrap();
    }

    fn add(&mut self, target: &View, source: &View) {
        let [sum, term] = [target, source].map(|view| Token::Tensor(view.clone()));
        self.recorder.assign(target.clone(), vec![sum, term, Token::Binary(Binary::Add)]).unwrap();
    }

    fn all_reduce(&mut self, view: &View) {
        let sum = Pattern::AllReduce(Operator::Sum);
        self.recorder.collective(sum, view.clone(), view.clone(), 2).unwrap();
    }

    /// For each product, in order.
    fn may_differ(mut self, is_final: bool) -> Vec<bool> {
        let recorder = &mut self.recorder;
        let mut ops = if is_final { recorder.take_final() } else { recorder.take_partial() }.ops;
        mark_products(&mut ops, &recorder.buffers, is_final);
        let mark = |op| if let Op::Matmul(matmul) = op { Some(matmul.may_differ) } else { None };
        ops.into_iter().filter_map(mark).collect()
    }
}

/// Whether a product of shared state may differ, given what is then done with it.
fn of_shared_product(is_final: bool, then: impl FnOnce(&mut Calls, &View)) -> bool {
    let mut calls = Calls::new();
    let shared = calls.state(Kind::SharedState);
    let product = calls.product(&shared, &shared);
    then(&mut calls, &product);
    calls.may_differ(is_final)[0]
}

#[test]
fn projections_and_a_residuals_update_may_differ_and_the_output_may_not() {
    let mut calls = Calls::new();
    let (input, output) = (calls.input.clone(), calls.output.clone());
    let (residual, q) = (calls.state(Kind::PerRankState), calls.state(Kind::SharedState));
    calls.add(&residual, &input);
    let p = calls.product(&residual, &q);
    calls.all_reduce(&p);
    calls.recorder.orthonormalize(p.clone(), 0.0).unwrap();
    let own = calls.product(&residual, &p);
    calls.copy(&q, &own);
    calls.all_reduce(&q);
    let sent = calls.product(&p, &own);
    calls.add(&residual, &sent);
    let mean = calls.product(&p, &q);
    calls.copy(&output, &mean);
    assert_eq!(calls.may_differ(true), [true, true, true, false]);
}

#[test]
fn what_reaches_an_output_or_state_that_ranks_may_share_must_match() {
    for kind in [Kind::SharedState, Kind::PerRankState] {
        assert!(!of_shared_product(true, |calls, product| {
            let state = calls.state(kind);
            calls.add(&state, product);
        }));
    }
    assert!(!of_shared_product(true, |calls, product| {
        let later = calls.product(product, product);
        calls.recorder.orthonormalize(later.clone(), 0.0).unwrap();
        calls.copy(&calls.output.slice(0, 5, 1, 1).unwrap(), &later.slice(0, 0, 1, 1).unwrap());
    }));
}

#[test]
fn per_rank_state_is_free_only_where_the_ranks_own_gradient_is_still_in_it() {
    let may_differ = |own_rows, is_reduced| {
        of_shared_product(true, |calls, product| {
            let state = calls.state(Kind::PerRankState);
            let rows = |view: &View| view.slice(0, 0, own_rows, 1).unwrap();
            calls.add(&rows(&state), &rows(&calls.input));
            if is_reduced {
                calls.all_reduce(&state);
            }
            calls.add(&state, product);
        })
    };
    assert!(may_differ(6, false) && !may_differ(5, false) && !may_differ(6, true));
}

#[test]
fn a_collectives_source_must_match_if_it_is_also_used_as_it_is() {
    let may_differ = |uses_source| {
        of_shared_product(true, |calls, product| {
            let all = calls.recorder.scratch(DType::F32, &[2, 6, 6]).unwrap();
            calls.recorder.collective(Pattern::AllGather, all.clone(), product.clone(), 2).unwrap();
            let first = all.slice(0, 0, 1, 1).unwrap().reshape(&SHAPE).unwrap();
            calls.copy(&calls.output.clone(), if uses_source { product } else { &first });
        })
    };
    assert!(may_differ(false) && !may_differ(true));
}

#[test]
fn a_product_that_is_reduced_in_parts_may_differ_only_if_they_cover_it() {
    let may_differ = |parts: &[[usize; 3]]| {
        of_shared_product(true, |calls, product| {
            for &[start, count, step] in parts {
                calls.all_reduce(&product.slice(1, start, count, step).unwrap());
            }
            calls.copy(&calls.output.clone(), product);
        })
    };
    assert!(may_differ(&[[0, 4, 1], [4, 2, 1]]) && may_differ(&[[0, 3, 2], [1, 3, 2]]));
    assert!(!may_differ(&[[0, 4, 1], [5, 1, 1]]) && !may_differ(&[[0, 3, 2], [1, 2, 2]]));
}

#[test]
fn scratch_must_match_before_a_read_since_any_op_may_follow() {
    assert!(!of_shared_product(false, |_, _| {}));
    assert!(of_shared_product(false, |calls, product| calls.all_reduce(product)));
}
