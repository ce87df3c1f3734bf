//! The calls that every limiter has, written once so that their names and meanings agree.
//! Each only forwards to an engine or a constructor.

/// Defines the per-key calls. The type supplies `locate(key, purpose)`, which lends an engine for
/// `$life`.
macro_rules! operations {
    ($life:lifetime $(, $key:ident: $key_type:ty)?) => {
        /// Decides a call of cost 1, and charges it if it is admitted.
        #[inline(always)]
        pub fn check(&self $(, $key: $key_type)?) -> $crate::Decision {
            self.check_n($($key,)? 1)
        }

        /// Decides a call of `cost`, and charges all of it or none. Cost 0 always passes.
        #[inline(always)]
        pub fn check_n(&self, $($key: $key_type,)? cost: u64) -> $crate::Decision {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            $crate::limiter::report::decided(engine, key, engine.check(key, cost))
        }

        /// [`check_n`](Self::check_n) at a time that the caller already has, which saves reading
        /// the clock. Take `now` from [`now`](crate::Limiter::now), once per turn of an event loop. For a
        /// time that counts from elsewhere, give the limiter [that clock](crate::Clock::from_fn):
        /// the default one ignores such a time, and is read as usual.
        ///
        /// A time that is stale by `s` can refuse a call that fits, makes waits up to `s` too
        /// long, and dates the charge `s` early, so a key can get `s` of refill twice after
        /// idling. It never rewinds a key. A time in the future admits early, and can take the
        /// slot of any key that will have recovered by then.
        #[inline(always)]
        pub fn check_at(
            &self,
            $($key: $key_type,)?
            cost: u64,
            now: ::std::time::Duration,
        ) -> $crate::Decision {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            $crate::limiter::report::decided(engine, key, engine.check_at(key, cost, now))
        }

        /// [`peek_n`](Self::peek_n) at cost 1.
        pub fn peek(&self $(, $key: $key_type)?) -> $crate::Decision {
            self.peek_n($($key,)? 1)
        }

        /// Whether a call of `cost` would be admitted. Nothing is charged or stored, so
        /// `remaining` does not count this call.
        pub fn peek_n(&self, $($key: $key_type,)? cost: u64) -> $crate::Decision {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Read);
            engine.peek_n(key, cost)
        }

        /// Charges as much of `most` as fits now, and returns how much that was.
        #[must_use = "only the returned cost was admitted"]
        pub fn take_up_to(&self, $($key: $key_type,)? most: u64) -> u64 {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            engine.take_up_to(key, most)
        }

        /// Charges `cost` after the fact, into debt if it does not fit. A bucket's debt lasts
        /// until it has refilled, and a window's until that window stops counting.
        ///
        /// The decision is allowed if the charge was recorded, which only a full table or
        /// `blocked` prevents.
        pub fn charge(&self, $($key: $key_type,)? cost: u64) -> $crate::Decision {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            engine.charge(key, cost)
        }

        /// Gives back `cost` of what is [used](crate::Decision::used), down to nothing. It needs no
        /// receipt, and nothing is saved up: for a bonus, raise the limit.
        ///
        /// It lowers the count of the policy in force. If the key has used nothing under that, and the
        /// call names no policy or tier, it lowers the key's other counts.
        pub fn credit(&self, $($key: $key_type,)? cost: u64) {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Read);
            engine.credit(key, cost);
        }

        /// [`check_n`](Self::check_n) with a [`Receipt`](crate::Receipt), by which the actual
        /// cost is settled later. The error is the refusal.
        pub fn acquire(
            &self,
            $($key: $key_type,)?
            cost: u64,
        ) -> Result<$crate::Receipt, $crate::Decision> {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            $crate::Receipt::request(engine, key, $crate::algorithm::Request::check(cost))
        }

        /// Reserves a turn: the call may go after [`Receipt::delay`](crate::Receipt::delay).
        ///
        /// A leaky bucket refuses when its queue is full. A token bucket gives a turn however far
        /// ahead, even for a cost above the burst. Windows have no turns, so there this is
        /// [`acquire`](Self::acquire).
        ///
        /// # Cancel safety
        ///
        /// Dropping the receipt keeps the turn taken. A caller that may be dropped while it sleeps
        /// should await [`Receipt::wait`](crate::Receipt::wait), which gives the turn back.
        pub fn reserve(
            &self,
            $($key: $key_type,)?
            cost: u64,
        ) -> Result<$crate::Receipt, $crate::Decision> {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            $crate::Receipt::request(engine, key, $crate::algorithm::Request::reserve(cost))
        }

        /// Forgets what has been used, under every shape of policy. Receipts from before refund
        /// nothing, and waiters go on. A block stays.
        pub fn reset(&self $(, $key: $key_type)?) {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Read);
            engine.reset(key.hash);
        }

        /// Waits until a call of `cost` may go. See [`Wait`](crate::Wait).
        pub fn wait(&self, $($key: $key_type,)? cost: u64) -> $crate::Wait {
            $crate::Wait::new($crate::limiter::Route::new(self.locate($($key,)? $crate::limiter::hasher::Purpose::Store)), cost)
        }

        /// A [`Lease`](crate::Lease) that takes `block` tokens at a time, for one thread to spend.
        pub fn lease(&self, $($key: $key_type,)? block: u64) -> $crate::Lease {
            $crate::Lease::new($crate::limiter::Route::new(self.locate($($key,)? $crate::limiter::hasher::Purpose::Store)), block)
        }

        /// This limit, to check together with others in [`check_all`](crate::check_all).
        #[inline]
        pub fn limit(&self $(, $key: $key_type)?) -> $crate::Limit<$life> {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            $crate::Limit::new(engine, key)
        }

        /// Refuses calls with [`Outcome::Blocked`](crate::Outcome) and holds the waiters, for
        /// `length` from now or until a longer block ends. The block holds under every policy and
        /// tier. What has been used refills or expires as ever.
        ///
        /// It fails if there is no room for another block.
        pub fn block_for(
            &self,
            $($key: $key_type,)?
            length: ::std::time::Duration,
        ) -> Result<(), $crate::Error> {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Store);
            engine.block_for(key.hash, length)
        }

        /// Ends the block, if there is one. What has been used still counts.
        pub fn unblock(&self $(, $key: $key_type)?) {
            let (engine, key) = self.locate($($key,)? $crate::limiter::hasher::Purpose::Read);
            engine.unblock(key.hash);
        }
    };
}
pub(crate) use operations;

/// Defines the calls on a whole limiter that has one `engine`.
macro_rules! management {
    () => {
        /// The name given to the builder.
        pub fn name(&self) -> &str {
            self.engine.name()
        }

        /// The policy in force.
        pub fn policy(&self) -> $crate::Policy {
            self.engine.policy($crate::engine::Key::own(0))
        }

        /// Changes the policy for every clone. What has been used carries over, and nothing
        /// refills.
        ///
        /// A bucket's count, period and burst can all change by any amount, and a window's count.
        /// A debt above the new burst goes on refilling at the old rate if that was faster.
        /// Any policy can change to or from `unlimited` or `blocked`, which leave the counts alone.
        /// Anything else fails with [`CannotCarryOver`](crate::ErrorKind::CannotCarryOver). Checks
        /// go on without waiting while this thread makes one pass over the table.
        pub fn set_policy(&self, policy: $crate::Policy) -> Result<(), $crate::Error> {
            self.engine.change_policy(policy, $crate::engine::Usage::Carry)
        }

        /// The same calls under a policy that the caller has at hand, say from a token or a database
        /// row. Call it for each request: it takes no lock and allocates nothing, once the policy's
        /// rate or window has been seen.
        ///
        /// Usage is counted for each key and each *shape* of policy. All buckets are one shape. A
        /// window's shape is its algorithm and where its windows begin and end. So a key that moves
        /// from `100k/month` to `105k/month` keeps what it has used, and one that moves to `10/s` gets
        /// a second count, with the first still there when it returns.
        ///
        /// This names a key's one plan. Two buckets on one key share a debt, so separate budgets, as
        /// for two routes, need two limiters or two keys.
        ///
        /// ```
        /// use dripgate::Limiter;
        ///
        /// let limiter = Limiter::<str>::new("fixed-window 1000/30d".parse()?);
        /// assert!(limiter.check_n("alice", 900).is_allowed());
        ///
        /// let upgraded = "fixed-window 5000/30d".parse()?;
        /// assert_eq!(limiter.under(upgraded).peek("alice").remaining(), 4100);
        /// # Ok::<(), dripgate::Error>(())
        /// ```
        #[inline]
        pub fn under(&self, policy: $crate::Policy) -> $crate::Under<'_, Self> {
            $crate::Under { limiter: self, limit: policy }
        }

        /// Changes to any policy and forgets all that has been used. Fails only if that needs a
        /// table for the first time and the memory is not there.
        pub fn replace_policy(&self, policy: $crate::Policy) -> Result<(), $crate::Error> {
            self.engine.change_policy(policy, $crate::engine::Usage::Reset)
        }

        /// The time on this limiter's clock, since the Unix epoch, for
        /// [`check_at`](Self::check_at).
        pub fn now(&self) -> ::std::time::Duration {
            ::std::time::Duration::from_nanos(self.engine.clock().now())
        }

        /// Waits until all that has been counted in a [shared file](crate::Builder::shared) is on
        /// the disk, so that it outlasts a power cut. A crash of the process loses nothing even
        /// without this. Without a file it does nothing.
        #[cfg(feature = "shared")]
        pub fn flush(&self) -> Result<(), $crate::Error> {
            self.engine.flush()
        }

        /// How full the limiter is. This reads every slot, so call it now and then, not per
        /// request. It delays no check, except briefly on a sliding log.
        pub fn stats(&self) -> $crate::Stats {
            self.engine.stats()
        }
    };
}
pub(crate) use management;
