//! The ops of a plan, and the memory that each touches.

use std::ops::Range;

use bytemuck::NoUninit;

use super::{Expr, Term, View};
use crate::message::Pattern;

/// A row of up to this many elements fits in a GPU block's registers, and in a CPU's first cache.
/// So its reduction and the ops that use the result take one walk.
pub const LONGEST_FUSED_ROW: usize = 4096;
/// So does a tile with sides of up to this, in the registers and in the second cache. Its columns
/// can then be reduced in the same walk.
pub const LONGEST_TILE_SIDE: usize = 128;
/// Enough for codes of 8 bits. A CPU's time for each element grows with a table's length.
pub const LONGEST_TABLE: usize = 256;

/// What a table makes of a number. Both keep NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TableUse {
    /// How many entries are below it. Backends bisect alike, so they agree on an unsorted table too.
    Search,
    /// The entry at that position, truncated and saturated.
    LookUp,
}

/// What a Hadamard transform multiplies by before its sums, which makes it its own inverse. The
/// sums then pair elements 1, 2, 4 and so on apart, in that order on every backend.
pub fn hadamard_factor(length: usize) -> f32 {
    (length as f64).sqrt().recip() as f32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Min,
    Max,
    Norm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, deviation: f64 },
    Integers { low: i64, count: u64 },
    Dither { position: u32 },
    Signs { position: u32 },
}

/// A distribution without its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum Law {
    #[default]
    Uniform,
    Normal,
    Integers,
    Dither,
    Signs,
}

impl Law {
    /// Whether its f32 values are cheap enough to draw inside the pass that uses them.
    pub fn fuses(self) -> bool {
        matches!(self, Self::Dither | Self::Signs)
    }
}

impl Distribution {
    /// Its law, and an offset and a factor for that law's values. Those of integers are the bits
    /// of an i64 and a u64, since an f64 can't hold every count. A law that fuses has a position.
    pub(super) fn split(self) -> (Law, [f64; 2]) {
        match self {
            Self::Uniform { low, high } => (Law::Uniform, [low, high - low]),
            Self::Normal { mean, deviation } => (Law::Normal, [mean, deviation]),
            Self::Integers { low, count } => {
                (Law::Integers, [low as u64, count].map(f64::from_bits))
            }
            Self::Dither { position } => (Law::Dither, [f64::from_bits(position.into()), 0.0]),
            Self::Signs { position } => (Law::Signs, [f64::from_bits(position.into()), 0.0]),
        }
    }
}

/// The operand of a matmul that is walked once, row by row. It is the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Streamed {
    A,
    /// Only without batch axes.
    B,
    Target,
}

/// `target = epilogue(a b)`. All four have the same batch axes.
#[derive(Clone, Debug, Hash)]
pub struct Matmul {
    pub target: View,
    pub a: Expr,
    pub b: Expr,
    pub epilogue: Expr,
    pub streamed: Streamed,
    /// Whether replicas stay identical if ranks round it differently. Building a plan finds that out.
    pub may_differ: bool,
}

impl Matmul {
    /// `[n, k, m]`, for an n x k matrix times a k x m one.
    pub fn sizes(&self) -> [usize; 3] {
        let axes = self.a.shape.len();
        [self.a.shape[axes - 2], self.a.shape[axes - 1], self.b.shape[axes - 1]]
    }
}

/// For all-reduce and broadcast, `source` and `target` are the same view.
#[derive(Clone, Debug, Hash)]
pub struct Collective {
    pub pattern: Pattern,
    pub target: View,
    pub source: View,
    /// The host's own averaging gets its own messages, which can then stay in the bucket.
    pub by_host: bool,
}

/// Shapes are already checked. The hook interface defines what each op computes. An epsilon, a
/// law's parameters, a random stream and an upload's values are positions in the
/// [`Arguments`](super::Arguments).
#[derive(Clone, Debug, Hash)]
pub enum Op {
    Assign {
        target: View,
        source: Expr,
    },
    /// Reduces the middle axis of `source` seen as `[_, length, inner]`.
    Reduce {
        target: View,
        source: Expr,
        reduction: Reduction,
        length: usize,
        inner: usize,
    },
    Matmul(Box<Matmul>),
    /// Of each row, whose length is a power of two from 2 to [`LONGEST_FUSED_ROW`].
    Hadamard {
        target: View,
        source: Expr,
    },
    /// `table` is a vector of f32 that need no conversion and no check.
    Table {
        target: View,
        source: Expr,
        table: View,
        usage: TableUse,
    },
    Orthonormalize {
        target: View,
        epsilon: usize,
    },
    Random {
        target: View,
        law: Law,
        parameters: [usize; 2],
        stream: usize,
    },
    Compact {
        indices: View,
        count: View,
        source: Expr,
        threshold: Expr,
    },
    TopK {
        values: View,
        indices: View,
        source: Expr,
    },
    Gather {
        target: View,
        source: View,
        indices: View,
    },
    Scatter {
        target: View,
        indices: View,
        values: Expr,
        add: bool,
    },
    Pack {
        target: View,
        source: Expr,
        bits: u32,
    },
    Unpack {
        target: View,
        source: View,
        bits: u32,
    },
    Upload {
        target: View,
        values: Range<usize>,
    },
    /// Loads an input only to find non-finite values.
    Inspect {
        source: View,
    },
    Collective(Collective),
}

/// An op goes through `len` elements in order, and can stop after any multiple of `row`.
/// Ops with matching walks can take turns on a piece while it is in the cache, or in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    pub len: usize,
    pub row: usize,
    /// Above 1, it can stop only after each tile of this many rows.
    pub height: usize,
}

impl Walk {
    pub fn merge(self, other: Self) -> Option<Self> {
        let fits =
            self.len == other.len && (self.row == other.row || self.row == 1 || other.row == 1);
        fits.then_some(Self { row: self.row.max(other.row), ..self })
    }
}

/// How an op uses a view.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub reads: bool,
    pub writes: bool,
    /// Element i of the view is touched when the op's walk is at i.
    pub streamed: bool,
    /// Element i is not read once the target's element i is stored.
    pub elementwise: bool,
}

const READ: Access = Access { reads: true, writes: false, streamed: false, elementwise: false };
const WRITE: Access = Access { reads: false, writes: true, ..READ };
const UPDATE: Access = Access { writes: true, ..READ };
const ELEMENTWISE: Access = Access { elementwise: true, ..READ };

impl Access {
    fn streamed(self, streamed: bool) -> Self {
        Self { streamed, ..self }
    }
}

/// Lists each op's views once, for both `&` and `&mut`. Reads come before writes.
macro_rules! visit {
    ($op:expr, $visit:ident, $views:ident, $($borrow:tt)+) => {
        match $op {
            Op::Assign { target, source } | Op::Hadamard { target, source } => {
                source.$views().for_each(|view| $visit(view, ELEMENTWISE.streamed(true)));
                $visit(target, WRITE.streamed(true));
            }
            Op::Table { target, source, table, .. } => {
                source.$views().for_each(|view| $visit(view, ELEMENTWISE.streamed(true)));
                $visit(table, READ);
                $visit(target, WRITE.streamed(true));
            }
            Op::Reduce { target, source, inner, .. } => {
                source.$views().for_each(|view| $visit(view, READ.streamed(*inner == 1)));
                $visit(target, WRITE.streamed(*inner > 1));
            }
            Op::Matmul(matmul) => {
                let Matmul { target, a, b, epilogue, streamed, .. } = $($borrow)+ **matmul;
                let is = |operand| *streamed == operand;
                a.$views().for_each(|view| $visit(view, READ.streamed(is(Streamed::A))));
                b.$views().for_each(|view| $visit(view, READ.streamed(is(Streamed::B))));
                epilogue.$views().for_each(|view| $visit(view, ELEMENTWISE.streamed(is(Streamed::Target))));
                $visit(target, WRITE.streamed(is(Streamed::Target)));
            }
            Op::Orthonormalize { target, .. } => $visit(target, UPDATE),
            Op::Random { target, .. } => $visit(target, WRITE.streamed(true)),
            Op::Upload { target, .. } => $visit(target, WRITE),
            Op::Compact { indices, count, source, threshold } => {
                source.$views().chain(threshold.$views()).for_each(|view| $visit(view, READ));
                $visit(indices, WRITE);
                $visit(count, WRITE);
            }
            Op::TopK { values, indices, source } => {
                source.$views().for_each(|view| $visit(view, READ.streamed(true)));
                $visit(values, WRITE);
                $visit(indices, WRITE);
            }
            Op::Gather { target, source, indices } => {
                $visit(source, READ);
                $visit(indices, READ);
                $visit(target, WRITE);
            }
            Op::Scatter { target, indices, values, .. } => {
                values.$views().for_each(|view| $visit(view, READ));
                $visit(indices, READ);
                $visit(target, UPDATE);
            }
            Op::Pack { target, source, .. } => {
                source.$views().for_each(|view| $visit(view, READ.streamed(true)));
                $visit(target, WRITE);
            }
            Op::Unpack { target, source, .. } => {
                $visit(source, READ);
                $visit(target, WRITE.streamed(true));
            }
            Op::Inspect { source } => $visit(source, READ.streamed(true)),
            Op::Collective(Collective { target, source, .. }) => {
                $visit(source, ELEMENTWISE);
                $visit(target, WRITE);
            }
        }
    };
}

impl Op {
    pub fn visit<'a>(&'a self, mut visit: impl FnMut(&'a View, Access)) {
        visit!(self, visit, views, &);
    }

    pub(super) fn visit_mut(&mut self, mut visit: impl FnMut(&mut View, Access)) {
        visit!(self, visit, views_mut, &mut);
    }

    pub fn copy(target: View, source: View) -> Self {
        Self::Assign { target, source: source.into() }
    }

    pub fn fill(target: View, value: f64) -> Self {
        Self::Assign { source: Expr::constant(value, target.shape()), target }
    }

    /// The target of random numbers that fuse.
    pub fn drawn(&self) -> Option<&View> {
        match self {
            Self::Random { target, law, .. } => law.fuses().then_some(target),
            _ => None,
        }
    }

    /// The length of the rows that it reduces, if ops that use the results may share its walk.
    pub fn reduced_row(&self) -> Option<usize> {
        match *self {
            Self::Reduce { length: length @ 2..=LONGEST_FUSED_ROW, inner: 1, .. } => Some(length),
            _ => None,
        }
    }

    /// If it reduces the columns of small tiles: how many elements it takes in, and a tile's sides.
    pub fn reduced_tiles(&self) -> Option<(usize, [usize; 2])> {
        let Self::Reduce { ref target, ref source, length, inner, .. } = *self else { return None };
        let sides = [length, inner];
        let is_small = sides.iter().all(|side| (2..=LONGEST_TILE_SIDE).contains(side));
        let has_sides = source.shape.ends_with(&sides) && target.shape().ends_with(&[inner]);
        (is_small && has_sides).then(|| (source.len(), sides))
    }

    pub fn walk(&self) -> Option<Walk> {
        let in_rows = |len: usize, shape: &[usize]| {
            (len, shape.last().copied().filter(|&row| row < len).unwrap_or(1))
        };
        let (len, row) = match self {
            Self::Assign { target: view, .. }
            | Self::Table { target: view, .. }
            | Self::Random { target: view, .. }
            | Self::Reduce { target: view, inner: 2.., .. }
            | Self::Inspect { source: view } => (view.len(), 1),
            Self::Reduce { target, source, length, .. } => {
                let is_one_long_row = target.len() == 1 && *length > LONGEST_FUSED_ROW;
                (source.len(), if is_one_long_row { 1 } else { *length })
            }
            Self::Hadamard { source, .. } => (source.len(), *source.shape.last()?),
            // Only its first look at the source is shared, so it is the last op of its pass.
            Self::TopK { source, .. } => (source.len(), 1),
            // In a lone row, these can stop after any multiple of 8 fields.
            Self::Pack { source, .. } => in_rows(source.len(), &source.shape),
            Self::Unpack { target, .. } => in_rows(target.len(), &target.shape()),
            Self::Matmul(matmul) => {
                let [_, k, m] = matmul.sizes();
                match matmul.streamed {
                    Streamed::A => (matmul.a.len(), k),
                    Streamed::B => (matmul.b.len(), m),
                    Streamed::Target => (matmul.target.len(), m),
                }
            }
            _ => return None,
        };
        Some(Walk { len, row, height: 1 })
    }

    /// Roughly the multiply-adds that it takes, for the limit on work.
    pub fn work(&self) -> f64 {
        // Ops that handle an element at a time cost about this many vectorised ones.
        const SCALAR: f64 = 8.0;
        let cost = |term: &Term| match term {
            Term::Unary(op) => op.work(),
            Term::Binary(op) => op.work(),
            _ => 1.0,
        };
        let of = |expr: &Expr| expr.len() as f64 * expr.terms.iter().map(cost).sum::<f64>();
        let each = |view: &View| SCALAR * view.len() as f64;
        match self {
            Self::Assign { source, .. } => of(source),
            Self::Reduce { target, source, .. } | Self::Hadamard { target, source } => {
                of(source) + each(target)
            }
            Self::Table { target, source, table, .. } => {
                of(source) + each(target) * table.len().div_ceil(32) as f64
            }
            Self::Matmul(matmul) => {
                let products = matmul.target.len() as f64 * matmul.sizes()[1] as f64;
                products + of(&matmul.a) + of(&matmul.b) + of(&matmul.epilogue)
            }
            Self::Orthonormalize { target, .. } => {
                let columns = target.dims.last().map_or(0, |dim| dim.size);
                each(target) + 2.0 * target.len() as f64 * columns as f64
            }
            Self::Compact { indices: view, source, threshold, .. } => {
                of(source) + SCALAR * of(threshold) + each(view)
            }
            Self::TopK { values: view, source, .. }
            | Self::Scatter { indices: view, values: source, .. }
            | Self::Pack { target: view, source, .. } => SCALAR * of(source) + each(view),
            Self::Random { target, .. }
            | Self::Gather { target, .. }
            | Self::Unpack { target, .. }
            | Self::Upload { target, .. } => each(target),
            Self::Inspect { source: view } | Self::Collective(Collective { target: view, .. }) => {
                view.len() as f64
            }
        }
    }
}
