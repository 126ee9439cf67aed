use super::*;

#[test]
fn matches_the_float64_reference() {
    for ratio in [0.01, 0.3, 1.0] {
        assert_feeds_back(&builtin("topk").option("compress_ratio", ratio), |tensor| {
            let mut sent = vec![0.0; tensor.len()];
            for place in largest(tensor, (tensor.len() as f64 * ratio).ceil() as usize) {
                sent[place] = tensor[place];
            }
            sent
        });
    }
}

#[test]
fn an_element_takes_eight_bytes_and_ties_go_to_the_lower_index() {
    let mut group = Group::new(&builtin("topk").option("compress_ratio", 0.4), &model(&[&[5]]), 1);
    assert_eq!(group.step(&[vec![1.0, -2.0, 0.0, 2.0, 2.0]]), [0.0, -2.0, 0.0, 2.0, 0.0]);
    assert_eq!(group.stats().sent_bytes, 2 * 8);
}
