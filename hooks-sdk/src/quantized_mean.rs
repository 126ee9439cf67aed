//! An all-reduce in a few bits. Tensors are cut into blocks, and each rank owns a shard of the
//! blocks: it gets every rank's copy, averages them, rounds again and hands out the result.

use std::ops::Range;

use crate::{DType, Expr, Format, Gradient, Quantized, Tensor, rank, world_size};

/// Averages tensors over ranks in a [`Format`], with traffic that does not grow with the ranks.
///
/// Add all of a bucket's tensors, and then [`run`](Self::run) it: one all-to-all, and one
/// all-gather. Blocks lie along the last axis, and the last of each row may be shorter.
#[derive(Debug)]
#[must_use = "nothing is sent until it runs"]
pub struct QuantizedMean {
    format: Format,
    block_size: usize,
    scale: DType,
    /// Each as a matrix.
    tensors: Vec<Tensors>,
}

#[derive(Clone, Copy, Debug)]
struct Tensors {
    source: Tensor,
    target: Tensor,
    residual: Option<Tensor>,
    rounds_source: bool,
}

/// Blocks of one width in one shard, as tensors of `[rows, blocks in a row, width]`. Since no run
/// crosses shards, the host keeps the codes in its messages, and copies none.
struct Run {
    /// Their places among all blocks.
    blocks: Range<usize>,
    shape: [usize; 3],
    tensors: Tensors,
}

impl QuantizedMean {
    /// `block_size` elements share a scale, which travels as bf16.
    pub fn new(format: Format, block_size: usize) -> Self {
        Self { format, block_size: block_size.max(1), scale: DType::BF16, tensors: Vec::new() }
    }

    /// Sends the scales as f32.
    pub fn with_f32_scales(self) -> Self {
        Self { scale: DType::F32, ..self }
    }

    /// `target` will get the mean of `source`. Both are vectors or matrices of one shape.
    pub fn add(&mut self, source: Tensor, target: Tensor) {
        self.push(Tensors { source, target, residual: None, rounds_source: false });
    }

    /// Like [`add`](Self::add), and `source` will get what this rank has sent of it.
    pub fn add_and_round(&mut self, source: Tensor, target: Tensor) {
        self.push(Tensors { source, target, residual: None, rounds_source: true });
    }

    /// The output will get the mean of the input, as one row. With error feedback, both rounding
    /// errors go to the residual, the second on the rank that made it.
    pub fn add_gradient(&mut self, gradient: &Gradient, use_error_feedback: bool) {
        let residual = use_error_feedback.then(|| gradient.residual().flatten());
        let Gradient { input: source, output: target, .. } = gradient.flatten();
        self.push(Tensors { source, target, residual, rounds_source: false });
    }

    fn push(&mut self, tensors: Tensors) {
        if tensors.source.numel() > 0 {
            self.tensors.push(tensors.map(|tensor| match tensor.shape()[..] {
                [_, _] => tensor,
                [] | [_] => tensor.reshape(&[1, tensor.numel()]),
                _ => crate::fail("a quantized mean takes vectors and matrices; reshape the tensor"),
            }));
        }
    }

    /// Records the exchange.
    pub fn run(self) {
        let shapes = Vec::from_iter(self.tensors.iter().map(|tensors| tensors.source.shape()));
        let Some(longest) = shapes.iter().map(|shape| shape[1]).max() else { return };
        let (width, ranks) = (self.block_size.min(longest), world_size());
        let blocks: usize = shapes.iter().map(|shape| shape[0] * shape[1].div_ceil(width)).sum();
        let shard = blocks.div_ceil(ranks);
        let runs = cut_into_runs(&self.tensors, width, shard);

        let own = Quantized::zeros(self.format, self.scale, &[ranks * shard], width);
        runs.iter().for_each(|run| run.round_into(&own));
        let copies = own.map(|part| with_rows(part, &[ranks, shard]).all_to_all());
        let owned = self.average(&copies, &runs, [shard, width]);
        let all = owned.map(|part| with_rows(part.all_gather(), &[ranks * shard]));
        for run in &runs {
            let values = run.part_of(&all).values();
            run.tensors.target.assign(if self.rounds_sum() { values / ranks } else { values });
        }
    }

    /// Scales in f32 round a sum as well as they do a mean, so the division can come last.
    fn rounds_sum(&self) -> bool {
        self.scale == DType::F32
    }

    /// Averages the ranks' copies of this rank's shard, and rounds that.
    fn average(&self, copies: &Quantized, runs: &[Run], [shard, width]: [usize; 2]) -> Quantized {
        let owned = Quantized::zeros(self.format, self.scale, &[shard], width);
        let weight = (!self.rounds_sum()).then(|| 1.0 / world_size() as f64);
        let first = rank() * shard;
        let mut runs = runs.iter().filter(|run| run.blocks.start / shard == rank()).peekable();
        let short = runs.clone().filter(|run| run.shape[2] < width && self.format.is_packed());
        let short =
            short.map(|run| (run.blocks.start - first..run.blocks.end - first, run.shape[2]));

        for (rows, width) in fill_gaps(short, shard, width) {
            let values = copies.map(|part| part.slice(1, rows.clone())).narrow(width);
            let mut mean =
                with_rows(values.values_times(weight).sum_along(0).eval(), &[rows.len()]);
            let rounded = owned.map(|part| part.slice(0, rows.clone())).narrow(width).round(mean);

            let inside =
                std::iter::from_fn(|| runs.next_if(|run| run.blocks.end <= first + rows.end));
            let fed_back =
                Vec::from_iter(inside.filter_map(|run| Some((run, run.tensors.residual?))));
            if !fed_back.is_empty() {
                mean -= rounded;
            }
            for (run, mut residual) in fed_back {
                let start = run.blocks.start - first - rows.start;
                let error =
                    mean.slice(0, start..start + run.blocks.len()).slice(1, 0..run.shape[2]);
                let error = Expr::from(error.reshape(&run.shape));
                residual += if self.rounds_sum() { error } else { error * world_size() };
            }
        }
        owned
    }
}

impl Tensors {
    fn map(self, change: impl Fn(Tensor) -> Tensor) -> Self {
        let (source, target) = (change(self.source), change(self.target));
        Self { source, target, residual: self.residual.map(change), ..self }
    }
}

impl Run {
    fn part_of(&self, all: &Quantized) -> Quantized {
        let rows = |part: Tensor| with_rows(part.slice(0, self.blocks.clone()), &self.shape[..2]);
        all.map(rows).narrow(self.shape[2])
    }

    fn round_into(&self, all: &Quantized) {
        let (Tensors { source, residual, rounds_source, .. }, part) =
            (self.tensors, self.part_of(all));
        if let Some(mut residual) = residual {
            residual += source;
            residual -= part.round(residual);
            return;
        }
        let rounded = part.round(source);
        if rounds_source {
            source.assign(rounded);
        }
    }
}

/// Reshapes all axes but the last.
fn with_rows(tensor: Tensor, rows: &[usize]) -> Tensor {
    let shape = tensor.shape();
    tensor.reshape(&[rows, &shape[shape.len() - 1..]].concat())
}

/// A matrix's whole blocks come first, row by row, and then each row's shorter one.
fn cut_into_runs(all: &[Tensors], width: usize, shard: usize) -> Vec<Run> {
    let (mut runs, mut first) = (Vec::new(), 0);
    for tensors in all {
        let shape = tensors.source.shape();
        let (whole, rest) = (shape[1] / width, shape[1] % width);
        for (start, in_row, width) in [(0, whole, width), (whole * width, rest.min(1), rest)] {
            let mut done = 0;
            while done < shape[0] * in_row {
                let (row, column, room) = (done / in_row, done % in_row, shard - first % shard);
                let count = (in_row - column).min(room);
                let rows = if count == in_row { (room / in_row).min(shape[0] - row) } else { 1 };
                let columns = start + column * width..start + (column + count) * width;
                let shape = [rows, count, width];
                let tensors = tensors.map(|matrix| {
                    matrix.slice(0, row..row + rows).slice(1, columns.clone()).reshape(&shape)
                });
                runs.push(Run { blocks: first..first + rows * count, shape, tensors });
                (done, first) = (done + rows * count, first + rows * count);
            }
        }
    }
    runs
}

/// Covers `0..rows` with the `short` ranges and their widths, and with `width` between them.
fn fill_gaps(
    short: impl Iterator<Item = (Range<usize>, usize)>,
    rows: usize,
    width: usize,
) -> Vec<(Range<usize>, usize)> {
    let (mut all, mut end) = (Vec::new(), 0);
    for (range, narrower) in short {
        all.extend([(end..range.start, width), (range.clone(), narrower)]);
        end = range.end;
    }
    all.push((end..rows, width));
    all.retain(|(range, _)| !range.is_empty());
    all
}
