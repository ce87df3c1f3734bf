//! Which fields of a line are wanted, by what names, and what their text means.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};

use dripgate::AddressKey;

use super::decimal::Decimal;
use crate::args::ReplayArgs;
use crate::escape::quoted;

// The names that nginx, Caddy and common exports use, best first.
const TIME: &[&str] =
    &["time", "ts", "msec", "timestamp", "@timestamp", "time_iso8601", "time_local", "datetime"];
const CLIENT: &[&str] = &[
    "client",
    "client_ip",
    "request.client_ip",
    "remote_addr",
    "remote_ip",
    "request.remote_ip",
    "request.remote_addr",
    "ip",
];
const PATH: &[&str] = &["path", "request_uri", "uri", "request.uri", "url", "request"];
const BYTES: &[&str] = &["bytes", "body_bytes_sent", "size", "bytes_sent"];

/// The text of a line's wanted fields. A field that is absent is empty.
pub struct Record<'a> {
    pub time: &'a [u8],
    pub key: &'a [u8],
    pub key_kind: KeyKind,
    pub cost: &'a [u8],
}

/// One wanted field.
pub struct Wanted {
    /// The flag that names it, without dashes.
    flag: &'static str,
    /// Best first.
    pub names: Vec<String>,
    pub is_required: bool,
}

#[derive(Clone, Copy)]
pub struct Found {
    /// Among the wanted names.
    pub rank: usize,
    /// Among the fields that there are.
    pub position: usize,
}

impl Wanted {
    fn new(flag: &'static str, names: &[&[&str]], is_required: bool) -> Self {
        Self { flag, names: names.concat().into_iter().map(String::from).collect(), is_required }
    }

    /// The best name that is among `fields`.
    pub fn find(&self, fields: &[impl AsRef<[u8]>]) -> Option<Found> {
        self.names.iter().enumerate().find_map(|(rank, name)| {
            let is_it = |field: &_| same_name(AsRef::as_ref(field), name.as_bytes());
            Some(Found { rank, position: fields.iter().position(is_it)? })
        })
    }

    /// Says that it is not there, and what to do.
    pub fn missing(&self, noun: &str) -> String {
        let like = if self.names.len() > 1 { " or the like" } else { "" };
        format!("no `{}` {noun}{like} (name one with --{})", self.names[0], self.flag)
    }
}

pub fn same_name(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| fold(a) == fold(b))
}

/// Names ignore letter case, and take space, `-` and `_` for one another.
pub fn fold(byte: u8) -> u8 {
    match byte {
        b' ' | b'-' => b'_',
        _ => byte.to_ascii_lowercase(),
    }
}

/// How a field's text becomes a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    Verbatim,
    /// An address is grouped as the middleware would.
    Field,
    /// The same, and an address may have a port.
    Client,
    Path,
}

pub struct Fields {
    pub time: Wanted,
    pub key: Wanted,
    pub cost: Wanted,
    /// The kind for each of `key.names`.
    key_kinds: Vec<KeyKind>,
    /// The cost of a line that gives none, unless `cost` is required.
    default_cost: u64,
    ipv6_prefix: u8,
}

impl Fields {
    pub fn new(args: &ReplayArgs) -> Self {
        let is = |name: &str, word: &str| name.eq_ignore_ascii_case(word);
        let time = match args.time.as_deref() {
            None => Wanted::new("time", &[TIME], true),
            Some(name) => Wanted::new("time", &[&[name]], true),
        };
        let keys = |names: &[&[&str]]| Wanted::new("key", names, true);
        let (key, kind) = match args.key.as_deref() {
            None => (keys(&[&["key"], CLIENT]), KeyKind::Client),
            Some(name) if is(name, "client") => (keys(&[CLIENT, &["key"]]), KeyKind::Client),
            Some(name) if is(name, "path") => (keys(&[PATH]), KeyKind::Path),
            Some(name) => (keys(&[&[name]]), KeyKind::Field),
        };
        let mut key_kinds = vec![kind; key.names.len()];
        // A field called `key` already holds what the limiter was given.
        if is(&key.names[0], "key") {
            key_kinds[0] = KeyKind::Verbatim;
        }
        let fixed_cost = args.cost.as_deref().and_then(|text| text.parse().ok());
        let cost = match args.cost.as_deref() {
            None => Wanted::new("cost", &[&["cost"]], false),
            Some(_) if fixed_cost.is_some() => Wanted::new("cost", &[], false),
            Some(name) if is(name, "bytes") => Wanted::new("cost", &[BYTES], true),
            Some(name) => Wanted::new("cost", &[&[name]], true),
        };
        let (default_cost, ipv6_prefix) = (fixed_cost.unwrap_or(1), args.ipv6_prefix);
        Self { time, key, cost, key_kinds, default_cost, ipv6_prefix }
    }

    /// The kind of key in the field that `key.names[rank]` names.
    pub fn key_kind(&self, rank: usize) -> KeyKind {
        self.key_kinds[rank]
    }

    pub fn read_key<'a>(
        &self,
        record: &Record<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], String> {
        let text = record.key;
        let key = match record.key_kind {
            KeyKind::Verbatim => text,
            KeyKind::Path => path(text),
            kind => match address(text, kind == KeyKind::Client) {
                Some(address) => {
                    scratch.clear();
                    // Writing to a `Vec` cannot fail.
                    let _ = write!(
                        scratch,
                        "{}",
                        AddressKey::with_ipv6_prefix(address, self.ipv6_prefix)
                    );
                    scratch
                }
                None => text,
            },
        };
        if key.is_empty() { Err("the key is empty".into()) } else { Ok(key) }
    }

    pub fn read_cost(&self, text: &[u8]) -> Result<u64, String> {
        let number = match text.trim_ascii() {
            b"" if self.cost.is_required => return Err("the cost is empty".into()),
            b"" => return Ok(self.default_cost),
            // How servers log a response without a body.
            b"-" => return Ok(0),
            text => Decimal::parse(text),
        };
        let whole = number.filter(|number| number.is_whole() && !number.may_be_grouped());
        whole.and_then(|number| number.scaled(0)).ok_or_else(|| {
            format!(
                "the cost {} is not a whole number below 2^64 without separators, such as 1500",
                quoted(text)
            )
        })
    }
}

/// The address in `text`, if its key could differ from the text. A bare IPv4 address's cannot.
fn address(text: &[u8], may_have_port: bool) -> Option<IpAddr> {
    text.contains(&b':').then_some(())?;
    let text = str::from_utf8(text).ok()?.trim_ascii();
    if may_have_port && let Ok(socket) = text.parse::<SocketAddr>() {
        return Some(socket.ip());
    }
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.split_once('%').map_or(bare, |(address, _interface)| address).parse().ok()
}

/// The path, without its query, in a request target or a whole request line.
fn path(text: &[u8]) -> &[u8] {
    let (_, target, _) = request_line(text);
    &target[..memchr::memchr(b'?', target).unwrap_or(target.len())]
}

/// Splits `GET /path HTTP/1.1`. Text of any other shape is all target.
pub fn request_line(text: &[u8]) -> (&[u8], &[u8], &[u8]) {
    let method = text.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    let (method, [b' ', rest @ ..]) = text.split_at(method) else { return (&[], text, &[]) };
    match memchr::memrchr(b' ', rest).map(|space| (&rest[..space], &rest[space + 1..])) {
        Some((target, protocol)) if protocol.starts_with(b"HTTP/") => (method, target, protocol),
        _ => (method, rest, &[]),
    }
}
