//! Formulas as trees, which the recorder gets in postfix order and the reference walks.

use super::Tensor;
use crate::plan::{Binary, Formula, Reduction, TableUse, Token, Unary};

pub const REDUCTIONS: [Reduction; 4] =
    [Reduction::Sum, Reduction::Min, Reduction::Max, Reduction::Norm];

#[derive(Clone, Debug)]
pub enum Tree {
    Load(Tensor),
    /// Any token but a tensor, with its arguments.
    Apply(Token, Vec<Tree>),
}

pub fn of(tensor: &Tensor) -> Tree {
    Tree::Load(tensor.clone())
}

impl From<&Tensor> for Tree {
    fn from(tensor: &Tensor) -> Self {
        of(tensor)
    }
}

impl From<f64> for Tree {
    fn from(value: f64) -> Self {
        Self::Apply(Token::Constant(value), Vec::new())
    }
}

impl Tree {
    pub fn unary(self, op: Unary) -> Self {
        Self::Apply(Token::Unary(op), vec![self])
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn binary(self, op: Binary, other: impl Into<Self>) -> Self {
        Self::Apply(Token::Binary(op), vec![self, other.into()])
    }

    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::Apply(Token::Select, vec![self, yes.into(), no.into()])
    }

    pub fn reduce(self, reduction: Reduction, axis: Option<usize>) -> Self {
        Self::Apply(Token::Reduce(reduction, axis), vec![self])
    }

    pub fn matmul(self, other: impl Into<Self>) -> Self {
        Self::Apply(Token::Matmul, vec![self, other.into()])
    }

    pub fn hadamard(self) -> Self {
        Self::Apply(Token::Hadamard, vec![self])
    }

    pub fn table(self, usage: TableUse, table: impl Into<Self>) -> Self {
        Self::Apply(Token::Table(usage), vec![self, table.into()])
    }

    pub fn formula(&self) -> Formula {
        match self {
            Self::Load(tensor) => vec![Token::Tensor(tensor.view.clone())],
            Self::Apply(token, arguments) => {
                arguments.iter().flat_map(Self::formula).chain([token.clone()]).collect()
            }
        }
    }

    /// Whether an i32 or i64 tensor takes part in its outermost elementwise arithmetic.
    pub(super) fn is_wide(&self) -> bool {
        match self {
            Self::Load(tensor) => tensor.dtype.is_index(),
            Self::Apply(
                Token::Reduce(..) | Token::Matmul | Token::Hadamard | Token::Table(_),
                _,
            ) => false,
            Self::Apply(_, arguments) => arguments.iter().any(Self::is_wide),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Tree>> std::ops::$trait<T> for Tree {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide);
