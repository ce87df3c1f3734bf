//! The Lua script's text.

use std::collections::BTreeMap;
use std::sync::LazyLock;

const FILES: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/turns.lua"),
    include_str!("lua/window.lua"),
    include_str!("lua/counter.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/decide.lua"),
    include_str!("lua/shapes.lua"),
    include_str!("lua/takeover.lua"),
    include_str!("lua/block.lua"),
    include_str!("lua/heartbeat.lua"),
    include_str!("lua/main.lua"),
);

pub(crate) static SOURCE: LazyLock<String> = LazyLock::new(|| with_constants_inlined(FILES));

pub(crate) static DIGEST: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(&SOURCE).get_hash().into());

/// Lua has no constants, and every run would capture each of these locals anew.
fn with_constants_inlined(source: &str) -> String {
    let (mut constants, mut inlined) = (BTreeMap::new(), String::new());
    let ends_word = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
    for line in source.split_inclusive('\n') {
        if let Some(defined) = line.strip_prefix("local ").and_then(constants_of) {
            constants.extend(defined);
            continue;
        }
        for piece in line.split_inclusive(ends_word) {
            let (word, rest) = piece.split_at(piece.trim_end_matches(ends_word).len());
            inlined.extend([constants.get(word).copied().unwrap_or(word), rest]);
        }
    }
    inlined
}

/// Reads `ONE, TWO = 1, 2`.
fn constants_of(definition: &str) -> Option<impl Iterator<Item = (&str, &str)>> {
    let (names, values) = definition.trim_end().split_once(" = ")?;
    let are_constants = !names.contains(char::is_lowercase)
        && values.split(", ").all(|value| value.parse::<f64>().is_ok());
    are_constants.then(|| names.split(", ").zip(values.split(", ")))
}
