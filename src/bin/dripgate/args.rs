//! The command line.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use dripgate::{AddressKey, Policy};
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo};
use regex::bytes::{Regex, RegexBuilder};

use crate::input::{CostSum, TimeFormat};
use crate::{escape, table};

const EXAMPLES: &str = "\
Examples:
  dripgate replay --policy 10/min --policy '1/s burst 20' access.log access.log.*.gz
  dripgate replay --policy '1000000/s burst 20000000' --cost bytes --json access.log
  dripgate replay --policy 90k/min --no-key --cost ContextTokens+GeneratedTokens trace.csv
  dripgate replay --policy 'leaky-bucket 5/s queue 20' --decisions requests.csv
  dripgate replay --policy 2/s --pattern '^(?<time>\\S+) +\\d+ (?<client>\\S+)' squid.log";

/// Tools for the dripgate rate limiter.
#[derive(Parser)]
#[command(name = "dripgate", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run an access log through rate limits, and see whom they would have refused
    #[command(after_help = EXAMPLES)]
    Replay(Box<ReplayArgs>),

    #[command(flatten)]
    Table(table::Command),
}

#[derive(Args, Clone)]
pub struct ReplayArgs {
    /// Logs, plain or gzipped, which are merged by time; none or `-` is standard input
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// A limit, such as `10/min` or `token-bucket 10/s burst 50`; repeat it to compare
    #[arg(short, long = "policy", value_name = "TEXT", required_unless_present = "tier_files")]
    #[arg(allow_hyphen_values = true)]
    pub policies: Vec<Policy>,

    /// A TOML file of tiers, as a server would load it; repeat it to compare
    #[arg(long = "tiers", value_name = "FILE")]
    pub tier_files: Vec<PathBuf>,

    /// How many keys each policy's table holds in debt at one time [default: it grows]
    #[arg(long, value_name = "N", value_parser = positive_count)]
    #[arg(allow_negative_numbers = true)]
    pub max_keys: Option<usize>,

    /// The format of the logs [default: told from their content]
    #[arg(long, help_heading = "Input", ignore_case = true)]
    pub format: Option<Format>,

    /// For any other format: a regular expression whose named groups are a line's fields
    #[arg(long, value_name = "REGEX", help_heading = "Input", value_parser = pattern)]
    #[arg(conflicts_with = "format", allow_hyphen_values = true)]
    pub pattern: Option<Regex>,

    /// What to limit: `client`, `path` or a field's name [default: a `key` field, else client]
    #[arg(long, value_name = "FIELD", help_heading = "Input")]
    pub key: Option<String>,

    /// Put all requests under one limit, as for a trace that names no clients
    #[arg(long, help_heading = "Input", conflicts_with = "key")]
    pub no_key: bool,

    /// A request's cost: `bytes`, a field's name, a number, or a sum such as `input+output`
    /// [default: a `cost` field, else 1]
    #[arg(long, value_name = "FIELD", help_heading = "Input")]
    pub cost: Option<CostSum>,

    /// The field that holds the time [default: `time`, `ts`, `timestamp` and the like]
    #[arg(long, value_name = "FIELD", help_heading = "Input")]
    pub time: Option<String>,

    /// The field that holds the date, if the time is only a time of day [default: `date`]
    #[arg(long, value_name = "FIELD", help_heading = "Input")]
    pub date: Option<String>,

    /// A field to subtract from the time, for a log that is stamped when each request ends
    #[arg(long, value_name = "FIELD", help_heading = "Input")]
    pub duration: Option<String>,

    /// The unit of durations that name none [default: told from the field's name, else s]
    #[arg(long, value_name = "UNIT", help_heading = "Input", requires = "duration")]
    pub duration_unit: Option<Unit>,

    /// `unix`, `unix-ms`, `unix-us`, `unix-ns`, `spreadsheet` or a pattern such as
    /// `%d.%m.%Y %H:%M:%S` [default: Unix seconds, RFC 3339 or the Common Log Format's]
    #[arg(long, value_name = "FORMAT", help_heading = "Input")]
    pub time_format: Option<TimeFormat>,

    /// The zone of times that name none, such as `Europe/Paris` or `+02:00` [default: UTC]
    #[arg(long, value_name = "ZONE", help_heading = "Input", value_parser = time_zone)]
    #[arg(allow_hyphen_values = true)]
    pub time_zone: Option<TimeZone>,

    /// IPv6 addresses that share this many leading bits are one client
    #[arg(long, value_name = "BITS", help_heading = "Input")]
    #[arg(default_value_t = AddressKey::DEFAULT_IPV6_PREFIX)]
    #[arg(value_parser = value_parser!(u8).range(..=128))]
    pub ipv6_prefix: u8,

    /// How far out of order a line may be and still be put in its place
    #[arg(long, value_name = "SPAN", help_heading = "Input", default_value = "60s")]
    #[arg(value_parser = span)]
    pub reorder_window: Duration,

    /// The most requests of one file that are held for reordering, at 32 bytes each
    #[arg(long, value_name = "N", help_heading = "Input", default_value = "500000")]
    #[arg(value_parser = positive_count)]
    pub reorder_limit: usize,

    /// How many of each policy's most refused clients to list
    #[arg(long, value_name = "N", help_heading = "Output", default_value_t = 10)]
    pub top: usize,

    /// Print the summary as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,

    /// Print one CSV row per request instead of a summary
    #[arg(long, help_heading = "Output", conflicts_with = "json")]
    pub decisions: bool,

    /// Write the rows' keys byte for byte, even those that a spreadsheet would run as formulas
    #[arg(long, help_heading = "Output", requires = "decisions")]
    pub exact_keys: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(aliases = ["common", "combined"])]
    Clf,
    #[value(aliases = ["json", "ndjson"])]
    Jsonl,
    Csv,
    Tsv,
    #[value(aliases = ["iis", "cloudfront"])]
    W3c,
    #[value(alias = "alb")]
    Elb,
    Haproxy,
    #[value(alias = "istio")]
    Envoy,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Unit {
    S,
    Ms,
    Us,
    Ns,
}

impl ReplayArgs {
    /// The rules between arguments that clap cannot express.
    pub fn check(&self) -> Result<(), clap::Error> {
        let message = if self.decisions && self.policies.len() + self.tier_files.len() > 1 {
            "--decisions takes one --policy or --tiers; run it once for each\n"
        } else if self.files.iter().filter(|path| path.as_os_str() == "-").count() > 1 {
            "standard input (`-`) can be read only once\n"
        } else {
            return Ok(());
        };
        Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
    }
}

/// Prints the help or the mistake in the arguments, and returns the exit status.
pub fn explain(error: &clap::Error) -> ExitCode {
    let is_active = |argument: OsString| argument.to_string_lossy().contains(escape::is_active);
    // If the stream is closed there is nobody left to tell.
    let _ = if error.use_stderr() && env::args_os().any(is_active) {
        // clap quotes an argument as it is.
        let write =
            |line: &str| writeln!(io::stderr(), "{}", escape::for_terminal(line.as_bytes()));
        error.render().to_string().lines().try_for_each(write)
    } else {
        error.print()
    };
    let has_failed = error.use_stderr() || may_be_taken_for_permission();
    if has_failed { table::FAILED.into() } else { ExitCode::SUCCESS }
}

/// Whether a script may be reading the exit status of `check` or `wait`. If its key is `--help`, the
/// help must not end with the status that lets the call go.
fn may_be_taken_for_permission() -> bool {
    let mut arguments = env::args_os().skip(1);
    arguments.next().is_some_and(|name| name == "check" || name == "wait") && arguments.len() > 1
}

fn positive_count(text: &str) -> Result<usize, String> {
    let count = text.replace('_', "").parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| {
        format!("it must be a whole number, at least 1 and below 2^{}, such as 100000", usize::BITS)
    })
}

/// Without Unicode classes, so that `\S` and `.` match stray bytes too.
fn pattern(text: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(text).unicode(false).build()
}

fn time_zone(text: &str) -> Result<TimeZone, String> {
    jiff::fmt::temporal::DateTimeParser::new()
        .parse_time_zone(text)
        .map_err(|_| "no such zone; write one such as `UTC`, `Europe/Paris` or `+02:00`".into())
}

pub fn span(text: &str) -> Result<Duration, String> {
    let with_units = || {
        let span = text.parse::<Span>().ok()?;
        span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let seconds = text.parse().ok().map(Duration::from_secs);
    seconds.or_else(with_units).ok_or_else(|| "write a span such as `90s`, `5min` or `2d`".into())
}
