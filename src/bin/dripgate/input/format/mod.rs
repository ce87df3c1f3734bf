//! The formats, each of which picks the wanted fields out of a line, and how to tell them apart.

mod clf;
mod jsonl;
mod layout;
mod layouts;
mod pattern;
mod table;
mod w3c;

use super::fields::{Fields, Record};
use super::flaws::{Clue, Fault, Notes};
use crate::args::{Format, ReplayArgs};
use crate::escape::quoted;
use clf::Clf;
use jsonl::Jsonl;
use layout::Layouts;
use pattern::Pattern;
use table::Table;
use w3c::W3c;

pub enum Reader {
    Clf(Clf),
    Jsonl(Jsonl),
    Layouts(Layouts),
    Pattern(Pattern),
    Table(Table),
    W3c(W3c),
}

impl Reader {
    /// The reader that the arguments name, unless it needs a header.
    pub fn named(args: &ReplayArgs, fields: &Fields) -> Result<Option<Self>, String> {
        match (&args.pattern, args.format) {
            (Some(regex), _) => Ok(Some(Self::Pattern(Pattern::new(regex, fields)?))),
            (_, Some(format)) => Self::without_header(format, fields),
            _ => Ok(None),
        }
    }

    fn without_header(format: Format, fields: &Fields) -> Result<Option<Self>, String> {
        Ok(match format {
            Format::Clf => Some(Self::Clf(Clf::new(fields)?)),
            Format::Jsonl => Some(Self::Jsonl(Jsonl::new(fields))),
            _ => Layouts::new(format, fields)?.map(Self::Layouts),
        })
    }

    fn is(&self, format: Format) -> bool {
        match self {
            Self::Clf(_) => format == Format::Clf,
            Self::Jsonl(_) => format == Format::Jsonl,
            Self::Layouts(layouts) => format == layouts.format(),
            _ => false,
        }
    }

    pub fn has_header(&self) -> bool {
        matches!(self, Self::Table(_) | Self::W3c(_))
    }

    /// `None` for a line that is not meant to be a request.
    #[inline]
    pub fn read<'a>(
        &'a mut self,
        line: &'a [u8],
        fields: &Fields,
        notes: &mut Notes,
    ) -> Result<Option<Record<'a>>, Fault> {
        match self {
            Self::Clf(clf) => clf.read(line, fields, notes).map(Some),
            Self::Jsonl(json) => json.read(line, fields).map(Some),
            Self::Layouts(layouts) => layouts.read(line, fields).map(Some),
            Self::Pattern(pattern) => pattern.read(line, fields).map(Some),
            Self::Table(table) => table.read(line, fields),
            Self::W3c(w3c) => w3c.read(line, fields),
        }
    }
}

/// Makes `reader` the one for `line`, which may be a header. False if the line is a comment.
pub fn detect(
    line: &[u8],
    named: Option<Format>,
    fields: &Fields,
    reader: &mut Option<Reader>,
) -> Result<bool, Fault> {
    if named.is_some() && reader.is_some() {
        return Ok(true);
    }
    if matches!(named, None | Some(Format::W3c)) {
        if let Some(w3c) = W3c::from_directive(line, fields) {
            *reader = Some(Reader::W3c(w3c));
            return Ok(true);
        }
        if w3c::is_remark(line) {
            return Ok(false);
        }
    }
    match named.is_none().then(|| format_of(line)).flatten() {
        Some(format) if reader.as_ref().is_some_and(|reader| reader.is(format)) => {}
        Some(format) => *reader = Reader::without_header(format, fields).map_err(Fault::Fatal)?,
        None if matches!(line.trim_ascii(), b"[" | b"[{" | b"{") => {
            let reason = "JSON that spans lines must start its file; remove the lines above it";
            return Err(Fault::Skip(Clue::NearlyHeader, reason.into()));
        }
        None => *reader = Some(table(line, named, fields)?),
    }
    Ok(true)
}

/// The Common Log Format is last, since it is the loosest.
fn format_of(line: &[u8]) -> Option<Format> {
    let json = Jsonl::recognises(line).then_some(Format::Jsonl);
    json.or_else(|| layout::format_of(line)).or(Clf::recognises(line).then_some(Format::Clf))
}

/// The reader of a table whose header is `line`, if `|` separates its cells.
pub fn piped_table(line: &[u8], named: Option<Format>, fields: &Fields) -> Option<Reader> {
    matches!(named, None | Some(Format::Csv)).then_some(())?;
    Table::from_header(line, b'|', fields).ok().map(Reader::Table)
}

/// The reader of a table whose header is `line`.
fn table(line: &[u8], named: Option<Format>, fields: &Fields) -> Result<Reader, Fault> {
    let delimiters: &[u8] = match named {
        None => b",\t;|",
        Some(Format::Csv) => b",;|",
        Some(Format::Tsv) => b"\t",
        Some(_) => b"",
    };
    let mut best = None;
    for &delimiter in delimiters.iter().filter(|delimiter| line.contains(delimiter)) {
        match Table::from_header(line, delimiter, fields) {
            Ok(table) => return Ok(Reader::Table(table)),
            Err(Some((clue, reason))) if best.as_ref().is_none_or(|(best, _)| *best < clue) => {
                best = Some((clue, reason));
            }
            Err(_) => {}
        }
    }
    // A table with only a column of times has no delimiter.
    if let (None, Some(&delimiter)) = (&best, delimiters.first()) {
        match Table::from_header(line, delimiter, fields) {
            Ok(table) => return Ok(Reader::Table(table)),
            Err(problem) => best = problem.filter(|(clue, _)| *clue == Clue::NearlyHeader),
        }
    }
    let (clue, reason) = best.unwrap_or_else(|| (Clue::Preamble, explain(line, named)));
    Err(Fault::Skip(clue, reason))
}

fn explain(line: &[u8], named: Option<Format>) -> String {
    const HEADER: &str = "a header such as `time,key`";
    if line.contains(&0) || line.iter().take(8).any(|&byte| byte < b'\t') {
        return "it is binary data; only text and gzip are read, so unpack or export it first"
            .into();
    }
    let line = quoted(line.trim_ascii());
    match named {
        Some(Format::W3c) => format!("{line} comes before any `#Fields` line"),
        Some(_) => format!("{line} is not {HEADER}; --pattern reads a table that has none"),
        None => format!(
            "{line} is not Common Log Format, a JSON object, {HEADER} or in another format that \
             --help lists; --pattern reads any other"
        ),
    }
}
