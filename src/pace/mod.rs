//! Adapters that pace streams, sinks, readers and writers. Start at [`Pacer`].

mod credit;
mod driver;
mod io;
#[cfg(feature = "futures")]
mod items;
mod limiters;
mod sizes;
mod streak;
mod throttle;

use std::fmt;

use crate::limiter::Route;
pub use io::Paced;
#[cfg(feature = "futures")]
pub use items::{ItemError, PacedItems};

/// One limit, or one key's, by which adapters or a client's requests are paced. A limiter's `pacer` makes one.
///
/// ```
/// use dripgate::Limiter;
/// use std::io::Write;
///
/// let bandwidth = Limiter::<str>::new("1_000_000/h".parse()?);
/// let mut upload = bandwidth.pacer("alice").writes(Vec::new());
/// upload.write_all(b"hello")?;
/// assert_eq!(upload.get_ref(), b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Adapters on one limit take turns of equal size, whether or not they come from the same pacer.
/// They follow a change of policy or tier.
#[derive(Clone)]
pub struct Pacer {
    pub(crate) route: Route,
}

impl Pacer {
    /// Paces what is read from `io`, at a token a byte. Writes pass through.
    pub fn reads<T>(&self, io: T) -> Paced<T> {
        Paced::reads(io, self.route.clone())
    }

    /// Paces what is written to `io`, at a token a byte. Reads pass through, so
    /// `up.writes(down.reads(socket))` gives each direction its own limit.
    pub fn writes<T>(&self, io: T) -> Paced<T> {
        Paced::writes(io, self.route.clone())
    }

    /// Paces the items that `stream` yields, each at its `cost`.
    #[cfg(feature = "futures")]
    pub fn stream<S, F>(&self, stream: S, cost: F) -> PacedItems<S, S::Item, F>
    where
        S: futures_core::Stream,
        F: FnMut(&S::Item) -> u64,
    {
        PacedItems::new(stream, cost, self.route.clone())
    }

    /// Paces the items that are sent to `sink`, each at its `cost`.
    #[cfg(feature = "futures")]
    pub fn sink<S, T, F>(&self, sink: S, cost: F) -> PacedItems<S, T, F>
    where
        S: futures_sink::Sink<T>,
        F: FnMut(&T) -> u64,
    {
        PacedItems::new(sink, cost, self.route.clone())
    }
}

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pacer").field("policy", &self.route.policy()).finish()
    }
}
