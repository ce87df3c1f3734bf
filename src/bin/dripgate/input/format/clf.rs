//! The Common and Combined Log Formats:
//! `client ident user [time] "request" status bytes "referer" "user agent"`.

use std::iter;
use std::net::SocketAddr;

use memchr::{memchr, memchr_iter, memrchr};

use crate::input::fields::{Columns, Fields, KEY, Record};
use crate::input::flaws::Fault;
use crate::input::key::{KeyKind, address, request_line};
use crate::input::{Notes, closing_quote, is_digits, word};

const NOT_CLF: &str = "it is not like `client - - [time] \"request\" status bytes`";
/// Between the time and the request. S3's log has more, and its client among them.
const MAX_INSERTED: usize = 2;

type Getter = for<'a> fn(&Entry<'a>) -> &'a [u8];

const FIELDS: [(&str, Getter); 25] = [
    ("client", |entry| entry.client()),
    ("user", |entry| entry.around_ident().1),
    ("first_address", |entry| entry.addresses().next().unwrap_or_else(|| entry.client())),
    ("time", |entry| entry.time),
    ("extra", |entry| unquoted(entry.inserted)),
    ("request", |entry| entry.request),
    ("method", |entry| request_line(entry.request).0),
    ("uri", |entry| request_line(entry.request).1),
    ("protocol", |entry| request_line(entry.request).2),
    ("status", |entry| entry.status),
    ("bytes", |entry| entry.bytes),
    ("referer", |entry| entry.quoted_extra(0)),
    ("user_agent", |entry| entry.quoted_extra(1)),
    ("x_forwarded_for", |entry| entry.forwarded_for()),
    ("request_time", |entry| entry.request_time()),
    // The same under nginx's names.
    ("remote_addr", |entry| entry.client()),
    ("remote_user", |entry| entry.around_ident().1),
    ("time_local", |entry| entry.time),
    ("request_method", |entry| request_line(entry.request).0),
    ("request_uri", |entry| request_line(entry.request).1),
    ("server_protocol", |entry| request_line(entry.request).2),
    ("body_bytes_sent", |entry| entry.bytes),
    ("http_referer", |entry| entry.quoted_extra(0)),
    ("http_user_agent", |entry| entry.quoted_extra(1)),
    ("http_x_forwarded_for", |entry| entry.forwarded_for()),
];

pub struct Clf(Columns);

impl Clf {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let columns = Columns::find(fields, &FIELDS.map(|(name, _)| name), "field");
        columns.map(Self).map_err(|missing| format!("the Common Log Format has {missing}"))
    }

    pub fn recognises(line: &[u8]) -> bool {
        // Envoy has its flags, mostly `-`, where the size would be, and no client before its time.
        Entry::parse(line).is_some_and(|entry| {
            let is_rfc_3339 = entry.time.get(4) == Some(&b'-');
            !(entry.bytes == b"-" && is_rfc_3339 && word(entry.prefix).1.is_empty())
        })
    }

    #[inline]
    pub fn read<'a>(
        &self,
        line: &'a [u8],
        fields: &Fields,
        notes: &mut Notes,
    ) -> Result<Record<'a>, Fault> {
        let entry = Entry::parse(line).ok_or_else(|| Fault::broken(NOT_CLF))?;
        let record = self.0.record(fields, |index| FIELDS[index].1(&entry));
        let is_first = std::ptr::eq(record[KEY].text.as_ptr(), entry.prefix.as_ptr());
        if !is_first && fields.key_kind(&record) == KeyKind::Client {
            notes.several_addresses += u64::from(entry.addresses().nth(1).is_some());
        }
        Ok(record)
    }
}

struct Entry<'a> {
    /// All that comes before the time.
    prefix: &'a [u8],
    time: &'a [u8],
    /// What comes between the time and the request.
    inserted: &'a [u8],
    request: &'a [u8],
    status: &'a [u8],
    bytes: &'a [u8],
    extras: &'a [u8],
}

impl<'a> Entry<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        // From the right bracket, because a user name or an address may hold a left one.
        let mut from = 0;
        let (open, close) = memchr_iter(b']', line).find_map(|close| {
            let start = std::mem::replace(&mut from, close);
            let open = start + memrchr(b'[', &line[start..close])?;
            let is_last = line[close + 1..].trim_ascii_start().starts_with(b"\"");
            (is_last || is_time(&line[open + 1..close])).then_some((open, close))
        })?;
        let (prefix, time) = (line[..open].trim_ascii(), &line[open + 1..close]);
        let (inserted, text) = split_at_request(&line[close + 1..])?;
        // Any line could have a time and then a quote, but not `client ident user` as well.
        if !inserted.is_empty() && word(word(prefix).1).1.is_empty() {
            return None;
        }
        // Old servers do not escape quotes, so the request ends at the one that a status follows.
        let mut end = closing_quote(text)?;
        loop {
            let (status, rest) = word(&text[end + 1..]);
            if matches!(status, [b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] | b"-") {
                let (bytes, extras) = word(rest);
                let request = &text[..end];
                let entry = Self { prefix, time, inserted, request, status, bytes, extras };
                return (bytes == b"-" || is_digits(bytes)).then_some(entry);
            }
            end += 1 + closing_quote(text.get(end + 1..)?)?;
        }
    }

    /// What comes before the ident, which is all but always `-`, and the user after it.
    fn around_ident(&self) -> (&'a [u8], &'a [u8]) {
        let (first, after_first) = list(self.prefix);
        let mut rest = after_first;
        loop {
            match list(rest) {
                (_, []) => return (first, word(after_first).1.trim_ascii()),
                (b"-", user) => {
                    let before = &self.prefix[..self.prefix.len() - rest.len()];
                    return (before, after_forwarded(user.trim_ascii()));
                }
                (_, after) => rest = after,
            }
        }
    }

    /// A virtual host, a port or a proxy may stand beside it, so of several words it is the last
    /// address, or else the last word.
    fn client(&self) -> &'a [u8] {
        // Most lines have a bare IPv4 address or name, and then the ident.
        let end = self.prefix.iter().position(|byte| matches!(byte, b':' | ..=b','));
        if let (client, [b' ', b'-', b' ', ..]) = self.prefix.split_at(end.unwrap_or(0)) {
            return client;
        }
        let before = self.around_ident().0;
        let last = lists(before).last().unwrap_or_default();
        if last.len() == before.len() { last } else { self.addresses().last().unwrap_or(last) }
    }

    /// The addresses, or lists of them, before the ident. One with a port is a virtual host, unless
    /// it is the last word.
    fn addresses(&self) -> impl Iterator<Item = &'a [u8]> {
        let mut words = lists(self.around_ident().0).peekable();
        iter::from_fn(move || Some((words.next()?, words.peek().is_none())))
            .filter(|(text, is_last)| ends_in_address(text) && (*is_last || !has_port(text)))
            .map(|(text, _)| text)
    }

    /// Each quoted field after the size, and what follows it.
    fn quoted_extras(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut rest = self.extras;
        iter::from_fn(move || {
            let text = &rest[memchr(b'"', rest)? + 1..];
            let end = closing_quote(text)?;
            rest = &text[end + 1..];
            Some((&text[..end], rest))
        })
    }

    fn quoted_extra(&self, index: usize) -> &'a [u8] {
        self.quoted_extras().nth(index).unwrap_or_default().0
    }

    /// Where nginx's own configuration puts it, unless something else is there.
    fn forwarded_for(&self) -> &'a [u8] {
        let text = self.quoted_extra(2);
        if text == b"-" || ends_in_address(text) { text } else { &[] }
    }

    /// The first added field that is like nginx's `0.250`, bare or as `rt=0.250`.
    fn request_time(&self) -> &'a [u8] {
        let added = self.quoted_extras().nth(1).map_or(self.extras, |(_, rest)| rest);
        let words = [self.inserted, added].into_iter().flat_map(|text| text.split(|&b| b == b' '));
        let mut values = words.map(|word| {
            let named = word.strip_prefix(b"rt=").or(word.strip_prefix(b"request_time="));
            unquoted(named.unwrap_or(word))
        });
        let is_seconds = |value: &&[u8]| match value.split_last_chunk::<4>() {
            Some((whole, [b'.', fraction @ ..])) => is_digits(whole) && is_digits(fraction),
            _ => false,
        };
        values.find(is_seconds).unwrap_or_default()
    }
}

/// Whether it starts as `04/Mar/2025` or `2025-03-04` does, which no address can.
fn is_time(text: &[u8]) -> bool {
    matches!(
        text,
        [b'0'..=b'9', _, b'/', _, _, _, b'/', ..] | [b'0'..=b'9', _, _, _, b'-', _, _, b'-', ..]
    )
}

/// The fields before the request, and what follows its opening quote.
fn split_at_request(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut rest = text;
    for _ in 0..=MAX_INSERTED {
        let (first, after) = word(rest);
        // A quoted word is the request itself, such as `"-"`, if the status is next.
        let is_inserted = match first {
            [b'"', .., b'"'] => after.starts_with(b" \""),
            _ => !first.starts_with(b"\""),
        };
        if !is_inserted {
            let inserted = text[..text.len() - rest.len()].trim_ascii();
            return Some((inserted, &rest.trim_ascii_start()[1..]));
        }
        rest = after;
    }
    None
}

/// The first word, or words joined by commas as in `X-Forwarded-For`, and what follows.
fn list(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    let (mut last, mut rest) = word(text);
    while last.ends_with(b",") && word(rest).0 != b"-" {
        (last, rest) = word(rest);
    }
    text.split_at(text.len() - rest.len())
}

/// Each [`list`] in `text`, without quotes or `grep`'s prefix.
fn lists(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text = after_file_name(text);
    iter::from_fn(move || {
        let first;
        (first, text) = list(text);
        (!first.is_empty()).then(|| unquoted(first))
    })
}

/// Over several files, `grep` writes `access.log.1:` before each line, and with `-n` its number.
fn after_file_name(text: &[u8]) -> &[u8] {
    let after = |text: &[u8], is_prefix: fn(&[u8]) -> bool| {
        let first = word(text).0;
        let colon = memchr(b':', first)?;
        (is_prefix(&first[..colon]) && !is_digits(&first[colon + 1..])).then_some(colon + 1)
    };
    let Some(name) = after(text, |name| name.windows(3).any(|it| it == b"log")) else {
        return text;
    };
    let text = &text[name..];
    let number = after(text, is_digits).filter(|_| address(word(text).0).is_none());
    &text[number.unwrap_or(0)..]
}

fn ends_in_address(list: &[u8]) -> bool {
    list.rsplit(|&byte| byte == b',').next().and_then(address).is_some()
}

fn has_port(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| text.parse::<SocketAddr>().is_ok())
}

/// ingress-nginx once wrote `client - [forwarded] - user`.
fn after_forwarded(user: &[u8]) -> &[u8] {
    let end = user.starts_with(b"[").then(|| memchr::memmem::find(user, b"] - ")).flatten();
    end.map_or(user, |end| &user[end + 4..])
}

fn unquoted(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\"").and_then(|text| text.strip_suffix(b"\"")).unwrap_or(text)
}
