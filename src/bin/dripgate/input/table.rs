//! CSV and TSV, under a header.
//!
//! The csv crate's parser is driven a line at a time. Its reader would take all that follows an
//! unclosed quote for one field, and a log's broken line must cost only itself.

use std::io;
use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use super::fields::{Fields, KeyKind, Record, Wanted, same_name};
use super::lines::Lines;
use crate::escape::quoted;

/// How many lines one row's quoted fields may span.
const MAX_ROW_LINES: usize = 100;

pub struct Table {
    row: Row,
    header: Vec<Vec<u8>>,
    time: usize,
    key: usize,
    key_kind: KeyKind,
    cost: Option<usize>,
}

pub enum NoHeader {
    /// It has none of the wanted names.
    Unrelated,
    /// It has some, and the message says what is wrong.
    Unusable(String),
}

impl Table {
    pub fn from_header(line: &[u8], delimiter: u8, fields: &Fields) -> Result<Self, NoHeader> {
        let mut row = Row::new(delimiter);
        row.split(line);
        let name = |cell: &[u8]| cell.strip_prefix(b"#").unwrap_or(cell).trim_ascii().to_vec();
        let header: Vec<_> = row.cells().map(name).collect();
        if fields.time.find(&header).or(fields.key.find(&header)).is_none() {
            return Err(NoHeader::Unrelated);
        }
        let unusable = |problem| {
            NoHeader::Unusable(format!("the header {} has {problem}", quoted(line.trim_ascii())))
        };
        let column = |wanted: &Wanted| {
            let found = wanted.find(&header).ok_or_else(|| unusable(wanted.missing("column")))?;
            let name = &header[found.position];
            if header.iter().filter(|other| same_name(other, name)).count() > 1 {
                return Err(unusable(format!("two columns called {}; rename one", quoted(name))));
            }
            Ok(found)
        };
        let (time, key) = (column(&fields.time)?.position, column(&fields.key)?);
        let has_cost = fields.cost.is_required || fields.cost.find(&header).is_some();
        let cost = has_cost.then(|| column(&fields.cost)).transpose()?.map(|cost| cost.position);
        Ok(Self { row, header, time, key: key.position, key_kind: fields.key_kind(key.rank), cost })
    }

    /// Splits the row that starts on the current line, and takes more lines if it has them.
    pub fn load(&mut self, lines: &mut Lines) -> io::Result<()> {
        self.row.split(lines.text());
        if !self.row.is_open {
            return Ok(());
        }
        // Two lines with a stray quote each also make a row, but seldom one of the right shape.
        let fits = |row: &Row| row.is_strict && row.spans.len() <= self.header.len();
        for _ in 1..MAX_ROW_LINES {
            if !(self.row.is_open && fits(&self.row) && lines.extend()?) {
                break;
            }
            self.row.split(lines.text());
        }
        if self.row.is_open || !fits(&self.row) {
            lines.retract();
            self.row.is_open = true;
        }
        Ok(())
    }

    /// The loaded row. `None` if it is empty, or the header again, as in joined files.
    pub fn read(&self) -> Result<Option<Record<'_>>, String> {
        let row = &self.row;
        if row.is_open {
            return Err("a quote is not closed".into());
        }
        let (time, key) = (row.cell(self.time), row.cell(self.key));
        if row.cells().all(<[u8]>::is_empty) || same_name(time, &self.header[self.time]) {
            return Ok(None);
        }
        if row.cells().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            let (found, expected) = (row.spans.len(), self.header.len());
            return Err(format!("it has {found} columns and the header has {expected}"));
        }
        let cost = self.cost.map_or(&[][..], |column| row.cell(column));
        Ok(Some(Record { time, key, key_kind: self.key_kind, cost }))
    }
}

/// One row's cells, unquoted. Spaces around a cell are dropped, and those inside quotes kept.
struct Row {
    parser: Box<Reader>,
    delimiter: u8,
    bytes: Vec<u8>,
    spans: Vec<Range<usize>>,
    /// The text ended inside quotes.
    is_open: bool,
    /// Every closing quote ended its cell.
    is_strict: bool,
}

impl Row {
    fn new(delimiter: u8) -> Self {
        let parser =
            ReaderBuilder::new().delimiter(delimiter).terminator(Terminator::Any(b'\n')).build();
        let (bytes, spans) = Default::default();
        Self { parser: Box::new(parser), delimiter, bytes, spans, is_open: false, is_strict: true }
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.spans.get(column).map_or(&[], |span| &self.bytes[span.clone()])
    }

    fn cells(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.spans.len()).map(|column| self.cell(column))
    }

    /// Most rows have nothing to unquote, and this is several times faster than the parser.
    fn split_bare(&mut self, text: &[u8]) {
        self.bytes[..text.len()].copy_from_slice(text);
        let mut start = 0;
        for end in memchr::memchr_iter(self.delimiter, text).chain([text.len()]) {
            let first = start + spaces(text[start..end].iter());
            self.spans.push(first..end - spaces(text[first..end].iter().rev()));
            start = end + 1;
        }
    }

    fn split(&mut self, mut text: &[u8]) {
        self.spans.clear();
        (self.is_open, self.is_strict) = (false, true);
        // Room for the whole text and a line break, so the parser never runs out of it.
        if self.bytes.len() < text.len() + 2 {
            self.bytes.resize(text.len() + 2, 0);
        }
        if memchr::memchr(b'"', text).is_none() {
            return self.split_bare(text);
        }
        self.parser.reset();
        let mut start = 0;
        loop {
            text = &text[spaces(text.iter())..];
            // The parser takes empty input for the end of the file.
            let (result, read, written) = match text {
                [] => (ReadFieldResult::InputEmpty, 0, 0),
                _ => self.parser.read_field(text, &mut self.bytes[start..]),
            };
            let is_last = result == ReadFieldResult::InputEmpty;
            if is_last {
                let (result, ..) =
                    self.parser.read_field(b"\n", &mut self.bytes[start + written..]);
                self.is_open = result == ReadFieldResult::InputEmpty;
                if self.is_open {
                    return;
                }
            }
            let raw = &text[..if is_last { read } else { read - 1 }];
            let padding = spaces(raw.iter().rev());
            let cell = start..start + written - padding;
            self.is_strict &= is_strict(&raw[..raw.len() - padding], &self.bytes[cell.clone()]);
            self.spans.push(cell);
            if is_last {
                return;
            }
            (text, start) = (&text[read..], start + written);
        }
    }
}

fn spaces<'a>(bytes: impl Iterator<Item = &'a u8>) -> usize {
    bytes.take_while(|&&byte| byte == b' ').count()
}

/// Whether `raw` is bare, or is exactly `cell` in quotes with its own quotes doubled.
fn is_strict(raw: &[u8], cell: &[u8]) -> bool {
    let quotes = || cell.iter().filter(|&&byte| byte == b'"').count();
    !raw.starts_with(b"\"") || raw.ends_with(b"\"") && raw.len() == cell.len() + quotes() + 2
}
