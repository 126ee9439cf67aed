use super::*;

#[test]
fn matches_the_float64_reference() {
    assert_feeds_back(&builtin("signsgd"), |tensor| {
        let magnitude = tensor.iter().map(|value| value.abs()).sum::<f64>() / tensor.len() as f64;
        tensor.iter().map(|&value| if value < 0.0 { -magnitude } else { magnitude }).collect()
    });
}

#[test]
fn a_tensor_takes_a_bit_for_each_element_and_one_f32() {
    let mut group = Group::new(&builtin("signsgd"), &model(&[&[100, 64], &[25]]), 2);
    group.seeded_step(0);
    assert_eq!(group.stats().sent_bytes, (800 + 4) + (4 + 4));
}
