//! One file's requests, in time order.

use std::time::Duration;

use super::fields::Fields;
use super::lines::{Line, Lines, MAX_LINE_MIB};
use super::parser::Parser;
use super::reorder::Reorder;
use super::source::Source;
use super::time::TimeReader;
use super::{Flaws, Request, nanos};
use crate::args::{Format, ReplayArgs};
use crate::clients::Clients;

/// How many lines may come before the first that shows the format.
const MAX_PREAMBLE: u64 = 1000;

pub struct Log {
    name: String,
    lines: Lines,
    format: Option<Format>,
    /// `None` until a line has shown the format.
    parser: Option<Parser>,
    fields: Fields,
    times: TimeReader,
    reorder: Reorder,
    key_scratch: Vec<u8>,
    has_requests: bool,
    has_ended: bool,
    skipped: u64,
    /// The skipped line that best explains a file with nothing readable.
    cause: Option<Cause>,
}

struct Cause {
    line: u64,
    reason: String,
    clue: Clue,
}

/// How much a skipped line says about the file as a whole, least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Clue {
    Preamble,
    NearlyHeader,
    Row,
}

/// What became of one line.
enum Step {
    Request(Request),
    Skip(Clue, String),
    Nothing,
}

impl Log {
    pub fn new(Source { name, reader }: Source, args: &ReplayArgs) -> Result<Self, String> {
        let fields = Fields::new(args);
        Ok(Self {
            name,
            lines: Lines::new(reader),
            format: args.format,
            parser: Parser::without_header(args.format, &fields)?,
            fields,
            times: TimeReader::new(args.time_format.clone(), args.time_zone.clone()),
            reorder: Reorder::new(nanos(args.reorder_window), args.reorder_limit),
            key_scratch: Vec::new(),
            has_requests: false,
            has_ended: false,
            skipped: 0,
            cause: None,
        })
    }

    fn name(&self) -> &str {
        if self.name == "-" { "standard input" } else { &self.name }
    }

    pub fn next(
        &mut self,
        clients: &mut Clients,
        flaws: &mut Flaws,
    ) -> Result<Option<Request>, String> {
        while !self.has_ended {
            if let Some(request) = self.reorder.pop_due() {
                return Ok(Some(request));
            }
            match self.step(clients) {
                Ok(Step::Request(request)) => self.accept(request, flaws),
                Ok(Step::Skip(clue, reason)) => self.skip(clue, reason, flaws),
                Ok(Step::Nothing) => {}
                Err(error) => {
                    return Err(format!("{}: line {}: {error}", self.name(), self.lines.number()));
                }
            }
        }
        flaws.assumed_utc |= self.times.assumed_utc;
        match &self.cause {
            Some(Cause { line, reason, .. }) if !self.has_requests => {
                Err(format!("{}: nothing is readable; line {line}: {reason}", self.name()))
            }
            _ => Ok(self.reorder.pop()),
        }
    }

    fn accept(&mut self, request: Request, flaws: &mut Flaws) {
        self.has_requests = true;
        if let Some(late) = self.reorder.push(request) {
            let reason =
                || format!("it is {:?} behind an earlier line", Duration::from_nanos(late.by));
            flaws.late.add(self.name(), request.line, reason);
            if late.overflowed {
                flaws.reorder_overflowed = true;
            } else {
                flaws.latest_by = flaws.latest_by.max(late.by);
            }
        }
    }

    fn skip(&mut self, clue: Clue, reason: String, flaws: &mut Flaws) {
        let line = self.lines.number();
        flaws.skipped.add(self.name(), line, || reason.clone());
        if self.cause.as_ref().is_none_or(|cause| cause.clue < clue) {
            self.cause = Some(Cause { line, reason, clue });
        }
        self.skipped += 1;
        self.has_ended = self.parser.is_none() && self.skipped > MAX_PREAMBLE;
    }

    fn step(&mut self, clients: &mut Clients) -> Result<Step, String> {
        match self.lines.advance().map_err(describe)? {
            Line::End => {
                self.has_ended = true;
                Ok(Step::Nothing)
            }
            Line::TooLong => {
                Ok(Step::Skip(Clue::Preamble, format!("it is longer than {MAX_LINE_MIB} MiB")))
            }
            Line::Read if self.lines.text().trim_ascii_start().is_empty() => Ok(Step::Nothing),
            Line::Read => self.read_line(clients),
        }
    }

    fn read_line(&mut self, clients: &mut Clients) -> Result<Step, String> {
        if self.parser.is_none() && self.format.is_none() {
            let format = Parser::format_of(self.lines.text());
            self.parser = Parser::without_header(format, &self.fields)?;
        }
        let record = match &mut self.parser {
            Some(Parser::Clf(clf)) => clf.read(self.lines.text()).map(Some),
            Some(Parser::Jsonl(json)) => json.read(self.lines.text(), &self.fields).map(Some),
            Some(Parser::Table(table)) => {
                table.load(&mut self.lines).map_err(describe)?;
                table.read()
            }
            None => return Ok(self.read_header()),
        };
        let values = record.and_then(|record| {
            let Some(record) = record else { return Ok(None) };
            let time = self.times.read(record.time)?;
            let key = self.fields.read_key(&record, &mut self.key_scratch)?;
            Ok(Some((time, key, self.fields.read_cost(record.cost)?)))
        });
        Ok(match values {
            Ok(Some((time, key, cost))) => {
                let (line, client) = (self.lines.number(), clients.id(key)?);
                Step::Request(Request { time, line, client, cost })
            }
            Ok(None) => Step::Nothing,
            Err(reason) => Step::Skip(Clue::Row, reason),
        })
    }

    fn read_header(&mut self) -> Step {
        match Parser::from_header(self.lines.text(), self.format, &self.fields) {
            Ok(parser) => {
                self.parser = Some(parser);
                Step::Nothing
            }
            Err(miss) if miss.is_near_miss => Step::Skip(Clue::NearlyHeader, miss.reason),
            Err(miss) => Step::Skip(Clue::Preamble, miss.reason),
        }
    }
}

fn describe(error: std::io::Error) -> String {
    use std::io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    match error.kind() {
        InvalidData | InvalidInput | UnexpectedEof => {
            format!("the gzip data is damaged or cut short: {error}")
        }
        _ => error.to_string(),
    }
}
