//! Signal handlers belong to the user's process.

use crate::support::*;

/// As `faulthandler.disable()` does in Python, if it was enabled before the hook was loaded.
#[test]
fn traps_are_contained_once_all_handlers_are_removed() {
    for (fault, cause) in [
        ("trap", "unreachable"),
        ("out_of_bounds", "out of bounds memory access"),
        ("division_by_zero", "divide by zero"),
        ("recursion", "guest_stack_bytes"),
    ] {
        let mut group = Group::new(&misbehaving(fault), &model(&[&[8]]), 2);
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            // SAFETY: no test relies on a handler.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        assert_mentions(group.failing_step(0), &[cause]);
    }
}
