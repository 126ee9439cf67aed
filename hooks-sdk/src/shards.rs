//! Cuts matrices into tiles, and shares their rows out evenly among the ranks.

use std::ops::Range;

/// A shard may end this share of its size away from its even end, if that cuts fewer tiles.
const SLACK: u64 = 512;

/// A matrix, and the sides of its whole tiles.
#[derive(Clone, Copy, Debug)]
pub struct Tiled {
    pub shape: [usize; 2],
    pub tile: [usize; 2],
}

/// Tiles of one size that fill a rectangle of a matrix, in reading order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiles {
    pub corner: [usize; 2],
    /// How many there are down and across, and their height and width.
    pub shape: [usize; 4],
}

/// Whole tiles in one shard, or some rows of one tile.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub matrix: usize,
    pub shard: usize,
    pub tiles: Tiles,
    /// Those of each tile.
    pub rows: Range<usize>,
    /// The place of its first element in an order of the matrix that no shard's end changes.
    pub position: usize,
}

impl Tiled {
    /// The whole tiles, and the smaller ones at the right edge, at the bottom and in the corner.
    fn regions(self) -> impl Iterator<Item = Tiles> {
        let stretches = move |axis: usize| {
            let (size, side) = (self.shape[axis], self.tile[axis]);
            let all = [(0, size / side, side), (size - size % side, 1, size % side)];
            all.into_iter().filter(|(_, count, side)| count * side > 0)
        };
        stretches(0).flat_map(move |(top, down, height)| {
            stretches(1).map(move |(left, across, width)| Tiles {
                corner: [top, left],
                shape: [down, across, height, width],
            })
        })
    }
}

impl Tiles {
    /// How many rows all its tiles have.
    fn rows(self) -> usize {
        self.shape[..3].iter().product()
    }

    /// The end of a band of tiles near the element `wanted`, or else of a tile, or else of a row.
    fn rows_up_to(self, wanted: u64, slack: u64) -> usize {
        let [_, across, height, width] = self.shape.map(|size| size as u64);
        let nearest = |rows: u64| (wanted + rows * width / 2) / (rows * width) * rows;
        let is_near = |rows: &u64| (rows * width).abs_diff(wanted) <= slack;
        let rows = [across * height, height].map(nearest).into_iter().find(is_near);
        rows.unwrap_or(nearest(1)).min(self.rows() as u64) as usize
    }

    /// The largest rectangle that starts these rows, and which rows of its tiles it has.
    fn first_part(self, rows: Range<usize>) -> (Self, Range<usize>) {
        let [_, across, height, width] = self.shape;
        let (tile, row, whole) = (rows.start / height, rows.start % height, rows.len() / height);
        let (band, column) = (tile / across, tile % across);
        let (counts, rows) = match (row, column) {
            (0, 0) if whole >= across => ([whole / across, across], 0..height),
            (0, _) if whole > 0 => ([1, whole.min(across - column)], 0..height),
            _ => ([1, 1], row..height.min(row + rows.len())),
        };
        let corner = [self.corner[0] + band * height, self.corner[1] + column * width];
        (Self { corner, shape: [counts[0], counts[1], height, width] }, rows)
    }
}

impl Run {
    /// That of its elements.
    pub fn shape(&self) -> [usize; 4] {
        let [down, across, _, width] = self.tiles.shape;
        [down, across, self.rows.len(), width]
    }
}

/// Covers the matrices in order, and gives each shard about as many elements.
pub fn cut(matrices: &[Tiled], shards: usize) -> Vec<Run> {
    let total: u64 = matrices.iter().map(|each| each.shape[0] as u64 * each.shape[1] as u64).sum();
    let slack = total / shards as u64 / SLACK;
    let (mut runs, mut shard, mut done) = (Vec::new(), 0, 0);
    for (matrix, tiled) in matrices.iter().enumerate() {
        let mut position = 0;
        for region in tiled.regions() {
            let (mut row, width) = (0, region.shape[3]);
            while row < region.rows() {
                let even_end = total * (shard as u64 + 1) / shards as u64;
                let end = match shard + 1 == shards {
                    true => region.rows(),
                    false => region.rows_up_to(even_end.saturating_sub(done), slack),
                };
                while row < end {
                    let (tiles, rows) = region.first_part(row..end);
                    let count = tiles.shape[0] * tiles.shape[1] * rows.len();
                    runs.push(Run { matrix, shard, tiles, rows, position });
                    (row, position) = (row + count, position + count * width);
                }
                shard += usize::from(row < region.rows());
            }
            done += (region.rows() * width) as u64;
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPES: [[usize; 2]; 6] = [[37, 53], [1, 1], [64, 48], [300, 7], [1, 500], [160, 160]];

    /// For each element of each matrix, its shard and its position.
    fn places(tile: [usize; 2], shards: usize) -> Vec<Vec<(usize, usize)>> {
        let mut all = SHAPES.map(|[n, m]| vec![None; n * m]);
        for run in cut(&SHAPES.map(|shape| Tiled { shape, tile }), shards) {
            let (Tiles { corner: [top, left], shape }, mut position) = (run.tiles, run.position);
            let [down, across, height, width] = shape;
            for tile in 0..down * across {
                for row in run.rows.clone().map(|row| top + tile / across * height + row) {
                    let first = row * SHAPES[run.matrix][1] + left + tile % across * width;
                    for place in &mut all[run.matrix][first..first + width] {
                        assert_eq!(place.replace((run.shard, position)), None);
                        position += 1;
                    }
                }
            }
        }
        all.map(|matrix| matrix.into_iter().map(Option::unwrap).collect()).into()
    }

    #[test]
    fn shards_are_even_and_cover_each_element_once_at_a_position_of_its_own() {
        for tile in [[16, 16], [1, 32], [7, 7], [128, 128]] {
            let alone = places(tile, 1).concat();
            for shards in [2, 3, 8, 64, 5000] {
                let (places, mut sizes) = (places(tile, shards).concat(), vec![0; shards]);
                places.iter().for_each(|&(shard, _)| sizes[shard] += 1);
                let most = places.len() / shards * 101 / 100 + tile[1] + 1;
                assert!(sizes.iter().all(|&size| size <= most), "{tile:?}: {sizes:?}");
                assert!(places.iter().zip(&alone).all(|(a, b)| a.1 == b.1), "{tile:?}, {shards}");
            }
        }
    }

    #[test]
    fn a_large_matrix_is_cut_between_tiles() {
        let matrix = [Tiled { shape: [5632, 2048], tile: [128, 128] }];
        assert_eq!(cut(&matrix, 4).len(), 4);
        assert!(cut(&matrix, 8).iter().all(|run| run.rows == (0..128)));
    }
}
