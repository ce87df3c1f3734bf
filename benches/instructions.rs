//! Checks of known keys on a clock that stands still, for `.ci/instructions` to count.

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use dripgate::{Limiter, ManualClock, Policy, TieredLimiter, Tiers};

/// So few that nearly all are in their home lines, whatever the hasher's seed.
const KEYS: u64 = 16;

fn run(calls: u64, is_admitted: bool, check: impl Fn(&u64) -> bool) {
    assert!((0..KEYS).all(|key| check(&key)));
    assert!(counted(calls, &|key| check(key) == is_admitted), "a check had the wrong answer");
}

#[inline(never)]
fn counted(calls: u64, check: &dyn Fn(&u64) -> bool) -> bool {
    (0..calls).all(|call| black_box(check)(&(call % KEYS)))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [way, calls] = &arguments[..] else {
        return Err("run this through .ci/instructions".into());
    };
    let (calls, policy): (_, Policy) = (calls.parse()?, "1/min burst 30000000".parse()?);
    let build = |policy| Limiter::builder(policy).clock(ManualClock::new()).build();
    let limiter = build(if way == "refused" { "1/h".parse()? } else { policy })?;
    match way.as_str() {
        "plain" | "refused" => run(calls, way == "plain", |key| limiter.check(key).is_allowed()),
        "blocked" => {
            limiter.block_for(&KEYS, Duration::from_secs(1))?;
            run(calls, true, |key| limiter.check(key).is_allowed());
        }
        "once-blocked" => {
            // Enough to have used every slot of the table of blocks.
            for key in KEYS..10_000 {
                limiter.block_for(&key, Duration::from_secs(1))?;
                limiter.unblock(&key);
            }
            run(calls, true, |key| limiter.check(key).is_allowed());
        }
        "tiers" => {
            let builder = TieredLimiter::<u64>::builder(Tiers::new("free", policy));
            let limiter = builder.clock(ManualClock::new()).build()?;
            run(calls, true, |key| limiter.check(key).is_allowed());
        }
        "under" => run(calls, true, |key| limiter.under(black_box(policy)).check(key).is_allowed()),
        _ => return Err(format!("there is no way called {way}").into()),
    }
    Ok(())
}
