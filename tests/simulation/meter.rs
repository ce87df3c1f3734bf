//! A script's calls as plain checks on one meter, with a state for each key.

use std::time::Duration;

use dripgate::{Algorithm, ManualClock, Meter, MeterState};

use super::referee::{Call, Referee, TICK};
use super::script::{KEYS, Op, Script};

/// Panics if a state gets more than the policy allows, or less.
pub fn simulate(&Script { policy, ref steps, .. }: &Script) {
    let clock = ManualClock::new();
    let Ok(meter) = Meter::with_clock(policy, clock.clone()) else {
        return assert_eq!(policy.algorithm(), Algorithm::SlidingLog);
    };
    let mut keys: Vec<_> = (0..KEYS).map(|_| (MeterState::new(), Referee::new(policy))).collect();
    for step in steps {
        let ((state, referee), now) = (&mut keys[step.key as usize], step.tick * TICK);
        clock.set(Duration::from_nanos(now));
        let (asked, taken) = match step.op {
            Op::Reset | Op::ChangeTier => {
                meter.reset(state);
                referee.reset();
                continue;
            }
            Op::Lease { block, .. } => (1, meter.take_up_to(state, block)),
            _ => (step.cost, step.cost * u64::from(meter.check_n(state, step.cost).is_allowed())),
        };
        match taken {
            0 => referee.assert_no_waste(now, Call { cost: asked, plan: policy }),
            _ => _ = referee.admit(now, Call { cost: taken, plan: policy }),
        }
    }
}
