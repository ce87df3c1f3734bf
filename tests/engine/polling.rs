//! The first poll of a wait that may or may not have to queue.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use dripgate::{Decision, Receipt, Wait};

/// How the wait ends, unless it has to queue.
pub fn at_once(wait: &mut Wait) -> Option<Result<Receipt, Decision>> {
    match Pin::new(wait).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Some(result),
        Poll::Pending => None,
    }
}
