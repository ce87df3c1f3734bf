//! What every algorithm can say of a key.

/// A key's standing at one instant.
pub(crate) trait Gauge {
    /// The largest cost that can ever fit.
    fn capacity(&self) -> u64;

    /// Whether `cost`, which is at most the capacity, may go now.
    fn fits(&self, cost: u64) -> bool;

    fn remaining(&self) -> u64;

    /// The cost that still counts, rounded up. It can be more than the capacity.
    fn used(&self) -> u64;

    /// When `remaining` reaches `cost`, given that it is lower now. `None` past the horizon.
    fn room_at(&self, cost: u64) -> Option<u64>;

    /// When `cost` fits, given that it does not now.
    fn ready_at(&self, cost: u64) -> Option<u64> {
        self.room_at(cost)
    }

    /// When the key equals a new one: any time not after now if it already does.
    fn recovered_at(&self) -> Option<u64>;

    /// When a reservation of `cost` may go. `None` where the request is an ordinary check.
    fn turn(&self, _cost: u64, _patience: MaxDelay) -> Option<Turn> {
        None
    }
}

/// A gauge whose state is one word.
pub(crate) trait WordGauge: Gauge {
    /// The state after adding `cost`, saturating.
    fn charged(&self, cost: u64) -> u64;

    /// [`charged`](Self::charged) for a cost that fits, and so cannot saturate.
    fn admitted(&self, cost: u64) -> u64;

    /// The state with [`used`](Gauge::used) lower by `cost`, or else zero.
    fn credited(&self, cost: u64) -> u64;

    /// Orders keys by how much they have used, without a division. Zero exactly when the key equals
    /// a new one.
    fn weight(&self) -> u64;
}

/// How far ahead a reservation may lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MaxDelay {
    /// As far as a leaky bucket's queue reaches. On a token bucket, not at all.
    Queue,
    /// As far as a leaky bucket's queue reaches. On a token bucket, without bound.
    QueueOrDebt,
    /// Up to this time, whatever the queue's length.
    Until(u64),
}

/// The answer to a reservation.
pub(crate) enum Turn {
    /// The call may go at this time.
    At(u64),
    /// The queue has room again at this time.
    QueueFull(Option<u64>),
    Never,
}

/// The gauge of `unlimited` and `blocked`.
pub(crate) struct ConstantGauge(pub u64);

impl Gauge for ConstantGauge {
    fn capacity(&self) -> u64 {
        self.0
    }

    fn fits(&self, _: u64) -> bool {
        true
    }

    fn remaining(&self) -> u64 {
        self.0
    }

    fn used(&self) -> u64 {
        0
    }

    fn room_at(&self, _: u64) -> Option<u64> {
        None
    }

    fn recovered_at(&self) -> Option<u64> {
        Some(0)
    }
}

impl WordGauge for ConstantGauge {
    fn charged(&self, _: u64) -> u64 {
        0
    }

    fn admitted(&self, _: u64) -> u64 {
        0
    }

    fn credited(&self, _: u64) -> u64 {
        0
    }

    fn weight(&self) -> u64 {
        0
    }
}
