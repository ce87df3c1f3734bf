//! The bits of a slot, and its changes. No other file knows them.
//!
//! ```text
//!  tag   | 51 bits of the key | id: 12 bits | frozen |
//!  word  | 64 bits that only the caller understands  |
//! ```

use std::hint::select_unpredictable;

use crate::store::array::Atomics;
use crate::sync::{AtomicPair, Ordering};

/// Says how an entry's word is to be read.
pub(crate) type Id = u16;

/// A slot that holds no key. It has never been used if its whole tag is zero.
const VACANT: Id = 0;
/// A key's slot that is not yet known to be its only one. Its word is a nonce.
const PENDING: Id = 1;
/// The ids that entries can have.
pub(crate) const IDS: std::ops::Range<Id> = 2..1 << (KEY_SHIFT - 1);

const FROZEN: u64 = 1;
const KEY_SHIFT: u32 = 13;
/// The bits of a key that a tag holds.
pub(super) const TAG_KEY_BITS: u32 = u64::BITS - KEY_SHIFT;
const TOMBSTONE: [u64; 2] = [1 << KEY_SHIFT, 0];

/// One cache line. Models get the least that can race.
pub(super) const LINE_SLOTS: usize = if cfg!(dripgate_loom) { 1 } else { 4 };

/// What a table holds for a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry {
    pub id: Id,
    pub word: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(u64);

impl Tag {
    #[inline]
    pub(super) fn new(key: u64, id: Id) -> Self {
        Self(key << KEY_SHIFT | u64::from(id) << 1)
    }

    #[inline]
    fn id(self) -> Id {
        (self.0 >> 1) as Id % IDS.end
    }

    /// Whether the slot is the key's, live or pending, and frozen or not.
    #[inline]
    pub(super) fn is_for(self, key: u64) -> bool {
        let least = Self::new(0, PENDING).0;
        self.0.wrapping_sub(Self::new(key, PENDING).0) < (1 << KEY_SHIFT) - least
    }

    #[inline]
    pub(super) fn is_unused(self) -> bool {
        self.0 == 0
    }
}

#[derive(Default)]
#[repr(transparent)]
pub(super) struct Slot(AtomicPair);

impl Slot {
    #[inline]
    pub(super) fn tag(&self) -> Tag {
        // Relaxed: a slot that is picked by its tag is read again, and a search that must miss no
        // duplicate follows a fence.
        Tag(self.0.load_half(0, Ordering::Relaxed))
    }

    /// The tag and the word at one instant.
    #[inline]
    pub(super) fn read(&self) -> Snapshot<'_> {
        let [tag, word] = self.0.load();
        Snapshot { slot: self, tag: Tag(tag), word }
    }

    /// A tag and a word that may not belong together. A CAS from them, or
    /// [`is_unchanged`](Snapshot::is_unchanged), proves that they do (T1).
    #[inline]
    pub(super) fn read_halves(&self) -> Snapshot<'_> {
        // Acquire: puts our clock reading after that of whoever wrote the word.
        Snapshot { slot: self, tag: self.tag(), word: self.0.load_half(1, Ordering::Acquire) }
    }

    /// The slot as it is if it has never been used.
    #[inline]
    pub(super) fn as_unused(&self) -> Snapshot<'_> {
        // Relaxed: it is zero, unless a damaged file has left something that every CAS would miss.
        Snapshot { slot: self, tag: Tag(0), word: self.0.load_half(1, Ordering::Relaxed) }
    }

    /// Makes every later change fail, and keeps what the slot holds (G1).
    #[inline]
    pub(super) fn freeze(&self) {
        self.0.set_bits(FROZEN);
    }

    /// A write that changes nothing, so that the system gives the slot's page memory now.
    pub(super) fn touch(&self) {
        self.0.set_bits(0);
    }
}

#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Line(pub [Slot; LINE_SLOTS]);

#[allow(unsafe_code)]
// SAFETY: it is an array of pairs of atomic integers.
unsafe impl Atomics for Line {}

impl Line {
    /// The slot whose tag is `wanted`, or else the last. It has no branch to mispredict.
    #[inline(always)]
    pub(super) fn select(&self, wanted: impl Fn(Tag) -> bool) -> &Slot {
        let [others @ .., last] = &self.0;
        others
            .iter()
            .fold(last, |found, slot| select_unpredictable(wanted(slot.tag()), slot, found))
    }

    /// Whether any of its first `slots` is the key's.
    #[inline(always)]
    pub(super) fn has(&self, key: u64, slots: usize) -> bool {
        let mut has = false;
        for slot in &self.0[..slots] {
            has = has || slot.tag().is_for(key);
        }
        has
    }

    /// Each is loaded once, so that no slot is both missed as a key's and passed as used.
    #[inline(always)]
    pub(super) fn tags(&self) -> [Tag; LINE_SLOTS] {
        let mut tags = [Tag(0); LINE_SLOTS];
        (0..LINE_SLOTS).for_each(|index| tags[index] = self.0[index].tag());
        tags
    }

    /// Unless a slot other than `skipped` is the key's, the first that has never been used.
    #[inline(always)]
    pub(super) fn lacks(&self, key: u64, skipped: Option<&Slot>) -> Option<Option<&Slot>> {
        let (tags, skipped) = (self.tags(), skipped.map_or(std::ptr::null(), std::ptr::from_ref));
        let mut least = u64::MAX;
        for (slot, tag) in self.0.iter().zip(&tags) {
            if tag.is_for(key) && !std::ptr::eq(skipped, slot) {
                return None;
            }
            least = least.min(tag.0);
        }
        Some(if Tag(least).is_unused() { self.first_unused(tags) } else { None })
    }

    /// The first slot that had never been used when `tags` were loaded.
    #[inline(always)]
    pub(super) fn first_unused(&self, tags: [Tag; LINE_SLOTS]) -> Option<&Slot> {
        let earlier = |found, index: usize| {
            select_unpredictable(tags[index].is_unused(), Some(&self.0[index]), found)
        };
        (0..LINE_SLOTS).rev().fold(None, earlier)
    }

    /// Whether any slot has never been used. They are taken in order (T2).
    #[inline]
    pub(super) fn has_unused(&self) -> bool {
        self.0[LINE_SLOTS - 1].tag().is_unused()
    }
}

/// A slot as it was seen. Every change through it fails if the slot has changed since.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub(super) slot: &'a Slot,
    pub(super) tag: Tag,
    pub(crate) word: u64,
}

impl Snapshot<'_> {
    #[inline]
    pub(super) fn entry(&self) -> Entry {
        Entry { id: self.tag.id(), word: self.word }
    }

    /// Its key, given any `other` of the same shard.
    #[inline]
    pub(super) fn key_beside(&self, other: u64) -> u64 {
        other >> TAG_KEY_BITS << TAG_KEY_BITS | self.tag.0 >> KEY_SHIFT
    }

    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        self.tag.id() == VACANT
    }

    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.tag.id() == PENDING
    }

    #[inline]
    pub(super) fn is_live(&self) -> bool {
        self.tag.id() > PENDING
    }

    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        self.tag.0 & FROZEN != 0
    }

    #[inline(always)]
    pub(crate) fn is_unchanged(self) -> bool {
        self.slot.0.load() == [self.tag.0, self.word]
    }

    #[inline]
    fn swap(&self, new: [u64; 2]) -> bool {
        self.slot.0.compare_exchange([self.tag.0, self.word], new)
    }

    /// Stores another word under the same key and id.
    #[inline]
    #[must_use]
    pub(crate) fn replace_word(&self, word: u64) -> bool {
        self.swap([self.tag.0, word])
    }

    #[inline]
    #[must_use]
    pub(super) fn replace(&self, key: u64, entry: Entry) -> bool {
        self.swap([Tag::new(key, entry.id).0, entry.word])
    }

    /// Takes the slot for an insert of `key`.
    #[inline(always)]
    pub(super) fn claim(&self, key: u64, nonce: u64) -> Option<Self> {
        let tag = Tag::new(key, PENDING);
        self.swap([tag.0, nonce]).then_some(Self { tag, word: nonce, ..*self })
    }

    /// Leaves a tombstone, since a slot never looks unused again (T2).
    #[must_use]
    pub(super) fn vacate(&self) -> bool {
        self.swap(TOMBSTONE)
    }
}

#[cfg(all(test, not(dripgate_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_for_its_own_key_alone_and_a_vacant_one_for_none() {
        for id in [VACANT, PENDING, IDS.start, IDS.end - 1] {
            for tag in [0, FROZEN].map(|frozen| Tag(Tag::new(1, id).0 | frozen)) {
                assert_eq!([0, 1, 2].map(|key| tag.is_for(key)), [false, id != VACANT, false]);
            }
        }
    }
}
