//! Waiting for the work that no caller awaits: corrections, and what an outage left owing.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::sync::unpoisoned;

/// Work can leave more behind: a call in doubt, then its unsent charge, then a refund. A fixed
/// number of rounds covers that, and still ends while others go on settling.
const ROUNDS: usize = 4;

#[derive(Clone, Copy, Default)]
struct Progress {
    /// Calls in a server's queue. Each ends by itself, in an answer or a timeout.
    under_way: usize,
    answered: u64,
}

/// Stands for unfinished work. A flush waits until the tokens made before it are dropped.
#[derive(Clone)]
pub(crate) struct FlushToken(Arc<watch::Sender<Progress>>);

impl Default for FlushToken {
    fn default() -> Self {
        Self(Arc::new(watch::channel(Progress::default()).0))
    }
}

impl FlushToken {
    pub(crate) fn note_sent(&self) {
        self.0.send_modify(|progress| progress.under_way += 1);
    }

    /// Follows each [`note_sent`](Self::note_sent).
    pub(crate) fn note_ended(&self, is_answered: bool) {
        self.0.send_modify(|progress| {
            progress.under_way -= 1;
            progress.answered += u64::from(is_answered);
        });
    }
}

#[derive(Default)]
pub(super) struct Unawaited(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    current: FlushToken,
    /// Those that a flush has closed to new work.
    earlier: Vec<watch::Receiver<Progress>>,
}

impl Unawaited {
    pub(super) fn token(&self) -> FlushToken {
        unpoisoned(self.0.lock()).current.clone()
    }

    /// Gives up on work that has had no answer for `patience`, and is in no server's queue.
    pub(super) async fn flush(&self, patience: Duration) {
        for _ in 0..ROUNDS {
            let waits = self.unfinished().into_iter().map(|work| is_finished(work, patience));
            if join_all(waits).await.contains(&false) {
                return;
            }
        }
    }

    fn unfinished(&self) -> Vec<watch::Receiver<Progress>> {
        let Generations { current, earlier } = &mut *unpoisoned(self.0.lock());
        earlier.push(std::mem::take(current).0.subscribe());
        earlier.retain(|work| work.has_changed().is_ok());
        earlier.clone()
    }
}

async fn is_finished(mut work: watch::Receiver<Progress>, patience: Duration) -> bool {
    let (mut answered, mut deadline) = (0, Instant::now() + patience);
    loop {
        let progress = *work.borrow_and_update();
        if progress.answered > answered {
            (answered, deadline) = (progress.answered, Instant::now() + patience);
        }
        let change = match progress.under_way {
            0 if Instant::now() >= deadline => return false,
            0 => timeout_at(deadline, work.changed()).await.unwrap_or(Ok(())),
            _ => work.changed().await,
        };
        if change.is_err() {
            return true;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn it_lasts_while_answers_come_and_no_longer_than_its_patience_after() {
        let (unawaited, started) = (Arc::new(Unawaited::default()), Instant::now());
        let (token, later) = (unawaited.token(), unawaited.clone());
        tokio::spawn(async move {
            for round in 0.. {
                token.note_sent();
                sleep(if round == 0 { 3 * PATIENCE } else { PATIENCE / 4 }).await;
                token.note_ended(round <= 8);
                // Work that began after the flush does not prolong it.
                later.token().note_sent();
                sleep(PATIENCE / 4).await;
            }
        });
        unawaited.flush(PATIENCE).await;
        assert!((8 * PATIENCE..9 * PATIENCE).contains(&started.elapsed()));
    }
}
