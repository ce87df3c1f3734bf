//! The names of stored keys: `prefix:v1:{digest}:limiter[:tier]:shape`, and those of blocks.

use std::fmt::Write;

use sha2::{Digest, Sha256};

use crate::fleet::StableKey;

/// A user's key as it appears in a name: the first half of its SHA-256, in hexadecimal. So no key
/// can imitate another's name or make a long one, and an API key is not left on the server.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub(super) [u8; 32]);

impl Tag {
    pub(crate) fn of(key: &(impl StableKey + ?Sized)) -> Self {
        Self::from_digest(key, 0)
    }

    /// For what a request is charged to when it has no key. It takes the other half of the digest,
    /// so that no key has the same tag, whatever a client sends.
    #[cfg(feature = "tower")]
    pub(crate) fn of_fallback_key(fallback_key: &impl StableKey) -> Self {
        Self::from_digest(fallback_key, 16)
    }

    fn from_digest(key: &(impl StableKey + ?Sized), offset: usize) -> Self {
        let mut hasher = Sha256::new();
        key.write_key(&mut |bytes| hasher.update(bytes));
        let digest = hasher.finalize();
        Self(std::array::from_fn(|index| {
            let nibble = digest[offset + index / 2] >> (4 - index % 2 * 4) & 0xF;
            b"0123456789abcdef"[usize::from(nibble)]
        }))
    }

    /// The Cluster slot of every name that holds this tag.
    pub(crate) fn slot(&self) -> u16 {
        slot_of(&self.0)
    }

    /// The name of one of the key's values: a count, whose `end` is its shape, or a block.
    pub(crate) fn name(
        &self,
        prefix: &str,
        limiter: &str,
        tier: Option<&str>,
        end: &str,
    ) -> String {
        stem(prefix, &self.0, limiter, tier) + end
    }
}

/// Where changes to blocks are announced. A channel belongs to no database, so its name has the number.
pub(crate) fn blocks_channel(prefix: &str, database: i64) -> String {
    format!("{prefix}:v1:blocks:{database}")
}

/// The tag of the values that belong to a whole limiter. It is not hexadecimal, so no key has it.
const LIMITER_TAG: &[u8] = b"any";

pub(crate) fn limiter_name(prefix: &str, limiter: &str, end: &str) -> String {
    stem(prefix, LIMITER_TAG, limiter, None) + end
}

pub(crate) fn limiter_slot() -> u16 {
    slot_of(LIMITER_TAG)
}

pub(crate) fn slot_of(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % 16_384
}

/// A name up to its last colon.
fn stem(prefix: &str, tag: &[u8], limiter: &str, tier: Option<&str>) -> String {
    let mut name = String::with_capacity(prefix.len() + limiter.len() + 80);
    name.push_str(prefix);
    name.push_str(":v1:{");
    name.push_str(str::from_utf8(tag).unwrap_or_default());
    name.push_str("}:");
    for part in [limiter].into_iter().chain(tier) {
        push_escaped(&mut name, part);
        name.push(':');
    }
    name
}

/// Whether the byte stands for itself in a name.
pub(crate) fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.')
}

pub(super) fn push_escaped(name: &mut String, part: &str) {
    for byte in part.bytes() {
        if is_plain(byte) {
            name.push(byte.into());
        } else {
            let _ = write!(name, "%{byte:02X}");
        }
    }
}
