//! The commands on one key of a shared file. `docs/shared.md` is their manual.

mod admin;
mod admit;
mod args;
mod peek;
mod signals;
mod standing;
mod verdict;

use std::io;
use std::process::ExitCode;

use dripgate::{Algorithm, Limiter, Policy};

use crate::Failure;
pub use args::Command;

/// A limiter's key goes by its bytes, so this reaches those of text, numbers and addresses alike.
type Table = Limiter<[u8]>;

const REFUSED: u8 = 1;
/// As for a mistake in the arguments.
pub const FAILED: u8 = 2;

/// What a command has to say, once it has done its work.
struct Answer {
    stdout: String,
    /// Why the call may not go.
    refusal: Option<String>,
}

impl From<String> for Answer {
    fn from(stdout: String) -> Self {
        Self { stdout, refusal: None }
    }
}

impl From<dripgate::Error> for Failure {
    fn from(error: dripgate::Error) -> Self {
        Self::Input(error.to_string())
    }
}

pub fn run(command: &Command) -> Result<ExitCode, Failure> {
    let answer = match command {
        Command::Peek(call) => peek::peek(call),
        Command::Check(call) => admit::check(call),
        Command::Wait { call, within } => admit::wait(call, *within),
        Command::Reset(target) => admin::reset(target),
        Command::Block { target, length } => admin::block(target, *length),
        Command::Unblock(target) => admin::unblock(target),
    }?;
    match crate::print(&answer.stdout) {
        // A reader that has left must not turn a refusal into permission.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        printed => printed?,
    }
    Ok(answer.refusal.map_or(ExitCode::SUCCESS, |refusal| {
        crate::tell("refused", &refusal);
        REFUSED.into()
    }))
}

/// The policy that a limiter on the file was last given, or its default tier's.
fn recorded_policy(table: &Table) -> Option<Policy> {
    Some(table.policy()).filter(|policy| policy.algorithm() != Algorithm::Blocked)
}
