//! Cuts a matrix into blocks, each as a row, since selection and rounding work on rows.

use crate::{DType, Tensor};

impl Tensor {
    /// An f32 copy of a matrix, with a row for each block of `[height, width]` elements. Blocks
    /// come in reading order, and those at the edges are padded with zeros.
    pub fn to_blocks(self, block: [usize; 2]) -> Tensor {
        let [down, across] = self.block_counts(block);
        let blocks = Tensor::zeros(DType::F32, &[down * across, block[0] * block[1]]);
        self.pair_with(blocks, block, |part, in_blocks| in_blocks.assign(part));
        blocks
    }

    /// Overwrites a matrix with `blocks`, as [`to_blocks`](Self::to_blocks) lays them out.
    pub fn assign_blocks(self, blocks: Tensor, block: [usize; 2]) {
        self.pair_with(blocks, block, Tensor::assign);
    }

    fn block_counts(self, block: [usize; 2]) -> [usize; 2] {
        match (&self.shape()[..], block) {
            (&[n, m], [height, width]) if height > 0 && width > 0 => {
                [n.div_ceil(height), m.div_ceil(width)]
            }
            (shape, _) => crate::fail(&format!(
                "the shape {shape:?} can't be cut into blocks of {block:?}; \
                 that takes a matrix, and sides of at least 1"
            )),
        }
    }

    /// Visits the whole blocks and those of each edge, as the same elements in both layouts.
    fn pair_with(self, blocks: Tensor, block: [usize; 2], visit: impl Fn(Tensor, Tensor)) {
        let ([down, across], shape) = (self.block_counts(block), self.shape());
        let grid = blocks.reshape(&[down, across, block[0], block[1]]).permute(&[0, 2, 1, 3]);
        let stretches = |axis: usize| {
            let (whole, rest) = (shape[axis] / block[axis], shape[axis] % block[axis]);
            let all = [(0, whole, block[axis]), (whole, 1, rest)];
            all.into_iter().filter(|(_, count, side)| count * side > 0)
        };
        for (top, rows, height) in stretches(0) {
            for (left, columns, width) in stretches(1) {
                let (y, x) = (top * block[0], left * block[1]);
                let part = self.slice(0, y..y + rows * height).slice(1, x..x + columns * width);
                let band = grid.slice(0, top..top + rows).slice(1, 0..height);
                let in_blocks = band.slice(2, left..left + columns).slice(3, 0..width);
                visit(part.reshape(&[rows, height, columns, width]), in_blocks);
            }
        }
    }
}
