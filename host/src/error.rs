/// What can go wrong. Once ranks are connected, they all get the same error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// A config file or a hook's option is wrong.
    #[error("{0}")]
    Config(String),
    /// A hook's file is missing, damaged, not a hook, or not the one that was pinned.
    #[error("{0}")]
    HookFile(String),
    /// The caller's arguments are wrong.
    #[error("{0}")]
    Usage(String),
    /// A checkpoint is missing, damaged or of another model, or can't be written.
    #[error("{0}")]
    Checkpoint(String),
    /// Ranks differ in their parameters, hook, options, step or buckets.
    #[error("{0}")]
    Mismatch(String),
    /// The hook trapped, passed a limit, or did not call the same collectives on all ranks.
    #[error("{0}")]
    Hook(String),
    /// Memory for a hook's tensors could not be had.
    #[error("{0}")]
    OutOfMemory(String),
    /// A peer is dead or absent, or the link failed.
    #[error("{0}")]
    Transport(String),
    /// A GPU or its driver failed.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// The same kind of error with another message.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        let (Self::Config(message)
        | Self::HookFile(message)
        | Self::Usage(message)
        | Self::Checkpoint(message)
        | Self::Mismatch(message)
        | Self::Hook(message)
        | Self::OutOfMemory(message)
        | Self::Transport(message)
        | Self::Device(message)) = &mut self;
        *message = reword(message);
        self
    }
}

/// A result with gradhook's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Fails the hook unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Hook(format!($($message)*)));
        }
    };
}

pub(crate) use require;
