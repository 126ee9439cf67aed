//! An all-reduce in 8 bits. A bucket is cut into blocks that each have their own scale, and each
//! rank owns a shard of the blocks: it gets every rank's copy, sums them, and hands out the sum.

use std::ops::Range;

use gradhook_sdk::*;

hook! {
    Int8,
    struct Options {
        /// How many elements share a scale. Fewer is closer, and sends more scales.
        block_size: usize = 512,
    }
}

struct Int8(Options);

impl Hook for Int8 {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        ensure(options.block_size >= 1, "block_size", "must be at least 1")?;
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true).repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let longest = bucket.iter().map(|gradient| gradient.numel()).fold(1, usize::max);
        let (width, ranks) = (self.0.block_size.min(longest), world_size());
        let blocks: usize = bucket.iter().map(|gradient| gradient.numel().div_ceil(width)).sum();
        let shard = blocks.div_ceil(ranks);
        let runs = cut_into_runs(bucket, width, shard);

        let own = Quantized::zeros(ranks * shard, width);
        for run in &runs {
            run.residual.assign(run.residual + run.input);
            own.part(run).take_from(run.residual);
        }

        let copies = own.map(|part, last| part.reshape(&[ranks, shard, last]).all_to_all());
        let sum = copies.values().sum_along(0).eval().reshape(&[shard, width]);
        let owned = Quantized::zeros(shard, width);
        owned.take_from(sum);
        let all = owned.map(|part, last| part.all_gather().reshape(&[ranks * shard, last]));

        for run in &runs {
            run.output.assign(all.part(run).values() / ranks);
            if run.blocks.start / shard == rank() {
                let rows = run.blocks.start % shard..run.blocks.end - rank() * shard;
                run.residual.assign(run.residual + sum.slice(0, rows).slice(1, 0..run.width));
            }
        }
    }
}

/// Blocks as rows of 8-bit codes, and a column of their scales.
struct Quantized {
    codes: Tensor,
    scales: Tensor,
}

impl Quantized {
    fn zeros(blocks: usize, width: usize) -> Self {
        let codes = Tensor::zeros(DType::I8, &[blocks, width]);
        Self { codes, scales: Tensor::zeros(DType::F32, &[blocks, 1]) }
    }

    fn values(&self) -> Expr {
        self.codes * self.scales
    }

    /// Rounds `source` into this, and leaves the rounding error in `source`.
    fn take_from(&self, mut source: Tensor) {
        self.scales.assign((source.abs().max_along(1) / 127).maximum(f32::MIN_POSITIVE));
        self.codes.assign((source / self.scales).round());
        source -= self.values();
    }

    fn part(&self, run: &Run) -> Self {
        let [codes, scales] = [self.codes, self.scales].map(|all| all.slice(0, run.blocks.clone()));
        Self { codes: codes.slice(1, 0..run.width), scales }
    }

    /// Applies `change` to the codes and to the scales, each with the size of its last axis.
    fn map(&self, change: impl Fn(Tensor, usize) -> Tensor) -> Self {
        Self { codes: change(self.codes, self.codes.shape()[1]), scales: change(self.scales, 1) }
    }
}

/// A tensor's whole blocks in one shard, or its last and shorter one, as the rows of matrices.
/// Since no run crosses shards, the host keeps the codes in its messages, and copies none.
struct Run {
    /// Their places among the bucket's blocks.
    blocks: Range<usize>,
    width: usize,
    input: Tensor,
    output: Tensor,
    residual: Tensor,
}

fn cut_into_runs(bucket: &Bucket, width: usize, shard: usize) -> Vec<Run> {
    let (mut runs, mut first) = (Vec::new(), 0);
    for gradient in bucket {
        let flat = [gradient.input, gradient.output, gradient.residual()].map(|all| all.flatten());
        let mut start = 0;
        while start < gradient.numel() {
            let left = gradient.numel() - start;
            let width = width.min(left);
            let rows = (left / width).min(shard - first % shard);
            let [input, output, residual] =
                flat.map(|all| all.slice(0, start..start + rows * width).reshape(&[rows, width]));
            runs.push(Run { blocks: first..first + rows, width, input, output, residual });
            (start, first) = (start + rows * width, first + rows);
        }
    }
    runs
}
