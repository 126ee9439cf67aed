//! What the PowerSGD hooks share (Vogels, Karimireddy and Jaggi, NeurIPS 2019). It is no hook.

mod quantized;
mod rate;

use gradhook_sdk::*;

pub use quantized::{average_rounded, claim_factors};
pub use rate::CompressionRate;

/// One step of power iteration from `q`, which it updates. Returns P Qᵀ, a low-rank approximation
/// of the mean of `matrix` over ranks.
pub fn approximate(matrix: Tensor, q: Tensor, epsilon: f64) -> Expr {
    // Only P's directions count, and its plain sum over ranks could overflow.
    let scale = sum_scale(world_size());
    let p = (project(matrix, q, epsilon) * scale).eval();
    p.all_reduce();
    q.assign_mean(project(matrix.t(), p, epsilon * scale));
    p.matmul(q.t())
}

/// Half a step: makes one factor orthonormal, and returns this rank's term of the other.
pub fn project(matrix: Tensor, factor: Tensor, epsilon: f64) -> Expr {
    factor.orthonormalize(epsilon);
    matrix.matmul(factor)
}

/// Claims the slot `q`, which starts as normal numbers that are alike on all ranks. Without a warm
/// start they are drawn again in each step.
pub fn claim_q(owner: Scope, shape: &[usize], key: Key, warm_start: bool) -> Tensor {
    let q = owner.shared("q", DType::F32, shape);
    if q.is_new || !warm_start {
        q.tensor.fill_normal(key);
    }
    q.tensor
}
