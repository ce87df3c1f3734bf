//! Tells a log's format from its first recognisable line.

use super::clf::Clf;
use super::fields::Fields;
use super::jsonl::Jsonl;
use super::table::{NoHeader, Table};
use crate::args::Format;
use crate::escape::quoted;

pub enum Parser {
    Clf(Clf),
    Jsonl(Jsonl),
    Table(Table),
}

/// Why a line does not start a log.
pub struct Unrecognised {
    pub reason: String,
    /// It is a header but for this reason, which makes that the likely fault of the whole file.
    pub is_near_miss: bool,
}

impl Parser {
    /// The parser for a format that was named and needs no header.
    pub fn without_header(format: Option<Format>, fields: &Fields) -> Result<Option<Self>, String> {
        Ok(match format {
            Some(Format::Clf) => Some(Self::Clf(Clf::new(fields)?)),
            Some(Format::Jsonl) => Some(Self::Jsonl(Jsonl::new(fields))),
            _ => None,
        })
    }

    /// The format without a header that `line` is in.
    pub fn format_of(line: &[u8]) -> Option<Format> {
        let json = Jsonl::recognises(line).then_some(Format::Jsonl);
        json.or_else(|| Clf::recognises(line).then_some(Format::Clf))
    }

    pub fn from_header(
        line: &[u8],
        format: Option<Format>,
        fields: &Fields,
    ) -> Result<Self, Unrecognised> {
        let delimiters: &[u8] = match format {
            Some(Format::Tsv) => b"\t",
            Some(_) => b",;|",
            None => b",\t;|",
        };
        let mut near_miss = None;
        for &delimiter in delimiters.iter().filter(|delimiter| line.contains(delimiter)) {
            match Table::from_header(line, delimiter, fields) {
                Ok(table) => return Ok(Self::Table(table)),
                Err(NoHeader::Unusable(reason)) => _ = near_miss.get_or_insert(reason),
                Err(NoHeader::Unrelated) => {}
            }
        }
        let is_near_miss = near_miss.is_some();
        Err(Unrecognised {
            reason: near_miss.unwrap_or_else(|| explain(line, format)),
            is_near_miss,
        })
    }
}

fn explain(line: &[u8], format: Option<Format>) -> String {
    const HEADER: &str = "a header such as `time,key` (name other columns with --time and --key)";
    match line.trim_ascii() {
        _ if line.contains(&0) || line.iter().take(8).any(|&byte| byte < b'\t') => {
            "it is binary data; only text and gzip are read, so unpack or export it first".into()
        }
        b"[" | b"{" | [b'[', b'{', ..] | [b'[', b' ', b'{', ..] => {
            "it is JSON, but not one object per line; `jq -c` converts it".into()
        }
        line if format.is_some() => format!("{} is not {HEADER}", quoted(line)),
        line => format!(
            "{} is not Common Log Format, a JSON object or {HEADER}; --format names the format",
            quoted(line)
        ),
    }
}
