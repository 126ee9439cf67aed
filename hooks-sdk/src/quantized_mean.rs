//! An all-reduce in a few bits. Tensors are cut into blocks, and each rank owns a shard of the
//! blocks: it gets every rank's copy, averages them, rounds again and hands out the result.

use std::ops::Range;

use crate::quantize::{Chance, column_sizes};
use crate::shards::{self, Run, Tiled, Tiles};
use crate::{DType, Expr, Format, Gradient, Key, Quantized, Tensor, rank, sum_scale, world_size};

/// A run starts at a multiple of this many codes or scales, where a GPU can load four at once.
const ALIGNMENT: usize = 4;
/// The scales of a thinner matrix would take over a bit for each element.
const THINNEST: usize = 16;

/// Averages tensors over ranks in a [`Format`], with traffic that does not grow with the ranks.
///
/// Add all of a bucket's tensors, and then [`run`](Self::run) it: one all-to-all, and one
/// all-gather. Blocks lie along the last axis, and the last of each row may be shorter. Without
/// error feedback, a tensor's mean does not depend on which others are added with it.
///
/// As it comes, it rounds to the nearest code, and so drops whatever is small beside its block's
/// largest element. Unless the error is fed back, use [`in_tiles`](Self::in_tiles) and
/// [`by_chance`](Self::by_chance).
#[derive(Debug)]
#[must_use = "nothing is sent until it runs"]
pub struct QuantizedMean {
    format: Format,
    block_size: usize,
    scale: DType,
    has_tiles: bool,
    /// For the next tensor.
    key: Option<Key>,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    source: Tensor,
    target: Tensor,
    residual: Option<Tensor>,
    rounds_source: bool,
    key: Option<Key>,
}

/// A run, with its tensors as `[1, tiles down, tiles across, height, width]`. Since no run crosses
/// shards, the host keeps the codes in its messages, and copies none.
struct Piece {
    run: Run,
    entry: Entry,
    /// Where it starts in its shard of each of the [parts](Quantized::parts).
    starts: [usize; 3],
}

impl QuantizedMean {
    /// `block_size` elements share a scale, which travels as bf16.
    pub fn new(format: Format, block_size: usize) -> Self {
        let (block_size, scale) = (block_size.max(1), DType::BF16);
        Self { format, block_size, scale, has_tiles: false, key: None, entries: Vec::new() }
    }

    /// Sends the scales as f32.
    pub fn with_f32_scales(self) -> Self {
        Self { scale: DType::F32, ..self }
    }

    /// Makes a tile of the blocks of `block_size` rows, and gives each of its columns a scale too.
    /// A large row or column then leaves the others their precision, and in every format a row or
    /// a column of zeros stays zeros. Call it before adding tensors.
    pub fn in_tiles(self) -> Self {
        Self { has_tiles: true, ..self }
    }

    /// Rounds the next tensor that is added up or down by chance, so that on average its mean is
    /// exact. Give each tensor its own key. An error that is fed back needs no chance, and gets
    /// none. Neither do the formats int2, sign and fp8.
    pub fn by_chance(&mut self, key: Key) -> &mut Self {
        self.key = Some(key);
        self
    }

    /// `target` will get the mean of `source`. Both are vectors, matrices or stacks of matrices,
    /// of one shape.
    pub fn add(&mut self, source: Tensor, target: Tensor) {
        self.push(source, target, None, false);
    }

    /// Like [`add`](Self::add), and `source` will get what this rank has sent of it, for the hook
    /// to feed back.
    pub fn add_and_round(&mut self, source: Tensor, target: Tensor) {
        self.push(source, target, None, true);
    }

    /// The output will get the mean of the input: as one row, or in tiles as its
    /// [matrices](Gradient::as_matrices). With error feedback, both rounding errors go to the
    /// residual, the second on the rank that made it.
    pub fn add_gradient(&mut self, gradient: &Gradient, use_error_feedback: bool) {
        let shape = match self.has_tiles && gradient.shape().len() > 1 {
            true => self.shape_for_tiles(gradient),
            false => vec![gradient.numel()],
        };
        let [input, output] = [gradient.input, gradient.output].map(|all| all.reshape(&shape));
        self.push(input, output, use_error_feedback.then(|| gradient.residual()), false);
    }

    /// A thin matrix, such as a LoRA adapter, is folded to a tile's width, unless it takes scales
    /// to keep its zeros.
    fn shape_for_tiles(&self, gradient: &Gradient) -> Vec<usize> {
        let (shape, len) = (gradient.matrices_shape(), gradient.numel());
        let is_thin = shape.len() == 2 && shape.iter().any(|&side| side < THINNEST);
        let folded = [len / self.block_size, self.block_size];
        let fills_tiles = len % self.block_size == 0 && folded.iter().all(|&side| side >= THINNEST);
        if is_thin && fills_tiles && self.format.has_zero() { folded.into() } else { shape }
    }

    fn push(&mut self, source: Tensor, target: Tensor, residual: Option<Tensor>, rounds: bool) {
        let key = self.key.take().filter(|_| residual.is_none());
        if source.numel() > 0 {
            self.entries.push(Entry { source, target, residual, rounds_source: rounds, key });
        }
    }

    /// Records the exchange.
    pub fn run(self) {
        let (pieces, lengths) = self.lay_out();
        if pieces.is_empty() {
            return;
        }
        let message = |shards| Quantized::message(self.format, self.scale, shards, lengths);
        let (ranks, mut columns) = (world_size(), None);

        let own = message(ranks);
        for piece in &pieces {
            let part = piece.part_of(&own, piece.shard());
            piece.round_into(&part, columns);
            columns = part.columns;
        }
        let copies = own.map(Tensor::all_to_all);
        let mine = Vec::from_iter(pieces.iter().filter(|piece| piece.run.shard == rank()));
        // A rank that owns nothing passes on padding. It then waits for the all-to-all as the others
        // do, and the host packs their messages alike.
        let mut owned = copies.map(|part| part.slice(0, 0..1));
        if ranks > 1 && !mine.is_empty() {
            owned = message(1);
            for piece in mine {
                self.average(piece, &copies, &piece.part_of(&owned, 0..1));
            }
        }
        let all = owned.map(|part| part.all_gather().reshape(&[ranks, part.numel()]));
        for piece in &pieces {
            let values = piece.part_of(&all, piece.shard()).values();
            let mean = self.excess().into_iter().fold(values, |values, excess| values / excess);
            piece.rows_of(piece.entry.target).assign(mean);
        }
    }

    /// Returns the pieces, and the longest shard of each part.
    fn lay_out(&self) -> (Vec<Piece>, [usize; 3]) {
        let tiled = Vec::from_iter(self.entries.iter().map(|entry| self.tiled(entry.source)));
        let matrices = self.entries.iter().zip(&tiled);
        let matrices = Vec::from_iter(
            matrices.map(|(entry, Tiled { shape, .. })| entry.map(|tensor| tensor.reshape(shape))),
        );
        let (mut ends, mut longest) = (vec![[0_usize; 3]; world_size()], [0; 3]);
        let place = |run: Run| {
            let starts = ends[run.shard].map(|end| end.next_multiple_of(ALIGNMENT));
            let shapes = self.format.part_shapes(run.shape());
            for part in 0..if self.has_tiles { 3 } else { 2 } {
                ends[run.shard][part] = starts[part] + shapes[part].iter().product::<usize>();
                longest[part] = longest[part].max(ends[run.shard][part]);
            }
            let entry = matrices[run.matrix].map(|matrix| tiles_of(matrix, run.tiles));
            Piece { run, entry, starts }
        };
        let pieces = shards::cut(&tiled, world_size()).into_iter().map(place).collect();
        (pieces, longest)
    }

    fn tiled(&self, tensor: Tensor) -> Tiled {
        let (count, rows, columns) = match tensor.shape()[..] {
            [] => (1, 1, 1),
            [columns] => (1, 1, columns),
            [rows, columns] => (1, rows, columns),
            [count, rows, columns] => (count, rows, columns),
            _ => crate::fail("a quantized mean takes up to three axes; reshape the tensor"),
        };
        let tallest = if self.has_tiles { self.block_size.min(rows) } else { 1 };
        // No tile crosses from one matrix of a stack into the next.
        let height = (1..=tallest).rfind(|height| count == 1 || rows % height == 0).unwrap_or(1);
        Tiled { shape: [count * rows, columns], tile: [height, self.block_size] }
    }

    /// What an owner multiplies each rank's copy by. Scales in f32 round any multiple of the mean
    /// as well, so for those it is exact, and the rest of the division comes last.
    fn weight(&self) -> f64 {
        if self.scale == DType::F32 { sum_scale(world_size()) } else { 1.0 / world_size() as f64 }
    }

    /// How many times the mean an owner hands out, unless that is the mean.
    fn excess(&self) -> Option<f64> {
        let is_whole = self.scale != DType::F32 || world_size().is_power_of_two();
        (!is_whole).then(|| self.weight() * world_size() as f64)
    }

    /// Averages the ranks' copies of a piece that this rank owns, and rounds that.
    fn average(&self, piece: &Piece, copies: &Quantized, owned: &Quantized) {
        let (share, all) = (1.0 / world_size() as f64, piece.part_of(copies, 0..world_size()));
        // These serve the mean as well as its own would, and need no look at other shards' rows.
        if let Some((columns, sizes)) = owned.columns.zip(all.columns) {
            columns.assign((sizes * share).sum_along(0));
        }
        let weight = Some(self.weight());
        let of_rank = |rank| piece.part_of(copies, rank..rank + 1).values_times(weight);
        let mean = match world_size() {
            // Written out, the sum gets its codes unpacked inside its pass.
            2 => (0.0 + of_rank(0) + of_rank(1)).eval(),
            _ => all.values_times(weight).sum_along(0).eval(),
        };
        let rounded = owned.round(mean, piece.chance(|key| key.with(1)));
        if let Some(residual) = piece.entry.residual {
            let (mut residual, error): (_, Expr) = (piece.rows_of(residual), mean - rounded);
            residual += error * self.weight().recip().round();
        }
    }
}

impl Entry {
    fn map(self, change: impl Fn(Tensor) -> Tensor) -> Self {
        let (source, target) = (change(self.source), change(self.target));
        Self { source, target, residual: self.residual.map(change), ..self }
    }
}

impl Piece {
    fn shard(&self) -> Range<usize> {
        self.run.shard..self.run.shard + 1
    }

    fn rows_of(&self, tiles: Tensor) -> Tensor {
        let is_whole = self.run.rows.len() == self.run.tiles.shape[2];
        if is_whole { tiles } else { tiles.slice(3, self.run.rows.clone()) }
    }

    fn part_of(&self, message: &Quantized, shards: Range<usize>) -> Quantized {
        message.parts(shards, self.starts, self.run.shape())
    }

    fn chance(&self, stream: impl Fn(Key) -> Key) -> Option<Chance> {
        self.entry.key.map(|key| Chance { key: stream(key), position: self.run.position })
    }

    /// A tile that shards share is measured whole, with its first rows. Its later rows take the
    /// `earlier` piece's columns.
    fn round_into(&self, part: &Quantized, earlier: Option<Tensor>) {
        let Entry { source, residual, rounds_source, .. } = self.entry;
        let (mut values, is_first) = (residual.unwrap_or(source), self.run.rows.start == 0);
        if residual.is_some() && is_first {
            values += source;
        }
        match (part.columns, earlier) {
            (Some(columns), Some(earlier)) if !is_first => columns.assign(earlier),
            (Some(columns), _) => {
                // The copy takes no memory, and spares each later op the strides and the checks.
                values = Expr::from(values).eval();
                columns.assign(column_sizes(values));
            }
            _ => {}
        }
        let chance = self.chance(Key::per_rank).filter(|_| !rounds_source);
        let rounded = part.round(self.rows_of(values), chance);
        if let Some(mut residual) = residual.map(|residual| self.rows_of(residual)) {
            residual -= rounded;
        } else if rounds_source {
            self.rows_of(source).assign(rounded);
        }
    }
}

fn tiles_of(matrix: Tensor, Tiles { corner: [top, left], shape }: Tiles) -> Tensor {
    let [down, across, height, width] = shape;
    let part = matrix.slice(0, top..top + down * height).slice(1, left..left + across * width);
    part.reshape(&[1, down, height, across, width]).permute(&[0, 1, 3, 2, 4])
}
