//! Passes as jobs for generated kernels. As many of a pass's ops as one skeleton can hold share a job.

mod body;
mod elementwise;
mod grid;
mod matmul;
mod reduce;

use super::formula::{Formula, Node};
use super::tensor::Operand;
use super::{Lowering, NOT_WORTH_A_LAUNCH, last_axis};
use crate::Result;
use crate::backend::cuda::code::Reloc;
use crate::plan::{Dim, Each, LONGEST_FUSED_ROW, Law, Op, TableUse, Walk};
use matmul::{Outer, Sums};
use reduce::{Fold, Loop};

/// Rows of `fields` fields.
struct Packed {
    bytes: Operand,
    bits: u8,
    fields: usize,
}

/// What a step's formula is given.
enum Start {
    Nothing,
    Outer(Box<Outer>),
    Loop(Box<Loop>),
    Unpack(Packed),
    Dither { stream: Reloc, position: Reloc, are_signs: bool },
}

/// What becomes of a formula's values on their way to the sink.
enum Transform {
    /// Of rows of this length.
    Hadamard(usize),
    Table(Operand, TableUse),
}

/// Where a step's values go.
enum Sink {
    Nowhere,
    Store(Operand),
    Pack(Packed),
    Rows { target: Operand, fold: Fold, length: usize },
    Columns { target: Operand, fold: Fold, tile: [usize; 2] },
    Sums(Box<Sums>),
    FirstDigits { length: usize, histograms: Reloc },
}

/// One op's share of a job.
struct FusedStep {
    len: usize,
    start: Start,
    formula: Formula,
    transform: Option<Transform>,
    sink: Sink,
    /// Whether it is an assignment to each column of its pass's tiles.
    is_by_column: bool,
}

/// What a job's steps ask of its skeleton.
#[derive(Clone, Copy, PartialEq)]
enum SkeletonKind {
    Any,
    /// Rows of this length.
    Rows(usize),
    /// The same, each in the registers of a few threads.
    Lines(usize),
    /// Tiles of this height and width, each in the registers of a block.
    Tiles([usize; 2]),
    /// Something for each run of this many elements, which blocks share.
    Parts(usize),
    Product,
    /// A product for which several blocks walk each element, and would each repeat any store.
    WideProduct,
}

impl SkeletonKind {
    fn and(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::WideProduct, _) | (_, Self::WideProduct) => None,
            (Self::Any, kind) | (kind, Self::Any) => Some(kind),
            (Self::Rows(a), Self::Rows(b)) => (a == b).then_some(self),
            (Self::Rows(a) | Self::Lines(a), Self::Rows(b) | Self::Lines(b)) => {
                (a == b).then_some(Self::Lines(a))
            }
            (Self::Tiles(tile), other) | (other, Self::Tiles(tile)) => {
                let fits = [Self::Rows(tile[1]), Self::Lines(tile[1]), Self::Tiles(tile)];
                fits.contains(&other).then_some(Self::Tiles(tile))
            }
            _ => None,
        }
    }
}

impl FusedStep {
    fn new(len: usize, formula: Formula, sink: Sink) -> Self {
        Self { len, start: Start::Nothing, formula, transform: None, sink, is_by_column: false }
    }

    fn store(target: Operand, formula: Formula) -> Self {
        Self::new(target.len(), formula, Sink::Store(target))
    }

    fn skeleton_kind(&self) -> SkeletonKind {
        if let Some(Transform::Hadamard(length)) = self.transform {
            return SkeletonKind::Lines(length);
        }
        match (&self.start, &self.sink) {
            (Start::Outer(_), _) => SkeletonKind::Product,
            (Start::Unpack(packed), _) | (_, Sink::Pack(packed)) => {
                SkeletonKind::Rows(packed.fields)
            }
            (_, &Sink::Rows { length: length @ ..=LONGEST_FUSED_ROW, .. }) => {
                SkeletonKind::Lines(length)
            }
            (_, &Sink::Rows { length, .. } | &Sink::FirstDigits { length, .. }) => {
                SkeletonKind::Parts(length)
            }
            (_, &Sink::Columns { tile, .. }) => SkeletonKind::Tiles(tile),
            (_, Sink::Sums(sums)) if sums.has_thin_blocks() => SkeletonKind::WideProduct,
            (_, Sink::Sums(_)) => SkeletonKind::Product,
            (_, Sink::Nowhere | Sink::Store(_)) => SkeletonKind::Any,
        }
    }

    /// Those with an element for each of the step's.
    fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        let looped = if let Start::Loop(looped) = &self.start { Some(looped) } else { None };
        let target = if let Sink::Store(target) = &self.sink { Some(target) } else { None };
        let looped = looped.into_iter().flat_map(|looped| looped.source.operands());
        self.formula.operands().chain(looped).chain(target)
    }

    fn packed(&self) -> impl Iterator<Item = &Packed> {
        let source = if let Start::Unpack(packed) = &self.start { Some(packed) } else { None };
        let target = if let Sink::Pack(packed) = &self.sink { Some(packed) } else { None };
        source.into_iter().chain(target)
    }

    /// Makes an assignment to each row, or each column, one to each of its `count` elements.
    fn spread(mut self, count: usize, repeat: impl Fn(&Operand) -> Operand) -> Self {
        let target = if let Sink::Store(target) = &mut self.sink { Some(target) } else { None };
        for operand in self.formula.operands_mut().chain(target) {
            *operand = repeat(operand);
        }
        Self { len: self.len * count, ..self }
    }
}

/// Each run of a tile's width, as often as the tile is high. Its last axis must have whole runs.
fn repeated_down(operand: &Operand, [height, width]: [usize; 2]) -> Operand {
    let mut dims = operand.dims.clone();
    let Dim { size, stride } = dims.pop().unwrap_or_default();
    let axes = [(size / width, stride * width), (height, 0), (width, stride)];
    dims.extend(axes.map(|(size, stride)| Dim { size, stride }));
    operand.seen_as(&dims)
}

/// Each element `times` times in a row.
fn repeated(operand: &Operand, times: usize) -> Operand {
    operand.seen_as(&[&operand.dims[..], &[Dim { size: times, stride: 0 }]].concat())
}

/// A long reduction along a leading axis walks its source, and not its results as the pass does.
fn has_own_walk(op: &Op, step: &FusedStep) -> bool {
    matches!((op, &step.sink), (Op::Reduce { inner: 2.., .. }, Sink::Rows { .. }))
}

/// Puts as many steps in a row together as one skeleton can hold.
fn into_jobs(steps: Vec<FusedStep>) -> Vec<(Vec<FusedStep>, SkeletonKind)> {
    let mut jobs: Vec<(Vec<FusedStep>, SkeletonKind)> = Vec::new();
    for mut step in steps.into_iter().filter(|step| step.len > 0) {
        if let Some((together, kind)) = jobs.last_mut() {
            let len = together[0].len;
            step = match *kind {
                SkeletonKind::Tiles(tile @ [height, _]) if step.is_by_column => {
                    step.spread(height, |operand| repeated_down(operand, tile))
                }
                SkeletonKind::Lines(length) | SkeletonKind::Tiles([_, length])
                    if len == step.len * length && !step.is_by_column =>
                {
                    step.spread(length, |operand| repeated(operand, length))
                }
                _ => step,
            };
            if let Some(both) = kind.and(step.skeleton_kind()).filter(|_| len == step.len) {
                *kind = both;
                together.push(step);
                continue;
            }
        }
        let kind = step.skeleton_kind();
        jobs.push((vec![step], kind));
    }
    jobs
}

impl Lowering<'_> {
    /// None for an op that takes more than a step.
    fn step(&self, op: &Op, walk: Option<Walk>) -> Option<FusedStep> {
        let is_by_column = walk.is_some_and(|walk| walk.each(op) == Each::Column);
        Some(match *op {
            Op::Assign { ref target, ref source } => FusedStep {
                is_by_column,
                ..FusedStep::store(self.operand(target), self.formula(source))
            },
            Op::Hadamard { ref target, ref source } => FusedStep {
                transform: Some(Transform::Hadamard(last_axis(target))),
                ..FusedStep::store(self.operand(target), self.formula(source))
            },
            Op::Table { ref target, ref source, ref table, usage } => FusedStep {
                transform: Some(Transform::Table(self.operand(table), usage)),
                ..FusedStep::store(self.operand(target), self.formula(source))
            },
            Op::Random { ref target, law, parameters: [position, _], stream } if law.fuses() => {
                let (stream, position) = (Reloc::random_stream(stream), Reloc::number(position));
                let start = Start::Dither { stream, position, are_signs: law == Law::Signs };
                FusedStep { start, ..FusedStep::store(self.operand(target), Node::Given.into()) }
            }
            Op::Reduce { ref target, ref source, reduction, length, inner } if is_by_column => {
                let (target, fold, tile) =
                    (self.operand(target), reduction.into(), [length, inner]);
                FusedStep::new(
                    source.len(),
                    self.formula(source),
                    Sink::Columns { target, fold, tile },
                )
            }
            Op::Inspect { ref source } => {
                FusedStep::new(source.len(), self.operand(source).into(), Sink::Nowhere)
            }
            Op::Reduce { ref target, ref source, reduction, length, inner } => {
                self.reduction(target, source, reduction, [length, inner])
            }
            Op::Pack { ref target, ref source, bits } => {
                let fields = source.shape.last().copied().unwrap_or(1);
                let packed = Packed { bytes: self.operand(target), bits: bits as u8, fields };
                FusedStep::new(source.len(), self.formula(source), Sink::Pack(packed))
            }
            Op::Unpack { ref target, ref source, bits } => {
                let (bytes, fields) = (self.operand(source), last_axis(target));
                let start = Start::Unpack(Packed { bytes, bits: bits as u8, fields });
                FusedStep { start, ..FusedStep::store(self.operand(target), Node::Given.into()) }
            }
            _ => return None,
        })
    }

    pub(super) fn is_one_job<'o>(
        &self,
        ops: impl Iterator<Item = &'o Op>,
        walk: Option<Walk>,
    ) -> bool {
        let steps = ops.map(|op| self.step(op, walk).filter(|step| !has_own_walk(op, step)));
        steps.collect::<Option<_>>().is_some_and(|steps| into_jobs(steps).len() == 1)
    }

    pub(super) fn generated_pass<'o>(
        &mut self,
        ops: impl Iterator<Item = &'o Op>,
        walk: Option<Walk>,
    ) -> Result<()> {
        let mut steps = Vec::new();
        for op in ops {
            match (self.step(op, walk), op) {
                (Some(step), _) if has_own_walk(op, &step) => {
                    self.generate(std::mem::take(&mut steps))?;
                    self.generate(vec![step])?;
                }
                (Some(step), _) => steps.push(step),
                (None, Op::Matmul(matmul)) => steps.push(self.product(matmul)?),
                (None, Op::TopK { values, indices, source }) => {
                    let mut selection = self.selection(source, indices, values, true);
                    let rows = selection.source.clone();
                    steps.extend(
                        selection.values.take().map(|all| FusedStep::store(rows.clone(), all)),
                    );
                    steps.extend(selection.first_digits().map(|(length, histograms)| {
                        FusedStep::new(
                            rows.len(),
                            rows.into(),
                            Sink::FirstDigits { length, histograms },
                        )
                    }));
                    self.generate(std::mem::take(&mut steps))?;
                    self.select(selection, true)?;
                }
                _ => {
                    self.generate(std::mem::take(&mut steps))?;
                    self.on_its_own(op)?;
                }
            }
        }
        self.generate(steps)
    }

    pub(super) fn generated_assign(&mut self, target: Operand, source: Formula) -> Result<()> {
        if target.len() == 0 {
            return Ok(());
        }
        let step = FusedStep::store(target, source);
        let job = self.map(std::slice::from_ref(&step), None);
        match step {
            FusedStep {
                len: ..=NOT_WORTH_A_LAUNCH, formula, sink: Sink::Store(target), ..
            } if !self.tables.has_launch(&job.key) => self.interpreted_assign(target, formula)?,
            _ => self.tables.add_generated(job),
        }
        Ok(())
    }

    /// Runs steps in order, element by element.
    fn generate(&mut self, steps: Vec<FusedStep>) -> Result<()> {
        into_jobs(steps).into_iter().try_for_each(|(steps, kind)| self.generated_job(steps, kind))
    }

    fn generated_job(&mut self, steps: Vec<FusedStep>, kind: SkeletonKind) -> Result<()> {
        let job = match kind {
            SkeletonKind::Any => self.map(&steps, None),
            SkeletonKind::Rows(length) => self.map(&steps, Some(length)),
            SkeletonKind::Lines(length) => self.lines(&steps, length),
            SkeletonKind::Tiles(tile) => self.tiles(&steps, tile),
            SkeletonKind::Parts(length) => return self.map_to_parts(&steps, length),
            SkeletonKind::Product | SkeletonKind::WideProduct => return self.product_job(steps),
        };
        self.tables.add_generated(job);
        Ok(())
    }
}
