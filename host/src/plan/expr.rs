//! Elementwise expressions.

use std::hash::{Hash, Hasher};

use super::view::{broadcasts_to, shape_from};
use super::{Binary, Shape, Unary, View};
use crate::Result;
use crate::error::require;

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Load(View),
    /// One of the host's own, which is part of the plan.
    Constant(f64),
    /// One of the hook's, by its position among the arguments' numbers.
    Number(usize),
    /// In a matmul's epilogue, the product.
    Product,
    Unary(Unary),
    Binary(Binary),
    Select,
}

impl Hash for Term {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Self::Load(view) => view.hash(state),
            Self::Constant(value) => value.to_bits().hash(state),
            Self::Number(position) => position.hash(state),
            Self::Unary(op) => op.hash(state),
            Self::Binary(op) => op.hash(state),
            Self::Product | Self::Select => {}
        }
    }
}

/// Well-formed postfix terms, in which every view has the expression's shape.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Expr {
    pub shape: Shape,
    pub terms: Vec<Term>,
}

impl From<View> for Expr {
    fn from(view: View) -> Self {
        Self { shape: view.shape(), terms: vec![Term::Load(view)] }
    }
}

impl Expr {
    pub fn constant(value: f64, shape: Shape) -> Self {
        Self { shape, terms: vec![Term::Constant(value)] }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.terms
            .iter()
            .filter_map(|term| if let Term::Load(view) = term { Some(view) } else { None })
    }

    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.terms
            .iter_mut()
            .filter_map(|term| if let Term::Load(view) = term { Some(view) } else { None })
    }

    pub fn broadcast(mut self, shape: &[usize]) -> Result<Self> {
        if self.shape[..] != *shape {
            let fits = broadcasts_to(&self.shape, shape);
            require!(fits, "the shape {:?} doesn't broadcast to {shape:?}", self.shape);
            for view in self.views_mut() {
                *view = view.broadcast(shape)?;
            }
            self.shape = shape_from(shape);
        }
        Ok(self)
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self) {
        if let [.., rows, columns] = &mut self.shape[..] {
            std::mem::swap(rows, columns);
        }
        self.views_mut().for_each(View::transpose);
    }

    pub fn unary(mut self, op: Unary) -> Self {
        self.terms.push(Term::Unary(op));
        self
    }

    /// The argument must have this expression's shape.
    pub fn binary(mut self, op: Binary, argument: Self) -> Self {
        self.terms.extend(argument.terms);
        self.terms.push(Term::Binary(op));
        self
    }

    /// The arguments must have this expression's shape.
    pub fn select(mut self, yes: Self, no: Self) -> Self {
        self.terms.extend(yes.terms.into_iter().chain(no.terms).chain([Term::Select]));
        self
    }
}
