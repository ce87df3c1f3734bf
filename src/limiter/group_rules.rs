//! The rules of groups and receipts, for limits in this process and on a server alike.

use std::hash::Hash;

use hashbrown::HashMap;

use crate::algorithm::{MaxDelay, Request};

/// In a group up to this long, comparing every pair is as quick as a map, and allocates nothing.
pub(super) const SHORT_GROUP: usize = 32;

/// How a limit takes part in a group.
#[derive(Clone, Copy, Default)]
pub(crate) struct Listing {
    pub fixed_cost: Option<u64>,
    pub queues: bool,
}

/// One limit's part in a call, over all the places at which the group lists it.
#[derive(Clone, Copy, Default)]
pub(crate) struct LimitCost {
    /// The first of those places, where all of it is charged.
    pub first: usize,
    pub cost: u64,
    /// How many times the call's cost is in it. Settling leaves the rest alone.
    pub weight: u64,
    pub queues: bool,
}

impl LimitCost {
    const NONE: Self = Self { first: usize::MAX, cost: 0, weight: 0, queues: false };

    /// Gives each place in a group the part of a call of `cost` that falls to its limit.
    #[inline]
    pub(crate) fn share_out<L, I: Hash + Eq>(
        limits: &mut [L],
        cost: u64,
        identity: impl Fn(&L) -> I,
        listing_of: impl Fn(&L) -> Listing,
        set: impl Fn(&mut L, Self),
    ) {
        if limits.len() <= SHORT_GROUP {
            for place in 0..limits.len() {
                let is_same = |one: &L, other: &L| identity(one) == identity(other);
                let part = Self::at(place, limits, cost, is_same, &listing_of);
                set(&mut limits[place], part);
            }
            return;
        }
        let mut parts = HashMap::<_, _, ahash::RandomState>::default();
        for (place, limit) in limits.iter().enumerate() {
            let part = parts.entry(identity(limit)).or_insert(Self::NONE);
            *part = part.and(cost, (place, listing_of(limit)));
        }
        limits.iter_mut().for_each(|limit| set(limit, parts[&identity(limit)]));
    }

    /// The part of a call of `cost` that falls to the limit listed at `place`.
    #[inline]
    pub(crate) fn at<L>(
        place: usize,
        limits: &[L],
        cost: u64,
        is_same: impl Fn(&L, &L) -> bool,
        listing_of: impl Fn(&L) -> Listing,
    ) -> Self {
        let places = limits.iter().enumerate().filter(|(_, other)| is_same(&limits[place], other));
        Self::of(cost, places.map(|(place, limit)| (place, listing_of(limit))))
    }

    /// The part of a call of `cost` that falls to one limit, which is listed at `places`.
    #[inline]
    pub(crate) fn of(cost: u64, places: impl Iterator<Item = (usize, Listing)>) -> Self {
        places.fold(Self::NONE, |part, place| part.and(cost, place))
    }

    #[inline]
    fn and(self, cost: u64, (place, listing): (usize, Listing)) -> Self {
        Self {
            first: self.first.min(place),
            cost: self.cost.saturating_add(listing.fixed_cost.unwrap_or(cost)),
            weight: self.weight + u64::from(listing.fixed_cost.is_none()),
            queues: self.queues || listing.queues,
        }
    }

    /// In a group, only a leaky bucket gives turns.
    #[inline]
    pub(crate) fn request(&self, may_be_leaky: impl FnOnce() -> bool) -> Request {
        match self.queues && may_be_leaky() {
            true => Request::Reserve { cost: self.cost, max_delay: MaxDelay::Queue },
            false => Request::check(self.cost),
        }
    }
}

/// What settling does to one limit.
pub(crate) enum Correction {
    Refund(u64),
    Charge(u64),
}

impl Correction {
    /// For a limit of `weight` in a call that was charged `estimate` and cost `actual`.
    pub(crate) fn of(estimate: u64, actual: u64, weight: u64) -> Self {
        match estimate.abs_diff(actual).saturating_mul(weight) {
            more @ 1.. if actual > estimate => Self::Charge(more),
            less => Self::Refund(less),
        }
    }
}
