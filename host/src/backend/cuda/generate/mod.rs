//! Generated kernels: a body of straight-line source, inside a hand-written skeleton.
//!
//! A key has opcodes and small numbers that the host has checked, and nothing else. Sizes, addresses
//! and a hook's constants are a job's arguments, so one kernel serves all layers and all steps.

mod body;
mod skeleton;

use std::ffi::CString;

use bytemuck::NoUninit;
use xxhash_rust::xxh3::xxh3_64;

pub use skeleton::{MapKind, Skeleton, Tile};

use super::lower::Format;
use crate::plan::{Binary, Flag, Reduction, TableUse, Unary};

/// NVRTC takes seconds for this many divisions, and the time grows faster than the count.
pub const MOST_STATEMENTS: usize = 64;
pub const MOST_OPERANDS: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelKey {
    pub skeleton: Skeleton,
    /// 1 for a single row, 2 for a single matrix, and else 4.
    pub axes: u8,
    /// Whether the length of a row is a multiple of 4.
    pub has_full_quads: bool,
    /// The skeleton's own come first.
    pub operands: Vec<Access>,
    pub numbers: usize,
    pub statements: Vec<Statement>,
    /// What the skeleton gets from the body.
    pub result: Option<Value>,
}

impl KernelKey {
    pub fn is_too_large(&self) -> bool {
        self.statements.len() > MOST_STATEMENTS || self.operands.len() > MOST_OPERANDS
    }
}

/// The kernels that a plan needs.
pub struct Needed {
    pub keys: Vec<KernelKey>,
    /// Whether some passes are interpreted because their kernels would be too large.
    pub lacks_large_ones: bool,
}

/// As in skeletons/operands.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    Vectors,
    Streamed,
    Strided,
    ByRow,
    ByColumn,
    Irregular,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// The skeleton's.
    Floats(Layout),
    Elements(Format, Layout),
    /// Of this many bits each.
    Fields(u8, Layout),
    Dither,
    Table,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum Merge {
    #[default]
    Sum,
    Least,
    Greatest,
}

impl From<Reduction> for Merge {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Sum | Reduction::Norm => Self::Sum,
            Reduction::Min => Self::Least,
            Reduction::Max => Self::Greatest,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Float,
    Double,
    Bits(Format),
    Nothing,
}

/// What a statement gives for each of a thread's elements, by the statement's position.
pub type Value = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Statement {
    pub action: Action,
    pub gives: Type,
}

/// Operands and numbers are positions in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// A load that is issued before all other statements.
    Fetch {
        operand: usize,
    },
    Unpack {
        operand: usize,
    },
    Draw {
        operand: usize,
        are_signs: bool,
    },
    Number(usize),
    /// The skeleton's product.
    Product,
    Decode(Value),
    Encode(Value),
    Cast(Value),
    /// These undo and redo the loss scale.
    Unscale(Value),
    Scale(Value),
    /// Makes a non-finite input 0, and raises its flag.
    Clean(Value),
    Watch {
        value: Value,
        flag: Flag,
        limit: u32,
    },
    Unary(Unary, Value),
    Binary(Binary, [Value; 2]),
    Select([Value; 3]),
    /// Of rows of 2 to the power `rounds`, in a skeleton that holds whole rows. `factor` is a number.
    Hadamard {
        value: Value,
        rounds: u8,
        factor: usize,
    },
    Consult {
        operand: usize,
        usage: TableUse,
        value: Value,
    },
    /// Merges a row's values, in a skeleton that holds whole rows.
    FoldRow(Merge, Value),
    /// Merges a column's values, in a skeleton that holds whole tiles.
    FoldColumn {
        merge: Merge,
        value: Value,
        takes_root: bool,
    },
    /// Runs the statements up to `EndLoop` as many times as the number `turns` says, and merges.
    Loop {
        merge: Merge,
        turns: usize,
    },
    /// A load in a loop.
    Load {
        operand: usize,
    },
    EndLoop {
        begin: Value,
        value: Value,
    },
    Store {
        operand: usize,
        bits: Value,
    },
    Pack {
        operand: usize,
        value: Value,
    },
}

/// Returns the kernel's name and its source.
pub fn render(key: &KernelKey) -> (CString, String) {
    let source = skeleton::around(key, &body::render(key));
    let name = format!("{}_{:08x}", key.skeleton.name(), xxh3_64(source.as_bytes()) as u32);
    let source = source.replace("KERNEL(NAME,", &format!("KERNEL({name},"));
    (CString::new(name).unwrap_or_default(), source)
}
