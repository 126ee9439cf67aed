//! Expressions over operands.

use super::tensor::Operand;
use crate::backend::cuda::code::Reloc;
use crate::plan::{Binary, Expr, Term, Unary, View};

pub enum Node {
    Load(Operand),
    /// The bits of an f64.
    Number(Reloc),
    /// What the job has computed before, such as a matrix product.
    Given,
    Unary(Unary),
    Binary(Binary),
    Select,
}

/// Nodes in postfix order.
pub struct Formula(pub Vec<Node>);

impl From<Node> for Formula {
    fn from(leaf: Node) -> Self {
        Self(vec![leaf])
    }
}

impl From<Operand> for Formula {
    fn from(operand: Operand) -> Self {
        Node::Load(operand).into()
    }
}

impl Formula {
    pub fn new(expr: &Expr, operand: impl Fn(&View) -> Operand) -> Self {
        let node = |term: &Term| match *term {
            Term::Load(ref view) => Node::Load(operand(view)),
            Term::Constant(value) => Node::Number(Reloc::constant(value)),
            Term::Number(position) => Node::Number(Reloc::number(position)),
            Term::Product => Node::Given,
            Term::Unary(op) => Node::Unary(op),
            Term::Binary(op) => Node::Binary(op),
            Term::Select => Node::Select,
        };
        Self(expr.terms.iter().map(node).collect())
    }

    pub fn as_operand(&self) -> Option<&Operand> {
        if let [Node::Load(operand)] = &self.0[..] { Some(operand) } else { None }
    }

    pub fn is_just_given(&self) -> bool {
        matches!(self.0[..], [Node::Given])
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.0
            .iter()
            .filter_map(|node| if let Node::Load(operand) = node { Some(operand) } else { None })
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.0
            .iter_mut()
            .filter_map(|node| if let Node::Load(operand) = node { Some(operand) } else { None })
    }

    pub fn is_wide(&self) -> bool {
        self.operands().any(|operand| operand.format.is_wide())
    }
}
