use crate::conformance::harness::{FLOATS, Tensor, Twin, cases, narrow, once};
use crate::plan::Distribution;
use crate::{DType, random};

const SAMPLES: usize = 50_000;
const UNIT: Distribution = Distribution::Uniform { low: 0.0, high: 1.0 };
const DISTRIBUTIONS: [Distribution; 3] = [
    Distribution::Uniform { low: -3.0, high: 5.0 },
    Distribution::Normal { mean: 2.0, deviation: 3.0 },
    Distribution::Integers { low: -3, count: 10 },
];

fn draw(twin: &mut Twin, target: &Tensor, distribution: Distribution, stream: u64) -> Vec<f64> {
    twin.rig.recorder.random(target.view.clone(), distribution, stream).unwrap();
    twin.adopt(target)
}

/// A right generator is this far off, by five standard errors, once in a million seeds.
#[track_caller]
fn assert_mean(samples: impl Iterator<Item = f64>, mean: f64, variance: f64) {
    let samples: Vec<f64> = samples.collect();
    let count = samples.len() as f64;
    let found = samples.iter().sum::<f64>() / count;
    assert!((found - mean).abs() <= 5.0 * (variance / count).sqrt(), "{found} is not {mean}");
}

#[test]
fn values_depend_only_on_the_stream_and_their_place_in_the_view() {
    cases(60, |twin, dice| {
        let (distribution, dtype) = (dice.in_turn(&DISTRIBUTIONS), dice.pick(&DType::ALL));
        let shape = dice.shape();
        let view = dice.view(twin, dtype, &shape);
        let longer = twin.scratch(dtype, &[view.len() + 40]);
        let values = draw(twin, &longer, distribution, 7);
        assert_eq!(draw(twin, &view, distribution, 7), values[..view.len()]);
        assert_ne!(draw(twin, &longer, distribution, 8), values);
        twin.check_all();
    });
}

#[test]
fn values_follow_the_shared_generator_across_chunks() {
    once(|twin, _| {
        let target = twin.scratch(DType::F32, &[540_000]);
        let expected = (0..540_000).map(|index| f64::from(random::unit(random::bits(3, index))));
        assert!(draw(twin, &target, UNIT, 3).into_iter().eq(expected));
    });
}

#[test]
fn distributions_have_their_moments() {
    // The mean, the variance, and the fourth central moment.
    const MOMENTS: [[f64; 3]; 3] =
        [[1.0, 64.0 / 12.0, 51.2], [2.0, 9.0, 243.0], [1.5, 8.25, 120.8625]];
    cases(3, |twin, dice| {
        let [mean, variance, fourth] = dice.in_turn(&MOMENTS);
        let target = twin.scratch(DType::F32, &[SAMPLES]);
        let values = draw(twin, &target, dice.in_turn(&DISTRIBUTIONS), 11);
        let centred: Vec<f64> = values.iter().map(|value| value - mean).collect();
        assert_mean(values.into_iter(), mean, variance);
        assert_mean(centred.iter().map(|x| x * x), variance, fourth - variance * variance);
        assert_mean(centred.windows(2).map(|pair| pair[0] * pair[1]), 0.0, variance * variance);
    });
}

#[test]
fn normal_values_have_normal_tails() {
    const BEYOND_TWO_DEVIATIONS: f64 = 0.0455;
    once(|twin, _| {
        let target = twin.scratch(DType::F32, &[SAMPLES]);
        let values = draw(twin, &target, Distribution::Normal { mean: 0.0, deviation: 1.0 }, 5);
        let (is_beyond, p) =
            (values.iter().map(|x| f64::from(x.abs() > 2.0)), BEYOND_TWO_DEVIATIONS);
        assert_mean(is_beyond, p, p * (1.0 - p));
    });
}

#[test]
fn uniform_values_stay_below_the_upper_bound_in_every_float() {
    cases(3, |twin, dice| {
        let target = twin.scratch(dice.in_turn(&FLOATS), &[SAMPLES / 2]);
        for (low, high) in [(0.0, 1.0), (-2.0, -1.0), (-1e-4, 0.0), (16384.0, 16385.0)] {
            let values = draw(twin, &target, Distribution::Uniform { low, high }, 1);
            let range = narrow(target.dtype, low)..high;
            assert_eq!(values.iter().find(|value| !range.contains(value)), None, "in {range:?}");
        }
    });
}

#[test]
fn integers_cover_exactly_their_range() {
    cases(2, |twin, dice| {
        let (dtype, low) = dice.in_turn(&[(DType::I8, -3), (DType::I64, 1 << 40)]);
        let target = twin.scratch(dtype, &[1000]);
        let mut values = draw(twin, &target, Distribution::Integers { low, count: 7 }, 2);
        values.sort_by(f64::total_cmp);
        values.dedup();
        assert_eq!(values, (low..low + 7).map(|value| value as f64).collect::<Vec<_>>());
    });
}

/// No f64 holds the first count, and the bits of the second `low` are those of a signalling NaN.
#[test]
fn integers_follow_the_shared_generator_in_the_widest_ranges() {
    cases(2, |twin, dice| {
        let (low, count) = dice.in_turn(&[(-1 << 53, (1 << 54) - 1), (1 - (1 << 52), 7)]);
        let target = twin.scratch(DType::I64, &[100]);
        let values = draw(twin, &target, Distribution::Integers { low, count }, 4);
        let expected = |index| (low + random::below(random::bits(4, index), count) as i64) as f64;
        assert_eq!(values, (0..100).map(expected).collect::<Vec<_>>());
    });
}

#[test]
fn dither_follows_the_shared_generator_in_any_view() {
    cases(12, |twin, dice| {
        let shape = dice.shape();
        let view = dice.view(twin, DType::F32, &shape);
        twin.dither(&view, 0x1234_5678_9abc_def0, dice.in_turn(&[0, 77, u32::MAX - 5]));
        twin.check_all();
    });
}

#[test]
fn dither_is_uniform_and_tells_nothing_of_its_neighbours_or_of_other_streams() {
    let [first, second] = [0, 1].map(|step| random::stream(0, step, 0, None));
    let centred = |stream, at: usize| f64::from(random::dither(stream, at as u32)) - 0.5;
    let samples = || (0..20 * SAMPLES).map(|at| (at, centred(first, at)));
    assert_mean(samples().map(|(_, x)| x), 0.0, 1.0 / 12.0);
    assert_mean(samples().map(|(_, x)| x * x), 1.0 / 12.0, 1.0 / 180.0);
    assert_mean(samples().map(|(_, x)| f64::from(x > 0.499)), 1e-3, 1e-3);
    for (stream, distance) in [(first, 1), (first, 2), (first, 128), (first, 1 << 14), (second, 0)]
    {
        let products = samples().map(|(at, x)| x * centred(stream, at + distance));
        assert_mean(products, 0.0, 1.0 / 144.0);
    }
}

#[test]
fn signs_follow_the_shared_generator_in_any_view() {
    cases(20, |twin, dice| {
        let shape = dice.shape_with(dice.in_turn(&[1, 31, 64, 130, 2100]));
        let view = dice.view(twin, DType::F32, &shape);
        twin.signs(&view, 0x1234_5678_9abc_def0, dice.in_turn(&[0, 32, 77, u32::MAX - 40]));
        twin.check_all();
    });
}

/// A pair of bits that went together would leave a peak in a rotated block.
#[test]
fn signs_are_even_and_tell_nothing_of_each_other_or_of_other_streams() {
    let [first, second] = [0, 1].map(|step| random::stream(0, step, 0, None));
    let sign = |stream, at: usize| f64::from(random::sign(stream, at as u32));
    for bit in 0..32 {
        let samples = || (0..SAMPLES).map(|word| (32 * word + bit, sign(first, 32 * word + bit)));
        assert_mean(samples().map(|(_, x)| x), 0.0, 1.0);
        for (stream, distance) in
            (1..=32).chain([1024]).map(|far| (first, far)).chain([(second, 0)])
        {
            assert_mean(samples().map(|(at, x)| x * sign(stream, at + distance)), 0.0, 1.0);
        }
    }
}
