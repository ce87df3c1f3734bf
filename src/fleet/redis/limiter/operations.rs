//! The calls that every Redis limiter has, under the in-process limiters' names.

/// Defines the per-key calls. The type supplies `key_limit(key)` and `leased(key, cost)`, and
/// may name another method of `KeyLimit` for credits.
macro_rules! operations {
    () => {
        operations!(credit);
    };
    ($credit:ident) => {
        /// Decides a call of cost 1, and charges it if it is admitted.
        #[inline]
        pub async fn check(&self, key: &K) -> $crate::Decision {
            self.check_n(key, 1).await
        }

        /// Decides a call of `cost`, and charges all of it or none. Cost 0 always passes.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future does not take the charge back, here or in any other call.
        #[inline]
        pub async fn check_n(&self, key: &K, cost: u64) -> $crate::Decision {
            match self.leased(key, cost) {
                Some(decision) => decision,
                // Boxed, so that the future of a call served from its lease stays small.
                None => Box::pin(async { self.key_limit(key).check(cost).await }).await,
            }
        }

        /// [`peek_n`](Self::peek_n) at cost 1.
        pub async fn peek(&self, key: &K) -> $crate::Decision {
            self.peek_n(key, 1).await
        }

        /// Whether a call of `cost` would be admitted. Nothing is charged and no key is made, so
        /// `remaining` is what fits now.
        pub async fn peek_n(&self, key: &K, cost: u64) -> $crate::Decision {
            self.key_limit(key).peek(cost).await
        }

        /// Charges as much of `most` as fits now, and returns how much that was.
        #[must_use = "only the returned cost was admitted"]
        pub async fn take_up_to(&self, key: &K, most: u64) -> u64 {
            self.key_limit(key).take_up_to(most).await
        }

        /// Charges `cost` after the fact, into debt if it does not fit. See
        /// [`Limiter::charge`](crate::Limiter::charge).
        pub async fn charge(&self, key: &K, cost: u64) -> $crate::Decision {
            self.key_limit(key).charge(cost).await
        }

        /// [`check_n`](Self::check_n) with a [`RedisReceipt`], by which the actual cost is
        /// settled later. The error is the refusal.
        pub async fn acquire(&self, key: &K, cost: u64) -> Result<RedisReceipt, $crate::Decision> {
            RedisReceipt::acquire(self.key_limit(key), cost).await
        }

        /// Reserves a turn: the call may go after [`RedisReceipt::delay`]. See
        /// [`Limiter::reserve`](crate::Limiter::reserve).
        pub async fn reserve(&self, key: &K, cost: u64) -> Result<RedisReceipt, $crate::Decision> {
            RedisReceipt::reserve(self.key_limit(key), cost).await
        }

        /// A call of `cost` that waits until it may go. See [`RedisWait`].
        pub fn wait<'w>(&'w self, key: &'w K, cost: u64) -> RedisWait<'w>
        where
            Self: Sync,
            K: Sync,
        {
            RedisWait::new(move || self.key_limit(key), cost)
        }

        /// Gives back `cost` of what is used, down to nothing, as
        /// [`Limiter::credit`](crate::Limiter::credit) does. Fails if the server is away; after a
        /// timeout it may still have been given. Other instances keep their remembered refusals.
        pub async fn credit(&self, key: &K, cost: u64) -> Result<(), $crate::Error> {
            self.key_limit(key).$credit(cost).await
        }

        /// Forgets all of the key's counts, on the server and in this instance. Fails if the server
        /// is away. Other instances keep their leases and remembered refusals. A block stays.
        pub async fn reset(&self, key: &K) -> Result<(), $crate::Error> {
            self.key_limit(key).reset().await
        }

        /// Refuses the key's calls on every instance and in every tier, for `length` from now or
        /// until a longer block ends. See [`Limiter::block_for`](crate::Limiter::block_for).
        ///
        /// It fails if the server is away. The block then holds in this instance, and is sent when
        /// the server returns. Other instances can spend what they have leased for up to a second.
        pub async fn block_for(
            &self,
            key: &K,
            length: ::std::time::Duration,
        ) -> Result<(), $crate::Error> {
            self.key_limit(key).block_for($crate::clock::nanos(length)).await
        }

        /// Ends the key's block, if it has one. What it has used still counts. Fails if the server
        /// is away.
        pub async fn unblock(&self, key: &K) -> Result<(), $crate::Error> {
            self.key_limit(key).unblock().await
        }
    };
}
pub(super) use operations;
