//! Timeouts that count a server's silence, and not this process's own delays.

use std::io;
use std::pin::pin;
use std::time::Duration;

use redis::{RedisError, RedisResult};
use tokio::time::{Instant, timeout};

/// A timeout is waited out in steps, each begun when the last has ended. A stall of any length
/// then uses up one, and in the others the executor can write the request and read its answer.
const STEPS: u32 = 4;

/// A lap needs a blocking thread, and those may all be taken.
const LONGEST_LAP: Duration = Duration::from_secs(1);

/// Lets the tasks in the runtime's shared queue run. The connection's may be at the back of it,
/// while a timer wakes its task ahead of them all. Only a spawn from another thread joins that
/// queue.
async fn executor_lap() {
    if let Ok(last_in_line) = tokio::task::spawn_blocking(|| tokio::spawn(async {})).await {
        let _ = last_in_line.await;
    }
}

/// Awaits `answer` until the server has said nothing, to this request or another, for `limit`.
pub(super) async fn unless_silent<T>(
    limit: Duration,
    last_heard: impl Fn() -> Option<Instant>,
    answer: impl Future<Output = T>,
) -> RedisResult<T> {
    let (mut answer, mut silence) = (pin!(answer), Duration::ZERO);
    let longest_step = (limit / STEPS).max(Duration::from_millis(1));
    while silence < limit {
        let (began, step) = (Instant::now(), longest_step.min(limit - silence));
        if let Ok(answer) = timeout(step, &mut answer).await {
            return Ok(answer);
        }
        tokio::select! {
            biased;
            answer = &mut answer => return Ok(answer),
            _ = timeout(LONGEST_LAP, executor_lap()) => {}
        }
        silence = match last_heard() {
            Some(heard) if heard >= began => heard.elapsed().min(step),
            _ => silence + step,
        };
    }
    Err(timed_out())
}

/// For a request that has a connection to itself.
pub(super) async fn within<T>(
    limit: Duration,
    answer: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    unless_silent(limit, || None, answer).await?
}

pub(super) fn timed_out() -> RedisError {
    io::Error::new(io::ErrorKind::TimedOut, "no answer within the timeout").into()
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(100);

    #[tokio::test(start_paused = true)]
    async fn the_limit_runs_from_the_last_answer() {
        for answers_for in [0, 10, 60, 1_010].map(Duration::from_millis) {
            let started = Instant::now();
            let last_heard = || Some(Instant::now().min(started + answers_for));
            assert!(unless_silent(LIMIT, last_heard, pending::<()>()).await.is_err());
            assert_eq!(started.elapsed(), answers_for + LIMIT);
        }
    }
}
