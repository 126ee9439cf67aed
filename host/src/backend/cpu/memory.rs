use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::backend::Memory;
use crate::{Error, Result, text};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, and hands out only the address.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let exhausted = || {
            Error::OutOfMemory(format!(
                "out of memory for {} of hook tensors; free some, or use smaller buckets or a hook with less state",
                text::bytes(bytes as f64)
            ))
        };
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { CACHE_LINE };
        let layout = Layout::from_size_align(bytes.max(1), alignment).map_err(|_| exhausted())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(exhausted)?;
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // Passes stream through this memory, and would otherwise miss the TLB every 4 KiB.
            // SAFETY: the range is inside the allocation, and advice changes no contents.
            unsafe {
                libc::madvise(start.as_ptr().cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE)
            };
        }
        // Writing also commits the pages, so a shortage shows now and not in mid-run.
        // SAFETY: the allocation has at least `bytes` bytes.
        unsafe { start.write_bytes(0, bytes) };
        Ok(Self { start, layout })
    }
}

impl Memory for HostMemory {
    fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// A thread's reusable working space, aligned to cache lines.
#[derive(Default)]
pub struct Workspace(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through pointers")] [u8; CACHE_LINE]);

impl Workspace {
    /// Room for `count` values. Growing it moves it.
    pub fn reserve<T>(&mut self, count: usize) -> *mut T {
        let lines = (count * size_of::<T>()).div_ceil(CACHE_LINE);
        if self.0.len() < lines {
            self.0.resize(lines, Line([0; CACHE_LINE]));
        }
        self.0.as_mut_ptr().cast()
    }
}
