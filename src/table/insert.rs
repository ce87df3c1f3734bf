//! Giving a key a slot: choose a victim, claim it, and make sure that the key has no other.
//!
//! The second scan follows Purcell and Harris, "Non-blocking hashtables with open addressing".

use super::Table;
use super::slot::{Entry, SLOTS, Word};
use crate::sync::{Ordering, fence};

/// From this many keys in debt, a newcomer also considers its second bucket. Higher keeps more
/// keys where one lookup finds them; lower evens the load.
const CROWDED: usize = SLOTS * 3 / 4;

/// What happens to a new key when every slot it could use holds a key in debt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum WhenFull {
    /// Forget the candidate that has used least, so that heavy users outlast a flood of light
    /// ones. A flood of equally heavy keys can still reset a key.
    #[default]
    EvictLeastUsed,
    /// Never forget a debt: refuse the newcomer with [`Outcome::TableFull`](crate::Outcome).
    /// This is the one for logins.
    Refuse,
}

/// Where a key that was not found could go.
pub(crate) enum Vacancy<'a> {
    /// A slot to take, and whether that forgets a debt.
    Victim {
        entry: Entry<'a>,
        in_debt: bool,
    },
    /// Another thread's unfinished insert of the same key.
    Unfinished(Entry<'a>),
    /// The key has a live slot after all.
    Present,
    Full,
}

/// One bucket's load and its cheapest slot.
struct Survey<'a> {
    in_debt: usize,
    cheapest: Option<Entry<'a>>,
    /// What taking `cheapest` loses: nothing, a recovered key's place, or a debt above that.
    loss: u64,
}

const LOSES_NOTHING: u64 = 0;
const LOSES_A_PLACE: u64 = 1;

impl Table {
    /// Chooses a slot for the key, without writing. `used` says how much a payload has used.
    #[inline]
    pub(crate) fn vacancy(
        &self,
        hash: u64,
        when_full: WhenFull,
        used: impl Fn(u64) -> u64,
    ) -> Vacancy<'_> {
        let choose = || {
            let first = self.survey(self.first_bucket(hash), hash, &used)?;
            if first.in_debt < CROWDED && first.loss == LOSES_NOTHING {
                return Ok(first);
            }
            let second = self.survey(self.second_bucket(hash), hash, &used)?;
            // Sparing recovered keys saves them an insert when they come back.
            let rank = |survey: &Survey| (survey.in_debt.max(CROWDED - 1), survey.loss);
            Ok(if rank(&second) < rank(&first) { second } else { first })
        };
        match choose() {
            Err(twin) => twin,
            Ok(Survey { cheapest: Some(entry), loss, .. })
                if loss <= LOSES_A_PLACE || when_full == WhenFull::EvictLeastUsed =>
            {
                Vacancy::Victim { entry, in_debt: loss > LOSES_A_PLACE }
            }
            Ok(_) => Vacancy::Full,
        }
    }

    /// Fails on meeting the key itself (T7).
    #[inline]
    fn survey(
        &self,
        index: usize,
        hash: u64,
        used: &impl Fn(u64) -> u64,
    ) -> Result<Survey<'_>, Vacancy<'_>> {
        let bucket = self.bucket(index).ok_or(Vacancy::Full)?;
        let mut survey = Survey { in_debt: 0, cheapest: None, loss: u64::MAX };
        for lane in 0..SLOTS {
            let entry = bucket.read(index, lane);
            let loss = match entry.word() {
                Word::Free => LOSES_NOTHING,
                Word::Live if entry.is_for(hash) => return Err(Vacancy::Present),
                Word::Pending if entry.is_for(hash) => return Err(Vacancy::Unfinished(entry)),
                Word::Live => used(entry.payload()).saturating_add(LOSES_A_PLACE),
                Word::Taken | Word::Pending => u64::MAX,
            };
            survey.in_debt += usize::from(loss > LOSES_A_PLACE);
            if loss < survey.loss {
                (survey.cheapest, survey.loss) = (Some(entry), loss);
            }
        }
        Ok(survey)
    }

    /// A pending slot that is the key's only one, for the caller to commit or [cancel](Self::cancel).
    /// `None` means that another thread got in first: look the key up again.
    #[inline]
    pub(crate) fn claim<'a>(&'a self, hash: u64, vacancy: Vacancy<'a>) -> Option<Entry<'a>> {
        let pending = match vacancy {
            Vacancy::Unfinished(entry) => entry,
            Vacancy::Victim { entry, in_debt } => {
                let index = entry.slot / SLOTS;
                let nonce = || self.count(index, |shard| &shard.claims);
                let pending = self.bucket(index)?.take(&entry, hash, nonce)?;
                if in_debt {
                    self.count(index, |shard| &shard.early_evictions);
                }
                pending
            }
            Vacancy::Present | Vacancy::Full => return None,
        };
        self.outlast_twins(hash, pending)
    }

    /// The second scan (T4). A live twin wins; of two pending slots, the lower.
    #[inline]
    fn outlast_twins<'a>(&'a self, hash: u64, mut ours: Entry<'a>) -> Option<Entry<'a>> {
        loop {
            // SeqCst: of two threads that each publish a pending slot and then scan, at least one
            // sees the other's. It does the same between an insert and a change of policy.
            fence(Ordering::SeqCst);
            let Some(twin) = self.twin_of(hash, ours.slot) else { return Some(ours) };
            if twin.word() == Word::Live {
                self.cancel(&ours);
                return None;
            } else if twin.slot < ours.slot {
                self.cancel(&ours);
                ours = twin;
            } else {
                // If this fails the twin may have gone live, which the next scan shows.
                self.cancel(&twin);
            }
        }
    }

    #[inline]
    fn twin_of(&self, hash: u64, ours: usize) -> Option<Entry<'_>> {
        for index in [self.first_bucket(hash), self.second_bucket(hash)] {
            let bucket = self.bucket(index)?;
            for lane in bucket.lanes_matching(hash).filter(|lane| index * SLOTS + lane != ours) {
                let entry = bucket.read(index, lane);
                // The owner of a `TAKEN` slot has yet to scan, and will see ours.
                if entry.is_for(hash) && matches!(entry.word(), Word::Live | Word::Pending) {
                    return Some(entry);
                }
            }
        }
        None
    }

    /// Frees a pending slot. False if another thread has finished or cancelled it.
    pub(crate) fn cancel(&self, pending: &Entry<'_>) -> bool {
        let freed = pending.free();
        if freed {
            self.count(pending.slot / SLOTS, |shard| &shard.cancelled);
        }
        freed
    }

    pub(crate) fn count_refusal(&self, hash: u64) {
        self.count(self.first_bucket(hash), |shard| &shard.refusals);
    }
}
