//! Each limiter in its best set-up, behind one interface.

use std::hash::Hash;
use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use atomic_token_bucket::{KeyedRateLimiter, TokenBucket};
use dripgate::{
    Algorithm, Builder, Clock, DirectLimiter, Limiter, Policy, TieredLimiter, Tiers, WhenFull,
};
use governor::middleware::StateInformationMiddleware;
use governor::state::keyed::DashMapStateStore;
use hdrhistogram::Histogram;

pub const DRIPGATE: &str = "dripgate";
pub const BASELINE: &str = "governor + ahash";
pub const GOVERNOR: &str = "governor";
pub const RATE_NET: &str = "rate-net";
pub const ATOMIC: &str = "atomic_token_bucket";
pub const PINGORA: &str = "pingora-limits (approximate)";
pub const GARDAL: &str = "gardal (no keys)";
pub const FLOOR: &str = "floor";
pub const ALL: [&str; 8] = [DRIPGATE, BASELINE, GOVERNOR, RATE_NET, ATOMIC, GARDAL, PINGORA, FLOOR];
pub const EXACT: [&str; 5] = [DRIPGATE, BASELINE, GOVERNOR, RATE_NET, ATOMIC];

const BATCH: usize = 64;
const LEASE_BLOCK: u64 = 256;

pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    /// One that no workload draws.
    fn stranger() -> Self;

    /// A number below 10 that stays the same for a key.
    fn digit(&self) -> usize;

    /// rate-net's cheapest call for this type.
    fn ask(&self, limiter: &rate_net::RateLimiter) -> bool;
}

impl Key for u64 {
    fn stranger() -> Self {
        Self::MAX
    }

    fn digit(&self) -> usize {
        (self % 10) as usize
    }

    fn ask(&self, limiter: &rate_net::RateLimiter) -> bool {
        limiter.check(*self).is_allow()
    }
}

impl Key for String {
    fn stranger() -> Self {
        "\0".into()
    }

    fn digit(&self) -> usize {
        self.bytes().last().map_or(0, |byte| usize::from(byte % 10))
    }

    fn ask(&self, limiter: &rate_net::RateLimiter) -> bool {
        limiter.check_bytes(self).is_allow()
    }
}

pub trait Contender<K>: Sync {
    /// Checks each key in turn, and counts those admitted.
    fn run(&self, keys: &[K]) -> usize;

    /// The same, recording each call's nanoseconds.
    fn run_timed(&self, keys: &[K], clock: &quanta::Clock, times: &mut Histogram<u64>) -> usize {
        let timed = |key: &[K]| {
            let start = clock.raw();
            let admitted = self.run(key);
            times.saturating_record(clock.delta_as_nanos(start, clock.raw()));
            admitted
        };
        keys.chunks(1).map(timed).sum()
    }
}

impl<K, F: Fn(&[K]) -> usize + Sync> Contender<K> for F {
    fn run(&self, keys: &[K]) -> usize {
        self(keys)
    }
}

/// Writes a check out twice, since a compiler inlines what has one caller and no server has that.
macro_rules! each {
    ($limiter:ident, |$key:pat_param| $check:expr) => {
        from_two_places::<K, _>($limiter, |$limiter, $key| $check, |$limiter, $key| $check)
    };
}

fn from_two_places<K, L: Sync + 'static>(
    limiter: L,
    one: impl Fn(&L, &K) -> bool + Sync + 'static,
    other: impl Fn(&L, &K) -> bool + Sync + 'static,
) -> Box<dyn Contender<K>> {
    Box::new(move |keys: &[K]| {
        let (first, rest) = keys.split_at(keys.len() / 2);
        first.iter().filter(|key| handle(&one, &limiter, black_box(key))).count()
            + rest.iter().filter(|key| handle(&other, &limiter, black_box(key))).count()
    })
}

/// As in a server, the limiter is called from a function that knows nothing of the loop around it.
#[inline(never)]
fn handle<K, L>(check: &impl Fn(&L, &K) -> bool, limiter: &L, key: &K) -> bool {
    check(limiter, key)
}

/// Does nothing, to show what timing a call costs.
pub fn idle<K>() -> Box<dyn Contender<K>> {
    from_two_places((), |_, _| true, |_, _| true)
}

/// How a workload calls dripgate. The peers have the first two ways, and governor the third too.
#[derive(Clone, Copy, PartialEq)]
pub enum Calls {
    Keyed,
    Direct,
    /// Each decision is asked what remains, as for a response's headers.
    Remaining,
    Batched,
    Leased,
    Evicting,
    /// While some other key is blocked.
    BesideBlock,
    /// In the default of two tiers.
    Tiered,
    /// Under one of ten policies, which comes with the call.
    Under,
    OsClock,
    QuantaClock,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub policy: Policy,
    /// The keys that each peer is sized for.
    pub keys: usize,
    pub calls: Calls,
    /// dripgate's `max_keys`.
    pub max_keys: Option<usize>,
}

impl Setup {
    pub fn build<K: Key>(&self, name: &str) -> Box<dyn Contender<K>> {
        match name {
            DRIPGATE => self.dripgate(),
            BASELINE | GOVERNOR => self.governor(name == BASELINE),
            RATE_NET => self.rate_net(),
            ATOMIC => self.atomic_token_bucket(),
            GARDAL => self.gardal(),
            PINGORA => self.pingora(),
            _ => self.floor(),
        }
    }

    pub fn suits(&self, name: &str) -> bool {
        // These are set up with a cap, so they cannot start empty and grow.
        let must_grow = self.keys == 0 && [RATE_NET, ATOMIC, PINGORA, FLOOR].contains(&name);
        !must_grow && (name != GARDAL || self.calls == Calls::Direct)
    }

    fn builder<K>(&self) -> Builder<Limiter<K>> {
        let builder = Limiter::builder(self.policy);
        let start = Instant::now();
        match self.calls {
            Calls::Evicting => builder.when_full(WhenFull::EvictLeastUsed),
            Calls::OsClock => builder.clock(Clock::from_fn(move || start.elapsed())),
            Calls::QuantaClock => builder.clock(quanta::Clock::new()),
            _ => builder,
        }
    }

    pub fn limiter<K>(&self) -> Limiter<K> {
        let builder = self.max_keys.into_iter().fold(self.builder(), |it, keys| it.max_keys(keys));
        builder.build().expect("memory for the table")
    }

    /// Eight times `DashMap`'s default, so that threads seldom meet on a lock.
    fn shards() -> usize {
        (crate::race::cores() * 32).next_power_of_two()
    }

    fn dripgate<K: Key>(&self) -> Box<dyn Contender<K>> {
        let limiter = self.limiter::<K>();
        match self.calls {
            Calls::Keyed | Calls::Evicting | Calls::OsClock | Calls::QuantaClock => {
                each!(limiter, |key| limiter.check(key).is_allowed())
            }
            Calls::Remaining => each!(limiter, |key| {
                let decision = limiter.check(key);
                black_box(decision.remaining());
                decision.is_allowed()
            }),
            Calls::BesideBlock => {
                limiter.block_for(&K::stranger(), Duration::from_secs(86_400)).expect("room");
                each!(limiter, |key| limiter.check(key).is_allowed())
            }
            Calls::Tiered => {
                let mut tiers = Tiers::new("free", self.policy);
                tiers.set_tier_policy("paid", self.at_times_the_rate(10));
                let limiter = TieredLimiter::<K>::new(tiers).expect("valid tiers");
                each!(limiter, |key| limiter.check(key).is_allowed())
            }
            Calls::Under => {
                let plans: [_; 10] =
                    std::array::from_fn(|it| self.at_times_the_rate(it as u64 + 1));
                let both = (limiter, plans);
                each!(both, |key| both.0.under(both.1[key.digit()]).check(key).is_allowed())
            }
            Calls::Direct => {
                let limiter = DirectLimiter::new(self.policy);
                each!(limiter, |_| limiter.check().is_allowed())
            }
            Calls::Batched => Box::new(move |keys: &[K]| {
                let mut admitted = 0;
                for batch in keys.chunks(BATCH) {
                    limiter.check_batch(batch.iter().map(|key| (key, 1)), |_, decision| {
                        admitted += usize::from(decision.is_allowed());
                    });
                }
                admitted
            }),
            Calls::Leased => Box::new(move |keys: &[K]| {
                let mut lease = limiter.lease(&keys[0], LEASE_BLOCK);
                keys.iter().filter(|_| black_box(&mut lease).check().is_allowed()).count()
            }),
        }
    }

    fn at_times_the_rate(&self, times: u64) -> Policy {
        let policy = Policy::token_bucket(times * self.policy.count(), self.policy.period());
        policy.and_then(|policy| policy.with_burst(self.policy.burst())).expect("a valid policy")
    }

    fn governor<K: Key>(&self, with_ahash: bool) -> Box<dyn Contender<K>> {
        let burst = NonZeroU32::new(self.policy.burst() as u32).expect("a burst");
        let interval = self.policy.period() / self.policy.count() as u32;
        let quota = governor::Quota::with_period(interval).expect("a period").allow_burst(burst);
        if self.calls == Calls::Direct {
            let limiter = governor::RateLimiter::direct(quota);
            each!(limiter, |_| limiter.check().is_ok())
        } else if with_ahash {
            let (hasher, shards) = (ahash::RandomState::new(), Self::shards());
            let store = DashMapStateStore::<K, _>::with_capacity_and_hasher_and_shard_amount(
                self.keys, hasher, shards,
            );
            let limiter: governor::RateLimiter<_, _, _> =
                governor::RateLimiter::new(quota, store, governor::clock::DefaultClock::default());
            if self.calls == Calls::Remaining {
                let limiter = limiter.with_middleware::<StateInformationMiddleware>();
                return each!(limiter, |key| {
                    limiter
                        .check_key(key)
                        .map(|it| black_box(it.remaining_burst_capacity()))
                        .is_ok()
                });
            }
            each!(limiter, |key| limiter.check_key(key).is_ok())
        } else {
            let limiter = governor::RateLimiter::keyed(quota);
            each!(limiter, |key| limiter.check_key(key).is_ok())
        }
    }

    fn rate_net<K: Key>(&self) -> Box<dyn Contender<K>> {
        let algorithm = match self.policy.algorithm() {
            Algorithm::TokenBucket => rate_net::Algorithm::TokenBucket,
            Algorithm::Gcra | Algorithm::LeakyBucket => rate_net::Algorithm::LeakyBucket,
            Algorithm::SlidingCounter => rate_net::Algorithm::SlidingWindowCounter,
            Algorithm::SlidingLog => rate_net::Algorithm::SlidingWindowLog,
            _ => rate_net::Algorithm::FixedWindow,
        };
        let builder = rate_net::RateLimiter::builder()
            .algorithm(algorithm)
            .quota(self.policy.count() as u32, self.policy.period())
            .burst(self.policy.burst() as u32);
        if self.calls == Calls::Direct {
            let limiter = builder.build_direct();
            return each!(limiter, |_| limiter.check().is_allow());
        }
        // Twice the keys, so that no shard evicts before the map as a whole is full.
        let eviction = rate_net::Eviction::capacity((2 * self.keys).max(1 << 16));
        // Its default refuses newcomers in a flood. This is like dripgate's `EvictLeastUsed`.
        let eviction = eviction.with_overflow(rate_net::Overflow::Forget);
        let limiter = builder.shards(Self::shards()).eviction(eviction).build();
        each!(limiter, |key| key.ask(limiter))
    }

    fn atomic_token_bucket<K: Key>(&self) -> Box<dyn Contender<K>> {
        let per_second = self.policy.count() as f64 / self.policy.period().as_secs_f64();
        let bucket = TokenBucket::new(self.policy.burst(), self.policy.burst(), per_second);
        if self.calls == Calls::Direct {
            return each!(bucket, |_| bucket.consume_tokens(1).is_ok());
        }
        let limiter = KeyedRateLimiter::new(self.keys.max(1 << 12), bucket, Self::shards());
        each!(limiter, |key| limiter.consume_tokens(key.clone(), 1).is_ok())
    }

    /// With the cycle counter, like the others. Its other clocks are slower, or are cached.
    fn gardal<K: Key>(&self) -> Box<dyn Contender<K>> {
        let per_hour = (self.policy.count() * 3_600 / self.policy.period().as_secs()) as u32;
        let [rate, burst] =
            [per_hour, self.policy.burst() as u32].map(|it| it.try_into().expect("above 0"));
        let limit = gardal::Limit::per_hour(rate).with_burst(burst);
        let bucket = gardal::AtomicTokenBucket::new(limit, gardal::QuantaClock);
        // It starts empty.
        bucket.add_tokens(burst.get());
        each!(bucket, |_| bucket.consume_one().is_some())
    }

    /// A count-min sketch of 4 rows by 1,024 counters, however many keys share them.
    fn pingora<K: Key>(&self) -> Box<dyn Contender<K>> {
        let rate = pingora_limits::rate::Rate::new(self.policy.period());
        let limit = self.policy.burst() as isize;
        let both = (rate, limit);
        each!(both, |key| both.0.observe(key, 1) <= both.1)
    }

    /// No limiter: a clock reading, a hash and, to admit, one CAS, over 32 bytes per key.
    fn floor<K: Key>(&self) -> Box<dyn Contender<K>> {
        let (clock, hasher) = (quanta::Clock::new(), ahash::RandomState::new());
        let words: Vec<_> = (0..4 * self.keys).map(|_| AtomicU64::new(1)).collect();
        let (is_keyed, refuses) = (self.calls != Calls::Direct, self.policy.burst() == 1);
        let parts = (clock, hasher, words, is_keyed, refuses);
        each!(parts, |key| {
            let &(ref clock, ref hasher, ref words, is_keyed, refuses) = parts;
            let hash = if is_keyed { hasher.hash_one(key) } else { 0 };
            let word = &words[((u128::from(hash) * words.len() as u128) >> 64) as usize];
            // Relaxed: the words guard nothing.
            let (mut seen, now) = (word.load(Ordering::Relaxed), clock.raw());
            if refuses {
                return black_box(seen) > now;
            }
            let backoff = crossbeam_utils::Backoff::new();
            while word.compare_exchange(seen, now, Ordering::Relaxed, Ordering::Relaxed).is_err() {
                backoff.spin();
                seen = word.load(Ordering::Relaxed);
            }
            true
        })
    }
}
