//! Turns the text of a line's fields into a request.

use super::fields::{DATE, DURATION, Fields, KEY, Record, TIME};
use super::flaws::Fault;
use super::key::KeyReader;
use super::time::{SECOND, TimeReader};
use super::{Notes, Request, cost, duration};
use crate::args::{ReplayArgs, Unit};
use crate::clients::Clients;
use crate::escape::quoted;

/// The key of every request under `--no-key`.
const ONLY_KEY: &[u8] = b"all";
/// Servers refuse a header or a request line long before this.
const MAX_KEY_KIB: usize = 64;
/// Past this a file is not a log with a few bad lines.
const MAX_LONG_KEYS_MIB: usize = 64;
/// How many requests are searched for a duration to point out.
const SEARCHED_FOR_DURATION: u64 = 1000;
/// A minute in microseconds, if that is taken for seconds.
const LONGEST_DURATION: u64 = 60_000_000 * SECOND;

pub struct Values {
    pub times: TimeReader,
    keys: KeyReader,
    duration_unit: Option<Unit>,
    is_time_named: bool,
    requests: u64,
    long_key_bytes: usize,
}

impl Values {
    pub fn new(args: &ReplayArgs) -> Self {
        Self {
            times: TimeReader::new(args),
            keys: KeyReader::new(args.ipv6_prefix),
            duration_unit: args.duration_unit,
            is_time_named: args.time.is_some(),
            requests: 0,
            long_key_bytes: 0,
        }
    }

    #[inline]
    pub fn read(
        &mut self,
        record: &Record<'_>,
        line: u64,
        fields: &mut Fields,
        clients: &mut Clients,
        notes: &mut Notes,
    ) -> Result<Request, Fault> {
        let (date, has_any_unit) = (record[DATE], fields.time_has_any_unit(record));
        let joined = if date.rank == 0 { date.text } else { &[] };
        let mut time = self.times.read(record[TIME].text, joined, has_any_unit, notes)?;
        if time < LONGEST_DURATION && !self.is_time_named && fields.time_may_be_duration(record) {
            let (text, name) = (quoted(record[TIME].text), fields.name(TIME, record));
            return Err(
                format!("{text} in `{name}` is a duration; name the time with --time").into()
            );
        }
        if date.rank > 0
            && time < LONGEST_DURATION
            && !self.is_time_named
            && fields.name(TIME, record) == "time"
        {
            notes.unused_time.get_or_insert_with(|| fields.name(DATE, record).into());
        }
        if fields.wanted[DURATION].is_required {
            time = self.start(time, record, fields, notes)?;
        } else if fields.reads_duration {
            self.look_for_duration(record, fields, notes);
        }
        let cost = cost::read(record, fields)?;
        let key = if fields.wanted[KEY].is_required {
            self.keys.read(record[KEY].text, fields.key_kind(record), notes)
        } else {
            notes.had_client |= !record[KEY].text.is_empty();
            notes.lacked_client += u64::from(record[KEY].text.is_empty());
            ONLY_KEY
        };
        if key.is_empty() {
            return Err(String::from("the key is empty").into());
        }
        if key.len() > MAX_KEY_KIB << 10 {
            self.long_key_bytes += key.len();
            let reason = format!("the key is longer than {MAX_KEY_KIB} KiB");
            return Err(if self.long_key_bytes > MAX_LONG_KEYS_MIB << 20 {
                Fault::Fatal(format!("{reason}, and such keys come to {MAX_LONG_KEYS_MIB} MiB"))
            } else {
                reason.into()
            });
        }
        Ok(Request { time, line, client: clients.id(key).map_err(Fault::Fatal)?, cost })
    }

    fn start(
        &self,
        time: u64,
        record: &Record<'_>,
        fields: &Fields,
        notes: &mut Notes,
    ) -> Result<u64, String> {
        if !self.is_time_named && fields.time_is_start(record) {
            notes.already_start.get_or_insert_with(|| fields.name(TIME, record).into());
            return Ok(time);
        }
        let (text, name) = (record[DURATION].text, fields.name(DURATION, record));
        time.checked_sub(duration::read(text, name, self.duration_unit, notes)?).ok_or_else(|| {
            format!("the duration {} reaches back before 1970; see --duration-unit", quoted(text))
        })
    }

    fn look_for_duration(&mut self, record: &Record<'_>, fields: &mut Fields, notes: &mut Notes) {
        let (text, name) = (record[DURATION].text, fields.name(DURATION, record));
        let took = duration::read(text, name, None, &mut Notes::default());
        if took.is_ok_and(|nanos| nanos > 0) && !fields.time_is_start(record) {
            notes.unused_duration.get_or_insert_with(|| name.into());
        }
        self.requests += 1;
        fields.reads_duration =
            notes.unused_duration.is_none() && self.requests < SEARCHED_FOR_DURATION;
    }
}
