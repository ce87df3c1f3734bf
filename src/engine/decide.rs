//! The general path: any request, on any key, whether or not the policy is changing.

use super::newcomer::Newcomer;
use super::record::{BucketReading, Site};
use super::terms::{Version, View};
use super::{ChargeRecord, Engine};
use crate::algorithm::{Figures, Grant, Outcome, Request, WordGauge};
use crate::algorithm::{grant, per_algorithm, with_gauge};
use crate::decision::Decision;
use crate::policy::Algorithm;
use crate::store::Lookup;
use crate::store::table::{Snapshot, Vacancy};
use crate::sync::until_done;

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub hash: u64,
    pub request: Request,
    /// False for a peek.
    pub charges: bool,
    /// The time, if the caller supplies it.
    pub at: Option<u64>,
}

impl Call {
    #[inline]
    pub(crate) fn new(hash: u64, request: Request) -> Self {
        Self { hash, request, charges: true, at: None }
    }

    #[inline]
    pub(super) fn check(hash: u64, cost: u64, at: Option<u64>) -> Self {
        Self { at, ..Self::new(hash, Request::check(cost)) }
    }

    #[inline]
    pub(crate) fn peek(hash: u64, request: Request) -> Self {
        Self { charges: false, ..Self::new(hash, request) }
    }
}

impl Engine {
    /// Decides `call`, and describes its charge in `record`.
    pub(crate) fn decide(&self, call: Call, record: Option<&mut ChargeRecord>) -> Decision {
        if !self.has_blocks() {
            return self.decide_by_policy(call, record);
        }
        self.unless_blocked(call, || self.decide_by_policy(call, record))
    }

    /// The same, whether or not the key is blocked.
    pub(super) fn decide_by_policy(
        &self,
        call: Call,
        mut record: Option<&mut ChargeRecord>,
    ) -> Decision {
        until_done(|| self.decide_under(&self.view(), call, record.as_deref_mut()))
    }

    /// What `request` would be told. Nothing is charged or stored.
    pub(crate) fn peek(&self, hash: u64, request: Request) -> Decision {
        self.decide(Call::peek(hash, request), None)
    }

    pub(crate) fn peek_n(&self, hash: u64, cost: u64) -> Decision {
        self.peek(hash, Request::check(cost))
    }

    pub(crate) fn charge(&self, hash: u64, cost: u64) -> Decision {
        let decision = self.decide(Call::new(hash, Request::Charge(cost)), None);
        if self.accounts.get().is_some() {
            // So that waiters wait for it, and refunds know when it came.
            self.serve_key(hash);
        }
        decision
    }

    /// Charges as much of `most` as fits now, and returns how much that was.
    pub(crate) fn take_up_to(&self, hash: u64, most: u64) -> u64 {
        let mut record = ChargeRecord::default();
        let _ = self.decide(Call::new(hash, Request::up_to(most)), Some(&mut record));
        record.cost
    }

    /// One attempt at [`decide_by_policy`](Self::decide_by_policy). `None` if it lost a race, or
    /// `view` has passed.
    pub(super) fn decide_under(
        &self,
        view: &View,
        call: Call,
        mut record: Option<&mut ChargeRecord>,
    ) -> Option<Decision> {
        if let Some(record) = &mut record {
            **record = ChargeRecord::new(call.hash, 0, view.terms.era, Site::Nowhere);
        }
        match view.terms.params.algorithm {
            Algorithm::SlidingLog => self.decide_in_log(view, call, record),
            Algorithm::Unlimited | Algorithm::Blocked => {
                let evaluated = Self::evaluate(view, call, 0, 0);
                if let Some(record) = record {
                    record.cost = evaluated.grant.cost;
                }
                Some(evaluated.decision())
            }
            _ => match self.store.find(call.hash, Lookup::Either) {
                Some(snapshot) => {
                    self.decide_on(view, call, snapshot, view.open(snapshot.payload()), record)
                }
                None => self.decide_for_newcomer(view, call, record),
            }
            .map(|evaluated| evaluated.decision()),
        }
    }

    /// A plain check of a key that had no word under `version`. Its first attempt is the code of
    /// [`decide`](Self::decide), compiled for this one request and for each algorithm apart.
    #[inline(never)]
    pub(super) fn check_wordless(
        &self,
        hash: u64,
        cost: u64,
        at: Option<u64>,
        version: Version,
    ) -> Decision {
        let call = || Call::check(hash, cost, at);
        per_algorithm!(
            self.terms.steady_algorithm(),
            |ALGORITHM| if let Some(view) = self.terms.steady(version)
                && let Some(decided) =
                    self.decide_for_newcomer(&view.known_as(ALGORITHM), call(), None)
            {
                return decided.decision();
            },
            return self.check_in_log(hash, cost, at, version)
        );
        self.decide(call(), None)
    }

    /// The call's time, read after all loads so far. `None` if the policy has moved on (P2).
    #[inline(always)]
    pub(super) fn time_under(&self, view: &View, at: Option<u64>) -> Option<u64> {
        let now = at.unwrap_or_else(|| self.clock().now());
        self.terms.still(view.version).then_some(now)
    }

    #[inline(always)]
    fn evaluate(view: &View, call: Call, state: u64, now: u64) -> Evaluated<'_> {
        let (grant, charged) = with_gauge!(&view.terms.params, state, now, |gauge| {
            let grant = grant(&gauge, call.request);
            (grant, (call.charges && grant.cost > 0).then(|| gauge.charged(grant.cost)))
        });
        Evaluated { view, request: call.request, state, now, grant, charged }
    }

    /// Decides on a live or pending word that stands for `state`. `None` if it lost a race.
    #[inline(always)]
    fn decide_on<'v>(
        &self,
        view: &'v View,
        call: Call,
        snapshot: Snapshot<'_>,
        state: u64,
        record: Option<&mut ChargeRecord>,
    ) -> Option<Evaluated<'v>> {
        let now = self.time_under(view, call.at)?;
        let evaluated = Self::evaluate(view, call, state, now);
        if let Some(charged) = evaluated.charged {
            snapshot.replace(charged ^ view.version.seal()).then_some(())?;
            if let Some(record) = record {
                let (slot, cost) = (snapshot.id(), evaluated.grant.cost);
                let before = BucketReading { slot: Some(slot), state, now };
                record.cost = cost;
                record.site = if view.terms.params.algorithm.is_bucket() {
                    let earliest_end = before.gauge(view).earliest_end(cost);
                    Site::Bucket { before, axis: view.terms.axis(), earliest_end }
                } else {
                    Site::Window { slot, opened: view.terms.params.window_of(state, now) }
                };
            }
        }
        Some(evaluated)
    }

    #[inline(always)]
    fn decide_for_newcomer<'v>(
        &self,
        view: &'v View,
        call: Call,
        record: Option<&mut ChargeRecord>,
    ) -> Option<Evaluated<'v>> {
        let (table, hash) = (self.store.table()?, call.hash);
        let now = call.at.unwrap_or_else(|| self.clock().glance());
        let floor = &self.environment.floor;
        let evaluated = Self::evaluate(view, call, floor.new_state(view), now);
        if evaluated.grant.cost == 0 {
            return self.terms.still(view.version).then_some(evaluated);
        }
        let newcomer = Newcomer { table, view, hash, now };
        let vacancy = self.vacancy(newcomer, self.settings().store.when_full)?;
        match vacancy {
            Vacancy::Full => {
                if call.charges {
                    table.count_refusal();
                }
                return Some(Evaluated { grant: Grant::refused(Outcome::TableFull), ..evaluated });
            }
            _ if !call.charges => return Some(evaluated),
            _ => {}
        }
        let pending = self.claim(newcomer, vacancy)?;
        // Anew: a twin may have come, recovered and gone since `now`. A new key is refused at no
        // time, so like any admission this needs no fence.
        let now = call.at.unwrap_or_else(|| self.clock().glance());
        let (call, state) = (Call { at: Some(now), ..call }, floor.new_state(view));
        let decided = self.decide_on(view, call, pending, state, record);
        if decided.is_none_or(|decided| decided.charged.is_none()) {
            table.cancel(&pending);
        }
        decided
    }
}

/// A request worked out against one state, before anything is stored. Unlike a decision, it stays
/// in registers.
#[derive(Clone, Copy)]
struct Evaluated<'a> {
    view: &'a View,
    request: Request,
    state: u64,
    now: u64,
    grant: Grant,
    /// The state to store, if the call changes it.
    charged: Option<u64>,
}

impl Evaluated<'_> {
    #[inline(always)]
    fn decision(&self) -> Decision {
        let Self { view, request, now, grant, .. } = *self;
        let (params, state) = (view.terms.params, self.charged.unwrap_or(self.state));
        match request {
            _ if grant.outcome == Outcome::TableFull => Decision::table_full(params.capacity),
            Request::Reserve { .. } => {
                let figures = with_gauge!(&params, state, now, |gauge| Figures::read(
                    &gauge, now, request, grant
                ));
                Decision::new(grant.outcome, figures)
            }
            _ => Decision::deferred(grant.outcome, params, state, now, request.least()),
        }
    }
}
