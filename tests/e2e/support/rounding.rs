//! The formats of `quantize` in float64, from their definitions.

use gradhook::half::bf16;

pub const FORMATS: [&str; 6] = ["int8", "int4", "int3", "int2", "sign", "fp8"];

/// A number that is nearer than this share of itself to a boundary may cross it in f32.
const DOUBT: f64 = 1e-6;

/// Rounded values, and which of them f32 may have rounded another way.
#[derive(Default)]
pub struct Rounded {
    pub values: Vec<f64>,
    pub in_doubt: Vec<bool>,
}

impl Rounded {
    /// In blocks of `size`. The values may be off by [`DOUBT`] of a block's largest.
    pub fn new(format: &str, values: &[f64], size: usize) -> Self {
        let mut all = Self::default();
        for block in values.chunks(size) {
            let slack = DOUBT * block.iter().fold(0.0, |most, value| value.abs().max(most));
            let rounded = round_block(format, block, 0.0);
            let [low, high] = [-slack, slack].map(|shift| round_block(format, block, shift));
            all.in_doubt.extend(low.iter().zip(high).map(|(&low, high)| low != high));
            all.values.extend(rounded);
        }
        all
    }

    /// For a mean of rounded values over `ranks`. If they are a power of two, f32 holds that mean
    /// exactly, and breaks its many ties as float64 does.
    pub fn of_mean(format: &str, values: &[f64], size: usize, ranks: usize) -> Self {
        let mut all = Self::new(format, values, size);
        all.in_doubt.iter_mut().for_each(|in_doubt| *in_doubt &= !ranks.is_power_of_two());
        all
    }

    pub fn has_doubt(&self) -> bool {
        self.in_doubt.contains(&true)
    }
}

fn nearest_e4m3(x: f64) -> f64 {
    let gap = (x.abs().log2().floor().max(-6.0) - 3.0).exp2();
    ((x / gap).round_ties_even() * gap).clamp(-448.0, 448.0)
}

/// Every decision is taken as if its number were larger by `shift`.
fn round_block(format: &str, block: &[f64], shift: f64) -> Vec<f64> {
    let in_bf16 = |scale: f64| bf16::from_f64(scale).to_f64();
    let mean_where = |belongs: &dyn Fn(f64) -> bool| {
        let sizes = Vec::from_iter(block.iter().map(|x| x.abs()).filter(|&size| belongs(size)));
        sizes.iter().sum::<f64>() / sizes.len().max(1) as f64
    };
    let signed =
        |x: f64, size: f64| in_bf16(size + shift) * if x + shift < 0.0 { -1.0 } else { 1.0 };
    let mean = mean_where(&|_| true);
    let scaled_to = |top: f64, nearest: fn(f64) -> f64| {
        let largest = block.iter().fold(0.0, |most, value| value.abs().max(most));
        let scale = in_bf16(((largest + shift) / top).max(f32::MIN_POSITIVE.into()));
        block.iter().map(|x| nearest((x + shift) / scale) * scale).collect()
    };
    match format {
        "int8" => scaled_to(127.0, f64::round_ties_even),
        "int4" => scaled_to(7.0, f64::round_ties_even),
        "int3" => scaled_to(3.0, f64::round_ties_even),
        "fp8" => scaled_to(448.0, nearest_e4m3),
        "int2" => {
            let is_large = |size: f64| size + shift > mean;
            let sizes = [mean_where(&|size| !is_large(size)), mean_where(&is_large)];
            block.iter().map(|&x| signed(x, sizes[usize::from(is_large(x.abs()))])).collect()
        }
        "sign" => block.iter().map(|&x| signed(x, mean)).collect(),
        _ => panic!("{format} is no format"),
    }
}
