//! The launch that ends a bucket. Its blocks leave at once unless a flag is raised.

use std::ops::Range;

use bytemuck::NoUninit;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::plan::Kind;

/// Few blocks, since they rarely have anything to do.
const SPAN: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, NoUninit)]
#[repr(u8)]
enum Role {
    Output,
    SharedState,
    PerRankState,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct SettleJob {
    halves: usize,
    len: usize,
    span: usize,
    role: Role,
    padding: [u8; 7],
}
const _: () = assert!(size_of::<SettleJob>() == 32);

impl Lowering<'_> {
    pub fn settle(&mut self) -> Result<Range<usize>> {
        let job = |id| {
            let buffer = &self.buffers[id];
            let role = match buffer.kind {
                _ if !buffer.dtype.is_float() || buffer.len == 0 => return None,
                Kind::Output { .. } => Role::Output,
                Kind::SharedState if buffer.written => Role::SharedState,
                Kind::PerRankState if buffer.written => Role::PerRankState,
                _ => return None,
            };
            let (halves, len) = (buffer.address?, buffer.bytes() / size_of::<u16>());
            Some(SettleJob { halves, len, span: SPAN, role, padding: [0; 7] })
        };
        let mut jobs: Vec<_> = self.buffers.ids().filter_map(job).collect();
        jobs.sort_unstable_by_key(|job| job.halves);
        // A bucket's outputs become one job, and so do two buffers over the same memory.
        jobs.dedup_by(|next, job| {
            let distance = (next.halves - job.halves) / size_of::<u16>();
            let joins = next.role == job.role && distance <= job.len;
            if joins {
                job.len = job.len.max(distance + next.len);
            }
            joins
        });
        for job in &jobs {
            self.tables.level = 0;
            self.tables.add(Kernel::Settle, job, job.len.div_ceil(SPAN));
        }
        self.tables.close()
    }
}
