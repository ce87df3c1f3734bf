//! A real process that checks keys in order, and may be killed or stopped on its way.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use dripgate::{Clock, Limiter, Outcome};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};
use serde::{Deserialize, Serialize};

use crate::host::{Host, START, keys, policy};

const JOB: &str = "DRIPGATE_TEST_JOB";
/// Only a process that is held up takes this long.
const PATIENCE: Duration = Duration::from_secs(120);
/// What a journal has for each outcome.
const OUTCOMES: [Outcome; 3] = [Outcome::Allowed, Outcome::Limited, Outcome::TableFull];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mishap {
    /// Otherwise it is stopped.
    pub is_killed: bool,
    /// The key at which the delay starts. Without one it starts before the file is opened.
    pub key: Option<usize>,
    pub delay: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub path: PathBuf,
    pub policy: String,
    pub max_keys: Option<usize>,
    pub keys: usize,
    pub mishap: Option<Mishap>,
}

impl Job {
    pub fn new(host: &Host, policy: &str, keys: usize) -> Self {
        Self { path: host.path(), policy: policy.into(), max_keys: None, keys, mishap: None }
    }

    /// Writes a byte to the journal after each check.
    fn run(self, mut journal: File) {
        let (arm, armed) = mpsc::channel();
        let signaller = std::thread::spawn(move || {
            if let Ok(Mishap { is_killed, delay, .. }) = armed.recv() {
                std::thread::sleep(delay);
                kill_process(getpid(), if is_killed { Signal::KILL } else { Signal::STOP })
                    .unwrap();
            }
        });
        let reach = |key| self.mishap.filter(|it| it.key == key).map(|it| arm.send(it).unwrap());
        let mut builder = Limiter::<str>::builder(policy(&self.policy));
        if let Some(max_keys) = self.max_keys {
            builder = builder.max_keys(max_keys);
        }
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        reach(None);
        let limiter = builder.clock(Clock::from_fn(|| START)).shared(&self.path).build();
        let limiter = limiter.unwrap_or_else(|error| panic!("{:?}: {error}", error.kind()));
        for (index, key) in keys(self.keys).enumerate() {
            reach(Some(index));
            let outcome = limiter.check(&key).outcome();
            let code = OUTCOMES.iter().position(|it| *it == outcome).unwrap();
            journal.write_all(&[code as u8]).unwrap();
        }
        drop((limiter, arm));
        signaller.join().unwrap();
    }
}

#[test]
#[ignore = "the other tests run it as a process"]
fn main() {
    if let Ok(job) = std::env::var(JOB) {
        let (job, journal): (Job, PathBuf) = serde_json::from_str(&job).unwrap();
        job.run(File::create(journal).unwrap());
    }
}

pub struct Process {
    child: Child,
    journal: tempfile::TempPath,
}

impl Process {
    /// It opens the file once it is [released](Self::release).
    pub fn new(job: &Job) -> Self {
        Self::through(Command::new("env"), job)
    }

    /// `wrapper` runs the command line that is added to it.
    pub fn through(mut wrapper: Command, job: &Job) -> Self {
        let journal = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let child = wrapper
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "process::main", "--ignored", "--nocapture"])
            .env(JOB, serde_json::to_string(&(job, &*journal)).unwrap())
            .env("RUST_BACKTRACE", "0")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        Self { child: child.spawn().unwrap(), journal }
    }

    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    fn wait_until(&mut self, state: WaitIdOptions) {
        self.release();
        let (id, started) = (Pid::from_child(&self.child), Instant::now());
        let options = state | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while waitid(WaitId::Pid(id), options).unwrap().is_none() {
            assert!(started.elapsed() < PATIENCE, "a process is held up");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn meet_mishap(&mut self) {
        self.wait_until(WaitIdOptions::EXITED | WaitIdOptions::STOPPED);
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Waits for its end. The error is what it complained of; a kill is none.
    pub fn finish(&mut self) -> Result<(), String> {
        self.wait_until(WaitIdOptions::EXITED);
        let mut complaint = String::new();
        self.child.stderr.as_mut().unwrap().read_to_string(&mut complaint).unwrap();
        let status = self.child.wait().unwrap();
        let is_killed = std::os::unix::process::ExitStatusExt::signal(&status) == Some(9);
        (status.success() || is_killed).then_some(()).ok_or(format!("{status}: {complaint}"))
    }

    /// What it has been told, for each key that it has got past.
    pub fn outcomes(&self) -> Vec<Outcome> {
        fs::read(&self.journal).unwrap().iter().map(|code| OUTCOMES[usize::from(*code)]).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
