//! A form of a secret key that is safe in a log.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// How many characters are shown, from the end. Keys tend to share their beginnings.
const SHOWN: usize = 4;
/// A shorter secret shows none, since too little of it would be left to guess.
const SHORTEST_TO_SHOW: usize = 4 * SHOWN;

/// Random, so that nobody who reads the log can test guesses against a hash.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The key's last characters, and a hash that tells keys apart: `"...f00d"#5c1e9a07`.
pub(super) fn redacted(key: &str) -> String {
    // A scheme such as `Bearer` adds nothing to a secret's length, and `Basic` ends in a password.
    let (scheme, secret) = key.rsplit_once([' ', '\t']).unwrap_or(("", key));
    let length = secret.chars().count();
    let shows_end = length >= SHORTEST_TO_SHOW && !scheme.trim().eq_ignore_ascii_case("basic");
    let end: String =
        secret.chars().skip(if shows_end { length - SHOWN } else { length }).collect();
    format!("{:?}#{:08x}", format!("...{end}"), HASHER.hash_one(key) as u32)
}
