//! Joins a pass's ops into jobs that walk memory once, and cuts those into blocks.

use bytemuck::NoUninit;

use super::elementwise::{Given, Program};
use super::grid::{Grid, SIDE, TILE};
use super::matmul::Product;
use super::reduce::Fold;
use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::backend::cuda::generate::Merge;
use crate::backend::cuda::kernel::{Kernel, THREADS, WARP};
use crate::backend::cuda::lower::Lowering;
use crate::backend::cuda::lower::formula::Formula;
use crate::backend::cuda::lower::tensor::{Operand, Tensor};

/// Tiles to a block. Fewer give more blocks to hide latency with; more leave fewer partial sums.
const STEPS_WITHOUT_SUMS: usize = 2;
const STEPS_WITH_SUMS: usize = 8;
/// A row of up to this many tiles is summed by one block, which spares a launch.
const MOST_STEPS_ACROSS: usize = 32;
/// One thread adds up the parts of a column's sum.
const MOST_PARTS: usize = 64;

/// What a job sums along.
#[derive(Clone, Copy, Default, PartialEq, NoUninit)]
#[repr(u8)]
pub enum Axis {
    #[default]
    None,
    Rows,
    Columns,
    All,
}
without_relocs!(Axis);

relocatable! {
    pub struct PassJob {
        program: Reloc,
        len: usize,
        rows: usize,
        columns: usize,
        thin: usize,
        pub part_len: usize,
        pub result: Tensor,
        pub factor: Tensor,
        program_length: u32,
        width: u32,
        steps: u32,
        row_blocks: u32,
        column_blocks: u32,
        thin_blocks: u32,
        axis: Axis,
        pub is_product: bool,
        pub merge: Merge,
        pub squares: bool,
        pub takes_root: bool,
        padding: [u8; 3],
    }
}
const _: () = assert!(size_of::<PassJob>() == 192);

/// Where a step's values go.
pub enum Sink {
    Nowhere,
    Store(Operand),
    Fold(Fold),
    Product(Box<Product>),
}

/// One op's share of a job.
pub struct InterpretedStep {
    pub source: Formula,
    pub given: Option<Given>,
    pub sink: Sink,
    pub len: usize,
    /// None if any will do.
    pub grid: Option<Grid>,
}

impl InterpretedStep {
    pub fn store(target: Operand, source: Formula) -> Self {
        Self { source, given: None, len: target.len(), sink: Sink::Store(target), grid: None }
    }

    pub fn inspect(source: Operand) -> Self {
        let len = source.len();
        Self { source: source.into(), given: None, sink: Sink::Nowhere, len, grid: None }
    }

    fn is_wide(&self) -> bool {
        self.source.is_wide() || self.target().is_some_and(|target| target.format.is_wide())
    }

    fn target(&self) -> Option<&Operand> {
        if let Sink::Store(target) = &self.sink { Some(target) } else { None }
    }

    /// What it sums along, and how many sums it keeps for each line.
    fn sums(&self) -> Option<(Axis, usize)> {
        match &self.sink {
            Sink::Nowhere | Sink::Store(_) => None,
            Sink::Fold(fold) => Some((fold.axis, 1)),
            Sink::Product(product) => Some((product.axis, product.thin)),
        }
    }

    fn can_follow(&self, other: &Self) -> bool {
        // Several blocks then walk each tile, and would each repeat the other's stores.
        let repeats = |step: &Self| step.sums().is_some_and(|(_, thin)| thin > SIDE);
        // A fold's results are stored only when its job ends, and by other threads.
        let is_in_order = !matches!(other.sink, Sink::Fold(_))
            && !matches!(self.sink, Sink::Fold(Fold { axis: Axis::Columns, .. }));
        is_in_order
            && self.len == other.len
            && self.is_wide() == other.is_wide()
            && self.grid.zip(other.grid).is_none_or(|(a, b)| a == b)
            && (self.sums().is_none() || other.sums().is_none())
            && !(repeats(self) || repeats(other))
    }
}

/// How a grid is shared out. It depends on shapes alone, so every GPU adds in the same order.
struct Tiling {
    /// Threads along a row.
    width: usize,
    steps: usize,
    row_blocks: usize,
    column_blocks: usize,
}

impl Tiling {
    fn new(grid: Grid, axis: Axis, thin: usize) -> Self {
        let (rows, patches) = (grid.rows(), grid.columns.div_ceil(SIDE));
        let tiles = |width: usize| (rows.div_ceil(SIDE * THREADS / width), patches.div_ceil(width));
        // Narrow tiles are tall, which keeps a column's parts few. Under a quarter of a warp
        // would fetch only part of each cache line.
        let widest = patches.next_power_of_two().min(THREADS);
        let widths = (0..=THREADS.ilog2()).map(|power| 1 << power);
        let widths = widths.filter(|width| (widest.min(WARP / 4)..=widest).contains(width));
        let cost = |&width: &usize| {
            let (down, across) = tiles(width);
            let is_too_long = axis == Axis::Rows && across > STEPS_WITH_SUMS;
            let preferred = if axis == Axis::Columns { WARP } else { THREADS };
            (if is_too_long { across } else { 0 }, down * across, width.abs_diff(preferred))
        };
        let width = widths.min_by_key(cost).unwrap_or(widest);

        let (down, across) = tiles(width);
        let steps = match axis {
            Axis::None => STEPS_WITHOUT_SUMS.min(down),
            Axis::All => STEPS_WITH_SUMS.min(down),
            Axis::Rows if across <= MOST_STEPS_ACROSS => across,
            Axis::Rows => STEPS_WITH_SUMS.max(across.div_ceil(MOST_PARTS * MOST_PARTS)),
            Axis::Columns => {
                // The parts stay small beside the matrix.
                let most_parts = (rows / (8 * thin)).clamp(1, MOST_PARTS);
                STEPS_WITH_SUMS.min(down).max(down.div_ceil(most_parts))
            }
        };
        match axis {
            Axis::Rows => {
                Self { width, steps, row_blocks: down, column_blocks: across.div_ceil(steps) }
            }
            _ => Self { width, steps, row_blocks: down.div_ceil(steps), column_blocks: across },
        }
    }
}

/// A grid on which as many of the operands as possible have plain strides.
fn grid_for<'a>(len: usize, operands: impl Iterator<Item = &'a Operand> + Clone) -> Grid {
    let strided = operands.filter_map(|operand| operand.dims.last_chunk::<2>());
    let Some(columns) = strided.clone().map(|[_, last]| last.size).reduce(common_divisor) else {
        return Grid { matrices: 1, len, columns: len.min(SIDE * THREADS) };
    };
    let rows = |[outer, last]: &[crate::plan::Dim; 2]| match last.size / columns {
        1 => outer.size,
        several => several,
    };
    // Each matrix takes a block at least, which small ones would leave mostly idle.
    let rows = strided.map(rows).reduce(common_divisor).filter(|rows| rows * columns >= TILE / 8);
    let rows = rows.unwrap_or(len / columns);
    Grid::new(len / (rows * columns), rows, columns)
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl Lowering<'_> {
    /// Runs steps in order, element by element.
    pub(super) fn walk(&mut self, steps: Vec<InterpretedStep>) -> Result<()> {
        let mut together: Vec<InterpretedStep> = Vec::new();
        for step in steps.into_iter().filter(|step| step.len > 0) {
            if !together.iter().all(|other| step.can_follow(other)) {
                self.job(std::mem::take(&mut together))?;
            }
            together.push(step);
        }
        self.job(together)
    }

    fn job(&mut self, steps: Vec<InterpretedStep>) -> Result<()> {
        let Some(first) = steps.first() else { return Ok(()) };
        let grid = steps.iter().find_map(|step| step.grid).unwrap_or_else(|| {
            let operands =
                steps.iter().flat_map(|step| step.source.operands().chain(step.target()));
            grid_for(first.len, operands)
        });
        let is_wide = first.is_wide();
        let mut program = Program::new(&mut self.tables, grid, is_wide);
        for step in &steps {
            program.compute(&step.source, step.given.as_ref())?;
            match &step.sink {
                Sink::Nowhere => {}
                Sink::Store(target) => program.store(target),
                Sink::Fold(_) | Sink::Product(_) => program.accumulate(),
            }
        }
        let (program, program_length) = program.finish();

        let (axis, thin) = steps.iter().find_map(InterpretedStep::sums).unwrap_or((Axis::None, 1));
        let Tiling { width, steps: tiles, row_blocks, column_blocks } =
            Tiling::new(grid, axis, thin);
        let thin_blocks = thin.div_ceil(SIDE);
        let blocks = (grid.matrices * row_blocks * column_blocks).saturating_mul(thin_blocks);
        let mut job = PassJob {
            program,
            len: grid.len,
            rows: grid.rows(),
            columns: grid.columns,
            thin,
            program_length,
            width: width as u32,
            steps: u32::try_from(tiles).map_err(|_| crate::backend::cuda::too_large())?,
            row_blocks: row_blocks as u32,
            column_blocks: column_blocks as u32,
            thin_blocks: thin_blocks as u32,
            axis,
            ..PassJob::default()
        };
        let parts = match axis {
            Axis::Rows => column_blocks,
            Axis::Columns => row_blocks,
            Axis::None | Axis::All => blocks,
        };
        let rest = steps.into_iter().find_map(|step| match step.sink {
            Sink::Nowhere | Sink::Store(_) => None,
            Sink::Fold(fold) => self.direct_fold(&mut job, fold, parts),
            Sink::Product(product) => self.direct_product(&mut job, *product, parts),
        });
        self.tables.add(if is_wide { Kernel::PassF64 } else { Kernel::PassF32 }, &job, blocks);
        self.job(rest.into_iter().collect())
    }
}
