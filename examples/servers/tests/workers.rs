//! Real processes of the `worker` example, on one loopback port and one file.

#![cfg(target_os = "linux")]

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use dripgate::Limiter;
use tempfile::TempDir;

const QUOTA: u64 = 10_000;
const CLIENTS: u64 = 4;
/// Each new connection may reach another worker.
const REQUESTS_PER_CONNECTION: u64 = 50;

struct Worker(Child);

impl Worker {
    fn terminate(mut self) {
        let kill = Command::new("sh").arg("-c").arg(format!("kill -TERM {}", self.0.id())).status();
        assert!(kill.unwrap().success());
        assert!(self.0.wait().unwrap().success());
    }
}

/// Dropping a worker is `kill -9`.
impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Host {
    directory: TempDir,
    /// The first worker finds a free port.
    address: SocketAddr,
    answered: AtomicU64,
}

/// What a successful response says.
struct Served {
    used: u64,
    worker: u32,
}

impl Host {
    fn new() -> Self {
        let (directory, address) = (TempDir::new().unwrap(), ([127, 0, 0, 1], 0).into());
        Self { directory, address, answered: AtomicU64::new(0) }
    }

    fn spawn(&self) -> (Worker, SocketAddr) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
        command.current_dir(&self.directory).arg("quota.table").arg(self.address.to_string());
        let (mut worker, mut line) =
            (Worker(command.stdout(Stdio::piped()).spawn().unwrap()), String::new());
        BufReader::new(worker.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        (worker, line.trim_end().strip_prefix("serving on http://").unwrap().parse().unwrap())
    }

    fn start_two(&mut self) -> [Worker; 2] {
        self.address.set_port(0);
        let (first, address) = self.spawn();
        self.address = address;
        [first, self.spawn().0]
    }

    /// Has clients make `requests` between them, and returns those that were served.
    fn load(&self, requests: u64) -> Vec<Served> {
        thread::scope(|scope| {
            let clients: Vec<_> =
                (0..CLIENTS).map(|_| scope.spawn(|| self.client(requests / CLIENTS))).collect();
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        })
    }

    /// As HTTP clients do, it repeats a request whose connection closed before any answer.
    fn client(&self, mut requests: u64) -> Vec<Served> {
        let (mut served, mut broken) = (Vec::new(), 0);
        while requests > 0 {
            let mut connection = || -> io::Result<()> {
                let mut stream = BufReader::new(TcpStream::connect(self.address)?);
                stream.get_ref().set_read_timeout(Some(Duration::from_secs(60)))?;
                for _ in 0..requests.min(REQUESTS_PER_CONNECTION) {
                    served.extend(request(&mut stream)?);
                    requests -= 1;
                    // Relaxed: only a count.
                    self.answered.fetch_add(1, Relaxed);
                }
                Ok(())
            };
            if let Err(error) = connection() {
                broken += 1;
                assert!(broken < 100, "{error}");
            }
        }
        served
    }

    fn used(&self) -> u64 {
        let quota = Limiter::<str>::open(self.directory.path().join("quota.table")).unwrap();
        quota.peek("alice").used()
    }
}

/// `None` if it was refused.
fn request(stream: &mut BufReader<TcpStream>) -> io::Result<Option<Served>> {
    stream.get_mut().write_all(b"GET / HTTP/1.1\r\nhost: test\r\nx-customer: alice\r\n\r\n")?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = String::new();
    stream.take(length.parse().unwrap()).read_to_string(&mut body)?;
    if head.starts_with("HTTP/1.1 429") {
        return Ok(None);
    }
    let words: Vec<_> = body.split_whitespace().collect();
    let [used, .., worker] = words[..] else { panic!("{head}{body}") };
    Ok(Some(Served { used: used.parse().unwrap(), worker: worker.parse().unwrap() }))
}

/// Each of the `counts` must have gone to exactly one request.
#[track_caller]
fn assert_counted(served: &[Served], counts: std::ops::RangeInclusive<u64>) {
    let mut used: Vec<_> = served.iter().map(|it| it.used).collect();
    used.sort_unstable();
    assert_eq!(used.len(), counts.clone().count());
    assert!(used.into_iter().eq(counts));
}

fn workers_of(served: &[Served]) -> HashSet<u32> {
    served.iter().map(|it| it.worker).collect()
}

#[test]
fn two_workers_on_one_port_admit_one_quota() {
    let mut host = Host::new();
    let workers = host.start_two();
    let served = host.load(QUOTA + 400);
    assert_counted(&served, 1..=QUOTA);
    assert_eq!(workers_of(&served), workers.iter().map(|worker| worker.0.id()).collect());
}

#[test]
fn a_rolling_restart_under_load_keeps_all_that_was_used() {
    let mut host = Host::new();
    let old = host.start_two();
    let (served, new) = thread::scope(|scope| {
        let load = scope.spawn(|| host.load(8_000));
        let new = old.into_iter().zip([1_000, 3_000]).map(|(old, after)| {
            while host.answered.load(Relaxed) < after && !load.is_finished() {
                thread::sleep(Duration::from_millis(1));
            }
            let (new, _) = host.spawn();
            old.terminate();
            new
        });
        let new: Vec<_> = new.collect();
        (load.join().unwrap(), new)
    });
    assert_counted(&served, 1..=8_000);
    assert_eq!(host.used(), 8_000);

    let rest = host.load(2_400);
    assert_counted(&rest, 8_001..=QUOTA);
    assert_eq!(workers_of(&rest), new.iter().map(|worker| worker.0.id()).collect());
}

#[test]
fn kill_9_forgets_nothing() {
    let mut host = Host::new();
    let [first, second] = host.start_two();
    assert_counted(&host.load(1_000), 1..=1_000);
    drop(first);
    assert_counted(&host.load(500), 1_001..=1_500);
    drop(second);
    assert_eq!(host.used(), 1_500);

    let _restarted = host.start_two();
    assert_counted(&host.load(100), 1_501..=1_600);
}
