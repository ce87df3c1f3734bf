//! The second way of a check, for a key that is new or not at home, or that has lost a race.

use std::cell::Cell;

use super::{Target, Time, decide};
use crate::algorithm::Outcome;
use crate::decision::Decision;
use crate::engine::word::{HAS_ACCOUNT, Updater};
use crate::engine::{Engine, Key};
use crate::policy::Algorithm;
use crate::store::table::{Change, Entry, Table};
use crate::sync::until_done;

impl Engine {
    /// For a key that has been found not to be blocked.
    #[inline(never)]
    pub(super) fn check_anywhere(&self, key: &Key, cost: u64, at: Option<u64>) -> Decision {
        let Some((table, target)) = self.target_of(&key.choice) else {
            return self.check_without_word(key, cost, at);
        };
        self.follow_growth(table);
        if target.algorithm().is_token_bucket() {
            match self.search_and_check::<true>(table, &target, key.hash, cost, at) {
                Some(Some(decision)) => return decision,
                Some(None) => return self.check_generally(key, cost, at),
                None => {}
            }
        }
        self.check_until_done(table, &{ target }, key, cost, at)
    }

    #[inline(never)]
    fn check_until_done(
        &self,
        table: &Table,
        target: &Target<'_>,
        key: &Key,
        cost: u64,
        at: Option<u64>,
    ) -> Decision {
        until_done(|| self.search_and_check::<false>(table, target, key.hash, cost, at))
            .unwrap_or_else(|| self.check_generally(key, cost, at))
    }

    /// Decides for a key that is new or not at home. `None` if it loses a race. It has no decision if
    /// the key has an account or another plan, or there is no room.
    #[inline(always)]
    fn search_and_check<const IS_TOKEN_BUCKET: bool>(
        &self,
        table: &Table,
        target: &Target<'_>,
        hash: u64,
        cost: u64,
        at: Option<u64>,
    ) -> Option<Option<Decision>> {
        let Target { cell, id, version, .. } = *target;
        let algorithm = if IS_TOKEN_BUCKET { Algorithm::TokenBucket } else { target.algorithm() };
        let (params, evicts, time) = (target.params(algorithm), cell.head().evicts(), Time::of(at));
        let now = Cell::new(0);
        let updater = Updater::<IS_TOKEN_BUCKET> {
            engine: self,
            table,
            id,
            params,
            evicts,
            version,
            cost,
            now,
        };
        let updated = table
            .try_update(
                hash ^ target.salt,
                &updater,
                #[inline(always)]
                |entry| {
                    // After the search: a CAS proves nothing about the time before that.
                    let now = self.read(time);
                    updater.now.set(now);
                    let state = match entry {
                        None => self.watermark.new_state(&params, now),
                        Some(entry) if entry.id == id && entry.word < HAS_ACCOUNT => entry.word,
                        Some(_) => return (Change::None, None),
                    };
                    match decide(&params, state, now, cost) {
                        (outcome, Some(word)) => {
                            (Change::Put(Entry { id, word }), Some((outcome, word)))
                        }
                        (outcome, None) => {
                            let stands = outcome == Outcome::Limited
                                && time.confirms_refusal(&params, state, now, cost)
                                && self.starts_no_block(target);
                            (Change::None, stands.then_some((outcome, state)))
                        }
                    }
                },
            )
            .transpose()?;
        let now = updater.now.get();
        let decision = |(outcome, state)| Decision::deferred(outcome, params, state, now, cost);
        Some(updated.ok().flatten().map(decision))
    }
}
