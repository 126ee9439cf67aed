use super::*;

const MAX_RANK: usize = 8;

fn adaptive(target: f64, period: i64) -> Config {
    builtin("powersgd-adaptive").option("target_compression", target).option("period", period)
}

fn rank_of(group: &mut Group, index: usize) -> usize {
    group.state(&format!("p{index}"), "rank").unwrap()[0] as usize
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

#[test]
fn matches_the_float64_reference_while_ranks_change() {
    let shapes: &[&[usize]] = &[&[37, 53], &[64, 5, 3, 3], &[130, 40], &[37]];
    for ranks in 1..=4 {
        let config = adaptive(6.0, 1).option("start_powerSGD_iter", 1);
        let mut group = Group::new(&config, &model(shapes), ranks);
        group.seeded_step(0);
        // Each layer's Q is kept transposed, so that the columns in use come first.
        let start = |index: usize| {
            let q = group.state(&format!("p{index}"), "q").unwrap();
            let q = Matrix::new(shapes[index][1..].iter().product(), q);
            (q.transposed().values, Layer::new(q), vec![1])
        };
        let mut layers: Vec<_> = (0..3).map(start).collect();

        for step in 1..8 {
            // The loudest layer changes, and takes ranks from the others.
            let (mut inputs, loud) = (group.gradients(step), group.span(step as usize / 3));
            for input in &mut inputs {
                let quiet = input.iter_mut().enumerate().filter(|(at, _)| !loud.contains(at));
                quiet.for_each(|(_, value)| *value *= 0.01);
            }
            let (output, residuals) = (group.step(&inputs), group.residuals());
            let own = |span: std::ops::Range<usize>| -> Vec<_> {
                inputs.iter().map(|all| all[span.clone()].to_vec()).collect()
            };
            assert_close(&output[group.span(3)], &mean(&own(group.span(3))), 2e-7, "the vector");

            for (index, (columns, layer, history)) in layers.iter_mut().enumerate() {
                let (rank, span) = (rank_of(&mut group, index), group.span(index));
                let case = format!("{ranks} ranks, step {step}, p{index} at rank {rank}");
                let in_use = &mut columns[..rank * span.len() / shapes[index][0]];
                layer.q = Matrix::new(rank, in_use.to_vec()).transposed();
                let expected = layer.step(&own(span.clone()));
                in_use.copy_from_slice(&layer.q.transposed().values);
                history.push(rank);

                assert_close(&output[span.clone()], &expected, TOLERANCE, &case);
                for (found, expected) in residuals.iter().zip(&layer.residuals) {
                    assert_close(&found[span.clone()], expected, TOLERANCE, &case);
                }
                // The estimate comes from 256 normal draws, so it is off by about 6%.
                let error = norm(&mean(&layer.residuals));
                let estimate = group.state(&format!("p{index}"), "error").unwrap();
                assert_close(&estimate, &[error], 0.25 * error, &case);
            }
        }
        let moves = || layers.iter().flat_map(|(.., history)| history.windows(2));
        assert!(moves().any(|pair| pair[0] < pair[1]) && moves().any(|pair| pair[0] > pair[1]));
    }
}

#[test]
fn each_layer_gets_the_rank_that_it_needs_within_the_budget() {
    const SIDE: usize = 256;
    const NEEDS: [usize; 3] = [1, 6, 2];
    let factors = |rank: usize, seed| {
        Matrix::new(SIDE, wide(&gradients(&model(&[&[SIDE, rank]]), 1, seed)[0]))
    };
    let gradient = |seed: u64| -> Vec<f32> {
        let layer = |rank| factors(rank, seed).times(&factors(rank, 1000).transposed()).values;
        NEEDS.into_iter().flat_map(layer).map(|value| value as f32).collect()
    };
    // That leaves room for nine ranks and the sketches, and not for ten.
    let mut group = Group::new(&adaptive(39.0, 4), &model(&[&[SIDE, SIDE][..]; 3]), 2);
    let mut last_error = f64::NAN;
    for step in 0..40 {
        let inputs = [gradient(2 * step), gradient(2 * step + 1)];
        let mut difference = mean(&scaled(&inputs, -1.0));
        add(&mut difference, &group.step(&inputs));
        last_error = norm(&difference) / norm(&mean(&inputs));
    }
    assert_eq!([0, 1, 2].map(|index| rank_of(&mut group, index)), NEEDS);
    assert!(last_error < 1e-3, "{last_error}");
    assert!(39 * group.stats().sent_bytes <= group.stats().dense_bytes);
}

#[test]
fn a_loose_budget_stops_at_max_rank() {
    let mut group = Group::new(&adaptive(1.0, 5), &model(&[&[100, 100], &[12, 12]]), 2);
    (0..2).for_each(|step| _ = group.seeded_step(step));
    // Rank 3 would not halve the small one.
    assert_eq!([0, 1].map(|index| rank_of(&mut group, index)), [MAX_RANK, 2]);
}

#[test]
fn a_target_out_of_reach_is_warned_about_once() {
    let mut group = Group::new(&adaptive(1000.0, 1), &model(&[&[100, 100]]), 2);
    (0..4).for_each(|step| _ = group.seeded_step(step));
    assert_eq!(rank_of(&mut group, 0), 1);
    let [warning] = &group.logged(0, Level::Warning)[..] else { panic!("not one warning") };
    assert_mentions(warning, &["target_compression can't be met"]);
}
