//! Passes in words, for a hook's author.

use std::fmt;

use super::fusion::MAX_FUSED_OPS;
use super::{Expr, Op, TableUse, Term};

/// Why a pass's first op did not join an earlier pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unfused {
    /// It moves data in or out of a message, or looks for non-finite values.
    ByHost,
    Unrelated,
    NeverFuses,
    AfterUnfusable,
    AfterCollective,
    /// Another op waits for the earlier pass.
    Awaited,
    Full,
    OtherShape,
    OutOfStep,
}

impl fmt::Display for Unfused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ByHost => "it fills or empties a message, or finds non-finite values",
            Self::Unrelated => "no earlier pass walks its tensors",
            Self::NeverFuses => "this op never fuses",
            Self::AfterUnfusable => "it follows an op that nothing can fuse after",
            Self::AfterCollective => "it waits for a collective",
            Self::Awaited => "another op waits for the earlier pass, or has read its tensor since",
            Self::Full => return write!(f, "the earlier pass is full, with {MAX_FUSED_OPS} ops"),
            Self::OtherShape => "the earlier pass walks another number of elements, or other rows",
            Self::OutOfStep => "it needs an earlier pass whole, or in another order",
        })
    }
}

impl Op {
    /// Its name, and each kind of arithmetic in it: "assign(abs, divide)".
    pub fn summary(&self) -> String {
        let (name, expressions): (String, Vec<&Expr>) = match self {
            Self::Assign { source, .. } => ("assign".into(), vec![source]),
            Self::Reduce { reduction, source, .. } => (lower_case(reduction), vec![source]),
            Self::Matmul(it) => ("matmul".into(), vec![&it.a, &it.b, &it.epilogue]),
            Self::Hadamard { source, .. } => ("hadamard".into(), vec![source]),
            Self::Table { source, usage: TableUse::Search, .. } => {
                ("bucketize".into(), vec![source])
            }
            Self::Table { source, usage: TableUse::LookUp, .. } => ("look_up".into(), vec![source]),
            Self::Orthonormalize { .. } => ("orthonormalize".into(), vec![]),
            Self::Random { law, .. } => (format!("fill_{}", lower_case(law)), vec![]),
            Self::Compact { source, threshold, .. } => {
                ("select_above".into(), vec![source, threshold])
            }
            Self::TopK { source, .. } => ("top_k".into(), vec![source]),
            Self::Gather { .. } => ("gather".into(), vec![]),
            Self::Scatter { values, add: false, .. } => ("scatter".into(), vec![values]),
            Self::Scatter { values, add: true, .. } => ("scatter_add".into(), vec![values]),
            Self::Pack { source, .. } => ("pack".into(), vec![source]),
            Self::Unpack { .. } => ("unpack".into(), vec![]),
            Self::Upload { .. } => ("upload".into(), vec![]),
            Self::Inspect { .. } => ("inspect".into(), vec![]),
            Self::Collective(_) => ("collective".into(), vec![]),
        };
        let mut arithmetic = Vec::new();
        for term in expressions.into_iter().flat_map(|expression| &expression.terms) {
            let word = match term {
                Term::Unary(op) => lower_case(op),
                Term::Binary(op) => lower_case(op),
                Term::Select => "select".into(),
                _ => continue,
            };
            if !arithmetic.contains(&word) {
                arithmetic.push(word);
            }
        }
        if arithmetic.is_empty() { name } else { format!("{name}({})", arithmetic.join(", ")) }
    }
}

fn lower_case(variant: &impl fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}
