//! Plans whose ids come from a shared file.

use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::algorithm::Params;
use crate::clock::Clock;
use crate::engine::plan::{NO_ID, Plan, PlanCell, mix, salt_of_text};
use crate::engine::registry::{PlanSettings, layout_of};
use crate::error::{Error, ErrorKind};
use crate::policy::{Algorithm, Policy};
use crate::store::Owner;
use crate::store::file::{POLICIES, PolicyRecord, SharedFile};
use crate::store::table::{IDS, Id};

const _: () = assert!(NO_ID as usize + 1 + POLICIES == IDS.end as usize);

pub(super) fn id_of(place: usize) -> Id {
    NO_ID + 1 + place.min(POLICIES) as Id
}

pub(super) fn place_of(id: Id) -> usize {
    usize::from(id.wrapping_sub(NO_ID + 1))
}

pub(super) fn must_be_shareable(policy: &Policy) -> Result<(), Error> {
    let message = || {
        format!(
            "`{policy}` cannot be kept in a shared file, since a log has no fixed size; use \
             `sliding-counter`, or for a lockout `fixed-window … from-first` with `block_when_limited`"
        )
    };
    let is_log = policy.algorithm() == Algorithm::SlidingLog;
    (!is_log).then_some(()).ok_or_else(|| Error::new(ErrorKind::InvalidPolicy, message()))
}

/// The plan of a record. `None` if this build cannot read its policy.
pub(super) fn plan_of(record: &PolicyRecord, id: Id, unix_offset: u64) -> Option<Plan> {
    let policy = record.text.parse::<Policy>().ok().filter(|it| it.algorithm().fits_a_word())?;
    let [evicts, is_separate] = [1, 2].map(|flag| record.owner & flag != 0);
    Some(Plan {
        policy,
        params: Params::new(&policy, record.start.min(i64::MAX as u64), unix_offset),
        id,
        salt: record.salt,
        owner: Owner { tier: (record.owner >> 2) as u32, is_separate, evicts },
        pool: 0,
        block_when_limited: 0,
        is_live: false,
        version: 0,
    })
}

pub(in crate::engine) struct SharedPlans {
    file: Arc<SharedFile>,
    /// That of this process's clock.
    unix_offset: u64,
    /// The limiter's setting, which a call that brings its policy reads from the record.
    block_when_limited: u64,
    /// Each is read from the file when this process first meets its id.
    records: Box<[OnceBox<Option<PlanCell>>]>,
}

impl SharedPlans {
    pub(in crate::engine) fn new(
        file: Arc<SharedFile>,
        clock: &Clock,
        block_when_limited: u64,
    ) -> Self {
        let records = (0..POLICIES).map(|_| OnceBox::new()).collect();
        Self { file, unix_offset: clock.unix_offset(), block_when_limited, records }
    }

    #[inline]
    pub(in crate::engine) fn record(&self, id: Id) -> Option<&PlanCell> {
        let record = self.records.get(place_of(id))?;
        record.get().or_else(|| self.load(record, id))?.as_ref()
    }

    #[cold]
    fn load<'a>(
        &self,
        place: &'a OnceBox<Option<PlanCell>>,
        id: Id,
    ) -> Option<&'a Option<PlanCell>> {
        let plan = plan_of(&self.file.policy(place_of(id))?, id, self.unix_offset);
        let cell = plan.map(|plan| {
            let cell = PlanCell::default();
            cell.store(&Plan { block_when_limited: self.block_when_limited, ..plan });
            cell
        });
        Some(place.get_or_init(|| cell.into()))
    }

    /// The plan with the id that every process has for it. A limiter's or a tier's `own` policy has
    /// an id to itself, so that the file can say what its limit is.
    pub(in crate::engine) fn plan(
        &self,
        settings: PlanSettings,
        is_own: bool,
        clock: &Clock,
    ) -> Result<Plan, Error> {
        let (policy, fresh) = (settings.policy, settings.plan(clock.now(), clock));
        must_be_shareable(&policy)?;
        if policy.algorithm().stores_nothing() {
            return Ok(fresh);
        }
        // The salt stands for the algorithm and the calendar, whose code differs between processes.
        let ([_, rate, period, owner], text) =
            (layout_of(&policy, settings.owner), policy.to_string());
        let parts = [rate, period, owner, if is_own { salt_of_text(&text) } else { 0 }];
        let (identity, salt) = (parts.into_iter().fold(fresh.salt, mix), fresh.salt);
        let record = PolicyRecord { identity, salt, start: clock.now(), owner, text };
        let record = self.record(id_of(self.file.add_policy(&record)?)).map(|it| it.load(0));
        let Plan { id, params, .. } =
            record.filter(|it| it.has_shape_of(&fresh)).ok_or_else(|| {
                let message = format!("the shared file's record of `{policy}` is damaged");
                Error::new(ErrorKind::InvalidSharedFile, message)
            })?;
        Ok(Plan { id, params: params.limited_by(&policy), ..fresh })
    }

    /// The same, or else a plan that [lacks an id](Plan::lacks_id), under which calls are refused.
    pub(in crate::engine) fn plan_or_refusal(
        &self,
        settings: PlanSettings,
        is_own: bool,
        clock: &Clock,
    ) -> Plan {
        self.plan(settings, is_own, clock).unwrap_or_else(|_| {
            let plan = settings.plan(0, clock);
            // A log must not be counted in this process alone.
            let algorithm =
                if plan.is_log() { Algorithm::FixedWindow } else { plan.params.algorithm };
            Plan { params: Params { algorithm, ..plan.params }, ..plan }
        })
    }

    /// The salt of every shape that any process has used.
    pub(in crate::engine) fn shapes(&self) -> Vec<u64> {
        let salt = |place| match self.record(id_of(place)) {
            Some(record) => Some(record.salt()),
            None => self.file.policy(place).map(|record| record.salt),
        };
        let mut salts: Vec<_> = (0..POLICIES).map_while(salt).collect();
        salts.sort_unstable();
        salts.dedup();
        salts
    }
}
