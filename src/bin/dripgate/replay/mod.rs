//! Runs requests through one real limiter for each policy or tier file, on a manual clock.

mod debtors;
mod delays;
mod tier_file;
mod timeline;
mod trial;

use std::io;
use std::time::Duration;

use dripgate::{Decision, Limiter, ManualClock, TieredLimiter};

use crate::args::ReplayArgs;
use crate::clients::PerClient;
use crate::input::Request;
pub use tier_file::TierFile;
use timeline::Timeline;
pub use trial::{Limits, Trial};

pub struct Replay {
    clock: ManualClock,
    pub first_time: u64,
    pub last_time: u64,
    pub requests: PerClient,
    pub trials: Vec<Trial>,
    pub timeline: Timeline,
}

impl Replay {
    pub fn starting_at(time: u64, args: &ReplayArgs, files: Vec<TierFile>) -> Result<Self, String> {
        // A limiter counts from when it is built, so the clock is set first.
        let clock = ManualClock::new();
        clock.set(Duration::from_nanos(time));
        let policies = args.policies.iter().map(|&policy| {
            let mut builder = Limiter::builder(policy).clock(clock.clone());
            if let Some(max_keys) = args.max_keys {
                builder = builder.max_keys(max_keys);
            }
            builder.build().map(Limits::Policy).map_err(|error| error.to_string())
        });
        let tiers = files.into_iter().map(|TierFile { name, tiers }| {
            let built = TieredLimiter::builder(tiers).clock(clock.clone()).build();
            let limiter = built.map_err(|error| format!("{name}: {error}"))?;
            Ok(Limits::Tiers { file: name, limiter })
        });
        let trials = policies.chain(tiers).map(|limits| limits.map(Trial::new));
        let trials = trials.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            timeline: Timeline::new(time, trials.len()),
            trials,
            clock,
            first_time: time,
            last_time: time,
            requests: PerClient::default(),
        })
    }

    /// Decides `request` under each policy in turn. It must not be earlier than the one before.
    pub fn decide<'a>(
        &mut self,
        request: &Request,
        key: impl Fn() -> &'a [u8],
        mut decided: impl FnMut(&Decision) -> io::Result<()>,
    ) -> io::Result<()> {
        if request.time != self.last_time {
            self.last_time = request.time;
            self.clock.set(Duration::from_nanos(request.time));
        }
        *self.requests.get_mut(request.client) += 1;
        let interval = self.timeline.interval_at(request.time);
        interval.requests += 1;
        for (trial, refused) in self.trials.iter_mut().zip(&mut interval.refused) {
            let decision = trial.decide(request, &key);
            *refused += u64::from(!decision.is_allowed());
            decided(&decision)?;
        }
        Ok(())
    }
}
