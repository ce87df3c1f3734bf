//! A save on disk.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::error::{Error, ErrorKind};
use crate::limiter::portable::Seed;
use crate::sync::unpoisoned;

const UNFINISHED: &str = ".dripgate-tmp";
/// As many as Linux follows.
const MOST_LINKS: usize = 40;
/// Another process may be writing one that is newer.
const ABANDONED: Duration = Duration::from_secs(3_600);

pub(super) fn failed(verb: &str, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {verb} the save: {cause}"))
}

pub(super) fn open(path: &Path) -> Result<Option<File>, Error> {
    match File::open(path) {
        // Without the folder it is a mistake, which would otherwise show only at the first save.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && folder(path).is_dir() => Ok(None),
        opened => opened.map(Some).map_err(|cause| failed("open", cause)),
    }
}

/// The file that `path` leads to, whether or not it exists yet. A link stays, and its target is written.
pub(super) fn target(path: &Path) -> PathBuf {
    let followed = |link: &PathBuf| Some(folder(link).join(link.read_link().ok()?));
    let last = std::iter::successors(Some(path.to_owned()), followed).take(MOST_LINKS).last();
    let last = last.unwrap_or_else(|| path.into());
    folder(&last)
        .canonicalize()
        .ok()
        .zip(last.file_name())
        .map_or(last.clone(), |(folder, name)| folder.join(name))
}

/// Keeps other saves to the folder of `path` away, in this process and in others, until it is dropped.
pub(super) fn lock(path: &Path) -> impl Sized {
    /// So that a timer's save cannot land on top of the later one at shutdown.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let turn = unpoisoned(ONE_AT_A_TIME.lock());
    // Where a folder cannot be locked, only saves in the very same moment can miss each other.
    (File::open(folder(path)).and_then(|folder| folder.lock().map(|()| folder)), turn)
}

pub(super) fn replace(
    path: &Path,
    write: impl FnOnce(&mut File) -> Result<(), Error>,
) -> Result<(), Error> {
    remove_leftovers(path);
    let mut file = unfinished(path).map_err(|cause| failed("create", cause))?;
    write(file.as_file_mut())?;
    let put_in_place = || {
        file.as_file().sync_all()?;
        file.persist(path)?;
        // The new name is on disk only once its folder is.
        if cfg!(unix) { unless_unsupported(File::open(folder(path))?.sync_all()) } else { Ok(()) }
    };
    put_in_place().map_err(not_replaced)
}

/// The seed in the file beside the save at `path`, which is `drawn` for whoever asks first. `None`
/// where that file cannot be had: a restore needs no right to write, and a save reports its own errors.
pub(super) fn common_seed(path: &Path, drawn: &Seed) -> Option<Seed> {
    let mut name = path.as_os_str().to_owned();
    name.push(".seed");
    let read = || {
        let mut words = Seed::default().map(u64::to_le_bytes);
        File::open(&name)?.read_exact(words.as_flattened_mut())?;
        io::Result::Ok(words.map(u64::from_le_bytes))
    };
    let create = || {
        let mut file = unfinished(path)?;
        file.write_all(drawn.map(u64::to_le_bytes).as_flattened())?;
        file.as_file().sync_all()?;
        // It gets its name whole, and only if no other process was first.
        io::Result::Ok(file.persist_noclobber(&name)?)
    };
    read().or_else(|_| create().map(|_| *drawn)).or_else(|_| read()).ok()
}

/// A file beside `path` that only its owner can read.
fn unfinished(path: &Path) -> io::Result<NamedTempFile> {
    let name = path.file_name().unwrap_or_default();
    tempfile::Builder::new().prefix(name).suffix(UNFINISHED).tempfile_in(folder(path))
}

/// Some file systems cannot sync a folder, and the save is whole all the same.
fn unless_unsupported(synced: io::Result<()>) -> io::Result<()> {
    synced.or_else(|cause| match cause.kind() {
        io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => Ok(()),
        _ => Err(cause),
    })
}

fn not_replaced(cause: io::Error) -> Error {
    if cause.kind() != io::ErrorKind::ResourceBusy {
        return failed("write", cause);
    }
    let message = "cannot replace the save, since the file itself is a mount; mount the folder that it is in instead";
    Error::new(ErrorKind::Io, message)
}

/// Removes what crashes have left. It is only tidying, so its errors are no save's.
fn remove_leftovers(path: &Path) {
    let ours = path.file_name().unwrap_or_default().as_encoded_bytes();
    for entry in folder(path).read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().into_encoded_bytes();
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if name.starts_with(ours)
            && name.ends_with(UNFINISHED.as_bytes())
            && age() > Some(ABANDONED)
        {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const EIO: i32 = 5;
    const EBUSY: i32 = 16;
    const EINVAL: i32 = 22;

    #[test]
    fn a_file_that_is_a_mount_says_to_mount_the_folder() {
        let message = not_replaced(io::Error::from_raw_os_error(EBUSY)).to_string();
        assert!(message.contains("mount the folder"), "{message}");
    }

    #[test]
    fn a_folder_that_cannot_be_synced_is_no_failure_but_a_broken_disk_is() {
        assert!(unless_unsupported(Err(io::Error::from_raw_os_error(EINVAL))).is_ok());
        assert!(unless_unsupported(Err(io::Error::from_raw_os_error(EIO))).is_err());
    }
}
