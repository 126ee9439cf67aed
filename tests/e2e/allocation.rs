//! A steady step allocates nothing near the size of a gradient.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gradhook::Bucket;

use crate::support::*;

thread_local! {
    /// Per thread, so that other tests don't count. One rank works only on its caller's thread.
    static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got it from the system's allocator.
        unsafe { System.dealloc(address, layout) }
    }
}

#[test]
fn a_steady_step_allocates_far_less_than_a_gradient() {
    const WARM_UP_STEPS: u64 = 4;
    let parameters = model(&[&[1024, 1024], &[1024], &[512, 256, 3, 3]]);
    let gradient_bytes = 4 * parameters[0].numel();
    for hook in BUILTINS {
        let config = match hook {
            "dgc" => builtin(hook).option("compress_ratio", 0.001),
            _ => builtin(hook),
        };
        let mut group = Group::new(&config, &parameters, 1);
        let mut allocated = Vec::new();
        for step in 0..WARM_UP_STEPS + 4 {
            let mut gradients = group.gradients(step).remove(0);
            ALLOCATED_BYTES.set(0);
            group.ranks[0].reduce(Bucket::new(&[0, 1, 2], &mut gradients)).unwrap();
            allocated.push(ALLOCATED_BYTES.get());
        }
        let steady = &allocated[WARM_UP_STEPS as usize..];
        let is_small = |&bytes: &usize| bytes > 0 && bytes < gradient_bytes / 16;
        assert!(steady.iter().all(is_small), "{hook} allocated {allocated:?}");
    }
}
