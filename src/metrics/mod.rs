//! Figures for the `metrics` facade. They are pulled when the application asks, so that no check
//! touches a recorder.

mod label;
#[cfg(feature = "tower")]
mod requests;
mod totals;

use std::any::Any;
#[cfg(feature = "tower")]
use std::borrow::Cow;
use std::sync::Arc;

use metrics::{Label, Unit, counter, describe_counter, describe_gauge, gauge};

use crate::{InFlight, Limiter, Stats};
pub(crate) use label::label;
#[cfg(feature = "tower")]
pub(crate) use requests::{Event, RequestCounters};

impl<K: ?Sized> Limiter<K> {
    /// Hands the [`stats`](Self::stats) to the `metrics` recorder, labelled `limiter` with this
    /// limiter's name. Limiters without one are `default`, `default-2` and so on, in the order in
    /// which they first publish. It reads every slot, so call it before each scrape or on a timer.
    ///
    /// | metric | kind |
    /// |---|---|
    /// | `dripgate_table_keys` | gauge: keys in debt |
    /// | `dripgate_table_capacity` | gauge: `max_keys` |
    /// | `dripgate_table_bytes` | gauge |
    /// | `dripgate_blocked_keys` | gauge |
    /// | `dripgate_blocks_refused_total` | counter |
    /// | `dripgate_early_evictions_total` | counter |
    /// | `dripgate_table_full_total` | counter |
    pub fn publish_metrics(&self) {
        publish(self.name(), &self.engine, || vec![(None, self.stats())]);
    }

    #[cfg(feature = "tower")]
    pub(crate) fn metrics_label(&self) -> Cow<'_, str> {
        label(self.name(), &self.engine)
    }
}

impl<K: ?Sized> InFlight<K> {
    /// As [`Limiter::publish_metrics`]. `dripgate_table_keys` counts the keys with calls in flight.
    pub fn publish_metrics(&self) {
        publish(self.name(), &self.state, || vec![(None, self.stats())]);
    }

    #[cfg(feature = "tower")]
    pub(crate) fn metrics_label(&self) -> Cow<'_, str> {
        label(self.name(), &self.state)
    }
}

#[cfg(feature = "tiers")]
impl<K> crate::TieredLimiter<K>
where
    K: ToOwned<Owned: std::hash::Hash + Eq + Clone> + std::hash::Hash + Eq + ?Sized,
{
    /// [`Limiter::publish_metrics`] for each tier, with a `tier` label as well.
    pub fn publish_metrics(&self) {
        let tiers = || self.stats().into_iter().map(|(tier, stats)| (Some(tier), stats)).collect();
        publish(self.name(), &self.state.engine, tiers);
    }

    #[cfg(feature = "tower")]
    pub(crate) fn metrics_label(&self) -> Cow<'_, str> {
        label(self.name(), &self.state.engine)
    }
}

/// The recorder's address, which serves as its identity.
fn current_recorder() -> usize {
    metrics::with_recorder(|recorder| std::ptr::from_ref(recorder).addr())
}

/// `identity` is any part of the limiter that its clones share and that lasts as long as they do.
fn publish(
    name: &str,
    identity: &Arc<impl Any + Send + Sync>,
    read: impl FnOnce() -> Vec<(totals::Tier, Stats)>,
) {
    let limiter = Label::new("limiter", label(name, identity).into_owned());
    for (tier, stats, previous) in totals::with_previous(identity, read) {
        let mut labels = vec![limiter.clone()];
        labels.extend(tier.map(|tier| Label::new("tier", tier)));
        publish_table(&stats, &previous, &labels);
    }
}

fn publish_table(stats: &Stats, previous: &Stats, labels: &[Label]) {
    for (name, unit, help, value) in [
        ("dripgate_table_keys", Unit::Count, "Keys in debt.", stats.keys_in_debt),
        ("dripgate_table_capacity", Unit::Count, "Keys that the table holds.", stats.capacity),
        ("dripgate_table_bytes", Unit::Bytes, "Memory that the table holds.", stats.bytes),
        ("dripgate_blocked_keys", Unit::Count, "Keys that are blocked.", stats.blocked_keys),
    ] {
        describe_gauge!(name, unit, help);
        gauge!(name, labels.iter()).set(value as f64);
    }
    let counter = |name: &'static str, help: &'static str, total: fn(&Stats) -> u64| {
        describe_counter!(name, help);
        counter!(name, labels.iter()).increment(totals::increment(total(stats), total(previous)));
    };
    counter("dripgate_early_evictions_total", "Debts forgotten for room.", |it| it.early_evictions);
    counter("dripgate_table_full_total", "Calls refused for lack of room.", |it| {
        it.table_full_refusals
    });
    counter("dripgate_blocks_refused_total", "Blocks not set for lack of room.", |it| {
        it.blocks_refused
    });
}
