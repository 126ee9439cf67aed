use super::*;

#[test]
fn matches_the_float64_reference() {
    assert_feeds_back(&builtin("signsgd"), |tensor| {
        let magnitude = tensor.iter().map(|value| value.abs()).sum::<f64>() / tensor.len() as f64;
        tensor.iter().map(|&value| if value < 0.0 { -magnitude } else { magnitude }).collect()
    });
}

#[test]
fn a_tensor_takes_a_bit_for_each_element_and_each_row_and_one_f32() {
    let mut group =
        Group::new(&builtin("signsgd"), &model(&[&[100, 64], &[25], &[16, 1, 3, 3]]), 2);
    group.seeded_step(0);
    assert_eq!(group.stats().sent_bytes, (800 + 13 + 4) + (4 + 1 + 4) + (18 + 2 + 4));
}

#[test]
fn rows_of_zeros_get_nothing_and_leave_the_others_their_magnitude() {
    let mut group = Group::new(&builtin("signsgd"), &model(&[&[3, 2]]), 2);
    let inputs = [vec![0.0, 0.0, 1.0, -3.0, 0.0, 0.0], vec![0.0, 0.0, 2.0, 2.0, -6.0, 6.0]];
    assert_eq!(group.step(&inputs), [0.0, 0.0, 3.0, 1.0, -2.0, 2.0]);
}
