//! A future that is polled only when it has been woken, as an executor would.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Each poll has a new waker, and only the last one counts.
pub struct Task<F>(F, Arc<Woken>);

impl<F: Future + Unpin> Task<F> {
    pub fn new(future: F) -> Self {
        Self(future, Arc::new(Woken(true.into())))
    }

    /// The future, once it has had to wait.
    #[track_caller]
    pub fn queued(future: F) -> Self {
        let mut task = Self::new(future);
        for _ in 0..2 {
            task.1.0.store(true, SeqCst);
            assert!(task.result().is_none(), "it did not wait");
        }
        task
    }

    pub fn result(&mut self) -> Option<F::Output> {
        self.1.0.load(SeqCst).then_some(())?;
        self.1 = Arc::new(Woken(false.into()));
        let waker = Waker::from(self.1.clone());
        match Pin::new(&mut self.0).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        }
    }
}
