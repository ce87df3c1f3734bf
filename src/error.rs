//! The crate's one error type.

use std::fmt;

/// A policy, limiter or change that was turned down. Checks never return one.
///
/// The message names the cause and what to write instead.
///
/// ```
/// use dripgate::{ErrorKind, Policy};
///
/// let error = "0/s".parse::<Policy>().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
/// assert!(error.to_string().contains("count must be at least 1"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Policy text that cannot be read, or numbers outside the supported range.
    InvalidPolicy,
    /// A setting other than a policy is wrong.
    InvalidConfig,
    /// The table's memory could not be allocated.
    OutOfMemory,
    /// What keys have used has no meaning under the new policy.
    CannotCarryOver,
    /// The server that keeps a shared limit could not be reached, or refused the command.
    Unavailable,
    /// There is no room for another block, or for a key that is listed or moved.
    TableFull,
    /// A save is cut short, damaged, newer, or not this limiter's.
    InvalidSave,
    /// A file holds usage that the limiter did not restore, so saving over it could lose that.
    SaveConflict,
    /// A shared file is cut short, damaged, newer, or some other kind of file.
    InvalidSharedFile,
    /// A save or a shared file could not be read or written.
    Io,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The same error, with what it is about in front.
    #[cfg(any(feature = "tiers", feature = "save"))]
    pub(crate) fn of(self, subject: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{subject}: {self}"))
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `unwrap` and `main` print this form, so it leads with the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}
