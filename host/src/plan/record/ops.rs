//! Checks the shapes and dtypes of ops that are not formulas.

use half::{bf16, f16};

use super::{Formula, Recorder};
use crate::dtype::Fp8;
use crate::error::require;
use crate::limits::Limit;
use crate::plan::{Distribution, Op, View};
use crate::{DType, Error, Result, random};

impl Recorder {
    pub fn orthonormalize(&mut self, target: View, epsilon: f64) -> Result<()> {
        let shape = target.shape();
        require!(
            matches!(shape[..], [.., rows, columns] if columns <= rows),
            "it needs matrices with no more columns than rows, and got the shape {shape:?}"
        );
        let dtype = self.buffers.dtype(&target);
        require!(dtype.is_float(), "it needs f32, f16 or bf16, and got {dtype}");
        require!(epsilon >= 0.0, "epsilon must not be negative, and is {epsilon}");
        let epsilon = self.number(epsilon);
        self.push(Op::Orthonormalize { target, epsilon })
    }

    pub fn random(&mut self, target: View, distribution: Distribution, stream: u64) -> Result<()> {
        let distribution = match distribution {
            // A value just below `high` may round up to it.
            Distribution::Uniform { low, high } if low < high => {
                let below = float_below(self.buffers.dtype(&target), high);
                let largest = low + (high - low) * f64::from(random::unit(u64::MAX));
                let high = if largest > below { below } else { high };
                Distribution::Uniform { low: low.min(high), high }
            }
            other => other,
        };
        let dtype = self.buffers.dtype(&target);
        let (law, parameters) = distribution.split();
        require!(!law.fuses() || dtype == DType::F32, "dither and signs must be f32, not {dtype}");
        self.arguments.random_streams.push(stream);
        let stream = self.arguments.random_streams.len() - 1;
        let parameters = parameters.map(|parameter| self.number(parameter));
        self.push(Op::Random { target, law, parameters, stream })
    }

    pub fn compact(
        &mut self,
        indices: View,
        count: View,
        source: Formula,
        threshold: Formula,
    ) -> Result<()> {
        let source = self.elementwise(source)?;
        let (length, _) = row_lengths(&source.shape, &indices.shape())?;
        let (_, counts) = row_lengths(&source.shape, &count.shape())?;
        require!(
            counts == 1,
            "the count's last axis must be 1, and its shape is {:?}",
            count.shape()
        );
        self.check_indexes(&indices, length)?;
        self.check_indexes(&count, length)?;
        let threshold = self.elementwise(threshold)?.broadcast(&count.shape())?;
        self.push(Op::Compact { indices, count, source, threshold })
    }

    pub fn top_k(&mut self, values: View, indices: View, source: Formula) -> Result<()> {
        let source = self.elementwise(source)?;
        same_shape(&values, &indices)?;
        let (length, k) = row_lengths(&source.shape, &indices.shape())?;
        require!(k <= length, "it can't take {k} elements from rows of {length}");
        self.check_indexes(&indices, length)?;
        self.push(Op::TopK { values, indices, source })
    }

    pub fn gather(&mut self, target: View, source: View, indices: View) -> Result<()> {
        same_shape(&target, &indices)?;
        row_lengths(&source.shape(), &indices.shape())?;
        self.check_indexes(&indices, 0)?;
        self.push(Op::Gather { target, source, indices })
    }

    pub fn scatter(
        &mut self,
        target: View,
        indices: View,
        values: Formula,
        add: bool,
    ) -> Result<()> {
        row_lengths(&target.shape(), &indices.shape())?;
        self.check_indexes(&indices, 0)?;
        let values = self.elementwise(values)?.broadcast(&indices.shape())?;
        require!(target.len() > 0 || indices.len() == 0, "it can't scatter into an empty tensor");
        if !(add && self.buffers.dtype(&target).size() < size_of::<f32>()) {
            return self.push(Op::Scatter { target, indices, values, add });
        }
        // Sums must not round or saturate after each term.
        let sums = self.scratch(DType::F32, &target.shape())?;
        if target.span().start < self.buffers[target.buffer].defined {
            self.push(Op::copy(sums.clone(), target.clone()))?;
        }
        self.push(Op::Scatter { target: sums.clone(), indices, values, add })?;
        self.push(Op::copy(target, sums))
    }

    pub fn pack(&mut self, target: View, source: Formula, bits: u32) -> Result<()> {
        let source = self.elementwise(source)?;
        self.check_packed(&target, &source.shape, bits)?;
        self.push(Op::Pack { target, source, bits })
    }

    pub fn unpack(&mut self, target: View, source: View, bits: u32) -> Result<()> {
        self.check_packed(&source, &target.shape(), bits)?;
        self.push(Op::Unpack { target, source, bits })
    }

    pub fn upload(&mut self, target: View, values: Vec<f64>) -> Result<()> {
        let count = values.len();
        require!(count == target.len(), "{count} values don't fill the shape {:?}", target.shape());
        self.meter.charge(Limit::TensorBytes, size_of_val(&values[..]) as f64)?;
        let first = self.arguments.numbers.len();
        self.arguments.numbers.extend(values);
        self.push(Op::Upload { target, values: first..first + count })
    }

    /// Makes a view ready to be read back once the ops so far have run.
    pub fn prepare_read(&mut self, source: &View) -> Result<()> {
        self.meter.charge(Limit::Ops, 1.0)?;
        self.meter.charge(Limit::ReadBytes, size_of::<f64>() as f64 * source.len() as f64)?;
        if source.len() > 0 {
            self.define(source.buffer, source.span().end);
        }
        Ok(())
    }

    fn check_indexes(&self, indices: &View, length: usize) -> Result<()> {
        let dtype = self.buffers.dtype(indices);
        require!(dtype.is_index(), "indices and counts must be i32 or i64, not {dtype}");
        require!(
            dtype == DType::I64 || i32::try_from(length).is_ok(),
            "rows of {length} need i64 indices"
        );
        Ok(())
    }

    fn check_packed(&self, packed: &View, fields: &[usize], bits: u32) -> Result<()> {
        require!((1..=16).contains(&bits), "fields have 1 to 16 bits, not {bits}");
        let dtype = self.buffers.dtype(packed);
        require!(dtype == DType::U8, "packed bits must be u8, not {dtype}");
        let (count, bytes) = row_lengths(fields, &packed.shape())?;
        let needed = (count * bits as usize).div_ceil(8);
        require!(
            bytes == needed,
            "rows of {count} {bits}-bit fields take {needed} bytes, not {bytes}"
        );
        Ok(())
    }
}

/// The largest value of a float dtype that is below `bound`. Integers truncate, and need none.
fn float_below(dtype: DType, bound: f64) -> f64 {
    let previous = |bits: u16| match bits {
        0 => 0x8001,
        0x8000.. => bits + 1,
        _ => bits - 1,
    };
    let (single, half, brain) = (bound as f32, f16::from_f64(bound), bf16::from_f64(bound));
    let [nearest, next]: [f64; 2] = match dtype {
        DType::F32 => [single.into(), single.next_down().into()],
        DType::F16 => [half.into(), f16::from_bits(previous(half.to_bits())).into()],
        DType::BF16 => [brain.into(), bf16::from_bits(previous(brain.to_bits())).into()],
        DType::F8E4M3 => return fp8_below::<3>(bound),
        DType::F8E5M2 => return fp8_below::<2>(bound),
        _ => return bound,
    };
    if nearest < bound { nearest } else { next }
}

fn fp8_below<const MANTISSA: u32>(bound: f64) -> f64 {
    let all = (0..=u8::MAX).map(|code| f64::from(Fp8::<MANTISSA>(code).to_f32()));
    all.filter(|&value| value < bound).reduce(f64::max).unwrap_or(bound)
}

/// The last axes of two shapes that must agree on all the others.
fn row_lengths(a: &[usize], b: &[usize]) -> Result<(usize, usize)> {
    match (a.split_last(), b.split_last()) {
        (Some((&a, rows_a)), Some((&b, rows_b))) if rows_a == rows_b => Ok((a, b)),
        _ => Err(Error::Hook(format!(
            "the shapes {a:?} and {b:?} must have a last axis, and differ only in it"
        ))),
    }
}

fn same_shape(values: &View, indices: &View) -> Result<()> {
    let (values, indices) = (values.shape(), indices.shape());
    require!(
        values == indices,
        "the values have the shape {values:?}, and the indices {indices:?}"
    );
    Ok(())
}
