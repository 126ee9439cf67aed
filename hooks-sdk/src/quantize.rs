//! Rounds blocks to a few bits for each element. A block is a row, and has scales of its own.

use std::ops::Range;

use crate::host::ops;
use crate::{DType, Expr, Key, OptionType, Tensor, Value, sum_scale};

/// A scale in bf16 may be 2^-8 too small. With this much room no element is rounded past the
/// largest code, where cutting it off would be a bias.
const HEADROOM: f64 = 1.0 - 1.0 / 192.0;

/// How a block is rounded. As an option, it is written in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// The nearest of -127 to 127, times the largest magnitude / 127.
    Int8,
    /// The nearest of -7 to 7, times the largest magnitude / 7.
    Int4,
    /// The nearest of -3 to 3, times the largest magnitude / 3.
    Int3,
    /// The sign, times the mean magnitude of the element's group: those above the block's mean
    /// magnitude, or the rest. Zero counts as positive.
    Int2,
    /// The sign, times the mean magnitude. Zero counts as positive.
    Sign,
    /// The nearest [`DType::F8E4M3`], times the largest magnitude / 448.
    Fp8,
}

impl Format {
    const NAMES: [(&str, Self); 6] = [
        ("int8", Self::Int8),
        ("int4", Self::Int4),
        ("int3", Self::Int3),
        ("int2", Self::Int2),
        ("sign", Self::Sign),
        ("fp8", Self::Fp8),
    ];

    fn bits(self) -> u32 {
        match self {
            Self::Int8 | Self::Fp8 => 8,
            Self::Int4 => 4,
            Self::Int3 => 3,
            Self::Int2 => 2,
            Self::Sign => 1,
        }
    }

    fn bytes(self, elements: usize) -> usize {
        (elements as u64 * u64::from(self.bits())).div_ceil(8) as usize
    }

    /// What the largest magnitude is scaled to.
    fn largest_code(self) -> i32 {
        if self == Self::Fp8 { 448 } else { (1 << (self.bits() - 1)) - 1 }
    }

    /// Whether it has a code for zero, and so needs no scale to keep a zero.
    pub fn has_zero(self) -> bool {
        !matches!(self, Self::Int2 | Self::Sign)
    }

    /// Whether codes share bytes.
    fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// Those of some tiles' codes, rows' scales and columns' scales.
    pub(crate) fn part_shapes(self, [down, across, height, width]: [usize; 4]) -> [[usize; 4]; 3] {
        [[height, self.bytes(width)], [height, 1], [1, width]].map(|[n, m]| [down, across, n, m])
    }
}

impl OptionType for Format {
    const KIND: u32 = String::KIND;

    fn from_value(value: Value) -> Result<Self, String> {
        let given = String::from_value(value)?;
        let known = Self::NAMES.into_iter().find(|(name, _)| *name == given);
        let names = Self::NAMES.map(|(name, _)| name).join(", ");
        known.map(|(_, format)| format).ok_or_else(|| format!("must be one of {names}"))
    }

    fn into_value(self) -> Option<Value> {
        let (name, _) = Self::NAMES.into_iter().find(|&(_, format)| format == self)?;
        Some(Value::Text(name.into()))
    }
}

/// Rows that were rounded to a [`Format`]: their codes, and their scales.
#[derive(Clone, Debug)]
pub struct Quantized {
    format: Format,
    /// The elements in a row.
    width: usize,
    codes: Tensor,
    /// For each row: one, or for `Int2` those of the smaller and the larger group.
    scales: Vec<Tensor>,
    /// If rows make tiles, a scale for each of a tile's columns.
    pub(crate) columns: Option<Tensor>,
}

/// The random numbers that decide whether each element is rounded up or down.
#[derive(Clone, Copy)]
pub(crate) struct Chance {
    pub key: Key,
    pub position: usize,
}

impl Tensor {
    /// Rounds each row, along the last axis, with scales in bf16. A row of zeros stays zeros.
    pub fn quantize(self, format: Format) -> Quantized {
        let mut rows = self.shape();
        let width = rows.pop().unwrap_or(1);
        let lengths = [format.bytes(width), 1, 0];
        let quantized =
            Quantized { width, ..Quantized::zeros(format, DType::BF16, &rows, lengths) };
        drop(quantized.round(self, None));
        quantized
    }
}

/// The size of each column of each tile, along the last two axes. Rows are evened out first, or a
/// large one would decide all the sizes. Most come to about 1.
pub(crate) fn column_sizes(tiles: Tensor) -> Expr {
    let shape = tiles.shape();
    let (down, along) = (shape.len() - 2, shape.len() - 1);
    let evened_sum = (shape[along] as f64 / (shape[down] as f64).sqrt()).max(1.0);
    let factors = quotient(evened_sum, tiles.abs().sum_along(along).eval()).eval();
    (tiles * factors).norm_along(down)
}

/// `numerator / size`, but neither infinite nor zero. `numerator` must be at least 1.
fn quotient(numerator: f64, size: Tensor) -> Expr {
    let least = f64::from(f32::MIN_POSITIVE);
    numerator / size.clamp(numerator * least, (numerator / least).min(f32::MAX.into()))
}

impl Quantized {
    /// What the codes stand for.
    pub fn values(&self) -> Expr {
        self.values_times(None)
    }

    /// Every rank's copy of it, along a new first axis.
    pub fn all_gather(&self) -> Self {
        self.map(Tensor::all_gather)
    }

    /// Room for these many codes, rows' scales and columns' scales in each shard.
    pub(crate) fn message(
        format: Format,
        scale: DType,
        shards: usize,
        lengths: [usize; 3],
    ) -> Self {
        Self::zeros(format, scale, &[shards], lengths)
    }

    fn zeros(format: Format, scale: DType, leading: &[usize], lengths: [usize; 3]) -> Self {
        let tensor = |dtype, last| Tensor::zeros(dtype, &[leading, &[last]].concat());
        let code = match format {
            Format::Int8 => DType::I8,
            Format::Fp8 => DType::F8E4M3,
            _ => DType::U8,
        };
        let groups = if format == Format::Int2 { 0..2 } else { 0..1 };
        Self {
            format,
            width: 0,
            codes: tensor(code, lengths[0]),
            scales: groups.map(|_| tensor(scale, lengths[1])).collect(),
            columns: (lengths[2] > 0).then(|| tensor(scale, lengths[2])),
        }
    }

    /// The tiles in some shards of a message whose codes, rows' scales and columns' scales begin
    /// at `starts`.
    pub(crate) fn parts(
        &self,
        shards: Range<usize>,
        starts: [usize; 3],
        tiles: [usize; 4],
    ) -> Self {
        let shapes = self.format.part_shapes(tiles);
        let part = |index: usize, all: Tensor| {
            let (start, shape) = (starts[index], shapes[index]);
            let within = start..start + shape.iter().product::<usize>();
            let shape = [&[shards.len()], &shape[..]].concat();
            all.slice(0, shards.clone()).slice(1, within).reshape(&shape)
        };
        Self {
            format: self.format,
            width: tiles[3],
            codes: part(0, self.codes),
            scales: self.scales.iter().map(|&all| part(1, all)).collect(),
            columns: self.columns.map(|all| part(2, all)),
        }
    }

    /// Applies `change`, which must keep the last axis, to the codes and to the scales.
    pub(crate) fn map(&self, change: impl Fn(Tensor) -> Tensor) -> Self {
        let (codes, scales) = (change(self.codes), self.scales.iter().copied().map(&change));
        Self { codes, scales: scales.collect(), columns: self.columns.map(&change), ..*self }
    }

    /// Stores `source`, and returns its rounded values, which hold until `source` changes. Any
    /// columns must have their scales already.
    pub(crate) fn round(&self, source: Tensor, chance: Option<Chance>) -> Expr {
        // The formats without a zero sum up magnitudes, which must shrink first, or may overflow.
        let shrink = (!self.format.has_zero()).then(|| sum_scale(self.width));
        let factors = self.columns.map(|sizes| times(quotient(1.0, sizes), shrink).eval());
        let (axis, scale) = (source.shape().len().saturating_sub(1), self.scales[0]);
        let shrunk = shrink.filter(|_| factors.is_none()).map(|shrink| (source * shrink).eval());
        let size = || times(shrunk.unwrap_or(source), factors).abs();
        let shrink = shrink.unwrap_or(1.0);
        let pack = |fields: Expr| ops::pack(self.codes.0, &fields.0, self.format.bits());
        let rounded = match self.format {
            Format::Sign => {
                scale.assign(size().sum_along(axis) / (self.width as f64 * shrink));
                pack(source.ge(0));
                source.ge(0).select(scale, -scale)
            }
            Format::Int2 => {
                let total = size().sum_along(axis).eval();
                let is_large = || size().gt(total / self.width);
                let count = is_large().sum_along(axis).eval();
                let of_large = (is_large() * size()).sum_along(axis).eval();
                let [small, large] = [scale, self.scales[1]];
                small
                    .assign((total - of_large) / ((self.width as f64 - count).maximum(1) * shrink));
                large.assign(of_large / (count.maximum(1) * shrink));
                pack(is_large() * 2 + source.ge(0));
                is_large().select(large, small) * source.ge(0).select(1, -1)
            }
            format => {
                let chance = chance.filter(|_| format != Format::Fp8);
                let top = f64::from(format.largest_code());
                let top = if chance.is_some() { top * HEADROOM } else { top };
                scale.assign((size().max_along(axis) / top).maximum(f32::MIN_POSITIVE));
                let exact = match factors.is_some() || chance.is_some() {
                    true => times(source * (1.0 / scale).eval(), factors),
                    false => source / scale,
                };
                let steps = match chance {
                    Some(chance) => (exact + chance.draw(&source.shape())).floor(),
                    None if format == Format::Fp8 => exact,
                    None => exact.round(),
                };
                if !format.is_packed() {
                    self.codes.assign(steps);
                    return self.values();
                }
                pack(steps.clone() + format.largest_code());
                steps * scale
            }
        };
        times(rounded, self.columns)
    }

    /// The factor goes to the scales, where it costs nothing for each element.
    pub(crate) fn values_times(&self, factor: Option<f64>) -> Expr {
        let scale = |index: usize| times(self.scales[index], factor);
        let fields = || self.codes.unpack(self.format.bits(), self.width, DType::U8);
        let values = match self.format {
            Format::Int8 | Format::Fp8 => self.codes * scale(0),
            Format::Sign => fields().select(scale(0), -scale(0)),
            Format::Int2 => {
                let fields = fields();
                fields.lt(2).select((fields * 2 - 1) * scale(0), (fields * 2 - 5) * scale(1))
            }
            format => (fields() - format.largest_code()) * scale(0),
        };
        times(values, self.columns)
    }
}

impl Chance {
    fn draw(self, shape: &[usize]) -> Tensor {
        let numbers = Tensor::zeros(DType::F32, shape);
        numbers.fill_dither(self.key, self.position);
        numbers
    }
}

fn times(value: impl Into<Expr>, factor: Option<impl Into<Expr>>) -> Expr {
    factor.into_iter().fold(value.into(), |value, factor| value * factor)
}
