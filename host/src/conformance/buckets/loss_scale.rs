use crate::DType;
use crate::conformance::harness::{FLOATS, cases, cases_on_ranks, of, on_ranks};
use crate::message::Pattern;
use crate::plan::Kind;

#[test]
fn hooks_see_true_units_and_outputs_get_the_scale_back() {
    cases(3, |twin, dice| {
        twin.begin(Some(1024.0));
        let [input, output] = twin.gradients(dice.in_turn(&FLOATS), &[&[1100]], |_| 0.5).remove(0);
        let state = twin.state(Kind::PerRankState, DType::F32, &[1100], |_| 1.0);
        twin.assign(&state, of(&state) + &input);
        twin.assign(&output, &state);
        let scale = twin.rig.recorder.loss_scale();
        assert_eq!(twin.rig.read(&scale).unwrap(), [1024.0]);
        assert_eq!((twin.read(&input), twin.read(&output)), (vec![0.5; 1100], vec![1.5; 1100]));
        twin.finish();
        assert_eq!(twin.contents(&state), [1.5; 1100]);
        assert_eq!(twin.contents(&output), [1536.0; 1100]);
    });
}

#[test]
fn f16_values_that_only_the_scale_keeps_survive_every_message() {
    const TINY: f64 = 1.0 / (1u64 << 30) as f64;
    cases_on_ranks(2, 3, |twin, dice| {
        twin.begin(Some(65536.0));
        let gradients = twin.gradients(DType::F16, &[&[2, 9], &[9]], |_| TINY);
        gradients.iter().for_each(|[input, output]| twin.assign(output, input));
        let ([_, output], [other_input, _]) = (&gradients[0], &gradients[1]);
        match dice.in_turn(&[0, 1, 2]) {
            0 => twin.sum_over_ranks(output),
            1 => twin.sum_over_ranks(&output.transpose()),
            _ => twin.collective(Pattern::AllGather, output, other_input),
        }
        twin.finish();
        assert!(twin.contents(output).iter().all(|&value| value >= TINY * 65536.0));
    });
}

#[test]
fn an_output_that_overflows_only_once_scaled_voids_the_bucket() {
    on_ranks(1, |twin, _| {
        twin.begin(Some(1024.0));
        let [_, output] = twin.gradients(DType::F16, &[&[5]], |_| 1.0).remove(0);
        twin.assign(&output.slice(0, 2, 1, 1), 64.0);
        twin.rig.run(true).unwrap();
        assert!(twin.contents(&output).iter().all(|value| value.is_nan()));
    });
}

/// A read moves outputs out of the bucket, and only some ranks may read.
#[test]
fn a_read_changes_no_bit_of_the_result_under_any_scale() {
    on_ranks(1, |twin, dice| {
        let values: Vec<f64> = (0..500).map(|_| dice.real()).collect();
        let [unread, read] = [false, true].map(|reads| {
            twin.begin(Some(1234.5));
            let [_, output] = twin.gradients(DType::F32, &[&[500]], |_| 0.0).remove(0);
            let source = twin.constant(DType::F32, &[500], &values);
            twin.assign(&output, &source);
            if reads {
                twin.read(&source);
            }
            twin.rig.run(true).unwrap();
            twin.contents(&output)
        });
        assert!(unread == read);
    });
}
