use crate::{Bucket, OptionError, Value};

/// A compression policy. Register it with [`hook!`](crate::hook!).
///
/// Fields of `self` are only a cache: they are lost at a checkpoint or a swap. What must
/// last belongs in a state slot; see [`Scope`](crate::Scope).
pub trait Hook: Sized + 'static {
    /// The struct that [`hook!`](crate::hook!) declares.
    type Options: crate::options::Options;

    /// Checks the options, which already have the right types, and makes the hook.
    fn new(options: Self::Options) -> Result<Self, OptionError>;

    /// Writes each gradient's output: the mean of its inputs over ranks, or an estimate.
    fn reduce(&mut self, bucket: &Bucket);

    /// Runs before the first bucket of each step.
    fn begin_step(&mut self) {}

    /// What the hook promises under its options.
    fn claims(&self) -> Claims {
        Claims::default()
    }

    /// Options that make the hook compress at once on a small model.
    fn trial_options() -> Vec<(&'static str, Value)> {
        Vec::new()
    }
}

/// What a hook tells the host about itself. The default claims nothing.
#[derive(Clone, Debug, Default)]
pub struct Claims(pub(crate) Vec<(&'static str, Value)>);

impl Claims {
    /// The output already holds momentum, so the optimizer must not add its own.
    pub fn applies_momentum(self, yes: bool) -> Self {
        self.with("applies-momentum", Value::Boolean(yes))
    }

    /// Outputs so far + mean residual = mean inputs so far.
    pub fn conserves(self, yes: bool) -> Self {
        self.with("conserves", Value::Boolean(yes))
    }

    /// The output is not meant to have the mean's size: it is signs or a sum, say, or clipped.
    pub fn rescales(self, yes: bool) -> Self {
        self.with("rescales", Value::Boolean(yes))
    }

    /// A learning rate that suits this hook on the built-in digits workload.
    pub fn learning_rate(self, rate: f64) -> Self {
        self.with("learning-rate", Value::Number(rate))
    }

    /// Steps before this one are not compressed.
    pub fn first_compressed_step(self, step: u64) -> Self {
        let step = i64::try_from(step).unwrap_or(i64::MAX);
        self.with("first-compressed-step", Value::Integer(step))
    }

    /// `reduce` makes the same calls for the same bucket in every step, so the host may replay
    /// them and not call it. They may change with the epoch, with a trainer's value, at the first
    /// compressed step, and after [`calls_change`](crate::calls_change).
    ///
    /// A replay draws new random tensors, and adds to and sets metrics as the recorded call did.
    /// A call that reads, logs or takes random bits is never replayed.
    pub fn repeats(self, yes: bool) -> Self {
        self.with("repeats", Value::Boolean(yes))
    }

    /// Its results depend on the ranks' residuals only through their mean, as PowerSGD's do. Each
    /// rank's own may then grow without bound, so the host replaces large ones by that mean.
    pub fn linear(self, yes: bool) -> Self {
        self.with("linear", Value::Boolean(yes))
    }

    /// The residual stays within a few percent of one input, so outer momentum is safe with it.
    pub fn small_residual(self, yes: bool) -> Self {
        self.with("small-residual", Value::Boolean(yes))
    }

    /// It reads [`timings`](crate::timings), which the host measures only for such hooks.
    pub fn reads_timings(self, yes: bool) -> Self {
        self.with("reads-timings", Value::Boolean(yes))
    }

    /// It may use other collectives than all-reduces, even if it starts with those. On a cluster
    /// it then runs between nodes.
    pub fn may_gather(self, yes: bool) -> Self {
        self.with("may-gather", Value::Boolean(yes))
    }

    fn with(mut self, name: &'static str, value: Value) -> Self {
        self.0.push((name, value));
        self
    }
}
