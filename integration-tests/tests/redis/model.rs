//! The exact model's operation sequences, with each step moved back to a whole microsecond.

#[path = "../../../tests/model/exact.rs"]
mod exact;
#[path = "../../../tests/model/judge.rs"]
mod judge;
#[path = "../../../tests/model/script.rs"]
pub mod script;

use script::{Choices, Script};

/// What the judge runs: a Redis limiter whose calls block.
mod subject {
    use std::cell::Cell;
    use std::sync::Arc;

    use dripgate::fleet::{RedisLimiter, RedisReceipt};
    use dripgate::{Decision, Error, ManualClock, Policy};
    use tokio::runtime::{Builder, Runtime};

    use crate::Server;

    pub type Receipt = RedisReceipt;
    pub const TICK: u64 = 1_000;

    thread_local! {
        static SERVER: Arc<Server> = Arc::new(Server::start());
        static SCRIPTS: Cell<u64> = const { Cell::new(0) };
    }

    pub struct Limiter(RedisLimiter<u64>, Runtime);

    pub fn limiter(policy: Policy, clock: &ManualClock) -> Limiter {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let store = runtime.block_on(crate::store_on(&SERVER.with(Arc::clone), clock));
        let name = SCRIPTS.replace(SCRIPTS.get() + 1).to_string();
        Limiter(RedisLimiter::builder(&store, name, policy).max_keys(8).build().unwrap(), runtime)
    }

    macro_rules! blocking {
        ($($name:ident -> $answer:ty),*) => {$(
            pub fn $name(&self, key: &u64, cost: u64) -> $answer {
                self.1.block_on(self.0.$name(key, cost))
            }
        )*};
    }

    impl Limiter {
        blocking!(check_n -> Decision, charge -> Decision, take_up_to -> u64);
        blocking!(acquire -> Result<Receipt, Decision>, reserve -> Result<Receipt, Decision>);

        pub fn peek_n(&self, key: &u64, cost: u64) -> Decision {
            let decision = self.1.block_on(self.0.peek_n(key, cost));
            assert!(!decision.is_degraded(), "the fallback would pass for the server");
            decision
        }

        pub fn peek(&self, key: &u64) -> Decision {
            self.peek_n(key, 1)
        }

        pub fn reset(&self, key: &u64) {
            self.1.block_on(self.0.reset(key)).unwrap();
        }

        pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
            self.0.set_policy(policy)
        }
    }
}

pub fn script(seed: u64, edits: bool) -> Script {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut script = Choices(|bound| random.u64(..bound)).script(100, edits);
    script.start -= script.start % subject::TICK;
    script.steps.iter_mut().for_each(|step| step.time -= step.time % subject::TICK);
    script
}

/// `DRIPGATE_SEEDS` asks for a longer run.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("DRIPGATE_SEEDS").map_or(120, |count| count.parse().unwrap())
}

fn judge_seeds(edits: bool) {
    for seed in seeds() {
        let script = script(seed, edits);
        let outcome = std::panic::catch_unwind(|| judge::judge(&script));
        assert!(outcome.is_ok(), "seed {seed} fails under `{}`", script.policy);
    }
}

#[test]
fn every_answer_is_exact_under_one_policy() {
    judge_seeds(false);
}

#[test]
fn refunds_and_policy_changes_never_mint_or_lose_tokens() {
    judge_seeds(true);
}
