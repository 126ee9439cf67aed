//! The ways to send gradients, from the mildest to the harshest, and what each costs.

use gradhook_sdk::{Format, Optimizer};

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Exact,
    Bf16,
    Rounded(Format),
    /// A matrix's two factors have this many times fewer elements than it has, in 4 bits each.
    LowRank(usize),
}

pub struct Rung {
    pub name: &'static str,
    pub method: Method,
    /// On the link, for each element of a matrix, with scales.
    pub bits: f64,
    /// The collectives that a step waits for, one after another.
    pub exchanges: f64,
    /// The arithmetic's time, in copies of the gradient.
    pub copies: f64,
    pub steps: StepFactors,
}

/// How many times as many steps as with the exact mean it takes to reach a loss: under SGD, Adam
/// and Muon.
#[derive(Clone, Copy)]
pub struct StepFactors([f64; 3]);

impl StepFactors {
    /// An unknown optimizer is taken for Adam, which is the commonest and loses the most.
    pub fn under(self, optimizer: Option<Optimizer>) -> f64 {
        match optimizer {
            Some(Optimizer::Sgd) => self.0[0],
            Some(Optimizer::Muon) => self.0[2],
            _ => self.0[1],
        }
    }
}

const fn rung(name: &'static str, method: Method, costs: [f64; 3], steps: [f64; 3]) -> Rung {
    let [bits, exchanges, copies] = costs;
    Rung { name, method, bits, exchanges, copies, steps: StepFactors(steps) }
}

/// A step factor counts 5% more steps for 1% more loss. The method is in docs/hooks.md.
#[rustfmt::skip]
pub const LADDER: [Rung; 9] = [
    //                                                  bits, exchanges, copies   SGD   Adam  Muon
    rung("exact",       Method::Exact,                 [f64::INFINITY, 1.0, 0.6], [1.00, 1.00, 1.00]),
    rung("bf16",        Method::Bf16,                  [16.0,          1.0, 1.3], [1.00, 1.00, 1.00]),
    rung("int8",        Method::Rounded(Format::Int8), [8.25,          3.0, 4.5], [1.00, 1.00, 1.01]),
    rung("int4",        Method::Rounded(Format::Int4), [4.25,          3.0, 4.5], [1.00, 1.01, 1.09]),
    rung("low-rank-3",  Method::LowRank(3),            [1.5,           5.0, 30.], [1.02, 1.12, 1.12]),
    rung("low-rank-6",  Method::LowRank(6),            [0.75,          5.0, 22.], [1.03, 1.22, 1.25]),
    rung("low-rank-12", Method::LowRank(12),           [0.36,          5.0, 16.], [1.05, 1.60, 1.60]),
    rung("low-rank-24", Method::LowRank(24),           [0.18,          5.0, 12.], [1.10, 2.40, 2.40]),
    rung("low-rank-48", Method::LowRank(48),           [0.09,          5.0, 10.], [1.20, 4.00, 4.00]),
];

/// For short rounds of local steps in 4 bits, which hide the link altogether.
pub const LOCAL_STEPS: StepFactors = StepFactors([1.3, 1.8, 1.2]);

pub fn is_low_rank(rung: usize) -> bool {
    matches!(LADDER[rung].method, Method::LowRank(_))
}
