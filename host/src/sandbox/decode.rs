//! Checks the integer codes of the hook interface. `hook.wit` lists them.

use super::wit::types::Term;
use crate::error::require;
use crate::plan::{Binary, Distribution, Reduction, Shape, TableUse, Token, Unary, View};
use crate::{DType, Error, Result};

pub fn pick<T: Copy>(all: &[T], code: u32, what: &str) -> Result<T> {
    all.get(code as usize).copied().ok_or_else(|| unknown(code, what))
}

fn unknown(code: u32, what: &str) -> Error {
    Error::Hook(format!(
        "{code} is no {what} that this host knows; the hook may need a newer gradhook"
    ))
}

pub fn dtype(code: u32) -> Result<DType> {
    pick(&DType::ALL, code, "dtype")
}

pub fn size(size: u64) -> usize {
    usize::try_from(size).unwrap_or(usize::MAX)
}

pub fn shape(sizes: &[u64]) -> Shape {
    sizes.iter().copied().map(size).collect()
}

pub fn token(term: &Term, view: impl FnOnce(u64) -> Result<View>) -> Result<Token> {
    const REDUCTIONS: [Reduction; 4] =
        [Reduction::Sum, Reduction::Min, Reduction::Max, Reduction::Norm];
    Ok(match term.op as usize {
        0 => Token::Tensor(view(term.operand)?),
        1 => Token::Constant(f64::from_bits(term.operand)),
        48 => Token::Select,
        op @ 64..=67 => Token::Reduce(REDUCTIONS[op - 64], term.operand.checked_sub(1).map(size)),
        80 => Token::Matmul,
        96 => Token::Hadamard,
        112 => Token::Table(TableUse::Search),
        113 => Token::Table(TableUse::LookUp),
        _ => (Unary::from_code(term.op).map(Token::Unary))
            .or(Binary::from_code(term.op).map(Token::Binary))
            .ok_or_else(|| unknown(term.op, "opcode"))?,
    })
}

pub fn distribution(code: u32, a: f64, b: f64) -> Result<Distribution> {
    require!(
        a.is_finite() && b.is_finite(),
        "a distribution's parameters must be finite, not {a} and {b}"
    );
    let exact = |bound: f64| bound.clamp(-(2f64.powi(53)), 2f64.powi(53)) as i64;
    let all = [
        Distribution::Uniform { low: a, high: b },
        Distribution::Normal { mean: a, deviation: b },
        Distribution::Integers { low: exact(a), count: (exact(b) - exact(a)).max(0) as u64 },
        Distribution::Dither { position: exact(a) as u32 },
        Distribution::Signs { position: exact(a) as u32 },
    ];
    let distribution = pick(&all, code, "distribution")?;
    require!(
        !matches!(distribution, Distribution::Integers { count: 0, .. }),
        "there is no integer from {a} up to {b}"
    );
    Ok(distribution)
}
