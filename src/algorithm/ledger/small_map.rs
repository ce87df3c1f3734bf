//! An ordered map that allocates nothing for its first item.

use std::collections::BTreeMap;

pub(super) struct SmallMap<V> {
    /// The item with the greatest key. Only an empty map has none.
    last: Option<(u64, V)>,
    rest: BTreeMap<u64, V>,
}

impl<V> Default for SmallMap<V> {
    fn default() -> Self {
        Self { last: None, rest: BTreeMap::new() }
    }
}

impl<V> SmallMap<V> {
    pub(super) fn len(&self) -> usize {
        self.rest.len() + usize::from(self.last.is_some())
    }

    /// The key must not be there yet.
    pub(super) fn insert(&mut self, key: u64, value: V) {
        let is_last = self.last.as_ref().is_none_or(|(last, _)| *last < key);
        let lesser = if is_last { self.last.replace((key, value)) } else { Some((key, value)) };
        if let Some((key, value)) = lesser {
            self.rest.insert(key, value);
        }
    }

    pub(super) fn remove(&mut self, key: u64) -> Option<V> {
        let Some((_, value)) = self.last.take_if(|(last, _)| *last == key) else {
            return self.rest.remove(&key);
        };
        self.last = self.rest.pop_last();
        Some(value)
    }

    /// The greatest key up to `key`.
    pub(super) fn at_most(&self, key: u64) -> Option<u64> {
        let last = self.last.as_ref().map(|(last, _)| *last).filter(|last| *last <= key);
        last.or_else(|| self.rest.range(..=key).next_back().map(|(found, _)| *found))
    }

    /// The least key from `key` up.
    pub(super) fn at_least(&self, key: u64) -> Option<u64> {
        let last = self.last.as_ref().map(|(last, _)| *last).filter(|last| *last >= key);
        self.rest.range(key..).next().map(|(found, _)| *found).or(last)
    }

    /// The values of the keys up to `key`, the greatest first.
    pub(super) fn values_down_from(&self, key: u64) -> impl Iterator<Item = &V> {
        let last = self.last.iter().filter(move |(last, _)| *last <= key).map(|(_, value)| value);
        last.chain(self.rest.range(..=key).rev().map(|(_, value)| value))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.rest.values_mut().chain(self.last.as_mut().map(|(_, value)| value))
    }
}
