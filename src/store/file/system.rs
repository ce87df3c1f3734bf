//! What a shared file needs of the operating system. Only Linux has it all. On other processors
//! than these two, a 16-byte CAS may take a lock that only one process knows of.

pub(crate) use imp::*;

#[cfg(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod imp {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{MetadataExt, fchown};
    use std::path::Path;

    use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags};
    use rustix::time::{ClockId, clock_gettime};

    /// Differs from one run of the system to the next.
    pub(crate) fn boot() -> io::Result<u64> {
        // Elsewhere the CAS of a slot may take a lock, which other processes would not see.
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            let message = "shared files need x86-64 or AArch64";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let id = std::fs::read("/proc/sys/kernel/random/boot_id")?;
        Ok(rapidhash::v3::rapidhash_v3(&id))
    }

    /// Nanoseconds on a clock that all processes share, until the next boot.
    pub(crate) fn monotonic() -> u64 {
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    /// A file that vanishes with its process, unless it is [linked](link).
    pub(crate) fn unnamed_file(directory: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Ok(fs::open(directory, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Fails if the name exists.
    pub(crate) fn link(file: &File, name: &Path) -> io::Result<()> {
        let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(fs::linkat(fs::CWD, unnamed, fs::CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Whether `path` still leads to this file.
    pub(crate) fn is_at(file: &File, path: &Path) -> io::Result<bool> {
        let (ours, named) = (file.metadata()?, path.metadata()?);
        Ok((ours.dev(), ours.ino()) == (named.dev(), named.ino()))
    }

    /// Gives the range its blocks. It changes no byte, and never shortens the file.
    pub(crate) fn allocate(file: &File, start: u64, bytes: u64) -> io::Result<()> {
        let allocate = || fs::fallocate(file, FallocateFlags::empty(), start, bytes);
        Ok(rustix::io::retry_on_intr(allocate)?)
    }

    /// An allocation that fails part of the way would keep the blocks that it got. Those that are set
    /// aside for root do not count, or an ordinary user's disk would never look full.
    pub(crate) fn must_have_room(file: &File, bytes: u64) -> io::Result<()> {
        let disk = fs::fstatvfs(file)?;
        let has_room = disk.f_blocks == 0 || bytes.div_ceil(disk.f_frsize.max(1)) <= disk.f_bavail;
        has_room.then_some(()).ok_or_else(|| rustix::io::Errno::NOSPC.into())
    }

    pub(crate) fn copy_access(from: &File, to: &File) -> io::Result<()> {
        let old = from.metadata()?;
        // Only root may give a file away. For anyone else, its group is what lets the others in.
        fchown(to, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(to, None, Some(old.gid())))?;
        to.set_permissions(old.permissions())
    }
}

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
mod imp {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    fn unsupported<T>() -> io::Result<T> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "it needs Linux on x86-64 or AArch64"))
    }

    pub(crate) fn boot() -> io::Result<u64> {
        unsupported()
    }

    /// Never reached, since `boot` fails first.
    pub(crate) fn monotonic() -> u64 {
        0
    }

    pub(crate) fn unnamed_file(_: &Path) -> io::Result<File> {
        unsupported()
    }

    pub(crate) fn link(_: &File, _: &Path) -> io::Result<()> {
        unsupported()
    }

    pub(crate) fn is_at(_: &File, _: &Path) -> io::Result<bool> {
        unsupported()
    }

    pub(crate) fn allocate(_: &File, _: u64, _: u64) -> io::Result<()> {
        unsupported()
    }

    pub(crate) fn must_have_room(_: &File, _: u64) -> io::Result<()> {
        unsupported()
    }

    pub(crate) fn copy_access(_: &File, _: &File) -> io::Result<()> {
        unsupported()
    }
}
