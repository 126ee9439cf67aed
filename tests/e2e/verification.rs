//! Ranks compare their models, hooks and options as they start.

use crate::support::*;

fn layers(count: usize) -> Vec<Parameter> {
    model(&vec![&[4, 6][..]; count])
}

fn error_for_models(model_on: impl Fn(usize) -> Vec<Parameter>) -> Error {
    same_error(connect(4, |rank| (builtin("dense"), model_on(rank), Settings::default())))
}

fn error_for_configs(usual: Config, on_rank_1: Config) -> Error {
    let config = |rank| if rank == 1 { on_rank_1.clone() } else { usual.clone() };
    same_error(connect(3, |rank| (config(rank), layers(2), Settings::default())))
}

#[test]
fn a_different_number_of_parameters_names_the_odd_rank() {
    let cases = [
        (2, 5, "rank 2 has 5 parameters and ranks 0, 1 and 3 have 6"),
        (3, 0, "rank 3 has 0 parameters and ranks 0, 1 and 2 have 6"),
        (0, 1, "rank 0 has 1 parameter and ranks 1, 2 and 3 have 6"),
    ];
    for (odd, count, sentence) in cases {
        let error = error_for_models(|rank| layers(if rank == odd { count } else { 6 }));
        let expected = format!("{sentence}; build the same model on every rank");
        assert_eq!(error, Error::Mismatch(expected));
    }
}

#[test]
fn a_different_parameter_is_named_with_both_forms() {
    let second = |shape: &[usize], dtype| Parameter::new("p1", shape, dtype);
    let cases = [
        (second(&[6, 4], DType::F32), "`p1`, rank 0 has the shape [6, 4] and ranks 1, 2 and 3"),
        (second(&[4, 6], DType::F16), "`p1`, rank 0 has f16 and ranks 1, 2 and 3 have f32"),
        (second(&[4, 6], DType::F32).with_strides(&[1, 4]), "`p1`, rank 0 has the strides [1, 4]"),
        (Parameter::new("other", &[4, 6], DType::F32), "parameter 1, rank 0 has `other` and"),
        (second(&[4, 6], DType::I32), "on rank 0: parameter `p1` is i32"),
        (Parameter::new("p0", &[4, 6], DType::F32), "on rank 0: two parameters are called `p0`"),
    ];
    for (odd, sentence) in cases {
        let error = error_for_models(|rank| match rank {
            0 => vec![layers(1).remove(0), odd.clone()],
            _ => layers(2),
        });
        assert_mentions(error, &[sentence]);
    }
}

#[test]
fn a_different_hook_or_setting_is_named() {
    let usual = builtin("powersgd");
    let cases = [
        (builtin("dense"), "the hook's sha256 differs: rank 1 has"),
        (
            usual.clone().option("matrix_approximation_rank", 4),
            "the option `matrix_approximation_rank`, rank 1 has 4 and ranks 0 and 2 have 2",
        ),
        (usual.clone().exclude("p1"), "excluded parameters, rank 1 has `p1` and"),
        (usual.clone().on_failure(OnFailure::Dense), "on_failure, rank 1 has dense and"),
    ];
    for (odd, sentence) in cases {
        let error = error_for_configs(usual.clone(), odd);
        assert!(matches!(error, Error::Mismatch(_)), "{error:?}");
        assert_mentions(error, &[sentence]);
    }
}

#[test]
fn a_different_seed_is_named() {
    let setup = |rank| (builtin("dense"), layers(1), Settings::default().seed(rank as u64 / 2));
    assert_mentions(same_error(connect(3, setup)), &["the seed, rank 2 has 1 and ranks 0 and 1"]);
}

#[test]
fn an_option_may_be_spelled_differently_or_left_at_its_default() {
    let usual = builtin("powersgd");
    let other = usual.clone().option("matrix_approximation_rank", 2.0).option("warm_start", true);
    let outcomes =
        connect(2, |rank| ([&usual, &other][rank].clone(), layers(1), Settings::default()));
    assert_eq!(outcomes.into_iter().find_map(Result::err), None);
}

#[test]
fn a_hook_that_fails_to_load_on_one_rank_fails_on_all() {
    let error = error_for_configs(builtin("dense"), Config::new("absent.wasm").unwrap());
    assert!(matches!(error, Error::HookFile(_)), "{error:?}");
    assert_mentions(error, &["on rank 1: absent.wasm can't be read"]);

    let error = Group::refusal(&misbehaving("panic").option("when", "configure").option("rank", 1));
    assert_mentions(error, &["on rank 1:", "fails as it starts", "on purpose"]);
}

#[test]
fn broadcast_gives_every_rank_the_first_ones_weights() {
    let mut group = Group::new(&builtin("dense"), &model(MIXED), 3);
    let weights = group.gradients(0);
    let received = group.each(|rank, reducer| {
        let mut own = weights[rank].clone();
        reducer.broadcast(&mut own).map(|()| own)
    });
    assert_eq!(received, vec![Ok(weights[0].clone()); 3]);

    let error =
        same_error(group.each(|rank, reducer| reducer.broadcast(&mut vec![0f32; 4 + rank / 2])));
    assert_mentions(error, &["rank 2 has a broadcast of 5 f32 and ranks 0 and 1 have"]);
}
