//! The records of buckets that come with a call, one load from their rates.

use once_cell::race::OnceBox;

use super::plan::PlanCell;
use crate::policy::Policy;
use crate::store::Owner;

const PLACES: usize = 256;

/// The first rate to want a place keeps it. Others are found by the registry's index.
pub(super) struct Shortcuts {
    places: OnceBox<[OnceBox<Shortcut>; PLACES]>,
    owner_of_calls: Owner,
}

struct Shortcut {
    rate: (u64, u64),
    /// A copy, since a permanent record never changes.
    record: PlanCell,
}

#[inline]
fn rate_and_place(policy: &Policy) -> ((u64, u64), usize) {
    let (count, period) = (policy.count(), policy.period_ns());
    let spread = count.wrapping_add(period).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((count, period), (spread >> (u64::BITS - PLACES.ilog2())) as usize)
}

impl Shortcuts {
    pub(super) fn new(owner_of_calls: Owner) -> Self {
        Self { places: OnceBox::new(), owner_of_calls }
    }

    /// For a bucket, under the owner of calls.
    #[inline]
    pub(super) fn get(&self, policy: &Policy) -> Option<&PlanCell> {
        let (rate, place) = rate_and_place(policy);
        self.places.get()?[place].get().filter(|it| it.rate == rate).map(|it| &it.record)
    }

    /// Keeps a permanent record, if it is a bucket's and belongs to the owner of calls.
    pub(super) fn offer(&self, record: &PlanCell) {
        let plan = record.load(0);
        // loom does not see a `OnceBox`, so it would take the copy for a data race.
        if cfg!(dripgate_loom) || !plan.is_bucket() || plan.owner != self.owner_of_calls {
            return;
        }
        let (rate, place) = rate_and_place(&plan.policy);
        let places = self.places.get_or_init(|| Box::new([const { OnceBox::new() }; PLACES]));
        places[place].get_or_init(|| {
            let record = PlanCell::default();
            record.store(&plan);
            Box::new(Shortcut { rate, record })
        });
    }

    pub(super) fn bytes(&self) -> usize {
        let taken = |places: &[OnceBox<_>]| places.iter().filter_map(OnceBox::get).count();
        self.places.get().map_or(0, |all| size_of_val(all) + taken(all) * size_of::<Shortcut>())
    }
}
