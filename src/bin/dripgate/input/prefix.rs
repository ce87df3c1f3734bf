//! Takes off what syslog, Compose, `docker logs` and `kubectl logs` put before a program's line.

use memchr::{memchr, memchr3};

use super::decimal::Decimal;
use super::{closing_quote, is_digits, without_port, word};

/// Each prefix may come inside another, but not without end.
const MAX_PREFIXES: usize = 4;

pub struct Message<'a> {
    pub text: &'a [u8],
    /// Compose's name for the service, without the replica's number.
    pub service: Option<&'a [u8]>,
    /// How many lines rsyslog folded into this one.
    pub count: u64,
}

impl<'a> Message<'a> {
    pub fn whole(text: &'a [u8]) -> Self {
        Self { text, service: None, count: 1 }
    }

    #[inline]
    pub fn within(line: &'a [u8]) -> Self {
        let mut message = Self::whole(line);
        for _ in 0..MAX_PREFIXES {
            let text = message.text;
            let rest = if let Some(rest) = syslog(text).or_else(|| kubectl(text)) {
                rest
            } else if let Some((service, rest)) = compose(text) {
                message.service = Some(service);
                rest
            } else {
                break;
            };
            message.text = rest.trim_ascii_start();
        }
        if let Some((count, text)) = repeated(message.text) {
            (message.count, message.text) = (count, text);
        }
        message
    }
}

/// What follows an RFC 3339 time and a space.
#[inline]
pub fn after_timestamp(line: &[u8]) -> Option<&[u8]> {
    let [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', rest @ ..] = line else {
        return None;
    };
    let end = rest.iter().position(|byte| !matches!(byte, b'0'..=b':' | b'.' | b'+' | b'-' | b'Z'));
    rest[end?..].strip_prefix(b" ")
}

fn syslog(line: &[u8]) -> Option<&[u8]> {
    if let Some(rest) = after_priority(line) {
        return Some(rest.strip_prefix(b"1 ").and_then(rfc_5424).unwrap_or(rest));
    }
    if let Some(rest) = after_timestamp(line) {
        return after_tag(rest).or_else(|| (!is_classic_elb(rest)).then_some(rest));
    }
    // `Mar  4 09:30:10`
    let [b'A'..=b'Z', _, _, b' ', rest @ ..] = line else { return None };
    let (day, rest) = word(rest);
    let (clock, rest) = word(rest);
    (is_digits(day) && matches!(clock, [_, _, b':', _, _, b':', ..])).then_some(())?;
    after_tag(rest)
}

/// What follows `<190>`, which over TCP has a length before it.
fn after_priority(line: &[u8]) -> Option<&[u8]> {
    let length = line.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let rest = line[length..].strip_prefix(if length > 0 { &b" <"[..] } else { b"<" })?;
    let end = rest.iter().take(4).position(|&byte| byte == b'>')?;
    is_digits(&rest[..end]).then_some(&rest[end + 1..])
}

/// The message after `time host program process id [structured data]`.
fn rfc_5424(header: &[u8]) -> Option<&[u8]> {
    let mut rest = (0..5).fold(header, |rest, _| word(rest).1).trim_ascii_start();
    if let (b"-", message) = word(rest) {
        rest = message;
    } else {
        // Some senders leave the data out, and Envoy's own line starts with `[` and a digit.
        while matches!(rest, [b'[', first, ..] if !first.is_ascii_digit()) {
            while let at = memchr::memchr2(b'"', b']', rest)?
                && rest[at] == b'"'
            {
                rest = &rest[at + 1..];
                rest = &rest[closing_quote(rest)? + 1..];
            }
            rest = &rest[memchr(b']', rest)? + 1..];
        }
    }
    let rest = rest.trim_ascii_start();
    Some(rest.strip_prefix("\u{feff}".as_bytes()).unwrap_or(rest))
}

/// What follows `host program[7]:`, or the same without the host.
fn after_tag(text: &[u8]) -> Option<&[u8]> {
    let is_tag = |word: &[u8]| {
        // An address, JSON's `"name":` and W3C's `#Fields:` may end in a colon too.
        word.strip_suffix(b":").is_some_and(|name| memchr3(b':', b'"', b'#', name).is_none())
    };
    let (first, after_first) = word(text);
    let (second, after_second) = word(after_first);
    if is_tag(first) { Some(after_first) } else { is_tag(second).then_some(after_second) }
}

/// Its lines start with a time of their own, and go on `name client:port backend:port seconds`.
fn is_classic_elb(after_time: &[u8]) -> bool {
    let (client, rest) = word(word(after_time).1);
    let (backend, rest) = word(rest);
    without_port(client).is_some()
        && (backend == b"-" || without_port(backend).is_some())
        && Decimal::parse(word(rest).0).is_some()
}

/// What follows `[pod/name/container]`.
fn kubectl(line: &[u8]) -> Option<&[u8]> {
    line.starts_with(b"[pod/").then(|| word(line).1)
}

/// The service and what follows, in `web-1  | text`. The prefix may be in colour.
fn compose(line: &[u8]) -> Option<(&[u8], &[u8])> {
    // A quick way out for most lines.
    memchr(b'|', line)?;
    let line = after_colour(line);
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.@".contains(byte);
    let (name, rest) = line.split_at(line.iter().position(|byte| !is_in_name(byte))?);
    let rest = rest.strip_prefix(b" ")?.trim_ascii_start().strip_prefix(b"|")?;
    let service = match name.iter().rposition(|byte| b"-_".contains(byte)) {
        // A swarm's task is `service.1.id@node`.
        _ if name.contains(&b'@') => &name[..memchr(b'.', name).unwrap_or(name.len())],
        Some(mark) if is_digits(&name[mark + 1..]) => &name[..mark],
        _ => name,
    };
    Some((service, after_colour(rest.trim_ascii_start())))
}

fn after_colour(text: &[u8]) -> &[u8] {
    let code = text.strip_prefix(b"\x1b[");
    code.and_then(|code| Some(&code[memchr(b'm', code)? + 1..])).unwrap_or(text)
}

/// The count and the text in `message repeated 3 times: [ text]`.
fn repeated(text: &[u8]) -> Option<(u64, &[u8])> {
    let (count, rest) = word(text.strip_prefix(b"message repeated ")?);
    let text = rest.strip_prefix(b" times: [")?.trim_ascii().strip_suffix(b"]")?;
    Some((str::from_utf8(count).ok()?.parse().ok().filter(|&count| count > 0)?, text))
}
