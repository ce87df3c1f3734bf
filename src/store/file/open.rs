//! Opening a shared file: creating it, refusing one that is not whole, and replacing it after a reboot.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use memmap2::MmapOptions;
use tempfile::TempPath;

use super::header::{HEADER_BYTES, Header, Identity, MAGIC, PAGE, VERSION};
use super::{SharedFile, system};
use crate::clock::nanos;
use crate::error::{Error, ErrorKind};
use crate::store::array::Array;

/// Each further attempt follows a step that some process has finished: there are two or three.
const ATTEMPTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfMissing {
    Create,
    Fail,
}

/// Why a file could not be opened.
enum Failure {
    Io(io::Error),
    /// What is wrong with its content.
    Invalid(String),
    Other(Error),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// Brings the file's name to the disk. Whoever gave it the name may have died before doing so.
fn sync_name(path: &Path) -> io::Result<()> {
    match File::open(directory_of(&fs::canonicalize(path)?)) {
        // A user who has been given only the file leaves this to its owner.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        directory => directory?.sync_all(),
    }
}

/// A new file beside `path`. Some file systems, as a container's before Linux 6.10, have no files
/// without a name. There it has a temporary one until that is dropped.
fn draft_beside(path: &Path) -> io::Result<(File, Option<TempPath>)> {
    match system::unnamed_file(directory_of(path)) {
        Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
            let (file, name) = tempfile::NamedTempFile::new_in(directory_of(path))?.into_parts();
            Ok((file, Some(name)))
        }
        file => Ok((file?, None)),
    }
}

fn random() -> io::Result<u64> {
    getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))
}

fn map_header(file: &File) -> io::Result<Array<Header>> {
    // A sparse copy of the file lacks the blocks of its empty pages (S2).
    system::allocate(file, 0, HEADER_BYTES)?;
    let map = MmapOptions::new().len(HEADER_BYTES as usize).map_raw(file)?;
    Array::mapped(map).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

impl SharedFile {
    /// After a reboot, `recover` copies the keys of the old file to the one that takes its place.
    pub(crate) fn open(
        path: &Path,
        if_missing: IfMissing,
        recover: impl Fn(&Arc<Self>, &Arc<Self>) -> Result<(), Error>,
    ) -> Result<Arc<Self>, Error> {
        let open = || {
            let boot = system::boot()?;
            for _ in 0..ATTEMPTS {
                match Self::existing(path, boot) {
                    Ok(file) if file.identity.boot == boot => {
                        sync_name(path)?;
                        return Ok(file);
                    }
                    Ok(file) => file.replace(boot, &recover)?,
                    Err(Failure::Io(cause))
                        if cause.kind() == io::ErrorKind::NotFound
                            && if_missing == IfMissing::Create =>
                    {
                        Self::create(path, boot)?;
                    }
                    Err(failure) => return Err(failure),
                }
            }
            Err(io::Error::other("it keeps disappearing, or is a link to nothing").into())
        };
        open().map_err(|failure| match failure {
            Failure::Io(cause) => {
                Error::new(ErrorKind::Io, format!("cannot open the shared file {path:?}: {cause}"))
            }
            Failure::Invalid(cause) => {
                let message = format!("{path:?} {cause}; it has been left as it is");
                Error::new(ErrorKind::InvalidSharedFile, message)
            }
            Failure::Other(error) => error,
        })
    }

    fn existing(path: &Path, boot: u64) -> Result<Arc<Self>, Failure> {
        let invalid = |cause: &str| Failure::Invalid(cause.into());
        if !fs::metadata(path)?.is_file() {
            return Err(invalid("is not a regular file"));
        }
        let (file, mut start) = (File::options().read(true).write(true).open(path)?, Vec::new());
        (&file).take(16).read_to_end(&mut start)?;
        let cut_short = |file: &File, due: u64| -> Result<(), Failure> {
            let length = file.metadata()?.len();
            let cause = || format!("is cut short: it has {length} bytes of at least {due}");
            (length >= due).then_some(()).ok_or_else(|| Failure::Invalid(cause()))
        };
        match start.split_at_checked(MAGIC.len()) {
            None if start.is_empty() => {
                return Err(invalid("is empty; name a file that does not exist yet"));
            }
            Some((magic, version)) if magic == MAGIC => {
                match version.try_into().map(u64::from_le_bytes) {
                    Ok(version) if version > VERSION => {
                        let cause =
                            format!("has version {version}, and this dripgate reads {VERSION}");
                        return Err(invalid(&format!("{cause}, so it is newer or damaged")));
                    }
                    _ => cut_short(&file, HEADER_BYTES)?,
                }
            }
            _ => return Err(invalid("is not a shared table of dripgate's")),
        }
        let header = map_header(&file)?;
        let damaged = |part| invalid(&format!("is damaged in its {part}"));
        let identity = header[0].identity().ok_or_else(|| damaged("header"))?;
        let shared = Self::new(path, file, header, identity);
        shared.damaged_part(identity.boot == boot).map_or(Ok(()), |part| Err(damaged(part)))?;
        let pages = shared.header().allocated_pages.get().unwrap_or(0);
        cut_short(&shared.file, pages.saturating_mul(PAGE))?;
        if identity.boot == boot && !shared.levels_are_intact().map_err(Failure::Other)? {
            return Err(damaged("tables"));
        }
        Ok(shared)
    }

    /// Fills a file that is not yet at `path` (S1). Its clock starts at the wall clock, or at `earliest`.
    fn blank(
        path: &Path,
        file: File,
        seed: [u64; 8],
        boot: u64,
        earliest: u64,
    ) -> io::Result<Arc<Self>> {
        let now = nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()).max(earliest);
        let identity = Identity { seed, boot, clock_offset: now.wrapping_sub(system::monotonic()) };
        let header = map_header(&file)?;
        header[0].initialise(identity);
        Ok(Self::new(path, file, header, identity))
    }

    /// It also succeeds if another process has been quicker.
    fn create(path: &Path, boot: u64) -> io::Result<()> {
        let mut seed = [0; 8];
        seed.iter_mut().try_for_each(|word| random().map(|drawn| *word = drawn))?;
        let (file, _name) = draft_beside(path)?;
        let new = Self::blank(path, file, seed, boot, 0)?;
        new.file.sync_all()?;
        match system::link(&new.file, path) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
            _ => Ok(()),
        }
    }

    /// Puts a file for this boot in this one's place. Of the processes that try at once, one CAS
    /// chooses whose copy it is. Any of them renames that copy, whose name is never used again, so
    /// a late one cannot replace a file that is in use (S1).
    fn replace(
        self: &Arc<Self>,
        boot: u64,
        recover: impl Fn(&Arc<Self>, &Arc<Self>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let (path, successor) = (fs::canonicalize(&self.path)?, &self.header().successor);
        let name_of = |copy: u64| {
            let mut name = path.clone().into_os_string();
            name.push(format!(".{copy:016x}"));
            PathBuf::from(name)
        };
        // SeqCst, here and below: the file system orders the rest, so any ordering would do.
        let mut chosen = successor.load(SeqCst);
        if chosen >> 32 != boot >> 32 {
            let (file, _name) = draft_beside(&path)?;
            let new = Self::blank(&path, file, self.identity.seed, boot, self.latest_time())?;
            new.copy_lists(self);
            let recovered = recover(self, &new).and_then(|()| new.flush());
            new.close();
            recovered.map_err(Failure::Other)?;
            system::copy_access(&self.file, &new.file)?;
            new.file.sync_all()?;
            let ours = boot >> 32 << 32 | random()? >> 32;
            system::link(&new.file, &name_of(ours))?;
            chosen = successor.compare_exchange(chosen, ours, SeqCst, SeqCst).err().unwrap_or(ours);
            if chosen != ours {
                fs::remove_file(name_of(ours))?;
            }
        }
        match fs::rename(name_of(chosen), &path) {
            // Unless another process has renamed it, somebody has deleted it, and a new one is due.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                if system::is_at(&self.file, &path)? {
                    _ = successor.compare_exchange(chosen, 0, SeqCst, SeqCst);
                }
                Ok(())
            }
            renamed => Ok(renamed?),
        }
    }
}
