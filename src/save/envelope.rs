//! What surrounds a save: the marks by which a foreign, newer, short or damaged one is told.

use std::io::{Read, Write};

use super::fields::damaged;
use super::file::failed;
use super::invalid;
use crate::error::Error;

const MAGIC: &[u8; 8] = b"dripgate";
pub(super) const VERSION: u32 = 2;
/// The magic, the version, the body's length and the checksum of those.
const HEADER_BYTES: usize = 24;
/// Room for some 800 million keys.
const LONGEST_BODY: u64 = 16 << 30;

fn header(length: u64, version: u32) -> Vec<u8> {
    let mut header = [&MAGIC[..], &version.to_le_bytes(), &length.to_le_bytes()].concat();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    header
}

fn too_long(length: u64) -> Result<(), Error> {
    let message = || format!("a save of {length} bytes is past the limit of {LONGEST_BODY}");
    (length <= LONGEST_BODY).then_some(()).ok_or_else(|| invalid(message()))
}

pub(super) fn write(body: &[u8], mut writer: impl Write) -> Result<(), Error> {
    too_long(body.len() as u64)?;
    [&header(body.len() as u64, VERSION), body, &crc32fast::hash(body).to_le_bytes()]
        .into_iter()
        .try_for_each(|bytes| writer.write_all(bytes))
        .and_then(|()| writer.flush())
        .map_err(|cause| failed("write", cause))
}

/// Whether these first bytes of a file are those of a save that a later release wrote.
pub(super) fn is_newer(start: &[u8]) -> bool {
    let version = start.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
    version.is_some_and(|version| u32::from_le_bytes(*version) > VERSION)
}

/// Reads to the end of one save, and no further. Memory grows only as bytes arrive. Returns the
/// format's version and the body.
pub(super) fn read(mut reader: impl Read) -> Result<(u32, Vec<u8>), Error> {
    let mut read_up_to = |length| {
        let mut bytes = Vec::new();
        let read = reader.by_ref().take(length).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|cause| failed("read", cause))
    };
    let found = read_up_to(HEADER_BYTES as u64)?;
    if found.iter().zip(MAGIC).any(|(found, magic)| found != magic) {
        return Err(invalid("this is not a dripgate save"));
    }
    let numbers =
        found.get(MAGIC.len()..).filter(|_| found.len() == HEADER_BYTES).and_then(|rest| {
            let (version, rest) = rest.split_first_chunk()?;
            Some((u32::from_le_bytes(*version), u64::from_le_bytes(*rest.first_chunk()?)))
        });
    let Some((version, length)) = numbers else {
        return Err(invalid(format!("the save is cut short: it has only {} bytes", found.len())));
    };
    let is_sound = found == header(length, version);
    if version > VERSION {
        let doubt = if is_sound { "" } else { ", or it is damaged" };
        return Err(invalid(format!(
            "the save has format version {version}, and this release reads up to {VERSION}: a \
             newer one wrote it{doubt}"
        )));
    } else if !is_sound || version == 0 {
        return Err(damaged("its header's checksum is wrong"));
    }
    too_long(length)?;

    let (body, checksum) = (read_up_to(length)?, read_up_to(4)?);
    let missing = length + 4 - (body.len() + checksum.len()) as u64;
    if missing > 0 {
        return Err(invalid(format!(
            "the save is cut short: its last {missing} bytes are missing"
        )));
    } else if checksum != crc32fast::hash(&body).to_le_bytes() {
        return Err(damaged("its checksum is wrong"));
    }
    Ok((version, body))
}
