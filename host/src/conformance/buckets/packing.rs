//! Which passes and messages a bucket turns into.

use crate::conformance::harness::{FLOATS, cases_on_ranks, of, on_ranks};
use crate::executor::Task;
use crate::message::{Message, Pattern};
use crate::plan::{Gradient, Kind, Op, Stage};
use crate::{DType, Error, Operator};

pub fn messages(task: &Task) -> Vec<Message> {
    (0..).map_while(|segment| task.message(segment)).collect()
}

/// The messages, and the passes over at least `len` elements, in order.
pub fn outline(task: &Task, len: usize) -> Vec<String> {
    let plan = task.plan();
    let name = |&index: &usize| match plan.ops[index] {
        Op::Assign { .. } => "assign",
        Op::Matmul(_) => "matmul",
        Op::Inspect { .. } => "inspect",
        Op::Reduce { .. } => "reduce",
        Op::Hadamard { .. } => "hadamard",
        Op::Table { .. } => "table",
        Op::Pack { .. } => "pack",
        Op::TopK { .. } => "top-k",
        _ => "other",
    };
    let describe = |stage: &Stage| match stage {
        Stage::Exchange(_) => vec!["message".into()],
        Stage::Compute(passes) => passes
            .iter()
            .filter(|pass| pass.walk.is_some_and(|walk| walk.len >= len))
            .map(|pass| pass.ops.iter().map(name).collect::<Vec<_>>().join(" + "))
            .collect(),
    };
    plan.stages.iter().flat_map(describe).collect()
}

#[test]
fn low_rank_layers_take_three_passes_each_and_two_messages_in_all() {
    const SHAPES: [&[usize]; 3] = [&[40, 50], &[70, 33], &[64, 64]];
    on_ranks(2, |twin, dice| {
        for [input, output] in twin.gradients(DType::F32, &SHAPES, |_| dice.integer(1)) {
            let shape = &input.shape;
            let residual = twin.state(Kind::PerRankState, DType::F32, shape, |_| dice.integer(1));
            let q = twin.state(Kind::SharedState, DType::F32, &[shape[1], 2], |_| dice.integer(1));
            twin.assign(&residual, of(&residual) + &input);
            let p = twin.evaluate(of(&residual).matmul(&q));
            twin.sum_over_ranks(&p);
            twin.rig.recorder.orthonormalize(p.view.clone(), 0.0).unwrap();
            // Integers in place of the basis keep the rest exact.
            twin.upload(&p, |_| dice.integer(3));
            twin.assign(&q, of(&residual.transpose()).matmul(&p));
            twin.sum_over_ranks(&q);
            twin.assign(&q, of(&q) / 2.0);
            twin.assign(&output, of(&p).matmul(&q.transpose()));
            twin.assign(&residual, of(&residual) - &output);
        }
        let (first, second, third) =
            (["assign + matmul"; 3], ["matmul"; 3], ["matmul + assign"; 3]);
        let expected = [&first[..], &["message"], &second, &["message"], &third].concat();
        assert_eq!(outline(twin.finish(), 2000), expected);
        let (agreements, sent) = (twin.rig.comm.stats().agreements, twin.rig.lane.stats.sent_bytes);
        assert_eq!((agreements, sent), (1, 4 * 2 * (90 + 103 + 128)));
    });
}

#[test]
fn adjacent_outputs_are_summed_in_the_bucket() {
    cases_on_ranks(3, 3, |twin, dice| {
        let dtype = dice.in_turn(&FLOATS);
        let gradients = twin.gradients(dtype, &[&[3, 5], &[0], &[], &[17]], |_| dice.real());
        for [input, output] in &gradients {
            twin.assign(output, of(input) / 3.0);
            twin.sum_over_ranks(output);
        }
        let bucket = twin.rig.recorder.buffers.address(&gradients[0][0].view).unwrap();
        let [ref message] = messages(twin.finish())[..] else { panic!("expected one message") };
        assert_eq!((message.send, message.send_bytes), (bucket, 33 * dtype.size()));
    });
}

#[test]
fn outputs_with_a_gap_between_them_share_a_staged_message() {
    on_ranks(2, |twin, dice| {
        let gradients = twin.gradients(DType::F32, &[&[4], &[5], &[6]], |_| dice.real());
        gradients.iter().for_each(|[input, output]| twin.assign(output, input));
        twin.sum_over_ranks(&gradients[0][1]);
        twin.sum_over_ranks(&gradients[2][1]);
        assert_eq!(messages(twin.finish()).len(), 1);
        assert_eq!(twin.rig.lane.stats.sent_bytes, 4 * 10);
    });
}

#[test]
fn the_hosts_averaging_stays_in_the_bucket_beside_a_hooks_message() {
    on_ranks(2, |twin, _| {
        let [input, output] = twin.gradients(DType::F32, &[&[9]], |rank| rank as f64).remove(0);
        let scratch = twin.constant(DType::F32, &[3], &[1.0]);
        twin.sum_over_ranks(&scratch);
        let gradient = Gradient { input: input.view, output: output.view.clone() };
        twin.rig.recorder.average_exactly(&gradient, 2).unwrap();
        twin.rig.run(true).unwrap();
        assert_eq!(twin.contents(&output), [0.5; 9]);
        let sent: Vec<_> = messages(&twin.rig.plans[0]).iter().map(|sent| sent.send).collect();
        assert_eq!(sent[1..], [twin.rig.recorder.buffers.address(&output.view).unwrap()]);
    });
}

#[test]
fn collectives_that_move_bytes_share_a_message_across_dtypes() {
    let patterns = [Pattern::AllGather, Pattern::AllToAll, Pattern::Broadcast { root: 1 }];
    cases_on_ranks(3, 12, |twin, dice| {
        let pattern = dice.in_turn(&patterns);
        for at in dice.order(DType::ALL.len()) {
            let (dtype, len) = (DType::ALL[at], dice.size(1..=5));
            let source = dice.filled(twin, dtype, &[3, len], |dice| dice.integer(99));
            let target = match pattern {
                Pattern::AllGather => dice.view(twin, dtype, &[3, 3, len]),
                Pattern::AllToAll => dice.view(twin, dtype, &[3, len]),
                _ => source.clone(),
            };
            twin.collective(pattern, &target, &source);
        }
        twin.check_all();
        assert_eq!(messages(&twin.rig.plans[0]).len(), 1);
    });
}

#[test]
fn ranks_that_group_collectives_differently_send_them_one_by_one() {
    on_ranks(2, |twin, dice| {
        let [a, b] =
            [0; 2].map(|_| twin.state(Kind::PerRankState, DType::F32, &[5], |_| dice.real()));
        twin.sum_over_ranks(&a);
        twin.only_on(1, |twin| twin.assign(&b, of(&b) + &a));
        twin.sum_over_ranks(&b);
        let plan = twin.finish();
        assert!(plan.plan().packing.one_by_one);
        assert_eq!(messages(plan).len(), 2);
    });
}

#[test]
fn a_failed_agreement_leaves_the_inputs_whole_even_after_a_read() {
    on_ranks(2, |twin, _| {
        let [input, output] = twin.gradients(DType::F32, &[&[40]], |_| 3.0).remove(0);
        twin.assign(&output, of(&input) + 1.0);
        twin.sum_over_ranks(&output);
        assert_eq!(twin.read(&output), [8.0; 40]);
        let operator = [Operator::Sum, Operator::Max][twin.rank];
        twin.collective(Pattern::AllReduce(operator), &output, &output);
        let error = twin.rig.run(true).unwrap_err();
        assert!(matches!(&error, Error::Hook(text) if text.contains("different collectives")));
        assert_eq!(twin.contents(&output), [3.0; 40]);
    });
}
