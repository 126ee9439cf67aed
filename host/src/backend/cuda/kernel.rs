//! The kernels: those that are embedded as PTX, and those generated for a plan.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use super::driver::{Context, Function};
use crate::Result;

const PTX: &str = concat!(include_str!("kernels/kernels.ptx"), "\0");

/// These are as in kernels/block.cu.
pub const THREADS: usize = 256;
pub const WARP: usize = 32;
pub const WARPS: usize = THREADS / WARP;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kernel {
    PassF32,
    PassF64,
    OrthonormalizeThin,
    GramParts,
    GramSum,
    EliminatePanel,
    SolvePanel,
    UpdateBelowPanel,
    InvertGram,
    ApplyInverse,
    Random,
    SelectInWarp,
    SelectInBlock,
    SelectWalk,
    SelectMarked,
    Gather,
    Scatter,
    Bits,
    Hadamard,
    Table,
    Settle,
    Checksum,
    /// By its position among the plan's keys.
    Generated(usize),
}

const EMBEDDED: [(Kernel, &CStr); 22] = [
    (Kernel::PassF32, c"pass_f32"),
    (Kernel::PassF64, c"pass_f64"),
    (Kernel::OrthonormalizeThin, c"orthonormalize_thin"),
    (Kernel::GramParts, c"gram_parts"),
    (Kernel::GramSum, c"gram_sum"),
    (Kernel::EliminatePanel, c"eliminate_panel"),
    (Kernel::SolvePanel, c"solve_panel"),
    (Kernel::UpdateBelowPanel, c"update_below_panel"),
    (Kernel::InvertGram, c"invert_gram"),
    (Kernel::ApplyInverse, c"apply_inverse"),
    (Kernel::Random, c"fill_random"),
    (Kernel::SelectInWarp, c"select_in_warp"),
    (Kernel::SelectInBlock, c"select_in_block"),
    (Kernel::SelectWalk, c"select_walk"),
    (Kernel::SelectMarked, c"select_marked"),
    (Kernel::Gather, c"gather"),
    (Kernel::Scatter, c"scatter"),
    (Kernel::Bits, c"move_bits"),
    (Kernel::Hadamard, c"hadamard_rows"),
    (Kernel::Table, c"consult_table"),
    (Kernel::Settle, c"settle"),
    (Kernel::Checksum, c"checksum"),
];

pub type Embedded = Arc<HashMap<Kernel, Function>>;

/// The PTX is loaded once for each context.
pub fn embedded(context: Context) -> Result<Embedded> {
    static LOADED: LazyLock<Mutex<HashMap<Context, Embedded>>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(functions) = loaded.get(&context) {
        return Ok(functions.clone());
    }
    let module = context.load(PTX.as_bytes())?;
    let found = EMBEDDED.iter().map(|&(kernel, name)| Ok((kernel, module.function(name)?)));
    let functions = Arc::new(found.collect::<Result<_>>()?);
    Ok(loaded.entry(context).or_insert(functions).clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The driver checks nothing about a launch's arguments.
    #[test]
    fn the_ptx_has_these_kernels_and_each_takes_what_a_launch_passes() {
        let mut found = Vec::new();
        for entry in PTX.split(".entry ").skip(1) {
            let (name, rest) = entry.split_once('(').unwrap();
            let parameters = rest.split_once(')').unwrap().0.split(',');
            let types: Vec<_> =
                parameters.map(|parameter| parameter.split_whitespace().nth(1).unwrap()).collect();
            assert_eq!(types, [".u64"; 4], "{name}");
            found.push(name);
        }
        let mut expected = EMBEDDED.map(|(_, name)| name.to_str().unwrap());
        found.sort_unstable();
        expected.sort_unstable();
        assert_eq!(found, expected);
    }
}
