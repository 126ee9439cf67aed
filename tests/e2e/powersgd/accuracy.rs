use super::*;

/// For f32 sums of up to a few thousand terms near 1.
const ONE_STEP: f64 = 5e-6;

#[test]
fn matches_the_float64_reference() {
    let shapes: &[&[usize]] =
        &[&[37, 53], &[37], &[24, 3, 3, 3], &[3, 4], &[130, 17], &[9, 1100], &[1, 50]];
    for (ranks, rank) in [(1, 1), (1, 4), (2, 2), (3, 1), (3, 3), (4, 4)] {
        let config = powersgd(rank).option("start_powerSGD_iter", 1);
        let mut group = Group::new(&config, &model(shapes), ranks);
        group.buckets = vec![vec![6, 5, 4], vec![3, 2, 1, 0]];
        group.seeded_step(0);
        let start = |(index, shape): (usize, &&[usize])| {
            let q = group.state(&format!("p{index}"), "q");
            assert_eq!(q.is_some(), [0, 2, 4, 5].contains(&index));
            q.map(|q| Layer::new(Matrix::new(shape[1..].iter().product(), q)))
        };
        let mut layers: Vec<_> = shapes.iter().enumerate().map(start).collect();

        for step in 1..6 {
            let inputs = group.gradients(step);
            let (output, residuals) = (group.step(&inputs), group.residuals());
            for (index, layer) in layers.iter_mut().enumerate() {
                let case = format!("{ranks} ranks, rank {rank}, step {step}, p{index}");
                let span = group.span(index);
                let own: Vec<_> = inputs.iter().map(|all| all[span.clone()].to_vec()).collect();
                let Some(layer) = layer else {
                    assert_close(&output[span], &mean(&own), 2e-7, &case);
                    continue;
                };
                assert_close(&output[span.clone()], &layer.step(&own), ONE_STEP, &case);
                // Power iteration on noise magnifies any rounding from step to step, so the
                // reference goes on from the state that it has just checked.
                for (found, expected) in residuals.iter().zip(&mut layer.residuals) {
                    assert_close(&found[span.clone()], expected, ONE_STEP, &case);
                    expected.copy_from_slice(&found[span.clone()]);
                }
                let q = group.state(&format!("p{index}"), "q").unwrap();
                assert_close(&q, &layer.q.values, ONE_STEP, &case);
                layer.q.values = q;
            }
        }
    }
}

#[test]
fn batched_matches_the_float64_reference() {
    const SIDE: usize = 34;
    let parameters = model(&[&[20, 31], &[20], &[], &[7, 5, 13]]);
    for ranks in 1..=4 {
        // A bucket's Q can't be read, but the layerwise hook draws the same one for this shape.
        let config = powersgd(3).option("start_powerSGD_iter", 1);
        let mut reference = start_reference(&mut Group::new(&config, &model(&[&[SIDE, SIDE]]), 1));

        let config = builtin("powersgd-batched").option("matrix_approximation_rank", 3);
        let mut group = Group::new(&config, &parameters, ranks);
        for step in 0..5 {
            let mut inputs = group.gradients(step);
            let output = group.step(&inputs);
            inputs.iter_mut().for_each(|input| input.resize(SIDE * SIDE, 0.0));
            let case = format!("{ranks} ranks, step {step}");
            assert_close(&output, &reference.step(&inputs)[..output.len()], TOLERANCE, &case);
            for (found, expected) in group.residuals().iter().zip(&mut reference.residuals) {
                expected[output.len()..].fill(0.0);
                assert_close(found, &expected[..output.len()], TOLERANCE, &case);
            }
        }
        assert_eq!(group.stats().sent_bytes, 5 * 4 * 2 * SIDE as u64 * 3);
    }
}
