//! What the hook interface says, as plain f64 loops in program order.
//!
//! Rounding an f64 sum, product, quotient or root of f32 values gives the f32 result, so
//! elementwise arithmetic is modelled exactly.

use half::{bf16, f16};

use super::tensor::{broadcast_axes, walk};
use super::{Tensor, Tree};
use crate::DType;
use crate::plan::{Binary, Reduction, TableUse, Token, Unary};

/// The value that `dtype` stores.
pub fn narrow(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F32 => (value as f32).into(),
        DType::F16 => f16::from_f32(value as f32).into(),
        DType::BF16 => bf16::from_f32(value as f32).into(),
        DType::I32 => (value as i32).into(),
        DType::I64 => value as i64 as f64,
        DType::I8 => (value as i8).into(),
        DType::U8 => (value as u8).into(),
        DType::F8E4M3 => to_fp8((value as f32).into(), 3, -6, 448.0),
        DType::F8E5M2 => to_fp8((value as f32).into(), 2, -14, 57344.0),
    }
}

fn to_fp8(value: f64, mantissa: i32, lowest_exponent: i32, largest: f64) -> f64 {
    let exponent = (lowest_exponent..16).rfind(|&power| value.abs() >= 2f64.powi(power));
    let gap = 2f64.powi(exponent.unwrap_or(lowest_exponent) - mantissa);
    let nearest = ((value / gap).round_ties_even() * gap).clamp(-largest, largest);
    if value.is_finite() { nearest } else { f64::NAN }
}

pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn broadcast(self, shape: &[usize]) -> Vec<f64> {
        if self.shape == shape {
            return self.values;
        }
        walk(&broadcast_axes(&self.shape, shape)).into_iter().map(|at| self.values[at]).collect()
    }

    fn rounded(mut self) -> Self {
        self.values.iter_mut().for_each(|value| *value = narrow(DType::F32, *value));
        self
    }
}

#[derive(Clone)]
pub struct Store {
    /// Without the loss scale.
    pub values: Vec<f64>,
    pub scale: f64,
}

/// One rank's tensors. An input and its output are separate stores.
#[derive(Clone, Default)]
pub struct Reference(pub Vec<Store>);

impl Reference {
    pub fn load(&self, source: &Tensor) -> Vec<f64> {
        source.offsets.iter().map(|&offset| self.0[source.store].values[offset]).collect()
    }

    pub fn store(&mut self, target: &Tensor, values: &[f64]) {
        assert_eq!(values.len(), target.len());
        let Store { values: stored, scale } = &mut self.0[target.store];
        for (&offset, value) in target.offsets.iter().zip(values) {
            stored[offset] = narrow(target.dtype, value * *scale) / *scale;
        }
    }

    /// The values on their way to a tensor of `dtype`.
    pub fn evaluate(&self, tree: &Tree, dtype: DType) -> Array {
        match tree {
            &Tree::Apply(Token::Reduce(reduction, axis), ref source) => {
                reduce(self.evaluate(&source[0], DType::F32), reduction, axis)
            }
            _ => self.elementwise(tree, tree.is_wide() || dtype.is_index()),
        }
    }

    fn elementwise(&self, tree: &Tree, is_wide: bool) -> Array {
        let (token, arguments) = match tree {
            Tree::Load(source) => {
                return Array { shape: source.shape.clone(), values: self.load(source) };
            }
            Tree::Apply(Token::Reduce(..), _) => return self.evaluate(tree, DType::F32).rounded(),
            Tree::Apply(Token::Matmul, factors) => {
                let [a, b] = [0, 1].map(|at| self.evaluate(&factors[at], DType::F32).rounded());
                return matmul(a, b).rounded();
            }
            Tree::Apply(Token::Hadamard, source) => {
                return hadamard(self.evaluate(&source[0], DType::F32).rounded());
            }
            &Tree::Apply(Token::Table(usage), ref arguments) => {
                let [mut x, table] =
                    [0, 1].map(|at| self.evaluate(&arguments[at], DType::F32).rounded());
                let numbers = x.values.iter_mut().filter(|x| !x.is_nan());
                numbers.for_each(|x| *x = consult(usage, &table.values, *x));
                return x;
            }
            Tree::Apply(token, arguments) => (token, arguments),
        };
        let arrays: Vec<_> = arguments.iter().map(|tree| self.elementwise(tree, is_wide)).collect();
        let shape = arrays.iter().fold(Vec::new(), |shape, array| common(&shape, &array.shape));
        let x: Vec<_> = arrays.into_iter().map(|array| array.broadcast(&shape)).collect();
        let value = |at: usize| match *token {
            Token::Constant(value) => value,
            Token::Unary(op) => unary(op, x[0][at]),
            Token::Binary(op) => binary(op, x[0][at], x[1][at]),
            _ => x[if x[0][at] != 0.0 { 1 } else { 2 }][at],
        };
        let array = Array { values: (0..shape.iter().product()).map(value).collect(), shape };
        if is_wide { array } else { array.rounded() }
    }
}

fn common(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back| shape.len().checked_sub(back).map_or(1, |at| shape[at]);
    let sizes = (1..=a.len().max(b.len())).rev().map(|back| (size(a, back), size(b, back)));
    sizes.map(|(a, b)| if a == 1 { b } else { a }).collect()
}

fn unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Sqrt => x.sqrt(),
        Unary::Round => x.round_ties_even(),
        Unary::Floor => x.floor(),
        Unary::IsFinite => x.is_finite().into(),
        Unary::Log2 => x.log2(),
        Unary::Exp2 => x.exp2(),
    }
}

fn binary(op: Binary, x: f64, y: f64) -> f64 {
    match op {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Min | Binary::Max if x.is_nan() || y.is_nan() => f64::NAN,
        Binary::Min if x < y => x,
        Binary::Max if x > y => x,
        Binary::Min | Binary::Max => y,
        Binary::Less => (x < y).into(),
        Binary::LessOrEqual => (x <= y).into(),
        Binary::Equal => (x == y).into(),
        Binary::NotEqual => (x != y).into(),
    }
}

pub fn fold(reduction: Reduction, terms: impl Iterator<Item = f64>) -> f64 {
    match reduction {
        Reduction::Sum => terms.fold(0.0, |sum, x| sum + x),
        Reduction::Norm => terms.fold(0.0, |sum, x| sum + x * x).sqrt(),
        Reduction::Min => terms.reduce(|a, b| binary(Binary::Min, a, b)).unwrap(),
        Reduction::Max => terms.reduce(|a, b| binary(Binary::Max, a, b)).unwrap(),
    }
}

fn reduce(Array { mut shape, values }: Array, reduction: Reduction, axis: Option<usize>) -> Array {
    let Some(axis) = axis else {
        return Array { shape: Vec::new(), values: vec![fold(reduction, values.into_iter())] };
    };
    let length = std::mem::replace(&mut shape[axis], 1);
    let inner: usize = shape[axis + 1..].iter().product();
    let result = |at: usize| {
        let first = at / inner * length * inner + at % inner;
        fold(reduction, (0..length).map(|index| values[first + index * inner]))
    };
    Array { values: (0..shape.iter().product()).map(result).collect(), shape }
}

fn matmul(a: Array, b: Array) -> Array {
    let (batch_a, &[n, k]) = a.shape.split_last_chunk().unwrap();
    let (batch_b, &[_, m]) = b.shape.split_last_chunk().unwrap();
    let batch = common(batch_a, batch_b);
    let batched = |rows, columns| [&batch[..], &[rows, columns]].concat();
    let (a, b, shape) = (a.broadcast(&batched(n, k)), b.broadcast(&batched(k, m)), batched(n, m));
    let mut values = vec![0.0; shape.iter().product()];
    for row in 0..batch.iter().product::<usize>() * n {
        for depth in 0..k {
            let (factor, terms) = (a[row * k + depth], &b[(row / n * k + depth) * m..][..m]);
            values[row * m..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
    }
    Array { shape, values }
}

fn hadamard(Array { shape, mut values }: Array) -> Array {
    let length = shape[shape.len() - 1];
    let factor = narrow(DType::F32, (1.0 / length as f64).sqrt());
    values.iter_mut().for_each(|x| *x = narrow(DType::F32, *x * factor));
    values.chunks_mut(length).for_each(by_halves);
    Array { shape, values }
}

/// Sylvester's construction.
fn by_halves(row: &mut [f64]) {
    if row.len() > 1 {
        let (first, second) = row.split_at_mut(row.len() / 2);
        by_halves(first);
        by_halves(second);
        for (x, y) in first.iter_mut().zip(second) {
            (*x, *y) = (narrow(DType::F32, *x + *y), narrow(DType::F32, *x - *y));
        }
    }
}

fn consult(usage: TableUse, table: &[f64], x: f64) -> f64 {
    match usage {
        TableUse::Search => table.iter().filter(|&&entry| entry < x).count() as f64,
        TableUse::LookUp => table[(x as usize).min(table.len() - 1)],
    }
}

/// The indices of the `k` largest magnitudes, in order. NaN is the largest.
pub fn top_k(row: &[f64], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..row.len()).collect();
    let magnitude = |at: usize| if row[at].is_nan() { f64::NAN } else { row[at] }.abs();
    order.sort_by(|&a, &b| magnitude(b).total_cmp(&magnitude(a)));
    order.truncate(k);
    order.sort_unstable();
    order
}

pub fn at_least(row: &[f64], threshold: f64) -> Vec<usize> {
    let is_found = |value: f64| value.is_nan() || (value != 0.0 && value.abs() >= threshold);
    (0..row.len()).filter(|&at| is_found(row[at])).collect()
}

pub fn pack(fields: &[f64], bits: usize) -> Vec<f64> {
    let mut bytes = vec![0u8; (fields.len() * bits).div_ceil(8)];
    for bit in 0..fields.len() * bits {
        let field = (fields[bit / bits] as u32).min((1 << bits) - 1);
        bytes[bit / 8] |= ((field >> (bit % bits) & 1) << (bit % 8)) as u8;
    }
    bytes.into_iter().map(f64::from).collect()
}

pub fn unpack(bytes: &[f64], count: usize, bits: usize) -> Vec<f64> {
    let bit = |at: usize| bytes[at / 8] as u32 >> (at % 8) & 1;
    let field = |index| (0..bits).map(|place| bit(index * bits + place) << place).sum::<u32>();
    (0..count).map(|index| field(index).into()).collect()
}
