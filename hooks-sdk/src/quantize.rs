//! Rounds blocks to a few bits for each element. A block is a row, and has scales of its own.

use crate::host::ops;
use crate::{DType, Expr, OptionType, Tensor, Value};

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

    /// Whether codes share bytes. If not, zeros at a block's end change none of its other values.
    pub(crate) fn is_packed(self) -> bool {
        self.bits() < 8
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
    /// Columns: one, or for `Int2` those of the smaller and the larger group.
    scales: Vec<Tensor>,
}

impl Tensor {
    /// Rounds each row, along the last axis, with scales in bf16. A row of zeros stays zeros.
    pub fn quantize(self, format: Format) -> Quantized {
        let mut rows = self.shape();
        let width = rows.pop().unwrap_or(1);
        let quantized = Quantized::zeros(format, DType::BF16, &rows, width);
        drop(quantized.round(self));
        quantized
    }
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

    pub(crate) fn zeros(format: Format, scale: DType, rows: &[usize], width: usize) -> Self {
        let tensor = |dtype, last| Tensor::zeros(dtype, &[rows, &[last]].concat());
        let code = match format {
            Format::Int8 => DType::I8,
            Format::Fp8 => DType::F8E4M3,
            _ => DType::U8,
        };
        let codes = tensor(code, format.bytes(width));
        let scales = if format == Format::Int2 { 0..2 } else { 0..1 }.map(|_| tensor(scale, 1));
        Self { format, width, codes, scales: scales.collect() }
    }

    /// Applies `change`, which must keep the last axis, to the codes and to the scales.
    pub(crate) fn map(&self, change: impl Fn(Tensor) -> Tensor) -> Self {
        let codes = change(self.codes);
        Self { codes, scales: self.scales.iter().copied().map(change).collect(), ..*self }
    }

    /// The first `width` elements of each row.
    pub(crate) fn narrow(self, width: usize) -> Self {
        let codes = self.codes.slice(self.codes.shape().len() - 1, 0..self.format.bytes(width));
        Self { width, codes, ..self }
    }

    /// Stores `source`, and returns its rounded values, which hold until `source` changes.
    pub(crate) fn round(&self, source: Tensor) -> Expr {
        let (axis, scale) = (source.shape().len().saturating_sub(1), self.scales[0]);
        let pack = |fields: Expr| ops::pack(self.codes.0, &fields.0, self.format.bits());
        match self.format {
            Format::Sign => {
                scale.assign(source.abs().sum_along(axis) / self.width);
                pack(source.ge(0));
                source.ge(0).select(scale, -scale)
            }
            Format::Int2 => {
                let total = source.abs().sum_along(axis).eval();
                let is_large = || source.abs().gt(total / self.width);
                let count = is_large().sum_along(axis).eval();
                let of_large = (is_large() * source.abs()).sum_along(axis).eval();
                let [small, large] = [scale, self.scales[1]];
                small.assign((total - of_large) / (self.width as f64 - count).maximum(1));
                large.assign(of_large / count.maximum(1));
                pack(is_large() * 2 + source.ge(0));
                is_large().select(large, small) * source.ge(0).select(1, -1)
            }
            format => {
                let largest = source.abs().max_along(axis);
                scale.assign((largest / format.largest_code()).maximum(f32::MIN_POSITIVE));
                let steps =
                    if format == Format::Fp8 { source / scale } else { (source / scale).round() };
                if format.is_packed() {
                    pack(steps.clone() + format.largest_code());
                    return steps * scale;
                }
                self.codes.assign(steps);
                self.values()
            }
        }
    }

    /// The factor goes to the scales, where it costs nothing for each element.
    pub(crate) fn values_times(&self, factor: Option<f64>) -> Expr {
        let scale =
            |index: usize| factor.iter().fold(self.scales[index].into(), |x: Expr, &y| x * y);
        if !self.format.is_packed() {
            return self.codes * scale(0);
        }
        let fields = self.codes.unpack(self.format.bits(), self.width, DType::U8);
        match self.format {
            Format::Sign => fields.select(scale(0), -scale(0)),
            Format::Int2 => {
                fields.lt(2).select((fields * 2 - 1) * scale(0), (fields * 2 - 5) * scale(1))
            }
            format => (fields - format.largest_code()) * scale(0),
        }
    }
}
