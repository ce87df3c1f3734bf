//! What a limiter knows of the saves that it has read and written, so that it overwrites no other.

use std::path::{Path, PathBuf};

/// Tells one save from another: its body's length and checksum. `None` stands for no save.
pub(crate) type Fingerprint = Option<(usize, u32)>;

/// The files that are remembered, the latest first.
const FILES: usize = 16;

#[derive(Default)]
pub(crate) struct History {
    /// Whether it has restored a save, from wherever.
    pub(crate) has_restored: bool,
    pub(crate) has_reported_overlap: bool,
    files: Vec<(PathBuf, Fingerprint)>,
}

impl History {
    /// What the file held when this limiter last read or wrote it.
    pub(crate) fn of(&self, path: &Path) -> Option<Fingerprint> {
        self.files.iter().find(|(known, _)| known == path).map(|(_, fingerprint)| *fingerprint)
    }

    pub(crate) fn note(&mut self, path: &Path, fingerprint: Fingerprint) {
        self.files.retain(|(known, _)| known != path);
        self.files.truncate(FILES - 1);
        self.files.insert(0, (path.into(), fingerprint));
    }
}

pub(crate) fn fingerprint(body: &[u8]) -> Fingerprint {
    Some((body.len(), crc32fast::hash(body)))
}
