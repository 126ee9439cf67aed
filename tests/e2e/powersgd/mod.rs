mod accuracy;
mod adaptive;
mod edge_cases;
mod options;
mod quantized;
mod reference;
mod stacks;
mod traffic;

use crate::support::*;
use reference::{Layer, Matrix};

/// For f32 sums of up to a few thousand terms near 1, carried over several steps.
const TOLERANCE: f64 = 2e-5;

fn powersgd(rank: i64) -> Config {
    builtin("powersgd").option("matrix_approximation_rank", rank)
}

/// Runs a dense step, and returns a reference that starts from the Q that it left in `p0`.
fn start_reference(group: &mut Group) -> Layer {
    group.seeded_step(0);
    let columns = group.parameters[0].shape()[1..].iter().product();
    Layer::new(Matrix::new(columns, group.state("p0", "q").unwrap()))
}
