//! The launch that ends a bucket. Its blocks leave at once unless a flag is raised.

use super::Tables;
use crate::backend::cuda::code::{Reloc, relocatable};
use crate::backend::cuda::kernel::Kernel;
use crate::plan::Overwrite;

/// Few blocks, since they rarely have anything to do.
const SPAN: usize = 1 << 18;

relocatable! {
    struct SettleJob {
        halves: Reloc,
        len: usize,
        span: usize,
        flags: u8,
        byte: u8,
        padding: [u8; 6],
    }
}
const _: () = assert!(size_of::<SettleJob>() == 32);

pub fn overwrite(tables: &mut Tables, overwrites: &[Overwrite]) {
    for &Overwrite { slot, bytes, flags, byte } in overwrites {
        let (halves, len) = (Reloc::operand(slot), bytes / size_of::<u16>());
        let job = SettleJob { halves, len, span: SPAN, flags, byte, padding: [0; 6] };
        tables.level = 0;
        tables.add(Kernel::Settle, &job, len.div_ceil(SPAN));
    }
}
