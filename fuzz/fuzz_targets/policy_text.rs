//! Any text is a policy that prints, parses back and works, or an error that is safe to show.

#![no_main]

use dripgate::{DirectLimiter, ManualClock, Policy};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|text: &str| {
    match text.parse::<Policy>() {
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        Ok(policy) => {
            assert_eq!(policy.to_string().parse::<Policy>().unwrap(), policy);
            let limiter = DirectLimiter::builder(policy).clock(ManualClock::new()).build().unwrap();
            assert_eq!(limiter.take_up_to(u64::MAX), policy.burst());
            assert_eq!(limiter.check().is_allowed(), policy == Policy::unlimited());
        }
    }
});
