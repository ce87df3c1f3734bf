//! Runs requests through one real limiter for each policy, on a manual clock.

mod debtors;
mod delays;
mod timeline;

use std::io;
use std::time::Duration;

use dripgate::{Algorithm, Decision, Limiter, ManualClock, Outcome};

use crate::args::ReplayArgs;
use crate::clients::{ClientId, PerClient};
use crate::input::{Request, nanos};
use debtors::Debtors;
use delays::Delays;
use timeline::Timeline;

pub struct Replay {
    clock: ManualClock,
    pub first_time: u64,
    pub last_time: u64,
    pub requests: PerClient,
    pub trials: Vec<Trial>,
    pub timeline: Timeline,
}

impl Replay {
    pub fn starting_at(time: u64, args: &ReplayArgs) -> Result<Self, dripgate::Error> {
        // A limiter counts from when it is built, so the clock is set first.
        let clock = ManualClock::new();
        clock.set(Duration::from_nanos(time));
        let trials = args.policies.iter().map(|&policy| {
            let builder = Limiter::builder(policy).max_keys(args.max_keys).clock(clock.clone());
            builder.build().map(Trial::new)
        });
        Ok(Self {
            trials: trials.collect::<Result<_, _>>()?,
            clock,
            first_time: time,
            last_time: time,
            requests: PerClient::default(),
            timeline: Timeline::new(time, args.policies.len()),
        })
    }

    /// Decides `request` under each policy in turn. It must not be earlier than the one before.
    pub fn decide(
        &mut self,
        request: &Request,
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
            let decision = trial.decide(request);
            *refused += u64::from(!decision.is_allowed());
            decided(&decision)?;
        }
        Ok(())
    }
}

/// One policy's limiter, and what it has done.
pub struct Trial {
    pub limiter: Limiter<ClientId>,
    pub refusals: PerClient,
    /// Refusals of a cost that can never fit.
    pub impossible: u64,
    pub debtors: Debtors,
    /// Only for a policy that queues.
    pub delays: Option<Delays>,
}

impl Trial {
    fn new(limiter: Limiter<ClientId>) -> Self {
        let delays = (limiter.policy().algorithm() == Algorithm::LeakyBucket).then(Delays::new);
        let (refusals, debtors) = Default::default();
        Self { limiter, refusals, impossible: 0, debtors, delays }
    }

    fn decide(&mut self, &Request { time, client, cost, .. }: &Request) -> Decision {
        let decision = match &mut self.delays {
            None => self.limiter.check_n(&client, cost),
            Some(delays) => match self.limiter.reserve(&client, cost) {
                Ok(receipt) => {
                    delays.record(nanos(receipt.delay()));
                    receipt.decision()
                }
                Err(refusal) => refusal,
            },
        };
        if decision.is_allowed() {
            self.debtors.record(client, time, nanos(decision.reset_after()));
        } else {
            *self.refusals.get_mut(client) += 1;
            self.impossible += u64::from(decision.outcome() == Outcome::Impossible);
        }
        decision
    }
}
