//! The bounds within which every algorithm is exact.

use super::{Algorithm, Policy};

/// The largest state word. It leaves the top bit for the account flag.
pub(crate) const MAX_STATE: u64 = (0x7F << 56) - 1;
pub(crate) const MILLISECOND: u64 = 1_000_000;

/// A leap year, so that every bound stated in years holds for any real year.
const YEAR: u64 = 366 * 86_400 * 1_000_000_000;
/// Every policy runs at least this long from construction or its last change.
pub(super) const PROMISED_SPAN: u64 = 10 * YEAR;
/// Windows run this long when their count leaves the bits for it.
const AMPLE_SPAN: u64 = 100 * YEAR;
const MAX_PER_NANOSECOND: u128 = 4;
/// With `MAX_BURST`, keeps a full burst under 2^61 units.
const MAX_BURST_REFILL: u64 = 70 * YEAR;
const MAX_BURST: u64 = 1_000_000_000_000_000_000;
/// Spare bits that let a window count a debt of 16 times its limit, where the word has room.
const DEBT_BITS: u32 = 4;
/// Leaves room to number every day from 1970 to the end of time.
pub(crate) const CALENDAR_COUNT_BITS: u32 = 46;
/// A calendar window that starts further ahead was opened by a clock that was wrong.
#[cfg(any(feature = "calendar", feature = "save"))]
pub(crate) const CALENDAR_FARTHEST_AHEAD: u64 = 400 * 86_400 * 1_000_000_000;

/// Says which bound `policy` breaks.
pub(super) fn check(policy: &Policy) -> Result<(), String> {
    let Policy { algorithm, count, period_ns, .. } = *policy;
    if count == 0 {
        return Err("the count must be at least 1, as in `10/s`; `blocked` admits nothing".into());
    }
    if period_ns == 0 {
        return Err("the period must be longer than zero, as in `10/s`".into());
    }
    if period_ns > PROMISED_SPAN {
        return Err("the period must be at most 10 years, as in `1000/30d`".into());
    }
    if algorithm.is_bucket() {
        return check_bucket(policy);
    }
    if algorithm == Algorithm::FixedWindowFromFirst && !period_ns.is_multiple_of(MILLISECOND) {
        return Err("a from-first window must be a whole number of milliseconds, as in \
                    `fixed-window 10/250ms from-first`"
            .into());
    }
    let most = match algorithm {
        Algorithm::SlidingLog => MAX_BURST,
        // The all-ones count stands for a debt too large to count.
        Algorithm::CalendarWindow => (1 << CALENDAR_COUNT_BITS) - 2,
        _ => (1u64 << count_bits_for(policy, PROMISED_SPAN)).saturating_sub(2),
    };
    if count > most {
        let example = Policy { count: most, burst: most, ..*policy };
        return Err(format!(
            "a window of this length counts at most {most}, as in `{example}`; \
             a token bucket goes higher"
        ));
    }
    Ok(())
}

fn check_bucket(policy: &Policy) -> Result<(), String> {
    let (count, period) = (u128::from(policy.count), u128::from(policy.period_ns));
    let (noun, example) = match policy.algorithm {
        Algorithm::LeakyBucket => ("queue", "leaky-bucket 10/s queue 50"),
        _ => ("burst", "token-bucket 10/s burst 50"),
    };
    if count > period * MAX_PER_NANOSECOND {
        return Err("the rate must be at most 4 billion per second, as in `4000000000/s`".into());
    }
    if period > count * u128::from(YEAR) {
        return Err("the rate must be at least 1 per year, as in `1/365d`".into());
    }
    if policy.burst == 0 {
        return Err(format!("the {noun} must be at least 1, as in `{example}`"));
    }
    let most = (u128::from(MAX_BURST_REFILL) * count / period).min(MAX_BURST.into());
    if u128::from(policy.burst) > most {
        return Err(format!(
            "the {noun} must be at most 70 years' refill and 10^18, which is {most} at this \
             rate, as in `{example}`"
        ));
    }
    Ok(())
}

/// The step by which a window's start is numbered.
#[inline]
pub(crate) fn window_tick(algorithm: Algorithm, period_ns: u64) -> u64 {
    if algorithm == Algorithm::FixedWindowFromFirst { MILLISECOND } else { period_ns.max(1) }
}

/// The width of each count in a window's state word. The window number takes the rest.
pub(crate) fn count_bits(policy: &Policy) -> u32 {
    let wanted = u64::BITS - policy.count.leading_zeros() + DEBT_BITS;
    wanted.max(count_bits_for(policy, AMPLE_SPAN)).min(count_bits_for(policy, PROMISED_SPAN))
}

/// The widest count that leaves room to number every window in `span`.
fn count_bits_for(policy: &Policy, span: u64) -> u32 {
    // Numbering starts up to two periods early, and the last window has two more to fade in.
    let numbered = span + 4 * policy.period_ns;
    let windows = numbered / window_tick(policy.algorithm, policy.period_ns) + 2;
    let counts = if policy.algorithm == Algorithm::SlidingCounter { 2 } else { 1 };
    (MAX_STATE / windows).checked_ilog2().unwrap_or(0) / counts
}
