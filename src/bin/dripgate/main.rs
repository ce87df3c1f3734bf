//! The `dripgate` command. It uses the library's public API only.
//!
//! For `replay`, `input` turns files into requests in time order, `replay` runs them through
//! limiters, and `output` prints what happened. `docs/replay.md` is the manual. `table` has the
//! commands on a shared file.

mod args;
mod clients;
mod escape;
mod input;
mod output;
mod replay;
mod table;

use std::io::{self, Write};
use std::iter;
use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command, ReplayArgs};
use input::Requests;
use output::{DecisionWriter, Report};
use replay::{Replay, TierFile};

/// Why a run ended early.
enum Failure {
    /// The message names the cause, and may quote a log or a key.
    Input(String),
    Output(io::Error),
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Input(message)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

fn main() -> ExitCode {
    let (result, failed) = match Cli::try_parse().map(|cli| cli.command) {
        Ok(Command::Replay(args)) => {
            args.check().unwrap_or_else(|error| error.exit());
            (replay(&args).map(|()| ExitCode::SUCCESS), ExitCode::FAILURE)
        }
        Ok(Command::Table(command)) => (table::run(&command), table::FAILED.into()),
        Err(error) => return args::explain(&error),
    };
    let message = match result {
        Ok(status) => return status,
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(error)) => format!("cannot write the output: {error}"),
        Err(Failure::Input(message)) => message,
    };
    tell("error", &message);
    failed
}

fn replay(args: &ReplayArgs) -> Result<(), Failure> {
    let tier_files = args.tier_files.iter().map(|path| TierFile::read(path, args.ipv6_prefix));
    let tier_files = tier_files.collect::<Result<_, _>>()?;
    let requests = Requests::open(args)?;
    let Some(first) = requests.next_batch() else {
        requests.finish()?;
        return Err(String::from("no requests: the input is empty, or has only a header").into());
    };
    let mut replay = Replay::starting_at(first.requests[0].time, args, tier_files)?;
    let mut decisions =
        args.decisions.then(|| DecisionWriter::start(args.exact_keys)).transpose()?;

    for batch in iter::once(first).chain(iter::from_fn(|| requests.next_batch())) {
        for (index, request) in batch.requests.iter().enumerate() {
            let key = || batch.keys.get(index);
            replay.decide(request, key, |decision| match &mut decisions {
                Some(writer) => writer.write(request, key(), decision),
                None => Ok(()),
            })?;
        }
    }

    let (clients, flaws) = requests.finish()?;
    let report = Report::new(&replay, &clients, &flaws, args.top);
    match decisions {
        Some(writer) => writer.finish(),
        None if args.json => print(&output::json(&report)),
        None => print(&output::summary(&report)),
    }?;
    for warning in output::warnings(&report) {
        tell("warning", &warning);
    }
    if let Some(advice) = output::advice(&flaws.notes) {
        tell("note", &advice);
    }
    Ok(())
}

fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

fn tell(level: &str, message: &str) {
    // If standard error is closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{level}: {}", escape::for_terminal(message.as_bytes()));
}
