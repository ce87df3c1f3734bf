//! Paced streams and sinks.

use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;

use super::sizes::Unit;
use super::throttle::Throttle;
use crate::decision::Decision;
use crate::limiter::Route;

pin_project_lite::pin_project! {
    /// A stream from [`Pacer::stream`](super::Pacer::stream), or a sink from
    /// [`Pacer::sink`](super::Pacer::sink). It holds one item until that is paid for.
    ///
    /// An idle stream, its end and a sink that is not ready take no tokens. To pace something that
    /// is both a stream and a sink, split it and wrap each half.
    ///
    /// # Errors
    ///
    /// When waiting cannot help, the item comes back in [`ItemError::Refused`], and the adapter goes
    /// on with the next.
    ///
    /// # Cancel safety
    ///
    /// The held item and its place in the queue are kept for the next call. As with any sink, flush
    /// or close it before dropping it.
    ///
    /// # Panics
    ///
    /// If `start_send` is called while an item is held, which `poll_ready` prevents.
    #[must_use = "streams and sinks do nothing unless polled"]
    pub struct PacedItems<S, T, F> {
        #[pin]
        inner: S,
        cost: F,
        pacing: ItemPacing<T>,
    }
}

struct ItemPacing<T> {
    throttle: Box<Throttle>,
    /// With its cost.
    held: Option<(T, u64)>,
}

impl<T> ItemPacing<T> {
    /// Gives back what is left, since the other end has ended, failed or is not ready.
    fn give_back<R>(&mut self, polled: &Poll<R>, context: &Context<'_>) {
        match polled {
            Poll::Ready(_) => self.throttle.release(),
            Poll::Pending => self.throttle.stall(context.waker()),
        }
    }

    /// Lets the held item go with its cost, which is yet to be spent.
    fn poll_pass<E>(&mut self, context: &Context<'_>) -> Poll<Option<Passed<T, E>>> {
        let Some((_, cost)) = self.held else { return Poll::Ready(None) };
        let allowed = ready!(self.throttle.poll_allowance(cost, context.waker()));
        Poll::Ready(self.held.take().map(|(item, _)| match allowed {
            Ok(_) => Ok((item, cost)),
            Err(decision) => Err(ItemError::Refused { item, decision }),
        }))
    }
}

type Passed<T, E> = Result<(T, u64), ItemError<T, E>>;

impl<S, T, F> PacedItems<S, T, F> {
    pub(super) fn new(inner: S, cost: F, route: Route) -> Self {
        let throttle = Box::new(Throttle::new(route, Unit::Items));
        Self { inner, cost, pacing: ItemPacing { throttle, held: None } }
    }

    /// The stream or sink.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The stream or sink. What moves through it directly is not charged.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The stream or sink. After a cancelled call, use [`into_parts`](Self::into_parts), since this
    /// drops an item that is still held.
    pub fn into_inner(self) -> S {
        self.inner
    }

    /// The stream or sink, and the item that was waiting for its turn.
    pub fn into_parts(self) -> (S, Option<T>) {
        (self.inner, self.pacing.held.map(|(item, _)| item))
    }
}

impl<S: Stream<Item = T>, T, F: FnMut(&T) -> u64> Stream for PacedItems<S, T, F> {
    type Item = Result<T, ItemError<T>>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.project();
        if this.pacing.held.is_none() {
            let polled = this.inner.poll_next(context);
            let Poll::Ready(Some(item)) = polled else {
                this.pacing.give_back(&polled, context);
                return polled.map(|_| None);
            };
            let cost = (this.cost)(&item);
            this.pacing.held = Some((item, cost));
        }
        this.pacing.poll_pass(context).map_ok(|(item, cost)| {
            this.pacing.throttle.spend(cost);
            item
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), held) =
            (self.inner.size_hint(), usize::from(self.pacing.held.is_some()));
        (least.saturating_add(held), most.and_then(|most| most.checked_add(held)))
    }
}

impl<S: Sink<T>, T, F: FnMut(&T) -> u64> Sink<T> for PacedItems<S, T, F> {
    type Error = ItemError<T, S::Error>;

    fn poll_ready(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Self::Error>> {
        let mut this = self.project();
        if this.pacing.held.is_none() {
            return Poll::Ready(Ok(()));
        }
        let readiness = this.inner.as_mut().poll_ready(context);
        if !matches!(readiness, Poll::Ready(Ok(()))) {
            this.pacing.give_back(&readiness, context);
            return readiness.map_err(ItemError::Sink);
        }
        match this.pacing.poll_pass(context)? {
            Poll::Ready(Some((item, cost))) => {
                let sent = this.inner.start_send(item);
                match sent {
                    Ok(()) => this.pacing.throttle.spend(cost),
                    Err(_) => this.pacing.throttle.release(),
                }
                Poll::Ready(sent.map_err(ItemError::Sink))
            }
            Poll::Ready(None) => Poll::Ready(Ok(())),
            Poll::Pending => {
                // Otherwise earlier items would gather in the sink's buffer and leave in a bunch.
                let Poll::Ready(Err(error)) = this.inner.poll_flush(context) else {
                    return Poll::Pending;
                };
                this.pacing.throttle.release();
                Poll::Ready(Err(ItemError::Sink(error)))
            }
        }
    }

    fn start_send(self: Pin<&mut Self>, item: T) -> Result<(), Self::Error> {
        let this = self.project();
        assert!(
            this.pacing.held.is_none(),
            "`start_send` was called before `poll_ready` succeeded"
        );
        let cost = (this.cost)(&item);
        this.pacing.held = Some((item, cost));
        Ok(())
    }

    fn poll_flush(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Self::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        let this = self.project();
        let flushed = this.inner.poll_flush(context);
        if !matches!(flushed, Poll::Ready(Ok(()))) {
            this.pacing.give_back(&flushed, context);
        }
        flushed.map_err(ItemError::Sink)
    }

    fn poll_close(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Self::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        let this = self.project();
        this.pacing.throttle.release();
        this.inner.poll_close(context).map_err(ItemError::Sink)
    }
}

impl<S: fmt::Debug, T, F> fmt::Debug for PacedItems<S, T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacedItems").field("inner", &self.inner).finish_non_exhaustive()
    }
}

/// Why an item did not pass a [`PacedItems`].
#[non_exhaustive]
pub enum ItemError<T, E = Infallible> {
    /// The policy is `blocked`, the table is full, or the item costs more than a window holds.
    Refused {
        /// The item, for which nothing was charged.
        item: T,
        /// The refusal.
        decision: Decision,
    },
    /// The sink's own error.
    Sink(E),
}

/// Leaves the item out, so that `?` and `unwrap` work for items of any type.
impl<T, E: fmt::Debug> fmt::Debug for ItemError<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { decision, .. } => {
                f.debug_struct("Refused").field("decision", decision).finish_non_exhaustive()
            }
            Self::Sink(error) => f.debug_tuple("Sink").field(error).finish(),
        }
    }
}

impl<T, E: fmt::Display> fmt::Display for ItemError<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { decision, .. } => write!(f, "an item was refused: {decision}"),
            Self::Sink(error) => error.fmt(f),
        }
    }
}

impl<T, E: Error> Error for ItemError<T, E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Refused { .. } => None,
            Self::Sink(error) => error.source(),
        }
    }
}
