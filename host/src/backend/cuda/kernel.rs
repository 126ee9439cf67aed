//! The embedded kernels. Each takes a table of jobs, and gives each job a run of blocks.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::{LazyLock, Mutex, PoisonError};

use super::driver::{Context, Function};
use crate::Result;

pub const PTX: &str = concat!(include_str!("kernels/kernels.ptx"), "\0");

/// These are as in kernels/block.cu and kernels/tile.cu.
pub const THREADS: usize = 256;
pub const WARP: usize = 32;
/// A thread's patch has this many rows and columns.
pub const SIDE: usize = 4;
/// The elements that a block takes at a time.
pub const TILE: usize = THREADS * SIDE * SIDE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kernel {
    PassF32,
    PassF64,
    Orthonormalize,
    Random,
    Select,
    Gather,
    Scatter,
    Bits,
    Settle,
    Checksum,
}

impl Kernel {
    pub const ALL: [Self; 10] = [
        Self::PassF32,
        Self::PassF64,
        Self::Orthonormalize,
        Self::Random,
        Self::Select,
        Self::Gather,
        Self::Scatter,
        Self::Bits,
        Self::Settle,
        Self::Checksum,
    ];

    /// The functions of [`Self::ALL`]. The PTX is loaded once for each context.
    pub fn functions(context: Context) -> Result<Vec<Function>> {
        static LOADED: LazyLock<Mutex<HashMap<Context, Vec<Function>>>> =
            LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let functions = loaded.entry(context).or_default();
        if functions.is_empty() {
            let module = context.load(PTX.as_bytes())?;
            let found = Self::ALL.iter().map(|kernel| module.function(kernel.name()));
            *functions = found.collect::<Result<_>>()?;
        }
        Ok(functions.clone())
    }

    pub fn name(self) -> &'static CStr {
        match self {
            Self::PassF32 => c"pass_f32",
            Self::PassF64 => c"pass_f64",
            Self::Orthonormalize => c"orthonormalize",
            Self::Random => c"fill_random",
            Self::Select => c"select_large",
            Self::Gather => c"gather",
            Self::Scatter => c"scatter",
            Self::Bits => c"move_bits",
            Self::Settle => c"settle",
            Self::Checksum => c"checksum",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// The device addresses of the jobs, and of the number of blocks up to the end of each.
    pub jobs: usize,
    pub ends: usize,
    pub count: u32,
    pub blocks: u32,
    pub threads: u32,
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
            assert_eq!(types, [".u64", ".u64", ".u32", ".u64"], "{name}");
            found.push(name);
        }
        let mut expected = Kernel::ALL.map(|kernel| kernel.name().to_str().unwrap());
        found.sort_unstable();
        expected.sort_unstable();
        assert_eq!(found, expected);
    }
}
