//! A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero.
//!
//! `torch.set_flush_denormal`, or loading a library built with `-ffast-math`, changes it, and new
//! threads inherit it. Ranks must get the same bits, so all of the host's arithmetic runs in the
//! standard mode.

use std::cell::Cell;
use std::marker::PhantomData;

use register::{Mode, STANDARD};

thread_local! {
    /// The mode that the thread came into gradhook with, while it is here.
    static CALLERS: Cell<Option<Mode>> = const { Cell::new(None) };
}

/// Puts the earlier mode back when it is dropped.
#[must_use]
pub struct Guard {
    earlier: Mode,
    is_outermost: bool,
    stays_on_its_thread: PhantomData<*const ()>,
}

/// Rounds to nearest, keeps subnormals and raises no signal. It takes nanoseconds, and may nest.
pub fn standard() -> Guard {
    let (earlier, is_outermost) = (register::get(), CALLERS.get().is_none());
    if is_outermost {
        CALLERS.set(Some(earlier));
    }
    register::set(STANDARD);
    Guard { earlier, is_outermost, stays_on_its_thread: PhantomData }
}

/// For a call back into the user's code, which may also change the mode.
pub fn callers() -> Guard {
    let earlier = register::get();
    register::set(CALLERS.get().unwrap_or(earlier));
    Guard { earlier, is_outermost: false, stays_on_its_thread: PhantomData }
}

impl Drop for Guard {
    fn drop(&mut self) {
        register::set(self.earlier);
        if self.is_outermost {
            CALLERS.set(None);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR, without the bits that record exceptions.
    pub type Mode = u32;
    pub const STANDARD: Mode = 0x1f80;
    const EXCEPTIONS: u32 = 0x3f;

    fn whole() -> u32 {
        let mut word = 0u32;
        // SAFETY: it writes only `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    pub fn get() -> Mode {
        whole() & !EXCEPTIONS
    }

    pub fn set(mode: Mode) {
        if get() != mode {
            let word = mode | whole() & EXCEPTIONS;
            // SAFETY: the mode is the one that Rust assumes, or one that this thread came with.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR.
    pub type Mode = u64;
    pub const STANDARD: Mode = 0;

    pub fn get() -> Mode {
        let mode;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn set(mode: Mode) {
        if get() != mode {
            // SAFETY: the mode is the one that Rust assumes, or one that this thread came with.
            unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = u8;
    pub const STANDARD: Mode = 0;

    pub fn get() -> Mode {
        STANDARD
    }

    pub fn set(_: Mode) {}
}
