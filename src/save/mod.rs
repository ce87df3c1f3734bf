//! Usage that survives a restart. `docs/saved-format.md` describes the bytes.

mod envelope;
mod fields;
mod file;
mod limiter;
mod part;
mod record;
mod section;

use std::fmt;
use std::io::{Read, Write};
use std::path::Path;

use crate::engine::Merged;
use crate::error::{Error, ErrorKind};
use crate::limiter::{DirectLimiter, Limiter};
use part::{Part, Together};
use sealed::{Listed, Parts};

/// A limiter, or a tuple or `Vec` of them, whose usage and blocks can outlive the process.
///
/// ```
/// use dripgate::{Limiter, Saveable};
///
/// let build = || Limiter::<str>::builder("1000/d".parse()?).saveable("example").build();
/// let (before, after) = (build()?, build()?);
/// assert!(before.check_n("alice", 900).is_allowed());
///
/// let mut saved = Vec::new();
/// before.save(&mut saved)?;
/// assert_eq!(after.restore(&saved[..])?.restored, 1);
/// assert_eq!(after.peek("alice").remaining(), 100);
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// A limiter with keys must be built [`saveable`](crate::Builder::saveable). Limiters are matched to
/// their saves by name, so those that are saved together need different ones. A save holds no keys,
/// but the seed of their hashes: keep it from clients.
pub trait Saveable: Parts {
    /// Writes the keys that are in debt, and the blocks. Checks go on meanwhile, and each key is read
    /// at its own instant. The save is put together in memory first, so a slow `writer` delays nothing.
    fn save(&self, writer: impl Write) -> Result<(), Error> {
        envelope::write(&Together::of(self)?.body(), writer)
    }

    /// Reads one save, and raises each key's usage to what is left of it by now. It lowers none, and
    /// evicts no key. The count, rate and `max_keys` may have changed.
    ///
    /// It fails, and changes nothing, on a save that is cut short, damaged, newer or of other
    /// limiters, if keys would hash differently, or if usage cannot carry over to today's policy.
    fn restore(&self, reader: impl Read) -> Result<Restored, Error> {
        let together = Together::of(self)?;
        let (version, body) = envelope::read(reader)?;
        together.restore(version, &body)
    }

    /// [`save`](Self::save)s to a file that only its owner can read, which replaces `path` once it
    /// is whole and on disk. A crash meanwhile leaves the last save, and perhaps a part of the new one
    /// beside it, which a save an hour later removes.
    ///
    /// It fails with [`SaveConflict`](ErrorKind::SaveConflict), and keeps the file, if that holds usage
    /// and the limiter has never restored, or is damaged or foreign and no restore has reported that.
    /// If another process has saved there since this one read or wrote it, each key keeps the
    /// higher of its two usages. That is reported once, with the same kind.
    fn save_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        Together::of(self)?.save_file(&file::target(path)).map_err(|error| error.of(path.display()))
    }

    /// [`restore`](Self::restore)s from a file. `None` if there is none yet, as at the first start.
    ///
    /// If the file gives a limiter no seed, that comes from a small file beside it, whose name ends
    /// in `.seed`. The first process to need it creates it, so that all of them can merge their saves.
    fn restore_file(&self, path: impl AsRef<Path>) -> Result<Option<Restored>, Error> {
        let path = path.as_ref();
        Together::of(self)?.restore_file(path).map_err(|error| error.of(path.display()))
    }
}

/// What became of the keys in a save. It prints as one line for a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Keys whose usage counts again.
    pub restored: u64,
    /// Keys that have recovered meanwhile.
    pub recovered: u64,
    /// Keys and blocks that there was no room for.
    pub left_out: u64,
    /// Keys of a limiter that is no longer there.
    pub unmatched: u64,
    /// Blocks that are in force again.
    pub blocks: u64,
}

impl Restored {
    fn count(&mut self, merged: Merged) {
        *match merged {
            Merged::Stored => &mut self.restored,
            Merged::Recovered => &mut self.recovered,
            Merged::NoRoom => &mut self.left_out,
        } += 1;
    }
}

impl fmt::Display for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { restored, recovered, left_out, unmatched, blocks } = self;
        write!(
            f,
            "keys restored: {restored}, recovered meanwhile: {recovered}, left out for lack of \
             room: {left_out}, unmatched: {unmatched}; blocks restored: {blocks}"
        )
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidSave, message)
}

mod sealed {
    #[allow(missing_debug_implementations, reason = "no user can name it")]
    pub struct Listed<'a>(pub(super) Vec<&'a dyn super::Part>);

    pub trait Parts {
        fn list<'a>(&'a self, listed: &mut Listed<'a>);
    }
}

macro_rules! saveable {
    ([$($generics:tt)*] $type:ty, |$this:ident, $listed:ident| $list:expr) => {
        impl<$($generics)*> Saveable for $type {}

        impl<$($generics)*> Parts for $type {
            fn list<'a>(&'a self, $listed: &mut Listed<'a>) {
                let $this = self;
                $list
            }
        }
    };
}

macro_rules! saveable_tuples {
    ($last:ident) => {};
    ($first:ident $($rest:ident)+) => {
        saveable!([$first: Saveable, $($rest: Saveable),+] ($first, $($rest),+), |all, listed| {
            #[allow(non_snake_case)]
            let ($first, $($rest),+) = all;
            $first.list(listed);
            $($rest.list(listed);)+
        });
        saveable_tuples!($($rest)+);
    };
}

saveable!([] DirectLimiter, |limiter, listed| listed.0.push(limiter));
saveable!([K: ?Sized] Limiter<K>, |limiter, listed| listed.0.push(limiter));
#[cfg(feature = "tiers")]
saveable!([K: ToOwned<Owned: std::hash::Hash + Eq> + ?Sized] crate::TieredLimiter<K>, |limiter, listed| {
    listed.0.push(&*limiter.state)
});
saveable!([T: Saveable + ?Sized] &T, |limiters, listed| T::list(limiters, listed));
saveable!([T: Saveable] Vec<T>, |all, listed| all.iter().for_each(|one| one.list(listed)));
saveable_tuples!(A B C D E F G H);
