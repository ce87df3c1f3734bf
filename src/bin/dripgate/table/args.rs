//! The command line of the commands on a shared file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use dripgate::{Algorithm, Policy};

use crate::args::span;
use crate::escape::quoted;

const PEEK: &str = "\
The file holds usage and blocks, but not which tier or plan a key has. Give that as --policy.
The exit status is 0 whatever the key has used, and 2 after an error.

Examples:
  dripgate peek limits.table alice
  dripgate peek limits.table alice --policy 100k/month --json";

const CHECK: &str = "\
The exit status is 0 if the call may go, 1 if it is refused, and 2 after an error.
With --policy, a missing file is created. The policy that a file already records stays as it is.

Examples:
  dripgate check limits.table alerts --policy 3/h && ./send-alert
  dripgate check limits.table --policy 90k/min --cost 1200 --json -- \"$customer\"";

const WAIT: &str = "\
The exit status is 0 when the call may go, 1 if it is refused, and 2 after an error.
With --policy, a missing file is created. The policy that a file already records stays as it is.
A wait that is stopped, as by Ctrl-C or `timeout`, charges nothing.

Examples:
  dripgate wait limits.table github --policy 5000/h && curl https://api.github.com/zen
  dripgate wait limits.table uploads --policy 10MB/s --cost 250000 --within 30s && ./upload";

#[derive(Subcommand)]
pub enum Command {
    /// Show what a key of a shared file has used, and whether it is blocked; charge nothing
    #[command(after_help = PEEK)]
    Peek(Call),

    /// Charge a call to a key of a shared file if it may go now
    #[command(after_help = CHECK)]
    Check(Call),

    /// Wait until a call may go, and charge it to a key of a shared file
    #[command(after_help = WAIT)]
    Wait {
        #[command(flatten)]
        call: Call,

        /// Refuse, and charge nothing, as soon as it is known to take longer, such as `30s`
        #[arg(long, value_name = "SPAN", value_parser = span)]
        within: Option<Duration>,
    },

    /// Forget all that a key of a shared file has used; a block stays
    #[command(after_help = "Example:\n  dripgate reset limits.table alice")]
    Reset(Target),

    /// Refuse a key of a shared file for a time, under every policy
    #[command(after_help = "Example:\n  dripgate block limits.table 203.0.113.7 --for 2h")]
    Block {
        #[command(flatten)]
        target: Target,

        /// How long, such as `15min` or `7d`; a block that ends later stays
        #[arg(long = "for", value_name = "SPAN", value_parser = positive_span)]
        length: Duration,
    },

    /// Lift the block of a key of a shared file; what it has used still counts
    #[command(after_help = "Example:\n  dripgate unblock limits.table 203.0.113.7")]
    Unblock(Target),
}

#[derive(Args)]
pub struct Target {
    /// The file that a limiter was given with `shared`
    pub file: PathBuf,

    /// Text, a number or an address, or '' for a direct limiter; put `--` before one that could be
    /// taken for an option
    #[arg(allow_hyphen_values = true)]
    key: OsString,

    /// Print the result as one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Call {
    #[command(flatten)]
    pub target: Target,

    /// The key's limit, such as `5000/h` [default: the one that the file records]
    #[arg(short, long, value_name = "TEXT", value_parser = shareable_policy)]
    pub policy: Option<Policy>,

    /// What the call costs
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    pub cost: u64,
}

impl Target {
    pub fn key(&self) -> &[u8] {
        self.key.as_encoded_bytes()
    }

    /// The key, to name it in a sentence.
    pub fn name(&self) -> String {
        quoted(self.key())
    }
}

/// A log is a mistake in the arguments, and no refusal.
fn shareable_policy(text: &str) -> Result<Policy, String> {
    match text.parse::<Policy>().map_err(|error| error.to_string())? {
        policy if policy.algorithm() == Algorithm::SlidingLog => {
            Err("a shared file cannot keep a log; use `sliding-counter` or `fixed-window`".into())
        }
        policy => Ok(policy),
    }
}

fn positive_span(text: &str) -> Result<Duration, String> {
    let length = Some(span(text)?).filter(|length| !length.is_zero());
    length.ok_or_else(|| "a block must last some time; `dripgate unblock` lifts one".into())
}
