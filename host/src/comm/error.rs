//! The two kinds of error in a step. Neither converts to the other.

use crate::Error;

pub type Local<T> = Result<T, LocalError>;
pub type Agreed<T> = Result<T, AgreedError>;

/// An error that only this rank has. The others wait for it until it goes to [`Comm::agree`].
///
/// [`Comm::agree`]: super::Comm::agree
#[doc(hidden)]
#[derive(Debug)]
pub struct LocalError {
    pub(super) error: Error,
    /// The other ranks read no header there.
    pub(super) is_in_collectives: bool,
}

impl LocalError {
    pub(crate) fn in_collectives(error: Error) -> Self {
        Self { error, is_in_collectives: true }
    }
}

impl From<Error> for LocalError {
    fn from(error: Error) -> Self {
        Self { error, is_in_collectives: false }
    }
}

/// An error that leaves no rank waiting for a header. Only [`Comm`](super::Comm) makes one.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct AgreedError {
    pub(super) error: Error,
    /// How many ranks have refused a bucket.
    pub(super) refusals: usize,
    /// Nothing can mend it, as when the transports are given up.
    pub(super) is_final: bool,
}

impl AgreedError {
    pub(crate) fn error(&self) -> &Error {
        &self.error
    }

    /// Whether plain averaging could succeed where this has failed.
    pub(crate) fn allows_fallback(&self) -> bool {
        is_the_hooks(&self.error) && self.refusals == 0 && !self.is_final
    }
}

pub(super) fn is_the_hooks(error: &Error) -> bool {
    matches!(error, Error::Hook(_) | Error::OutOfMemory(_))
}

/// For the public API and the sandbox. If it comes back as a [`LocalError`], `agree` sends nothing.
impl From<AgreedError> for Error {
    fn from(agreed: AgreedError) -> Self {
        agreed.error
    }
}
