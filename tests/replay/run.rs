//! Starts the binary and reads what it prints.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use serde_json::Value;

pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// The message of a run that failed and printed nothing else.
    #[track_caller]
    pub fn error(self) -> String {
        assert!(matches!(self.code, Some(1 | 2)), "{:?}: {}", self.code, self.stderr);
        assert_eq!(self.stdout, "");
        self.stderr
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The time, key and cost of each row of `--decisions`, joined by spaces.
    #[track_caller]
    pub fn requests(&self) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        let rows = csv::Reader::from_reader(self.stdout.as_bytes()).into_records();
        rows.map(|row| row.unwrap().iter().take(3).collect::<Vec<_>>().join(" ")).collect()
    }
}

pub fn start(args: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dripgate"));
    command.arg("replay").args(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Feeds `input` for as long as the child reads it, and waits for the child.
pub fn finish(mut child: Child, mut input: impl Read + Send) -> Run {
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut input, &mut stdin));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub fn replay(args: &[&str], input: impl AsRef<[u8]>) -> Run {
    finish(start(args), input.as_ref())
}

/// A run that shows how the input was read.
pub fn read(args: &[&str], input: impl AsRef<[u8]>) -> Run {
    replay(&[&["--policy", "unlimited", "--decisions"], args].concat(), input)
}

/// The requests of an input that must give no warning.
#[track_caller]
pub fn clean(args: &[&str], input: impl AsRef<[u8]>) -> Vec<String> {
    let run = read(args, input);
    assert_eq!(run.stderr, "");
    run.requests()
}

pub fn file(name: &str, content: impl AsRef<[u8]>) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("replay-{name}"));
    fs::write(&path, content).unwrap();
    path.to_str().unwrap().into()
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A CSV of `(time, key)` rows.
pub fn table<T: ToString, K: ToString>(rows: impl IntoIterator<Item = (T, K)>) -> String {
    let line = |(time, key): (T, K)| format!("{},{}\n", time.to_string(), key.to_string());
    "time,key\n".to_owned() + &rows.into_iter().map(line).collect::<String>()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
