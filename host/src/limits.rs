//! What a hook may use, and the meter that holds it to that.

use crate::{Error, Result};

const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;

/// One key of `[limits]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    FileBytes,
    FunctionBytes,
    GuestMemoryBytes,
    GuestStackBytes,
    GuestSeconds,
    Handles,
    Ops,
    TensorBytes,
    StateBytes,
    Work,
    SentBytes,
    ReadBytes,
    LogBytes,
    TimeoutSeconds,
}

/// How much there is to reduce. Defaults grow with it, so that they stop a runaway hook
/// quickly on a small model and never get in the way on a large one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scale {
    pub world_size: usize,
    pub model_parameters: usize,
    pub model_elements: usize,
    pub bucket_elements: usize,
}

impl Limit {
    pub const ALL: [Self; 14] = [
        Self::FileBytes,
        Self::FunctionBytes,
        Self::GuestMemoryBytes,
        Self::GuestStackBytes,
        Self::GuestSeconds,
        Self::Handles,
        Self::Ops,
        Self::TensorBytes,
        Self::StateBytes,
        Self::Work,
        Self::SentBytes,
        Self::ReadBytes,
        Self::LogBytes,
        Self::TimeoutSeconds,
    ];

    pub fn key(self) -> &'static str {
        match self {
            Self::FileBytes => "file_bytes",
            Self::FunctionBytes => "function_bytes",
            Self::GuestMemoryBytes => "guest_memory_bytes",
            Self::GuestStackBytes => "guest_stack_bytes",
            Self::GuestSeconds => "guest_seconds",
            Self::Handles => "handles_per_bucket",
            Self::Ops => "ops_per_bucket",
            Self::TensorBytes => "tensor_bytes",
            Self::StateBytes => "state_bytes",
            Self::Work => "work_per_bucket",
            Self::SentBytes => "sent_bytes_per_bucket",
            Self::ReadBytes => "read_bytes_per_bucket",
            Self::LogBytes => "log_bytes_per_bucket",
            Self::TimeoutSeconds => "collective_timeout_seconds",
        }
    }

    /// The values that a config may set.
    pub fn range(self) -> std::ops::RangeInclusive<f64> {
        match self {
            Self::GuestStackBytes => 16.0 * KIB..=256.0 * MIB,
            Self::GuestSeconds | Self::TimeoutSeconds => 0.001..=1e7,
            // A handle keeps its index in 32 bits.
            Self::Handles | Self::Ops => 0.0..=1e9,
            _ => 0.0..=1e18,
        }
    }

    fn default_at(self, scale: Scale) -> f64 {
        let (ranks, parameters) = (scale.world_size as f64, scale.model_parameters as f64);
        let elements = scale.bucket_elements as f64;
        match self {
            // A component that brings its own Python interpreter is 18 MB.
            Self::FileBytes => 64.0 * MIB,
            // Compiling takes up to 2 kB of memory for each byte of a function. The built-ins'
            // longest has 19 kB.
            Self::FunctionBytes => 256.0 * KIB,
            Self::GuestMemoryBytes => 256.0 * MIB,
            Self::GuestStackBytes => 512.0 * KIB,
            // The built-ins take microseconds per parameter; the rest is for a busy machine.
            Self::GuestSeconds => 5.0 + 0.001 * parameters,
            // Enough for a hook that loops over ranks for every parameter.
            Self::Handles | Self::Ops => (100_000.0 + (200.0 + 10.0 * ranks) * parameters).min(1e9),
            // An all-gather holds a share of every rank's gradient.
            Self::TensorBytes => 256.0 * MIB + (64.0 + 48.0 * ranks) * elements,
            Self::StateBytes => 256.0 * MIB + 64.0 * scale.model_elements as f64,
            // An approximation of rank r takes about 3 r multiply-adds per element.
            Self::Work => 1e9 + (4096.0 + 64.0 * ranks) * elements,
            Self::SentBytes => 16.0 * MIB + 64.0 * elements,
            Self::ReadBytes => 16.0 * MIB,
            Self::LogBytes => 64.0 * KIB + KIB * parameters,
            // As for PyTorch's NCCL groups.
            Self::TimeoutSeconds => 600.0,
        }
    }
}

/// The limits that a config sets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits([Option<f64>; Limit::ALL.len()]);

impl Limits {
    pub fn set(&mut self, limit: Limit, value: f64) {
        self.0[limit as usize] = Some(value);
    }

    /// Takes those that `other` sets.
    pub fn overlay(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.or(*own));
    }

    pub fn configured(&self, limit: Limit) -> Option<f64> {
        self.0[limit as usize]
    }

    /// For limits that don't grow with the model.
    pub fn get(&self, limit: Limit) -> f64 {
        self.at(limit, Scale::default())
    }

    /// For a file with this much code. One with CPython has 6.5 MB, and a function of 427 kB in
    /// which the linker sets up its interpreter's data.
    pub fn function_bytes(&self, code_bytes: usize) -> f64 {
        let default = Limit::FunctionBytes.default_at(Scale::default()) + (code_bytes / 8) as f64;
        self.configured(Limit::FunctionBytes).unwrap_or(default)
    }

    fn at(&self, limit: Limit, scale: Scale) -> f64 {
        self.0[limit as usize].unwrap_or_else(|| limit.default_at(scale))
    }
}

/// What a hook has used in one bucket. Amounts are f64 so that sums and products can't wrap.
#[derive(Clone, Debug)]
pub struct Meter {
    allowed: [f64; Limit::ALL.len()],
    used: [f64; Limit::ALL.len()],
}

impl Meter {
    pub fn new(limits: &Limits, scale: Scale) -> Self {
        Self { allowed: Limit::ALL.map(|limit| limits.at(limit, scale)), used: Default::default() }
    }

    /// For work that the host does on its own account.
    pub fn unlimited() -> Self {
        Self { allowed: [f64::INFINITY; Limit::ALL.len()], used: Default::default() }
    }

    pub fn charge(&mut self, limit: Limit, amount: f64) -> Result<()> {
        self.reach(limit, self.used[limit as usize] + amount)
    }

    /// For limits on a level, not on a sum.
    pub fn reach(&mut self, limit: Limit, level: f64) -> Result<()> {
        self.observe(limit, level);
        let allowed = self.allowed[limit as usize];
        if level > allowed { Err(exceeded(limit, allowed)) } else { Ok(()) }
    }

    /// Notes a level without enforcing the limit.
    pub fn observe(&mut self, limit: Limit, level: f64) {
        self.used[limit as usize] = self.used[limit as usize].max(level);
    }
}

pub fn exceeded(limit: Limit, allowed: f64) -> Error {
    let key = limit.key();
    Error::Hook(format!(
        "it passed the limit {key} = {allowed}; if you trust the hook, raise that under [limits]"
    ))
}

/// For each limit, the closest that a hook has come to it.
#[derive(Clone, Debug, Default)]
pub struct Usage([Option<Peak>; Limit::ALL.len()]);

#[derive(Clone, Copy, Debug)]
pub struct Peak {
    pub used: f64,
    pub allowed: f64,
}

impl Usage {
    pub fn note(&mut self, limit: Limit, used: f64, allowed: f64) {
        let peak = &mut self.0[limit as usize];
        if peak.is_none_or(|peak| used * peak.allowed > peak.used * allowed) {
            *peak = Some(Peak { used, allowed });
        }
    }

    pub fn absorb(&mut self, meter: &Meter) {
        for limit in Limit::ALL {
            self.note(limit, meter.used[limit as usize], meter.allowed[limit as usize]);
        }
    }

    /// None before the first bucket, and for the stack and the timeout, which are not measured.
    pub fn peak(&self, limit: Limit) -> Option<Peak> {
        self.0[limit as usize]
            .filter(|_| !matches!(limit, Limit::GuestStackBytes | Limit::TimeoutSeconds))
    }
}
