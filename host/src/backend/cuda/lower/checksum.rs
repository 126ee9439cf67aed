//! One launch that sums memory, for ranks to compare.

use std::ops::Range;

use super::Tables;
use crate::Result;
use crate::backend::cuda::code::{Code, Reloc, relocatable};
use crate::backend::cuda::kernel::Kernel;

const SPAN: usize = 1 << 16;

relocatable! {
    struct ChecksumJob {
        halves: usize,
        sums: Reloc,
        len: usize,
        span: usize,
    }
}
const _: () = assert!(size_of::<ChecksumJob>() == 32);

/// Returns the code, and where it leaves the sums in the working memory.
pub fn checksum(regions: &[Range<usize>]) -> Result<(Code, Range<usize>)> {
    let (mut tables, mut end) = (Tables::default(), 0);
    for region in regions {
        let len = region.len() / size_of::<u16>();
        let job =
            ChecksumJob { halves: region.start, sums: Reloc::workspace(end), len, span: SPAN };
        tables.level = 0;
        tables.add(Kernel::Checksum, &job, len.div_ceil(SPAN));
        end += len.div_ceil(SPAN) * size_of::<u64>();
    }
    tables.workspace(end);
    Ok((tables.end_segment()?, 0..end))
}
