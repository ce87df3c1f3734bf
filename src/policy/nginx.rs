//! Text in the words of nginx's `limit_req`, which means here what it means there.

use super::Algorithm;
use super::quantity::{Words, whole_count};
use super::text::is_word;

const EXAMPLE: &str = "rate=10r/s burst=20 nodelay";

/// nginx has the rate in one directive and the burst in another, so neither is a whole policy.
pub(super) fn must_be_only_a_rate(text: &str) -> Result<(), String> {
    let text = text.to_ascii_lowercase();
    let has_zone = text.contains("zone=") && (text.starts_with("zone=") || text.contains("r/"));
    if has_zone || text.starts_with("limit_req") || text.contains(" rate=") {
        return Err(format!(
            "a policy has none of nginx's directives, keys or zones; write the rate of \
             limit_req_zone and then the options of limit_req, as in `{EXAMPLE}`"
        ));
    }
    Ok(())
}

/// Whether `text` starts with `rate=`, and the rest of it.
pub(super) fn strip_rate(text: &str) -> (bool, &str) {
    match text.split_once('=') {
        Some((name, rest)) if is_word(name, "rate") => (true, rest),
        _ => (false, text),
    }
}

pub(super) fn has_nodelay(words: &Words<'_>) -> bool {
    words.clone().any(|word| is_word(word, "nodelay"))
}

/// Reads `burst=N` and `nodelay` in either order, and returns the algorithm and its burst or queue.
pub(super) fn options(
    bucket: Algorithm,
    words: &mut Words<'_>,
) -> Result<(Algorithm, u64), String> {
    let (mut excess, mut is_delayed) = (None, true);
    while let Some(word) = words.next() {
        if is_word(word, "burst") && excess.is_none() {
            excess = Some(whole_count(words, "burst", EXAMPLE)?);
        } else if is_word(word, "nodelay") {
            is_delayed = false;
        } else {
            return Err(format!(
                "unexpected {word:?}; of nginx's parameters, only those in `{EXAMPLE}` are read"
            ));
        }
    }
    // nginx's burst counts the requests beyond the first, and it queues them unless told not to.
    let excess = excess.unwrap_or(0);
    let algorithm = if is_delayed && excess > 0 { Algorithm::LeakyBucket } else { bucket };
    Ok((algorithm, excess.saturating_add(1)))
}
