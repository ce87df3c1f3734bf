//! A wait that gives its turn back before a signal stops the process.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use dripgate::{Decision, Receipt, Wait};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub struct Interruptible {
    wait: Arc<Mutex<Option<Wait>>>,
    waker: Waker,
}

impl Interruptible {
    /// Call it before any other thread starts, since a signal could stop the process through that one.
    pub fn new() -> Self {
        let this = Self { wait: Arc::default(), waker: Arc::new(Unpark(thread::current())).into() };
        #[cfg(target_os = "linux")]
        this.drop_wait_at_signals();
        this
    }

    /// Each signal then has its usual effect, so that Ctrl-C also stops the script, and `nohup` holds.
    #[cfg(target_os = "linux")]
    fn drop_wait_at_signals(&self) {
        use nix::sys::signal::Signal::{
            SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
        };
        use nix::sys::signal::{SigSet, raise};

        let signals =
            SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2]);
        let (wait, waker) = (self.wait.clone(), self.waker.clone());
        // These calls fail only on a number that is no signal's.
        _ = signals.thread_block();
        thread::spawn(move || {
            while let Ok(signal) = signals.wait() {
                let mut wait = wait.lock().unwrap_or_else(PoisonError::into_inner);
                *wait = None;
                _ = (raise(signal), signals.thread_unblock(), signals.thread_block());
                waker.wake_by_ref();
            }
        });
    }

    /// Blocks on what `start` gives. After a signal that the process ignores, it starts again.
    pub fn wait(self, start: impl Fn() -> Wait) -> Result<Receipt, Decision> {
        loop {
            let mut wait = self.wait.lock().unwrap_or_else(PoisonError::into_inner);
            let context = &mut Context::from_waker(&self.waker);
            if let Poll::Ready(ended) = Pin::new(wait.get_or_insert_with(&start)).poll(context) {
                return ended;
            }
            drop(wait);
            thread::park();
        }
    }
}
