//! CSV and TSV, under a header.
//!
//! The csv crate's parser is driven a line at a time. Its reader would take all that follows an
//! unclosed quote for one field, and a log's broken line must cost only itself.

use std::io;
use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use crate::escape::quoted;
use crate::input::fields::{COSTS, Columns, Fields, KEY, ROLES, Record, TIME, same_name};
use crate::input::flaws::{Clue, Fault};
use crate::input::lines::Lines;

/// How many lines one row's quoted fields may span.
const MAX_ROW_LINES: usize = 100;

pub struct Table {
    row: Row,
    header: Vec<Vec<u8>>,
    columns: Columns,
}

impl Table {
    /// The error says what is wrong with the header, if `line` could be one.
    pub fn from_header(
        line: &[u8],
        delimiter: u8,
        fields: &Fields,
    ) -> Result<Self, Option<(Clue, String)>> {
        let mut row = Row::new(delimiter);
        row.split(line);
        let name = |cell: &[u8]| cell.strip_prefix(b"#").unwrap_or(cell).trim_ascii().to_vec();
        let header: Vec<_> = row.cells().map(name).collect();
        let could_be_name = |cell: &Vec<u8>| {
            cell.len() <= 40
                && !cell.iter().any(|byte| byte.is_ascii_control() || *byte == b':')
                && !cell.first().is_some_and(u8::is_ascii_digit)
        };
        let clue = if [TIME, KEY].iter().any(|&role| fields.wanted[role].find(&header).is_some()) {
            Clue::NearlyHeader
        } else if header.iter().all(could_be_name) {
            Clue::MaybeHeader(header.iter().filter(|cell| !cell.is_empty()).count())
        } else {
            return Err(None);
        };
        let unusable = |problem| {
            Some((clue, format!("the header {} has {problem}", quoted(line.trim_ascii()))))
        };
        let columns = Columns::find(fields, &header, "column").map_err(unusable)?;
        let used =
            (0..ROLES).filter(|&role| COSTS.contains(&role) || fields.wanted[role].is_required);
        for name in used.filter_map(|role| Some(&header[columns.0[role]?.position])) {
            if header.iter().filter(|other| same_name(other, name)).count() > 1 {
                return Err(unusable(format!("two columns called {}; rename one", quoted(name))));
            }
        }
        Ok(Self { row, header, columns })
    }

    /// Reads a row that cannot go on past `line`.
    pub fn read(&mut self, line: &[u8], fields: &Fields) -> Result<Option<Record<'_>>, Fault> {
        self.row.split(line);
        self.loaded(fields)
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
    #[inline]
    pub fn loaded(&self, fields: &Fields) -> Result<Option<Record<'_>>, Fault> {
        let row = &self.row;
        if row.is_open {
            return Err(Fault::broken("a quote is not closed"));
        }
        let is_header = self.columns.0[TIME]
            .is_some_and(|time| same_name(row.cell(time.position), &self.header[time.position]));
        if is_header || row.cells().all(<[u8]>::is_empty) {
            return Ok(None);
        }
        if row.cells().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            let (found, width) = (row.spans.len(), self.header.len());
            return Err(Fault::broken(format!(
                "it has {found} columns and the header has {width}"
            )));
        }
        Ok(Some(self.columns.record(fields, |column| row.cell(column))))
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
