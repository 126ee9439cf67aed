use gradhook::half::{bf16, f16};
use gradhook::{DType, Parameter};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub fn random(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// For each rank, the whole model's gradients, from -1 to 1 and exact in their dtypes.
pub fn gradients(parameters: &[Parameter], ranks: usize, seed: u64) -> Vec<Vec<f32>> {
    let mut random = random(seed);
    let dtypes = || parameters.iter().flat_map(|p| std::iter::repeat_n(p.dtype(), p.numel()));
    let mut draw = |dtype| rounded(random.random_range(-1.0..1.0), dtype);
    (0..ranks).map(|_| dtypes().map(&mut draw).collect()).collect()
}

pub fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// The gap between 1 and the next number.
pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}

pub fn scaled(inputs: &[Vec<f32>], factor: f32) -> Vec<Vec<f32>> {
    inputs.iter().map(|input| input.iter().map(|value| value * factor).collect()).collect()
}

pub fn wide(values: &[impl Copy + Into<f64>]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn mean(by_rank: &[Vec<impl Copy + Into<f64>>]) -> Vec<f64> {
    let sum = |index: usize| by_rank.iter().map(|values| values[index].into()).sum::<f64>();
    (0..by_rank[0].len()).map(|index| sum(index) / by_rank.len() as f64).collect()
}

pub fn add(total: &mut [f64], values: &[impl Copy + Into<f64>]) {
    assert_eq!(total.len(), values.len());
    total.iter_mut().zip(values).for_each(|(total, &value)| *total += value.into());
}

pub fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

pub fn non_zero_indices(values: &[f32]) -> Vec<usize> {
    (0..values.len()).filter(|&index| values[index] != 0.0).collect()
}

/// `tolerance` is absolute. NaN is close to nothing.
#[track_caller]
pub fn assert_close(found: &[impl Copy + Into<f64>], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (found, expected)) in wide(found).into_iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance;
        assert!(is_close, "{case}: element {index} is {found:e}, not {expected:e}");
    }
}
