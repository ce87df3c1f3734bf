//! A server of the caller's own, on a free loopback port, that ends when it is dropped.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use redis::{FromRedisValue, ToRedisArgs, Value, from_redis_value};

pub struct Server {
    pub port: u16,
    process: Child,
    sweeper: Child,
    directory: PathBuf,
    options: Vec<String>,
}

/// Never the same one twice, so that no test takes the port of a server that another has killed.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut given = GIVEN.lock().unwrap();
    loop {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        if !given.contains(&port) {
            given.push(port);
            return port;
        }
    }
}

/// Cleans up if this process dies without dropping the server, which closes the sweeper's input.
fn sweeper(server: &Child, directory: &Path) -> Child {
    Command::new("sh")
        .args(["-c", r#"trap '' HUP INT TERM; read -r line; kill -KILL "$1"; rm -rf "$2""#, "sh"])
        .arg(server.id().to_string())
        .arg(directory)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

fn spawn(port: u16, directory: &Path, options: &[String]) -> Child {
    // A Sentinel needs a file to keep its state in.
    let state = options.iter().any(|option| option == "--sentinel").then_some("sentinel.conf");
    state.inspect(|name| std::fs::write(directory.join(name), "").unwrap());
    let spawn = |program| {
        Command::new(program)
            .args(state)
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
            .args(["--logfile", "log", "--unixsocket", "socket"])
            .args(options)
            .current_dir(directory)
            .stdout(Stdio::null())
            .spawn()
    };
    spawn("redis-server").or_else(|_| spawn("valkey-server")).unwrap_or_else(|_| {
        let _ = std::fs::remove_dir_all(directory);
        panic!(
            "neither redis-server nor valkey-server is on PATH; install one, as with \
             `sudo apt-get install redis-server` or `brew install valkey`"
        )
    })
}

fn is_background(key: &[u8]) -> bool {
    ["}:probe", ":instances", ":block-changes", ":block-ends"]
        .iter()
        .any(|end| key.ends_with(end.as_bytes()))
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(Vec::new)
    }

    /// `options` is asked again if a port turns out to be taken.
    pub fn start_with(options: impl Fn() -> Vec<String>) -> Self {
        let mut log = String::new();
        for _ in 0..5 {
            let (port, options) = (free_port(), options());
            let name = format!("dripgate-{}-{port}", std::process::id());
            let directory = std::env::temp_dir().join(name);
            std::fs::create_dir_all(&directory).unwrap();
            let process = spawn(port, &directory, &options);
            let sweeper = sweeper(&process, &directory);
            let mut server = Self { port, process, sweeper, directory, options };
            if server.comes_up() {
                return server;
            }
            log = std::fs::read_to_string(server.directory.join("log")).unwrap_or_default();
        }
        panic!("the server did not start:\n{log}");
    }

    /// Asks over the server's own socket file, which no other process can be listening on.
    fn comes_up(&mut self) -> bool {
        let started = Instant::now();
        while self.process.try_wait().unwrap().is_none() && started.elapsed().as_secs() < 30 {
            if self.try_command::<String>(&["PING"]).is_ok() {
                return true;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The value of an option that it was started with.
    pub fn option(&self, name: &str) -> &str {
        &self.options.windows(2).find(|pair| pair[0] == name).unwrap()[1]
    }

    pub fn socket_url(&self) -> String {
        format!("unix://{}", self.directory.join("socket").display())
    }

    pub fn try_command<T: FromRedisValue>(
        &self,
        words: &[impl ToRedisArgs],
    ) -> redis::RedisResult<T> {
        let mut connection = redis::Client::open(self.socket_url())?.get_connection()?;
        redis::Cmd::new().arg(words).query(&mut connection)
    }

    pub fn command<T: FromRedisValue>(&self, words: &[impl ToRedisArgs]) -> T {
        // A Sentinel cuts a server's connections whenever it changes the server's role.
        let is_cut = |answer: &redis::RedisResult<T>| {
            answer.as_ref().is_err_and(|it| it.is_connection_dropped())
        };
        let answer = (0..3).map(|_| self.try_command(words)).find(|answer| !is_cut(answer));
        answer.expect("the server cuts every connection").unwrap()
    }

    /// Runs a command whose words hold no spaces.
    pub fn run(&self, line: &str) {
        self.command::<()>(&line.split(' ').collect::<Vec<_>>());
    }

    /// The names of the limiters' keys, in order, without those of probes and heartbeats.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.command(&["KEYS", "*"]);
        keys.retain(|key| !is_background(key.as_bytes()));
        keys.sort();
        keys
    }

    /// How often `command` has run, in scripts too.
    pub fn calls_of(&self, command: &str) -> u64 {
        let stats: String = self.command(&["INFO", "commandstats"]);
        let rest = stats.split_once(&format!("cmdstat_{command}:calls="));
        rest.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }

    /// Starts the count of [`scripts`](Self::scripts) at zero.
    pub fn count_scripts(&self) {
        self.run("CONFIG SET slowlog-log-slower-than 0");
        self.run("CONFIG SET slowlog-max-len 100000");
        self.run("SLOWLOG RESET");
    }

    /// How many scripts have run. Probes and heartbeats are left out, since a slow test sees more.
    pub fn scripts(&self) -> usize {
        let entries: Vec<Vec<Value>> = self.command(&["SLOWLOG", "GET", "100000"]);
        let commands = entries.into_iter().map(|mut entry| from_redis_value(entry.remove(3)));
        commands
            .map(Result::<Vec<Vec<u8>>, _>::unwrap)
            .filter(|words| {
                words[0] == b"EVALSHA"
                    && !words[3..words.len() - 2].iter().all(|key| is_background(key))
            })
            .count()
    }

    pub fn kill(&mut self) {
        // The sweeper goes first, so that it never holds an id that is free for another process.
        for process in [&mut self.sweeper, &mut self.process] {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts again on the same port, with no data.
    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.port, &self.directory, &self.options);
        self.sweeper = sweeper(&self.process, &self.directory);
        assert!(self.comes_up(), "the server did not restart");
    }

    pub fn freeze(&self) {
        self.signal("STOP");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    fn signal(&self, name: &str) {
        let line = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}
