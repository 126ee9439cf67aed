//! One launch that sums memory, for ranks to compare.

use std::ops::Range;

use bytemuck::NoUninit;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::kernel::Kernel;

const SPAN: usize = 1 << 16;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ChecksumJob {
    halves: usize,
    sums: usize,
    len: usize,
    span: usize,
}
const _: () = assert!(size_of::<ChecksumJob>() == 32);

impl Lowering<'_> {
    /// Returns the launches, and the addresses of the sums.
    pub fn checksum(&mut self, regions: &[Range<usize>]) -> Result<(Range<usize>, Range<usize>)> {
        let len = |region: &Range<usize>| region.len() / size_of::<u16>();
        let blocks = |region| len(region).div_ceil(SPAN);
        let first =
            self.tables.workspace(regions.iter().map(blocks).sum::<usize>() * size_of::<u64>());
        let mut sums = first;
        for region in regions {
            let job = ChecksumJob { halves: region.start, sums, len: len(region), span: SPAN };
            self.tables.level = 0;
            self.tables.add(Kernel::Checksum, &job, blocks(region));
            sums += blocks(region) * size_of::<u64>();
        }
        Ok((self.tables.close()?, first..sums))
    }
}
