//! Reads one file's lines, in the format of the first that gives a request.

use super::container::Container;
use super::fields::Fields;
use super::flaws::{Clue, Fault};
use super::format::{self, Reader};
use super::lines::Lines;
use super::prefix::Message;
use super::values::Values;
use super::{Notes, Request};
use crate::args::{Format, ReplayArgs};
use crate::clients::Clients;

/// rsyslog reports a run of equal lines every 30 seconds or so.
const MAX_REPEATS: u64 = 100_000;

pub struct Parser {
    named: Option<Format>,
    /// `None` until a line has shown a format.
    reader: Option<Reader>,
    /// A header or a request has fixed the format. Until then each line may show another, since a
    /// server's own messages often come in one and its requests in another.
    is_settled: bool,
    /// False once the file has shown that it has no wrapping, if its lines could pass for some.
    unwraps: bool,
    /// Whether any line had a format or a wrapping that is known.
    pub has_recognised: bool,
    container: Container,
    fields: Fields,
    values: Values,
}

impl Parser {
    pub fn new(args: &ReplayArgs) -> Result<Self, String> {
        let fields = Fields::new(args);
        let reader = Reader::named(args, &fields)?;
        Ok(Self {
            named: args.format,
            is_settled: args.pattern.is_some(),
            unwraps: true,
            has_recognised: reader.is_some(),
            reader,
            container: Container::default(),
            fields,
            values: Values::new(args),
        })
    }

    pub fn may_be_json(&self) -> bool {
        !self.is_settled && matches!(self.named, None | Some(Format::Jsonl))
    }

    /// What is wrong with the file ending here.
    pub fn finish(&self) -> Result<(), Fault> {
        self.values.times.small_times.check()?;
        if self.container.is_open() {
            let reason = "the file ends before the last part of a container's line";
            return Err(Fault::Skip(Clue::Broken, reason.into()));
        }
        Ok(())
    }

    /// The request on the current line, if it should have one, and how many times it was made.
    #[inline]
    pub fn read(
        &mut self,
        lines: &mut Lines,
        clients: &mut Clients,
        notes: &mut Notes,
    ) -> Result<Option<(Request, u64)>, Fault> {
        if let (Some(Reader::Table(table)), false) = (&mut self.reader, self.unwraps) {
            table.load(lines).map_err(|error| Fault::unreadable(&error))?;
            let Some(record) = table.loaded(&self.fields)? else { return Ok(None) };
            let request =
                self.values.read(&record, lines.number(), &mut self.fields, clients, notes)?;
            return Ok(Some((request, 1)));
        }

        let line = lines.text();
        let message = match &self.reader {
            _ if !self.unwraps => Message::whole(line),
            // The pattern may well describe a prefix.
            Some(Reader::Pattern(_)) => Message::whole(self.container.unwrap(line)?),
            _ => Message::within(self.container.unwrap(line)?),
        };
        let is_wrapped = message.text.len() < line.len();
        if !self.is_settled {
            self.has_recognised |= is_wrapped;
            // `time | key` is a header, and not a line from the service `time`.
            let bare =
                message.service.and_then(|_| format::piped_table(line, self.named, &self.fields));
            if let Some(table) = bare {
                (self.reader, self.is_settled, self.unwraps) = (Some(table), true, false);
                self.has_recognised = true;
                return Ok(None);
            }
        }
        if message.text.trim_ascii_start().is_empty() {
            return Ok(None);
        }
        if !self.is_settled {
            if !format::detect(message.text, self.named, &self.fields, &mut self.reader)? {
                return Ok(None);
            }
            self.has_recognised = true;
        }
        let Some(reader) = &mut self.reader else { return Ok(None) };
        if !self.is_settled && reader.has_header() {
            (self.is_settled, self.unwraps) = (true, is_wrapped);
            self.values.times.is_utc = matches!(reader, Reader::W3c(_));
            return Ok(None);
        }

        let is_json = matches!(reader, Reader::Jsonl(_));
        let Some(record) = reader.read(message.text, &self.fields, notes)? else { return Ok(None) };
        if message.count > MAX_REPEATS {
            return Err(format!("it is repeated more than {MAX_REPEATS} times").into());
        }
        let request =
            self.values.read(&record, lines.number(), &mut self.fields, clients, notes)?;
        if !self.is_settled {
            (self.is_settled, self.unwraps) = (true, is_wrapped || !is_json);
        }
        if let Some(service) = message.service {
            notes.add_service(service);
        }
        Ok(Some((request, message.count)))
    }
}
