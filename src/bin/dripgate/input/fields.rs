//! Which fields of a line are wanted, and by what names.

use std::ops::Range;

use super::key::KeyKind;
use crate::args::ReplayArgs;
use crate::escape::{as_text, shortened};

// The names that servers and common exports use, best first. A new name goes last, so that a log
// with two of them keeps its meaning, unless it is one server's own for a request's start: Traefik
// and ALB call the end `time`.
const TIME_NAMES: &[&[&str]] = &[
    &["StartUTC", "StartLocal", "request_creation_time", CLOUDFLARE_TIME],
    &["time", "ts", "msec", "timestamp", "@timestamp", "time_iso8601", "time_local", "datetime"],
    &["start_time", "date_time", "date", KONG_TIME, API_GATEWAY_EPOCH, API_GATEWAY_TIME],
];
/// Only the first is a date. The others can show that `time` is no time.
const DATE_NAMES: &[&str] = &["date", "timestamp", "@timestamp", "ts", "datetime"];
/// The times that are known to be a request's start.
const STARTS: &[&str] = &[
    "StartUTC",
    "request_creation_time",
    "start_time",
    "StartLocal",
    CLOUDFLARE_TIME,
    KONG_TIME,
    API_GATEWAY_EPOCH,
    API_GATEWAY_TIME,
];
/// The times whose unit is told from their size, since they are often not in seconds.
const TIMES_IN_ANY_UNIT: &[&str] = &[CLOUDFLARE_TIME, KONG_TIME, API_GATEWAY_EPOCH];
const CLOUDFLARE_TIME: &str = "EdgeStartTimestamp";
const KONG_TIME: &str = "started_at";
const API_GATEWAY_EPOCH: &str = "requestTimeEpoch";
/// Other servers use this name for a duration.
const API_GATEWAY_TIME: &str = "requestTime";
const CLIENT_NAMES: &[&str] = &[
    "client",
    "client_ip",
    "request.client_ip",
    "remote_addr",
    "remote_ip",
    "request.remote_ip",
    "request.remote_addr",
    "ip",
];
/// These rank below a field called `key`.
const MORE_CLIENT_NAMES: &[&str] = &[
    "c-ip",
    "ClientIP",
    "ClientHost",
    "ClientAddr",
    "httpRequest.remoteIp",
    "downstream_remote_address",
    "downstream_remote_address_without_port",
    "ip_address",
    "client_address",
    "remote_address",
    "x_forwarded_for",
    "http_x_forwarded_for",
    "properties.clientIP",
    "sourceIp",
];
const PATH_NAMES: &[&[&str]] = &[
    &["path", "request_uri", "uri", "request.uri", "url", "request", "cs-uri-stem", "cs-uri"],
    &["RequestPath", "ClientRequestPath", "ClientRequestURI", "httpRequest.requestUrl"],
    &["x-envoy-origin-path", "resourcePath", "properties.requestUri"],
];
const BYTES_NAMES: &[&[&str]] = &[
    &["bytes", "body_bytes_sent", "size", "bytes_sent", "sent_bytes", "sc-bytes"],
    &["DownstreamContentSize", "EdgeResponseBytes", "httpRequest.responseSize"],
    &["response.size", "responseLength", "properties.sentBytes", "properties.responseBytes"],
];
const DURATION_NAMES: &[&str] =
    &["request_time", "time-taken", "duration", "duration_ms", "response_time", "latency"];
const NAMES_LISTED: usize = 60;

// What a field is wanted for, as an index.
pub const TIME: usize = 0;
pub const DATE: usize = 1;
pub const KEY: usize = 2;
pub const DURATION: usize = 3;
/// One for each field in a sum.
pub const COSTS: Range<usize> = 4..10;
pub const ROLES: usize = COSTS.end;

/// A line's wanted fields, by role.
pub type Record<'a> = [Value<'a>; ROLES];

#[derive(Clone, Copy, Default)]
pub struct Value<'a> {
    /// Empty if the field is absent.
    pub text: &'a [u8],
    /// Which of the wanted names it has.
    pub rank: usize,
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

    /// The field that the flag named, or else any of `usual` that there is.
    fn optional(flag: &'static str, named: Option<&str>, usual: &[&str]) -> Self {
        match named {
            Some(name) => Self::new(flag, &[&[name]], true),
            None => Self::new(flag, &[usual], false),
        }
    }

    /// The best name that is among `fields`.
    pub fn find(&self, fields: &[impl AsRef<[u8]>]) -> Option<Found> {
        self.names.iter().enumerate().find_map(|(rank, name)| {
            let is_it = |field: &_| same_name(AsRef::as_ref(field), name.as_bytes());
            Some(Found { rank, position: fields.iter().position(is_it)? })
        })
    }

    fn missing(&self, noun: &str) -> String {
        let (name, like) = match &self.names[..] {
            [only] => (only.as_str(), ""),
            _ if self.flag == "time" => ("time", " or the like"),
            names => (names[0].as_str(), " or the like"),
        };
        let or_none = if self.flag == "key" {
            ", or pass --no-key for one limit on all requests"
        } else {
            ""
        };
        format!("no `{name}` {noun}{like} (name one with --{}{or_none})", self.flag)
    }
}

pub fn same_name(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a == b || a.iter().zip(b).all(|(&a, &b)| fold(a) == fold(b)))
}

/// Names ignore letter case, and take space, `-` and `_` for one another.
pub fn fold(byte: u8) -> u8 {
    match byte {
        b' ' | b'-' => b'_',
        _ => byte.to_ascii_lowercase(),
    }
}

pub struct Fields {
    /// By role.
    pub wanted: [Wanted; ROLES],
    key_kind: KeyKind,
    /// A field called `key` already holds what the limiter was given.
    is_first_key_verbatim: bool,
    /// Added to the cost fields of each line.
    pub constant_cost: u64,
    /// False once a duration that nobody asked for is no longer worth finding.
    pub reads_duration: bool,
}

impl Fields {
    pub fn new(args: &ReplayArgs) -> Self {
        let is = |name: &str, word: &str| name.eq_ignore_ascii_case(word);
        let time = match args.time.as_deref() {
            None => Wanted::new("time", TIME_NAMES, true),
            Some(name) => Wanted::new("time", &[&[name]], true),
        };
        let keys = |names: &[&[&str]]| Wanted::new("key", names, true);
        let (key, key_kind) = match args.key.as_deref() {
            // A client is still looked for, since it tells a request from a server's own message.
            None if args.no_key => {
                (Wanted::new("key", &[CLIENT_NAMES, MORE_CLIENT_NAMES], false), KeyKind::Verbatim)
            }
            None => (keys(&[&["key"], CLIENT_NAMES, MORE_CLIENT_NAMES]), KeyKind::Client),
            Some(name) if is(name, "client") => {
                (keys(&[CLIENT_NAMES, &["key"], MORE_CLIENT_NAMES]), KeyKind::Client)
            }
            Some(name) if is(name, "path") => (keys(PATH_NAMES), KeyKind::Path),
            Some(name) => (keys(&[&[name]]), KeyKind::Field),
        };
        let cost = |term: usize| match args.cost.as_ref().map(|sum| sum.fields.get(term)) {
            Some(Some(name)) if is(name, "bytes") => Wanted::new("cost", BYTES_NAMES, true),
            Some(Some(name)) => Wanted::new("cost", &[&[name]], true),
            None if term == 0 => Wanted::new("cost", &[&["cost"]], false),
            _ => Wanted::new("cost", &[], false),
        };
        let date = Wanted::optional("date", args.date.as_deref(), DATE_NAMES);
        let duration = Wanted::optional("duration", args.duration.as_deref(), DURATION_NAMES);
        let is_first_key_verbatim = is(&key.names[0], "key");
        let mut others = [time, date, key, duration].into_iter();
        Self {
            is_first_key_verbatim,
            wanted: std::array::from_fn(|role| {
                others.next().unwrap_or_else(|| cost(role - COSTS.start))
            }),
            key_kind,
            constant_cost: args.cost.as_ref().map_or(0, |sum| sum.constant),
            reads_duration: true,
        }
    }

    pub fn name(&self, role: usize, record: &Record<'_>) -> &str {
        &self.wanted[role].names[record[role].rank]
    }

    pub fn key_kind(&self, record: &Record<'_>) -> KeyKind {
        let is_verbatim = self.is_first_key_verbatim && record[KEY].rank == 0;
        if is_verbatim { KeyKind::Verbatim } else { self.key_kind }
    }

    pub fn time_is_start(&self, record: &Record<'_>) -> bool {
        self.time_is_among(STARTS, record)
    }

    pub fn time_has_any_unit(&self, record: &Record<'_>) -> bool {
        self.time_is_among(TIMES_IN_ANY_UNIT, record)
    }

    pub fn time_may_be_duration(&self, record: &Record<'_>) -> bool {
        self.time_is_among(&[API_GATEWAY_TIME], record)
    }

    fn time_is_among(&self, names: &[&str], record: &Record<'_>) -> bool {
        let name = self.name(TIME, record).as_bytes();
        names.iter().any(|other| same_name(other.as_bytes(), name))
    }

    /// Names every required field for which `has` is false, and lists those that are `present`.
    pub fn missing(
        &self,
        has: impl Fn(usize) -> bool,
        noun: &str,
        present: &[impl AsRef<[u8]>],
    ) -> String {
        let absent = (0..ROLES).filter(|&role| self.wanted[role].is_required && !has(role));
        let absent: Vec<_> = absent.map(|role| self.wanted[role].missing(noun)).collect();
        let present = present.iter().map(AsRef::as_ref).filter(|name| !name.is_empty());
        let mut present: Vec<_> = present
            .take(NAMES_LISTED + 1)
            .map(|name| shortened(&as_text(name), 60).into_owned())
            .collect();
        if let Some(last) = present.get_mut(NAMES_LISTED) {
            *last = "...".into();
        }
        match &present[..] {
            [] => absent.join(" and "),
            _ => format!("{}; its {noun}s are {}", absent.join(" and "), present.join(", ")),
        }
    }
}

/// Where the wanted fields are, in a format whose lines all have the same ones.
pub struct Columns(pub [Option<Found>; ROLES]);

impl Columns {
    /// The error reads on from "has".
    pub fn find(fields: &Fields, names: &[impl AsRef<[u8]>], noun: &str) -> Result<Self, String> {
        let found = fields.wanted.each_ref().map(|wanted| wanted.find(names));
        if (0..ROLES).any(|role| fields.wanted[role].is_required && found[role].is_none()) {
            return Err(fields.missing(|role| found[role].is_some(), noun, names));
        }
        Ok(Self(found))
    }

    #[inline]
    pub fn record<'a>(&self, fields: &Fields, text_at: impl Fn(usize) -> &'a [u8]) -> Record<'a> {
        let mut record = Record::default();
        for (role, found) in self.0.iter().enumerate() {
            if let Some(Found { rank, position }) = *found
                && (role != DURATION || fields.reads_duration)
            {
                record[role] = Value { text: text_at(position), rank };
            }
        }
        record
    }
}
