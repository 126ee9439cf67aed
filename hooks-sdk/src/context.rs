use crate::Tensor;
use crate::host::context;

/// This rank's number, from 0.
pub fn rank() -> usize {
    context::rank() as usize
}

/// How many ranks there are.
pub fn world_size() -> usize {
    context::world_size() as usize
}

/// How many steps came before this one.
pub fn step() -> u64 {
    context::step()
}

/// The epoch that the trainer last set, from 0.
pub fn epoch() -> u64 {
    context::epoch()
}

/// The loss scale as an f32 scalar, 1 without a scaler. Gradients are already divided by it.
pub fn loss_scale() -> Tensor {
    Tensor(context::loss_scale())
}

/// In `begin_step`, tells the host that a hook that [repeats](crate::Claims::repeats) makes other
/// calls in this step than in the last. It is then called in this step and in the next.
pub fn calls_change() {
    // Any tensor call in `begin_step` means this, and this one does nothing else.
    context::loss_scale();
}

/// A number that the trainer has set under `name`, such as the learning rate.
pub fn trainer_value(name: &str) -> Option<f64> {
    context::trainer_value(name)
}

/// How much a log message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// For the hook's author.
    Debug = 0,
    /// For a user who follows the run.
    Info = 1,
    /// Something that a user should change.
    Warning = 2,
}

/// Writes to the trainer's log.
pub fn log(level: Level, message: &str) {
    context::log(level as u32, message);
}

/// Sets a number that users see in the job's statistics.
pub fn set_metric(name: &str, value: f64) {
    context::set_metric(name, value);
}

/// Adds to a metric that starts at 0, and returns the total.
pub fn add_metric(name: &str, amount: f64) -> f64 {
    context::add_metric(name, amount)
}

/// Fails the hook on every rank, with `message` as the cause.
pub fn fail(message: &str) -> ! {
    context::fail(message);
    std::process::abort()
}
