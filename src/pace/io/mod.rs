//! Paced readers and writers. Each family of traits forwards to `read.rs` and `write.rs`.

mod blocking;
#[cfg(feature = "futures")]
mod futures;
mod read;
#[cfg(feature = "tokio")]
mod tokio;
mod write;

use std::{fmt, io};

use crate::algorithm::Outcome;
use crate::decision::Decision;
use crate::limiter::Route;
use read::ReadPacing;
use write::WritePacing;

/// A reader or writer that is paced in one direction, from [`Pacer::reads`](super::Pacer::reads) or
/// [`Pacer::writes`](super::Pacer::writes).
///
/// It has std's `Read` and `Write`, and with the `tokio` or `futures` feature that crate's
/// `AsyncRead` and `AsyncWrite`. Those need `T: Unpin`, which `Box::pin` gives to any type.
///
/// A read is made first and handed over once it is paid for, so neither an idle reader nor the end
/// of the input waits for the limit. A write is paid for first, and what the writer does not take is
/// refunded. Either may be short. std's calls sleep even on a non-blocking socket. After a
/// pending or failed write, the next offers the writer at least as many bytes, as OpenSSL requires.
///
/// # Errors
///
/// When waiting cannot help, the error holds the [`Decision`]. Its kind is `PermissionDenied` under
/// the `blocked` policy and `ResourceBusy` for a full table. No data is lost, and the call may be
/// made again.
///
/// # Cancel safety
///
/// A pending write has written nothing, and a pending read keeps its bytes for the next. The adapter
/// keeps its place in the queue for its next call; dropping it gives back all that it has not spent.
///
/// # Panics
///
/// Without the `any-runtime` feature, if an async call has to sleep outside a tokio runtime that has
/// its timer enabled.
pub struct Paced<T> {
    inner: T,
    /// Boxed, so that a paced socket is about as cheap to move as a bare one.
    pacing: Box<Pacing>,
}

enum Pacing {
    Reads(ReadPacing),
    Writes(WritePacing),
}

impl<T> Paced<T> {
    pub(super) fn reads(inner: T, route: Route) -> Self {
        Self { inner, pacing: Box::new(Pacing::Reads(ReadPacing::new(route))) }
    }

    pub(super) fn writes(inner: T, route: Route) -> Self {
        Self { inner, pacing: Box::new(Pacing::Writes(WritePacing::new(route))) }
    }

    /// The reader or writer.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The reader or writer. What moves through it directly is not charged.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// The reader or writer. After a read that was cancelled or refused, use
    /// [`into_parts`](Self::into_parts), since this drops any bytes that are still held.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// The reader or writer, and the bytes that were read from it but not yet handed over.
    pub fn into_parts(self) -> (T, Vec<u8>) {
        match *self.pacing {
            Pacing::Reads(reads) => (self.inner, reads.into_held()),
            Pacing::Writes(_) => (self.inner, Vec::new()),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Paced<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Paced").field("inner", &self.inner).finish_non_exhaustive()
    }
}

fn refused(decision: Decision) -> io::Error {
    let kind = match decision.outcome() {
        Outcome::Blocked => io::ErrorKind::PermissionDenied,
        Outcome::TableFull => io::ErrorKind::ResourceBusy,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, decision)
}
