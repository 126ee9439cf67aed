use std::sync::Arc;

/// How much a log message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// For a hook's author.
    Debug,
    /// For a user who follows the run.
    Info,
    /// Something that a user should change.
    Warning,
}

pub type Logger = Arc<dyn Fn(Level, &str) + Send + Sync>;

pub fn to_tracing() -> Logger {
    Arc::new(|level, message| match level {
        Level::Debug => tracing::debug!(target: "gradhook", "{message}"),
        Level::Info => tracing::info!(target: "gradhook", "{message}"),
        Level::Warning => tracing::warn!(target: "gradhook", "{message}"),
    })
}
