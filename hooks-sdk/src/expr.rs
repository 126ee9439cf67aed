use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use crate::host::{ops, types::Term};
use crate::{DType, Tensor};

const TENSOR: u32 = 0;
const CONSTANT: u32 = 1;
const NEGATE: u32 = 16;
const ADD: u32 = 32;
const LESS: u32 = 38;
const LESS_OR_EQUAL: u32 = 39;
const SELECT: u32 = 48;
const SUM: u32 = 64;
const MATMUL: u32 = 80;
const HADAMARD: u32 = 96;
const SEARCH: u32 = 112;

/// What to multiply so many `terms` by, so that their sum is finite whenever they are. It is a power
/// of two, and so changes no rounding. For a norm, give it the root of their number.
pub fn sum_scale(terms: usize) -> f64 {
    1.0 / (terms as u64).next_power_of_two() as f64
}

/// A formula over tensors and numbers, which broadcast as in NumPy.
///
/// Nothing is computed until it is assigned, and it reads its tensors at that point. Its
/// elementwise parts then run in one pass, inside any matrix product or reduction that they
/// feed. Arithmetic is f32, or f64 where an i32 or i64 tensor takes part.
#[derive(Clone, Debug)]
#[must_use = "an expression does nothing until it is assigned"]
pub struct Expr(pub(crate) Vec<Term>);

impl Expr {
    /// Computes it into new f32 scratch memory.
    pub fn eval(self) -> Tensor {
        Tensor(ops::evaluate(&self.0))
    }

    /// Computes it into new scratch memory. Casts to integers truncate and saturate.
    pub fn cast(self, dtype: DType) -> Tensor {
        let result = Tensor::zeros(dtype, &self.shape());
        result.assign(self);
        result
    }

    /// The shape of its result. Arguments that don't fit are reported when it is assigned.
    pub fn shape(&self) -> Vec<usize> {
        let mut stack: Vec<Vec<usize>> = Vec::new();
        for &Term { op, operand } in &self.0 {
            let mut pop = || stack.pop().unwrap_or_default();
            let shape = match op {
                ..ADD => match op {
                    TENSOR => Tensor(operand).shape(),
                    CONSTANT => Vec::new(),
                    _ => pop(),
                },
                ADD..SELECT => broadcast(pop(), pop()),
                SELECT..SUM => broadcast(broadcast(pop(), pop()), pop()),
                SUM..MATMUL => reduced(pop(), operand),
                MATMUL..HADAMARD => product(pop(), pop()),
                HADAMARD..SEARCH => pop(),
                SEARCH.. => (pop(), pop()).1,
            };
            stack.push(shape);
        }
        stack.pop().unwrap_or_default()
    }

    fn leaf(op: u32, operand: u64) -> Self {
        Self(Vec::with_capacity(8)).apply(op, operand)
    }

    fn apply(mut self, op: u32, operand: u64) -> Self {
        self.0.push(Term { op, operand });
        self
    }

    fn then(mut self, argument: impl Into<Expr>) -> Self {
        self.0.extend(argument.into().0);
        self
    }
}

fn broadcast(a: Vec<usize>, b: Vec<usize>) -> Vec<usize> {
    let (mut longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let pairs = longer.iter_mut().rev().zip(shorter.into_iter().rev());
    pairs.filter(|(size, _)| **size == 1).for_each(|(size, other)| *size = other);
    longer
}

fn reduced(mut shape: Vec<usize>, operand: u64) -> Vec<usize> {
    match operand.checked_sub(1).and_then(|axis| shape.get_mut(axis as usize)) {
        Some(size) => *size = 1,
        None => shape.clear(),
    }
    shape
}

fn product(mut right: Vec<usize>, mut left: Vec<usize>) -> Vec<usize> {
    // The inner axes are summed away, and the others broadcast.
    if let ([.., inner], [.., rows, _]) = (&mut left[..], &mut right[..]) {
        (*inner, *rows) = (1, 1);
    }
    broadcast(left, right)
}

impl From<Tensor> for Expr {
    fn from(tensor: Tensor) -> Self {
        Self::leaf(TENSOR, tensor.0)
    }
}

macro_rules! constants {
    ($($type:ty),*) => {$(
        impl From<$type> for Expr {
            fn from(number: $type) -> Self {
                Self::leaf(CONSTANT, (number as f64).to_bits())
            }
        }
    )*};
}

constants!(f64, f32, i32, usize);

/// Gives `Tensor` and `Expr` the same methods.
macro_rules! methods {
    ($(
        $(#[$doc:meta])* fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) => $body:expr;
    )*) => {
        impl Expr {$(
            $(#[$doc])*
            pub fn $name(self $(, $argument: $type)*) -> Expr {
                let $this = self;
                $body
            }
        )*}

        impl Tensor {$(
            $(#[$doc])*
            pub fn $name(self $(, $argument: $type)*) -> Expr {
                Expr::from(self).$name($($argument),*)
            }
        )*}
    };
}

methods! {
    /// The magnitude.
    fn abs(x) => x.apply(17, 0);
    /// -1, 0 or 1.
    fn sign(x) => x.apply(18, 0);
    /// The square root.
    fn sqrt(x) => x.apply(19, 0);
    /// The nearest whole number, with ties to even.
    fn round(x) => x.apply(20, 0);
    /// The largest whole number that is not above it.
    fn floor(x) => x.apply(21, 0);
    /// 0 for infinity and NaN, else 1.
    fn is_finite(x) => x.apply(22, 0);
    /// The logarithm to base 2. It is exact for a power of two.
    fn log2(x) => x.apply(23, 0);
    /// 2 to this power. It is exact for a whole number.
    fn exp2(x) => x.apply(24, 0);

    /// The smaller of each pair, or NaN if either is.
    fn minimum(x, other: impl Into<Expr>) => x.then(other).apply(36, 0);
    /// The larger of each pair, or NaN if either is.
    fn maximum(x, other: impl Into<Expr>) => x.then(other).apply(37, 0);
    /// The nearest value from `low` to `high`.
    fn clamp(x, low: impl Into<Expr>, high: impl Into<Expr>) => x.maximum(low).minimum(high);

    /// 1 where it is less than `other`, else 0.
    fn lt(x, other: impl Into<Expr>) => x.then(other).apply(LESS, 0);
    /// 1 where it is at most `other`, else 0.
    fn le(x, other: impl Into<Expr>) => x.then(other).apply(LESS_OR_EQUAL, 0);
    /// 1 where it is greater than `other`, else 0.
    fn gt(x, other: impl Into<Expr>) => other.into().lt(x);
    /// 1 where it is at least `other`, else 0.
    fn ge(x, other: impl Into<Expr>) => other.into().le(x);
    /// 1 where it equals `other`, else 0.
    fn eq(x, other: impl Into<Expr>) => x.then(other).apply(40, 0);
    /// 1 where it differs from `other`, else 0.
    fn ne(x, other: impl Into<Expr>) => x.then(other).apply(41, 0);
    /// `yes` where it is non-zero, else `no`.
    fn select(x, yes: impl Into<Expr>, no: impl Into<Expr>) => x.then(yes).then(no).apply(SELECT, 0);

    /// The sum of all elements, as a scalar.
    fn sum(x) => x.apply(SUM, 0);
    /// The smallest element, as a scalar.
    fn min(x) => x.apply(65, 0);
    /// The largest element, as a scalar.
    fn max(x) => x.apply(66, 0);
    /// The Euclidean norm, as a scalar. It overflows only if the result does.
    fn norm(x) => x.apply(67, 0);
    /// Sums along `axis`, which stays with size 1.
    fn sum_along(x, axis: usize) => x.apply(SUM, axis as u64 + 1);
    /// The smallest along `axis`, which stays with size 1.
    fn min_along(x, axis: usize) => x.apply(65, axis as u64 + 1);
    /// The largest along `axis`, which stays with size 1.
    fn max_along(x, axis: usize) => x.apply(66, axis as u64 + 1);
    /// Euclidean norms along `axis`, which stays with size 1.
    fn norm_along(x, axis: usize) => x.apply(67, axis as u64 + 1);

    /// The matrix product over the last two axes, batched over the others, summed in f32.
    /// `c.assign(alpha * a.matmul(b) + beta * c)` is one pass.
    fn matmul(x, other: impl Into<Expr>) => x.then(other).apply(MATMUL, 0);
    /// The Walsh-Hadamard transform of each row, whose length is a power of two up to 4,096. It keeps
    /// a row's norm, and is its own inverse. With [signs](Tensor::fill_signs), it rotates at random.
    fn hadamard(x) => x.apply(HADAMARD, 0);

    /// How many of `boundaries`, a sorted vector of 1 to 256, are below each element. NaN stays NaN.
    fn bucketize(x, boundaries: impl Into<Expr>) => x.then(boundaries).apply(SEARCH, 0);
    /// For each element, the entry at that position of `table`, a vector of 1 to 256. Positions
    /// truncate and saturate, and NaN stays NaN.
    fn look_up(x, table: impl Into<Expr>) => x.then(table).apply(113, 0);
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $assign_trait:ident $assign_method:ident $op:literal),*) => {$(
        impl<T: Into<Expr>> $trait<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.then(other).apply($op, 0)
            }
        }

        impl<T: Into<Expr>> $trait<T> for Tensor {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                Expr::from(self).$method(other)
            }
        }

        impl $trait<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).$method(other)
            }
        }

        impl $trait<Tensor> for f64 {
            type Output = Expr;

            fn $method(self, other: Tensor) -> Expr {
                Expr::from(self).$method(other)
            }
        }

        impl<T: Into<Expr>> $assign_trait<T> for Tensor {
            fn $assign_method(&mut self, other: T) {
                self.assign((*self).$method(other));
            }
        }
    )*};
}

arithmetic!(
    Add add AddAssign add_assign 32,
    Sub sub SubAssign sub_assign 33,
    Mul mul MulAssign mul_assign 34,
    Div div DivAssign div_assign 35
);

impl Neg for Expr {
    type Output = Expr;

    fn neg(self) -> Expr {
        self.apply(NEGATE, 0)
    }
}

impl Neg for Tensor {
    type Output = Expr;

    fn neg(self) -> Expr {
        -Expr::from(self)
    }
}
