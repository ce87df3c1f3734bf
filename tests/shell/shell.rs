//! A directory to run commands in.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use dripgate::{Limiter, Policy};
use serde_json::Value;
use tempfile::TempDir;

pub fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

pub struct Shell(TempDir);

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    pub fn new() -> Self {
        // In memory, no test waits for a disk.
        Self(TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap())
    }

    /// The file that the commands call `f`.
    pub fn file(&self) -> PathBuf {
        self.0.path().join("f")
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).unwrap().next().is_none()
    }

    pub fn server(&self, text: &str) -> Limiter<str> {
        Limiter::builder(policy(text)).shared(self.file()).build().unwrap()
    }

    pub fn command(&self, script: &str) -> Command {
        let directory = Path::new(env!("CARGO_BIN_EXE_dripgate")).parent().unwrap();
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = iter::once(directory.into()).chain(env::split_paths(&inherited));
        let mut command = Command::new("sh");
        command.env("PATH", env::join_paths(path).unwrap());
        command.current_dir(&self.0).args(["-c", script]);
        command
    }

    /// Runs `script`, which must end with `status`.
    #[track_caller]
    pub fn run(&self, status: i32, script: &str) -> Run {
        let output = self.command(script).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        let run = Run { status: output.status.code(), stdout, stderr };
        assert_eq!(run.status, Some(status), "{script}: {run:?}");
        run
    }

    #[track_caller]
    pub fn json(&self, status: i32, script: &str) -> Value {
        serde_json::from_str(&self.run(status, &format!("{script} --json")).stdout).unwrap()
    }

    /// The message of a script that fails, and prints nothing else.
    #[track_caller]
    pub fn error(&self, script: &str) -> String {
        let run = self.run(2, script);
        assert_eq!(run.stdout, "");
        run.stderr
    }
}
