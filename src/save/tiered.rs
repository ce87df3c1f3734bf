//! Saving a tiered limiter, whose keys may belong elsewhere by the time that they are restored.

use std::hash::Hash;
use std::sync::Arc;

use hashbrown::HashMap;

use super::record::{Contents, Instant, Kind};
use super::section::{Place, Section};
use super::{Part, Restored, must_be_saveable};
use crate::algorithm::standing::Standing;
use crate::engine::{Engine, Merged, Stay};
use crate::error::Error;
use crate::limiter::portable::PortableHash;
use crate::limiter::tiers::moves::ByHash;
use crate::limiter::tiers::routes::{Destination, is_one_keys};
use crate::limiter::tiers::state::TieredState;
use crate::policy::Policy;

/// A save's sections as they are filled.
struct Sections<'a> {
    by_place: HashMap<(Stay, bool, Option<&'a str>, Policy), Section, ahash::RandomState>,
    now: u64,
}

impl<'a> Sections<'a> {
    fn of(&mut self, engine: &'a Engine, stay: Stay, is_named: bool) -> &mut Section {
        let (tier, now) = (engine.named_tier(), self.now);
        let place = || Place { stay, is_named, tier: tier.map(String::from) };
        let entry = self.by_place.entry((stay, is_named, tier, engine.policy()));
        entry.or_insert_with(|| Section::new(place(), engine, now))
    }

    /// `route` is where the key's calls go if they name no tier.
    fn add(&mut self, hash: u64, (engine, stay): (&'a Engine, Stay), route: &Engine) {
        let (standing, now) = (engine.standing(hash), self.now);
        // On a trail, that nothing is left in one place outweighs the copies in others.
        if stay != Stay::Only || !standing.is_new() {
            let is_named = !std::ptr::eq(engine, route)
                && [engine, route].iter().all(|it| it.named_tier().is_some())
                && route.stores();
            self.of(engine, stay, is_named).add(hash, &standing, (&engine.params(), now));
        }
    }
}

impl<O: Hash + Eq> Part for TieredState<O> {
    fn name(&self) -> &str {
        &self.name
    }

    fn kind(&self) -> Kind {
        Kind::Tiered
    }

    fn portable_hash(&self) -> Result<Option<&PortableHash>, Error> {
        must_be_saveable(self.hasher.portable.as_deref(), &self.name)
    }

    fn contents(&self) -> Contents {
        let (_no_update, routes) = (self.lock(), self.routes.load_full());
        let (by_hash, mut contents) =
            (ByHash::new(&routes, &self.hasher), Contents::begin(routes.choose(None, None)));
        let trails = self.trails.stays();
        let mut sections = Sections { by_place: HashMap::default(), now: contents.saved.now };
        let mut add_unless_on_trail = |hash, engine| {
            let mut stays = trails.get(&hash).into_iter().flatten();
            if !stays.any(|(it, _)| Arc::ptr_eq(it, engine)) {
                sections.add(hash, (&**engine, Stay::Only), by_hash.choose(hash, None));
            }
        };
        for tier in routes.tier_engines() {
            tier.hashes().into_iter().for_each(|hash| add_unless_on_trail(hash, tier));
        }
        if !self.hasher.is_unused() {
            let own = by_hash.listed().iter().filter(|(_, engine)| is_one_keys(&****engine));
            own.for_each(|(hash, engine)| add_unless_on_trail(*hash, engine));
        }
        for (hash, stays) in &trails {
            let route = by_hash.choose(*hash, None);
            stays.iter().for_each(|(engine, stay)| sections.add(*hash, (engine, *stay), route));
        }
        // Even with no keys, a calendar's section tells which windows have been granted.
        routes.tier_engines().for_each(|tier| _ = sections.of(tier, Stay::Only, false));
        contents.sections = sections.by_place.into_values().collect();
        contents.sections.sort_by(|one, other| one.place.cmp(&other.place));
        contents
    }

    fn prepare(&self, contents: &Contents) -> Result<(), Error> {
        let routes = self.routes.load_full();
        for section in contents.sections.iter().filter(|_| !self.keeps_usage(&routes)) {
            let Some(name) = &section.place.tier else { continue };
            let fits =
                routes.tier(name).map_or(Ok(()), |it| section.must_carry_over_to(&it.policy()));
            fits.map_err(|error| error.of(format!("tier {name:?}")))?;
        }
        // An update that holds the lock waits for these routes.
        drop(routes);
        let mut blocks = contents.blocks_at(Instant::on(&self.environment.clock));
        blocks.next().map_or(Ok(()), |_| self.enable_blocks())
    }

    fn restore(&self, contents: &Contents, restored: &mut Restored) {
        let (_no_update, routes) = (self.lock(), self.routes.load_full());
        contents.restore_blocks(routes.choose(None, None), restored);
        let (by_hash, clock) = (ByHash::new(&routes, &self.hasher), &self.environment.clock);
        let times = [contents.saved, Instant::on(clock)];
        // Copies come last: they miss refunds, so none may go where the key's usage itself has.
        let (copies, usage): (Vec<_>, Vec<_>) =
            contents.sections.iter().partition(|section| section.place.stay == Stay::Copy);
        for section in usage.into_iter().chain(copies) {
            let tier = section.place.tier.as_deref().and_then(|name| routes.tier(name).ok());
            let tier = tier.filter(|tier| section.policy.carries_over_to(&tier.policy()));
            tier.zip(section.first_window())
                .into_iter()
                .for_each(|(tier, window)| tier.raise_floor(window));
            let room = tier.map_or(usize::MAX, |tier| tier.settings().store.max_keys());
            section.each_key(times, (clock.anchor(), room), |hash, standing| {
                match self.restore_key(&by_hash, (section, tier), hash, standing) {
                    _ if section.keys_to_count() == 0 => {}
                    Some(merged) => restored.count(merged),
                    None => restored.unmatched += 1,
                }
            });
        }
        self.trails.prune();
        routes.engines().for_each(|engine| engine.reschedule_all());
    }
}

impl<O: Hash + Eq> TieredState<O> {
    /// Puts the usage back where it was, if that is still there, and moves it on if the key has
    /// another route now. `None` if it has nowhere to go.
    fn restore_key(
        &self,
        routes: &ByHash<'_, O>,
        (section, tier): (&Section, Option<&Arc<Engine>>),
        hash: u64,
        standing: &Standing,
    ) -> Option<Merged> {
        let Place { stay, is_named, tier: name } = &section.place;
        if *stay == Stay::Copy {
            return tier.map(|tier| self.trails.restore_copy(hash, tier, standing));
        }
        let (keeps_usage, is_current) = (self.keeps_usage(routes.routes), *stay >= Stay::Latest);
        let to = routes.choose(hash, name.as_deref().filter(|_| *is_named));
        let is_own_still =
            || name.is_none() && is_one_keys(&**to) && section.policy.carries_over_to(&to.policy());
        let stand_in;
        let was_in = match tier {
            Some(tier) => tier,
            None if is_current && is_own_still() => to,
            None if keeps_usage && !section.policy.algorithm().stores_nothing() => {
                stand_in = Arc::new(Engine::unprepared(section.policy, self.environment.clone()));
                &stand_in
            }
            None => return None,
        };
        let merged = was_in.restore_key(hash, standing);
        let moves_on = keeps_usage && is_current && !Arc::ptr_eq(was_in, to);
        if *stay != Stay::Only || moves_on {
            self.trails.restore_stay(hash, was_in);
        }
        // A stand-in for a tier is no policy of the key's own.
        let tiers = routes.routes.tier_engines().filter(|_| name.is_none());
        let is_left_out = moves_on && !self.trails.restore_move(hash, to, tiers);
        Some(if is_left_out { Merged::NoRoom } else { merged })
    }
}
