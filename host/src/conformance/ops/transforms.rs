use crate::DType;
use crate::conformance::harness::{Dice, LENGTHS, ROUNDOFF, cases, of, once, pairs};
use crate::plan::{Kind, LONGEST_TABLE, TableUse};

const ROUNDS: [u32; 13] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
/// Around the sizes at which a search takes another round, or the entries another vector.
const TABLE_LENGTHS: [usize; 13] = [1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 100, 255, LONGEST_TABLE];

#[test]
fn hadamard_has_the_same_bits_for_every_length_dtype_and_view() {
    cases(65, |twin, dice| {
        let shape = [&dice.batch()[..], &[1 << dice.in_turn(&ROUNDS)]].concat();
        let value = if dice.one_in(4) { Dice::any_value } else { Dice::real };
        let dtype = dice.in_turn(&DType::ALL);
        let source = dice.filled(twin, dtype, &shape, |dice| 9.0 * value(dice));
        let dtype = if dice.one_in(2) { DType::F32 } else { dice.pick(&DType::ALL) };
        let target = if dice.one_in(4) { source.clone() } else { dice.view(twin, dtype, &shape) };
        let tree = if dice.one_in(3) { of(&source) / 3.0 } else { of(&source) };
        twin.assign(&target, tree.hadamard());
        twin.check_all();
    });
}

#[test]
fn hadamard_is_a_product_with_sylvesters_matrix_and_its_own_inverse() {
    const LENGTH: usize = 128;
    once(|twin, dice| {
        let rows = dice.filled(twin, DType::F32, &[3, LENGTH], Dice::real);
        let sign = |at: usize| 1.0 - 2.0 * f64::from(((at / LENGTH) & at).count_ones() % 2);
        let entries = (0..LENGTH * LENGTH).map(|at| sign(at) / (LENGTH as f64).sqrt());
        let matrix = twin.constant(DType::F32, &[LENGTH; 2], &Vec::from_iter(entries));
        let once = of(&rows).hadamard();
        for (found, wanted) in
            [(once.clone(), of(&rows).matmul(&matrix)), (once.hadamard(), of(&rows))]
        {
            let found = twin.evaluate(found);
            let errors =
                twin.read(&found).into_iter().zip(twin.expected(wanted)).map(|(a, b)| a - b);
            assert!(errors.map(f64::abs).all(|error| error < 32.0 * ROUNDOFF));
        }
    });
}

#[test]
fn hadamard_reads_its_source_whole_before_it_stores_over_it() {
    once(|twin, dice| {
        let square = twin.state(Kind::PerRankState, DType::F32, &[64, 64], |_| dice.real());
        twin.assign(&square, of(&square.transpose()).hadamard());
        twin.assign(&square.slice(0, 1, 63, 1), of(&square.slice(0, 0, 63, 1)).hadamard());
        twin.assign(&square, of(&square.slice(0, 0, 1, 1)).hadamard());
        twin.finish();
    });
}

#[test]
fn tables_of_every_length_are_searched_and_looked_up() {
    cases(78, |twin, dice| {
        let (len, usage) =
            dice.in_turn(&pairs(&TABLE_LENGTHS, &[TableUse::Search, TableUse::LookUp]));
        // Whole entries give ties, with each other and with the values.
        let mut entries = Vec::from_iter((0..len).map(|_| dice.integer(len as i32)));
        entries.sort_by(f64::total_cmp);
        let (dtype, mut entries) =
            (dice.pick(&[DType::F32, DType::F32, DType::BF16]), entries.into_iter());
        let table = dice.filled(twin, dtype, &[len], |_| entries.next().unwrap());
        let shape = dice.shape_with(dice.in_turn(&LENGTHS));
        let dtype = if dice.one_in(2) { DType::F32 } else { dice.in_turn(&DType::ALL) };
        let source = dice.filled(twin, dtype, &shape, |dice| match dice.one_in(4) {
            true => dice.any_value(),
            false => dice.integer(2 * len as i32 + 2) / 2.0,
        });
        let dtype = if dice.one_in(2) { DType::F32 } else { dice.pick(&DType::ALL) };
        let target = if dice.one_in(4) { source.clone() } else { dice.view(twin, dtype, &shape) };
        twin.assign(&target, of(&source).table(usage, &table));
        twin.check_all();
    });
}

#[test]
fn a_table_may_be_a_scaled_gradient_or_part_of_the_target() {
    once(|twin, dice| {
        twin.begin(Some(4.0));
        let [input, output] = twin.gradients(DType::F32, &[&[200]], |_| dice.integer(99)).remove(0);
        let codes = twin.state(Kind::PerRankState, DType::F32, &[5000], |_| dice.integer(250));
        twin.assign(&output, of(&input).table(TableUse::LookUp, &input));
        twin.assign(&codes, of(&codes).table(TableUse::LookUp, &output));
        twin.assign(&codes, of(&codes).table(TableUse::LookUp, &codes.slice(0, 7, 50, 3)));
        twin.finish();
    });
}

/// Or replicas on different devices would drift apart.
#[test]
fn every_backend_bisects_an_unsorted_table_alike() {
    once(|twin, _| {
        let table = twin.constant(DType::F32, &[5], &[9.0, 1.0, f64::NAN, 4.0, 2.0]);
        let values = twin.constant(DType::F32, &[4], &[0.0, 3.0, 5.0, 10.0]);
        let found = twin.evaluate(of(&values).table(TableUse::Search, &table));
        assert_eq!(twin.read(&found), [0.0, 2.0, 5.0, 5.0]);
    });
}
