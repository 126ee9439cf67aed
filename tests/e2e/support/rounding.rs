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

/// How a matrix is cut. With columns, each of a tile's has a scale, as each of its rows does.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub columns: usize,
    pub tile: [usize; 2],
    pub has_columns: bool,
}

/// A mean over ranks, rounded to the nearest both times.
pub struct Exchange {
    pub sent: Vec<Rounded>,
    /// Of what they sent.
    pub mean: Vec<f64>,
    /// An element is also in doubt if any that went into its row's scale was.
    pub result: Rounded,
}

impl Tiling {
    pub fn exchange<'a>(self, format: &str, matrices: impl Iterator<Item = &'a [f64]>) -> Exchange {
        let round = |matrix| {
            let sizes = self.column_sizes(matrix);
            (self.round(format, matrix, &sizes, None), sizes.values)
        };
        let (sent, sizes): (Vec<_>, Vec<_>) = matrices.map(round).unzip();
        let (mean, ranks) =
            (super::mean(&Vec::from_iter(sent.iter().map(|x| x.values.clone()))), sent.len());
        let mut shared = Rounded::default();
        for at in 0..mean.len() {
            // A mean of bf16 is often a tie, so this rounds as f32 does.
            let share =
                |sizes: &Vec<f64>| f64::from(sizes[at] as f32 * (1.0 / ranks as f64) as f32);
            shared
                .values
                .push(bf16::from_f32(sizes.iter().map(share).sum::<f64>() as f32).to_f64());
            shared.in_doubt.push(sent.iter().any(|own| own.in_doubt[at]));
        }
        let result = match ranks {
            1 => Rounded { values: mean.clone(), in_doubt: shared.in_doubt },
            _ => self.round(format, &mean, &shared, Some(ranks)),
        };
        Exchange { sent, mean, result }
    }

    /// For each element, its column's.
    fn column_sizes(self, matrix: &[f64]) -> Rounded {
        let (Self { columns, tile: [height, width], .. }, len) = (self, matrix.len());
        let mut sizes = Rounded { values: vec![1.0; len], in_doubt: vec![false; len] };
        for band in (0..len).step_by(height * columns).filter(|_| self.has_columns) {
            let rows = (band..len.min(band + height * columns)).step_by(columns);
            for left in (0..columns).step_by(width) {
                let right = columns.min(left + width);
                let evened = ((right - left) as f64 / (rows.len() as f64).sqrt()).max(1.0);
                let sum = |row: usize| {
                    matrix[row + left..row + right].iter().map(|x| x.abs()).sum::<f64>()
                };
                let factors = Vec::from_iter(rows.clone().map(|row| evened / sum(row).max(1e-300)));
                for column in left..right {
                    let terms = rows
                        .clone()
                        .zip(&factors)
                        .map(|(row, factor)| matrix[row + column] * factor);
                    let norm = terms.map(|x| x * x).sum::<f64>().sqrt();
                    let [low, high] = [-DOUBT / 4.0, DOUBT / 4.0]
                        .map(|shift| bf16::from_f32((norm * (1.0 + shift)) as f32));
                    for row in rows.clone() {
                        (sizes.values[row + column], sizes.in_doubt[row + column]) =
                            (low.to_f64(), low != high);
                    }
                }
            }
        }
        sizes
    }

    /// With `ranks`, it is their mean.
    fn round(self, format: &str, matrix: &[f64], sizes: &Rounded, ranks: Option<usize>) -> Rounded {
        let mut all = Rounded::default();
        for block in matrix.chunks(self.columns).flat_map(|row| row.chunks(self.tile[1])) {
            let places = all.values.len()..all.values.len() + block.len();
            let (has_doubt, sizes) =
                (sizes.in_doubt[places.clone()].contains(&true), &sizes.values[places]);
            let evened =
                Vec::from_iter(block.iter().zip(sizes).map(|(x, size)| x / size.max(1e-300)));
            let rounded = match ranks.filter(|_| !self.has_columns) {
                Some(ranks) => Rounded::of_mean(format, &evened, block.len(), ranks),
                None => Rounded::new(format, &evened, block.len()),
            };
            all.values.extend(rounded.values.iter().zip(sizes).map(|(x, size)| x * size));
            all.in_doubt.extend(rounded.in_doubt.iter().map(|in_doubt| in_doubt | has_doubt));
        }
        all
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
