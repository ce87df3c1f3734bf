//! Work with the server that must not stop halfway.

use std::pin::Pin;

use tokio::runtime::Handle;

struct Unfinished<F: Future<Output: Send> + Send + 'static> {
    work: Option<Pin<Box<F>>>,
    runtime: Handle,
    abandon: fn(F::Output),
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Unfinished<F> {
    fn drop(&mut self) {
        // Work that has panicked cannot be polled again.
        if let Some(work) = self.work.take().filter(|_| !std::thread::panicking()) {
            let abandon = self.abandon;
            self.runtime.spawn(async move { abandon(work.await) });
        }
    }
}

/// Awaits `work`. If the caller leaves first, it goes on in a task, and its result goes to
/// `abandon`.
pub(super) async fn to_the_end<F: Future<Output: Send> + Send + 'static>(
    runtime: Handle,
    work: F,
    abandon: fn(F::Output),
) -> F::Output {
    let mut unfinished = Unfinished { work: None, runtime, abandon };
    let result = unfinished.work.insert(Box::pin(work)).await;
    unfinished.work = None;
    result
}
