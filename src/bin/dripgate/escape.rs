//! Makes logs and keys safe to print. Anyone who can send a request can choose their bytes.

use std::borrow::Cow;
use std::fmt::Write;

/// Whether a terminal would act on `character` instead of showing it.
pub fn is_active(character: char) -> bool {
    let reorders_text = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || reorders_text
}

/// One line of inert text.
pub fn for_terminal(bytes: &[u8]) -> Cow<'_, str> {
    escaped(bytes, is_active)
}

/// Keeps tabs and line breaks, which CSV can carry. Escape sequences still go, because a pipe or a
/// file often ends on a terminal too.
pub fn for_csv(bytes: &[u8]) -> Cow<'_, str> {
    escaped(bytes, |character| is_active(character) && !matches!(character, '\t' | '\n' | '\r'))
}

/// Serialized JSON as inert text, with a line break at its end.
pub fn for_json(plain: &str) -> String {
    // JSON escapes the controls below a space, but a terminal acts on some above it too.
    let mut json = String::with_capacity(plain.len() + 1);
    for character in plain.chars() {
        if character > ' ' && is_active(character) {
            json += &format!("\\u{:04x}", u32::from(character));
        } else {
            json.push(character);
        }
    }
    json + "\n"
}

/// Whether a spreadsheet would run `cell`, or would once it lost its leading apostrophes. Counting
/// those keeps `=a` and `'=a` apart when each gains one.
pub fn is_formula(cell: &str) -> bool {
    let cell = cell.trim_start_matches('\'');
    let is_number = |text: &str| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
        [whole, fraction].iter().all(|part| part.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let mut characters = cell.trim_start().chars();
    match characters.next() {
        _ if cell.starts_with(['\t', '\r']) => true,
        Some('-' | '+') => !is_number(characters.as_str()),
        first => matches!(first, Some('=' | '@' | '＝' | '＠' | '＋' | '－')),
    }
}

/// Spells out only the bytes that are not UTF-8.
pub fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    escaped(bytes, |_| false)
}

/// The start of a value, to name it in a message.
pub fn quoted(bytes: &[u8]) -> String {
    const SHOWN: usize = 80;
    // No character is longer than four bytes.
    format!("`{}`", shortened(&as_text(&bytes[..bytes.len().min(4 * SHOWN + 4)]), SHOWN))
}

pub fn shortened(text: &str, characters: usize) -> Cow<'_, str> {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &text[..end]).into(),
        None => text.into(),
    }
}

fn escaped(bytes: &[u8], must_escape: impl Fn(char) -> bool) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes)
        && !text.chars().any(&must_escape)
    {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            // Writing to a `String` cannot fail.
            let _ = match u32::from(character) {
                _ if !must_escape(character) => text.write_char(character),
                code @ ..0x80 => write!(text, "\\x{code:02x}"),
                code => write!(text, "\\u{{{code:x}}}"),
            };
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text.into()
}
