//! Takes buckets in main memory to the reducer's GPU and back.

use crate::backend::Arena;
use crate::executor::Lane;
use crate::{Bucket, Result};

/// A bucket's gradients, and their copy on the device.
pub struct Staged {
    home: usize,
    copy: usize,
    bytes: usize,
}

/// Points the buckets at their copies, which last until the next call.
pub fn copy_in(arena: &mut Arena, lane: &mut Lane, buckets: &mut [Bucket]) -> Result<Vec<Staged>> {
    arena.reset(&*lane.backend)?;
    let stage = |bucket: &mut Bucket| {
        let (home, bytes) = (bucket.address, bucket.bytes());
        bucket.address = arena.allocate(&*lane.backend, bytes)?;
        // SAFETY: a bucket that is not on the device borrows this slice, and the copy fits.
        unsafe {
            lane.backend.copy_in(bucket.address, std::slice::from_raw_parts(home as _, bytes))
        }?;
        Ok(Staged { home, copy: bucket.address, bytes })
    };
    buckets.iter_mut().filter(|bucket| !bucket.is_on_device).map(stage).collect()
}

/// # Safety
///
/// The gradients must still be borrowed, and their copies must be the latest.
pub unsafe fn copy_out(lane: &mut Lane, staged: &[Staged]) -> Result<()> {
    staged.iter().try_for_each(|&Staged { home, copy, bytes }| {
        lane.wait()?;
        // SAFETY: the caller vouches for both.
        unsafe { lane.backend.copy_out(copy, std::slice::from_raw_parts_mut(home as _, bytes)) }
    })
}
