//! The Common and Combined Log Formats:
//! `client ident user [time] "request" status bytes "referer" "user agent"`.

use memchr::{memchr, memchr_iter, memchr2, memrchr};

use super::fields::{Fields, KeyKind, Record, Wanted, request_line};

const NOT_CLF: &str = "it is not like `client - - [time] \"request\" status bytes`";

type Getter = for<'a> fn(&Entry<'a>) -> &'a [u8];

/// Each field under its own name and then nginx's.
const FIELDS: [(&[&str], Getter); 11] = [
    (&["client", "remote_addr"], |entry| entry.who().0),
    (&["user", "remote_user"], |entry| entry.who().1),
    (&["time", "time_local"], |entry| entry.time),
    (&["request"], |entry| entry.request),
    (&["method", "request_method"], |entry| request_line(entry.request).0),
    (&["uri", "request_uri"], |entry| request_line(entry.request).1),
    (&["protocol", "server_protocol"], |entry| request_line(entry.request).2),
    (&["status"], |entry| entry.status),
    (&["bytes", "body_bytes_sent"], |entry| entry.bytes),
    (&["referer", "http_referer"], |entry| entry.quoted_extra(0)),
    (&["user_agent", "http_user_agent"], |entry| entry.quoted_extra(1)),
];

pub struct Clf {
    time: Getter,
    key: Getter,
    key_kind: KeyKind,
    cost: Getter,
}

impl Clf {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let named = FIELDS.iter().flat_map(|(names, get)| names.iter().map(|name| (*name, *get)));
        let (names, getters): (Vec<_>, Vec<_>) = named.unzip();
        let find = |wanted: &Wanted| match wanted.find(&names) {
            Some(found) => Ok((found.rank, getters[found.position])),
            None if !wanted.is_required => Ok((0, (|_| &[]) as Getter)),
            None => Err(format!(
                "{}; the Common and Combined Log Formats have path, {}",
                wanted.missing("field"),
                FIELDS.map(|(names, _)| names[0]).join(", ")
            )),
        };
        let (time, (rank, key), cost) =
            (find(&fields.time)?, find(&fields.key)?, find(&fields.cost)?);
        Ok(Self { time: time.1, key, key_kind: fields.key_kind(rank), cost: cost.1 })
    }

    pub fn recognises(line: &[u8]) -> bool {
        Entry::parse(line).is_some()
    }

    pub fn read<'a>(&self, line: &'a [u8]) -> Result<Record<'a>, String> {
        let entry = Entry::parse(line).ok_or(NOT_CLF)?;
        let [time, key, cost] = [self.time, self.key, self.cost].map(|get| get(&entry));
        Ok(Record { time, key, key_kind: self.key_kind, cost })
    }
}

struct Entry<'a> {
    /// All that comes before the time.
    prefix: &'a [u8],
    time: &'a [u8],
    request: &'a [u8],
    status: &'a [u8],
    bytes: &'a [u8],
    extras: &'a [u8],
}

impl<'a> Entry<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        // From the right bracket, because a user name or an address may hold a left one.
        let close = memchr_iter(b']', line)
            .find(|&close| line[close + 1..].trim_ascii_start().starts_with(b"\""))?;
        let open = memrchr(b'[', &line[..close])?;
        let text = &line[close + 1..].trim_ascii_start()[1..];
        // Old servers do not escape quotes, so the request ends at the one that a status follows.
        let mut end = closing_quote(text)?;
        loop {
            let (status, rest) = word(&text[end + 1..]);
            if matches!(status, [b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] | b"-") {
                let (bytes, extras) = word(rest);
                let (prefix, time) = (line[..open].trim_ascii(), &line[open + 1..close]);
                let entry = Self { prefix, time, request: &text[..end], status, bytes, extras };
                let is_size = bytes == b"-" || bytes.iter().all(u8::is_ascii_digit);
                return (is_size && !bytes.is_empty()).then_some(entry);
            }
            end += 1 + closing_quote(text.get(end + 1..)?)?;
        }
    }

    /// The client and the user. A virtual host or a syslog header may come first, so the client is
    /// the word before the ident, which is all but always `-`.
    fn who(&self) -> (&'a [u8], &'a [u8]) {
        let (first, after_first) = word(self.prefix);
        let (mut client, mut rest) = (first, after_first);
        loop {
            match word(rest) {
                (_, []) => return (first, word(after_first).1.trim_ascii()),
                (b"-", user) => return (client, user.trim_ascii()),
                next => (client, rest) = next,
            }
        }
    }

    fn quoted_extra(&self, index: usize) -> &'a [u8] {
        let mut rest = self.extras;
        let mut extras = std::iter::from_fn(|| {
            let text = &rest[memchr(b'"', rest)? + 1..];
            let end = closing_quote(text)?;
            rest = &text[end + 1..];
            Some(&text[..end])
        });
        extras.nth(index).unwrap_or_default()
    }
}

/// The first word, and what follows it.
fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

/// The first quote that no backslash escapes.
fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}
