//! A tiny limiter, the calls that a model can make on it, and their answers.

use std::sync::{LazyLock, Mutex};
use std::task::Waker;
use std::time::Duration;

use dripgate_loom::{
    Decision, DirectLimiter, Limiter, ManualClock, Outcome, Policy, Receipt, Tier, TieredLimiter,
    Tiers, Wait, WhenFull, check_all,
};

pub const KEY: u64 = 1;
pub const OTHER: u64 = 2;
const LISTED: u64 = 23;
/// The default tier's name.
pub const DEFAULT: &str = "default";

/// The real key for a model's `key`. Under a bucket policy its home is slot `key % 8` of eight, so
/// in a table of four slots keys 0 to 3 share the first bucket, and 4 to 7 the second.
pub fn placed(key: u64) -> u64 {
    static KEYS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        // The models' hasher, and the top three of the 51 bits that count in a table of one shard.
        let home = |key: &u64| ahash::RandomState::with_seeds(1, 2, 3, 4).hash_one(key) >> 48 & 7;
        let place = |key: u64| (0..).filter(|it| home(it) == key % 8).nth(key as usize / 8);
        (0..=LISTED).filter_map(place).collect()
    });
    KEYS[key as usize]
}

/// A part of one update of the tiers.
#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Assign(u64, &'static str),
    AssignPolicy(u64, &'static str),
    Unassign(u64),
    /// A name and a policy.
    SetTier(&'static str, &'static str),
    RemoveTier(&'static str),
    SetDefault(&'static str),
}

impl Edit {
    fn apply(self, tiers: &mut Tiers<u64>) {
        match self {
            Self::Assign(key, tier) => tiers.assign(placed(key), tier),
            Self::AssignPolicy(key, text) => tiers.assign_policy(placed(key), policy(text)),
            Self::Unassign(key) => tiers.unassign(placed(key)),
            Self::SetTier(name, text) => tiers.set_tier_policy(name, policy(text)),
            Self::RemoveTier(name) => tiers.remove_tier(name),
            Self::SetDefault(name) => tiers.set_default(name),
        };
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// A key and a cost.
    Check(u64, u64),
    Charge(u64, u64),
    Credit(u64, u64),
    /// A check under this policy.
    Under(&'static str, u64, u64),
    /// A check in this tier.
    InTier(&'static str, u64, u64),
    /// Keeps the receipt for `Refund`.
    Acquire(u64, u64),
    /// Refunds the oldest receipt.
    Refund,
    /// Reserves a turn and keeps the wait for it, unpolled.
    Queue(u64, u64),
    /// Starts to wait, and keeps the wait unless it is admitted at once.
    Join(u64, u64),
    /// Drops the wait.
    GiveUp,
    /// Ends the wait, if there is one. It is admitted only if its turn has come.
    Collect,
    /// Looks at a key's standing.
    Peek(u64),
    Usage(u64),
    /// Counts the slots in debt, in which a duplicate would show.
    CountKeys,
    Reset(u64),
    /// A key and a length in seconds.
    Block(u64, u64),
    Unblock(u64),
    /// The key's limit and the global one, all or nothing.
    CheckBoth(u64),
    CheckGlobal,
    /// Moves the clock on by this many seconds.
    Advance(u64),
    ReadPolicy,
    SetPolicy(&'static str),
    ReplacePolicy(&'static str),
    Update(&'static [Edit]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    Done,
    Admitted,
    /// With its wait in whole seconds.
    Limited(u64),
    Blocked(u64),
    TableFull,
    /// What remains, and the whole seconds until the key has recovered.
    SavedUsage(u64, u64),
    Used(u64),
    Keys(usize),
    InForce(Policy),
}

fn seconds(span: Duration) -> u64 {
    span.saturating_add(Duration::from_millis(500)).as_secs()
}

impl From<Decision> for Answer {
    fn from(decision: Decision) -> Self {
        let wait = decision.retry_after().map_or(u64::MAX, seconds);
        match decision.outcome() {
            Outcome::Allowed => Self::Admitted,
            Outcome::TableFull => Self::TableFull,
            Outcome::Blocked => Self::Blocked(wait),
            _ => Self::Limited(wait),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub policy: &'static str,
    /// The name and policy of each tier but the default.
    pub tiers: Option<&'static [(&'static str, &'static str)]>,
    pub max_keys: Option<usize>,
    pub when_full: WhenFull,
    pub penalty: Duration,
}

enum Subject {
    Keyed(Limiter<u64>),
    Tiered(TieredLimiter<u64>),
}

pub struct World {
    subject: Subject,
    /// One call an hour.
    global: DirectLimiter,
    clock: ManualClock,
    /// std's lock, which loom does not see, so that it orders nothing.
    receipts: Mutex<Vec<Receipt>>,
    waits: Mutex<Vec<Wait>>,
}

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// A call that both kinds of limiter have.
macro_rules! on_key {
    ($world:ident.$name:ident($key:expr $(, $argument:expr)*)) => {
        match &$world.subject {
            Subject::Keyed(limiter) => limiter.$name(&placed($key) $(, $argument)*),
            Subject::Tiered(limiter) => limiter.$name(&placed($key) $(, $argument)*),
        }
    };
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let clock = ManualClock::new();
        let subject = if let Some(others) = setup.tiers {
            let tier = |text| {
                let tier = Tier::new(policy(text)).when_full(setup.when_full);
                setup.max_keys.into_iter().fold(tier, Tier::max_keys)
            };
            let mut tiers = Tiers::new(DEFAULT, tier(setup.policy));
            others.iter().for_each(|(name, text)| _ = tiers.set_tier(*name, tier(text)));
            // Listing a key allocates what listed keys need, whose publication loom cannot see.
            tiers.assign(placed(LISTED), DEFAULT);
            Subject::Tiered(TieredLimiter::builder(tiers).clock(clock.clone()).build().unwrap())
        } else {
            let keyed = Limiter::builder(policy(setup.policy)).when_full(setup.when_full);
            let keyed = setup.max_keys.into_iter().fold(keyed, |keyed, it| keyed.max_keys(it));
            let keyed = keyed.block_when_limited(setup.penalty).clock(clock.clone());
            Subject::Keyed(keyed.build().unwrap())
        };
        let global = DirectLimiter::builder(policy("1/h")).clock(clock.clone()).build().unwrap();
        Self { subject, global, clock, receipts: Mutex::default(), waits: Mutex::default() }
    }

    pub fn keyed(&self) -> &Limiter<u64> {
        let Subject::Keyed(limiter) = &self.subject else { unreachable!("it has tiers") };
        limiter
    }

    fn tiered(&self) -> &TieredLimiter<u64> {
        let Subject::Tiered(limiter) = &self.subject else { unreachable!("it has no tiers") };
        limiter
    }

    pub fn answer(&self, call: Call) -> Answer {
        match call {
            Call::Check(key, cost) => return on_key!(self.check_n(key, cost)).into(),
            Call::Charge(key, cost) => return on_key!(self.charge(key, cost)).into(),
            Call::Under(text, key, cost) => {
                return self.keyed().under(policy(text)).check_n(&placed(key), cost).into();
            }
            Call::InTier(tier, key, cost) => {
                return self.tiered().in_tier(tier).check_n(&placed(key), cost).into();
            }
            Call::CheckGlobal => return self.global.check().into(),
            Call::CheckBoth(key) => {
                return check_all([on_key!(self.limit(key)), self.global.limit()], 1)
                    .decision()
                    .into();
            }
            Call::Peek(key) => {
                let standing = on_key!(self.peek_n(key, 0));
                return Answer::SavedUsage(standing.remaining(), seconds(standing.reset_after()));
            }
            Call::Usage(key) => return Answer::Used(on_key!(self.peek_n(key, 0)).used()),
            Call::ReadPolicy => return Answer::InForce(self.keyed().policy()),
            Call::CountKeys => {
                return Answer::Keys(match &self.subject {
                    Subject::Keyed(limiter) => limiter.stats().keys_in_debt,
                    Subject::Tiered(it) => it.stats().iter().map(|it| it.1.keys_in_debt).sum(),
                });
            }
            Call::Acquire(key, cost) => match on_key!(self.acquire(key, cost)) {
                Ok(receipt) => self.receipts.lock().unwrap().push(receipt),
                Err(refusal) => return refusal.into(),
            },
            Call::Refund => {
                let receipt = self.receipts.lock().unwrap().remove(0);
                receipt.refund();
            }
            Call::Queue(key, cost) => {
                let wait = on_key!(self.reserve(key, cost)).unwrap().wait();
                self.waits.lock().unwrap().push(wait);
            }
            Call::Join(key, cost) => {
                let mut wait = on_key!(self.wait(key, cost));
                if let Some(result) = wait.poll_once(Waker::noop()) {
                    return result.map_or_else(Answer::from, |_| Answer::Admitted);
                }
                self.waits.lock().unwrap().push(wait);
            }
            Call::Collect => {
                let Some(wait) = self.waits.lock().unwrap().pop() else { return Answer::Done };
                let result = wait.within(Duration::ZERO).blocking();
                return result.map_or_else(Answer::from, |_| Answer::Admitted);
            }
            Call::GiveUp => {
                let wait = self.waits.lock().unwrap().pop();
                drop(wait);
            }
            Call::Credit(key, cost) => on_key!(self.credit(key, cost)),
            Call::Reset(key) => on_key!(self.reset(key)),
            Call::Block(key, span) => {
                on_key!(self.block_for(key, Duration::from_secs(span))).unwrap();
            }
            Call::Unblock(key) => on_key!(self.unblock(key)),
            Call::Advance(span) => self.clock.advance(Duration::from_secs(span)),
            Call::SetPolicy(text) => self.keyed().set_policy(policy(text)).unwrap(),
            Call::ReplacePolicy(text) => self.keyed().replace_policy(policy(text)).unwrap(),
            Call::Update(edits) => {
                let edit = |tiers: &mut _| edits.iter().for_each(|edit| edit.apply(tiers));
                self.tiered().update_tiers(edit).unwrap();
            }
        }
        Answer::Done
    }
}
