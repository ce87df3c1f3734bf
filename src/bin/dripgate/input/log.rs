//! One file's requests, in time order.

use std::time::Duration;

use super::flaws::{Clue, Fault};
use super::lines::{Line, Lines, too_long};
use super::parser::Parser;
use super::reorder::Reorder;
use super::source::Source;
use super::{Flaws, Request, nanos};
use crate::args::ReplayArgs;
use crate::clients::Clients;

/// How many lines may come before the first that shows a format.
const MAX_PREAMBLE: u64 = 1000;

pub struct Log {
    name: String,
    lines: Lines,
    parser: Parser,
    reorder: Reorder,
    has_requests: bool,
    has_ended: bool,
    /// At the end of the file, `lines` is one past it.
    last_line: u64,
    skipped: u64,
    /// The skipped line that best explains a file with nothing readable.
    cause: Option<Cause>,
}

struct Cause {
    line: u64,
    reason: String,
    clue: Clue,
}

impl Log {
    pub fn new(Source { name, reader }: Source, args: &ReplayArgs) -> Result<Self, String> {
        let parser = Parser::new(args)?;
        Ok(Self {
            name,
            lines: Lines::new(reader, parser.may_be_json()),
            parser,
            reorder: Reorder::new(nanos(args.reorder_window), args.reorder_limit),
            has_requests: false,
            has_ended: false,
            last_line: 0,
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
            match self.step(clients, flaws) {
                Ok(()) => {}
                Err(Fault::Skip(clue, reason)) => self.skip(clue, reason, flaws),
                Err(Fault::Fatal(error)) if self.has_ended => {
                    return Err(format!("{}: {error}", self.name()));
                }
                Err(Fault::Fatal(error)) => {
                    return Err(format!("{}: line {}: {error}", self.name(), self.lines.number()));
                }
            }
        }
        flaws.disorder.include(&self.reorder.disorder);
        match &self.cause {
            Some(Cause { line, reason, .. }) if !self.has_requests => {
                Err(format!("{}: nothing is readable; line {line}: {reason}", self.name()))
            }
            _ => Ok(self.reorder.pop()),
        }
    }

    fn step(&mut self, clients: &mut Clients, flaws: &mut Flaws) -> Result<(), Fault> {
        let line = self.lines.advance().map_err(|error| Fault::unreadable(&error))?;
        if !matches!(line, Line::End) {
            self.last_line = self.lines.number();
        }
        match line {
            Line::End => {
                self.has_ended = true;
                self.parser.finish()
            }
            Line::TooLong => Err(Fault::Skip(Clue::Preamble, too_long())),
            Line::Read if self.lines.text().trim_ascii_start().is_empty() => Ok(()),
            Line::Read => {
                let read = self.parser.read(&mut self.lines, clients, &mut flaws.notes)?;
                if let Some((request, count)) = read {
                    (0..count).for_each(|_| self.accept(request, flaws));
                }
                Ok(())
            }
        }
    }

    fn accept(&mut self, request: Request, flaws: &mut Flaws) {
        self.has_requests = true;
        if let Some(by) = self.reorder.push(request) {
            let reason = || format!("it is {:?} behind an earlier line", Duration::from_nanos(by));
            flaws.late.add(self.name(), request.line, reason);
        }
    }

    fn skip(&mut self, clue: Clue, reason: String, flaws: &mut Flaws) {
        let line = self.last_line;
        flaws.skipped.add(self.name(), line, || reason.clone());
        if self.cause.as_ref().is_none_or(|cause| cause.clue < clue) {
            self.cause = Some(Cause { line, reason, clue });
        }
        self.skipped += 1;
        self.has_ended |= !self.parser.has_recognised && self.skipped > MAX_PREAMBLE;
    }
}
