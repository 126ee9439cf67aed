//! All that a guest can reach.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use super::python::Script;
use super::{Host, Recording};
use crate::error::require;
use crate::job::context::HookContext;
use crate::limits::{Limit, Limits, Meter, Scale, Usage, exceeded};
use crate::plan::View;
use crate::{Error, Result};

/// What a guest is lent for a call on a bucket.
pub struct Open {
    pub recording: Recording,
    /// A store's data can't borrow.
    host: NonNull<dyn Host>,
}

// SAFETY: it is made, used and dropped within one call, on one thread.
unsafe impl Send for Open {}

impl Open {
    /// # Safety
    ///
    /// It must be used only while `host` is borrowed.
    pub unsafe fn new(recording: Recording, host: &mut dyn Host) -> Self {
        // SAFETY: only the lifetime changes, and the caller vouches for that.
        let host = unsafe { std::mem::transmute::<&mut dyn Host, NonNull<dyn Host>>(host) };
        Self { recording, host }
    }

    pub fn split(&mut self) -> (&mut Recording, &mut dyn Host) {
        // SAFETY: see `new`.
        (&mut self.recording, unsafe { self.host.as_mut() })
    }
}

/// It is there only during a call into the guest.
#[derive(Default)]
pub struct LentContext(Option<NonNull<HookContext<'static>>>);

// SAFETY: it is set, used and cleared within one call, on one thread.
unsafe impl Send for LentContext {}

impl LentContext {
    /// # Safety
    ///
    /// It must be used only while `context` is borrowed.
    pub unsafe fn new(context: &mut HookContext) -> Self {
        Self(Some(NonNull::from(context).cast()))
    }

    pub fn get(&mut self) -> Result<&mut HookContext<'_>> {
        let outside = || Error::Hook("it called the host outside of any call".into());
        // SAFETY: see `new`.
        Ok(unsafe { self.0.ok_or_else(outside)?.cast().as_mut() })
    }
}

/// The views that a guest holds. A handle is its call's number, then an index.
#[derive(Default)]
pub struct Handles {
    views: Vec<View>,
    call: u32,
}

impl Handles {
    pub fn revoke_all(&mut self) {
        self.views.clear();
        self.call = self.call.wrapping_add(1);
    }

    pub fn issue(&mut self, view: View) -> u64 {
        self.views.push(view);
        u64::from(self.call) << 32 | (self.views.len() - 1) as u64
    }

    pub fn view(&self, handle: u64) -> Result<&View> {
        let (call, index) = ((handle >> 32) as u32, handle as u32);
        require!(
            call == 0 || call >= self.call,
            "a tensor handle was kept from an earlier call; claim state again in each bucket"
        );
        let view = self.views.get(index as usize).filter(|_| call == self.call);
        view.ok_or_else(|| Error::Hook(format!("{handle:#x} is not a tensor handle")))
    }
}

/// The time that one call into the guest has taken.
pub struct Clock {
    pub started: Instant,
    /// In reads and in earlier buckets, which is the host's time and the other ranks'.
    pub waited: Duration,
    pub ticks: u32,
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), waited: Duration::ZERO, ticks: 0 }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().saturating_sub(self.waited).as_secs_f64()
    }
}

pub struct Session {
    pub context: LentContext,
    pub name: String,
    pub limits: Limits,
    pub open: Option<Open>,
    pub handles: Handles,
    pub clock: Clock,
    pub usage: Usage,
    /// The hook has asked for a trainer's value, at some time.
    pub reads_values: bool,
    /// An estimate of the most stack that one of its functions takes, in bytes.
    pub largest_frame: usize,
    /// Only a hook in Python has one.
    pub script: Option<Script>,
    /// For calls outside any bucket.
    idle_meter: Meter,
    /// In all of the guest's memories and tables.
    memory_bytes: usize,
}

impl Session {
    pub fn new(context: &HookContext, name: String, limits: Limits) -> Self {
        let idle_meter = Meter::new(
            &limits,
            Scale { model_parameters: context.visible().len(), ..Scale::default() },
        );
        Self {
            context: LentContext::default(),
            name,
            limits,
            open: None,
            handles: Handles::default(),
            clock: Clock::start(),
            usage: Usage::default(),
            reads_values: false,
            largest_frame: 0,
            script: None,
            idle_meter,
            memory_bytes: 0,
        }
    }

    pub fn meter(&mut self) -> &mut Meter {
        self.open.as_mut().map_or(&mut self.idle_meter, |open| &mut open.recording.recorder.meter)
    }

    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let (wanted, allowed) =
            (self.memory_bytes.saturating_add(bytes), self.limits.get(Limit::GuestMemoryBytes));
        if wanted as f64 > allowed {
            return Err(exceeded(Limit::GuestMemoryBytes, allowed).into());
        }
        self.memory_bytes = wanted;
        self.usage.note(Limit::GuestMemoryBytes, wanted as f64, allowed);
        Ok(true)
    }
}

impl wasmtime::ResourceLimiter for Session {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))
    }

    /// A hook in Rust needs 3, and one in Python up to 40.
    fn instances(&self) -> usize {
        64
    }

    fn tables(&self) -> usize {
        64
    }

    /// Each reserves address space that `guest_memory_bytes` doesn't count.
    fn memories(&self) -> usize {
        4
    }
}
