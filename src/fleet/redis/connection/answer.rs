//! What a call's sender is told.

use tokio::sync::oneshot;

use crate::fleet::redis::wire::Reply;

/// One reply for each of the call's limits.
pub(crate) type Answer = Result<Vec<Reply>, Undecided>;

/// Why a call has no replies. Limiters charge later what they admit in its place, so only a call
/// that certainly left no charge on the server may be `Away`.
pub(crate) enum Undecided {
    /// It was not sent, the server refused to run it, or the server's process is gone.
    Away,
    /// It was not sent, since calls come faster than the server answers. The server is deciding
    /// others meanwhile, so no fallback may admit it.
    Shed,
    /// It may have run. The receiver gets its replies if they come late, or none if it turns out
    /// to be as `Away`. It is closed if that is never known.
    Unanswered(oneshot::Receiver<Vec<Reply>>),
    /// A key holds a value of an unknown format.
    Unreadable,
    /// Its slot is moving, and then a script runs only if it has one key or all of them exist.
    /// Nothing was charged, and the sender can ask for one key at a time.
    SlotMoving,
}

/// What an overloaded server's queue does with a call that has been in it for the timeout.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenOverloaded {
    Shed,
    Wait,
}

/// Is told exactly once, in the order of the server's answers. Dropping it tells it `Away`.
pub(super) struct Caller(Option<Box<dyn FnOnce(Answer) + Send + Sync>>);

impl Caller {
    pub(super) fn new(on_answer: impl FnOnce(Answer) + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(on_answer)))
    }

    pub(super) fn tell(&mut self, answer: Answer) {
        if let Some(on_answer) = self.0.take() {
            on_answer(answer);
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.tell(Err(Undecided::Away));
    }
}
