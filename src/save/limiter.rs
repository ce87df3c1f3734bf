//! One limiter's counts into a save, and back out of one.

use hashbrown::{HashMap, HashSet};

use super::Restored;
use super::record::{Contents, Instant};
use super::section::{Origin, Role, Section};
use crate::algorithm::standing::{Merge, SavedUsage};
use crate::engine::{Engine, Key, Merged, Plan};
use crate::error::Error;

/// What a limiter's saved usage can go back to.
pub(super) struct Plans<'a> {
    pub engine: &'a Engine,
    /// Each tier's plans, for keys that are not listed and for those that are. Without tiers, the
    /// limiter's own stands under no name.
    own: Vec<(Option<&'a str>, [Plan; 2])>,
    /// The default tier's place in `own`.
    #[cfg(feature = "tiers")]
    default: usize,
    listed: HashSet<u64, ahash::RandomState>,
    /// `None` without tiers.
    keeps_usage: Option<bool>,
}

impl<'a> Plans<'a> {
    pub(super) fn untiered(engine: &'a Engine) -> Self {
        let own = vec![(None, [engine.plan(Key::own(0)); 2])];
        Self {
            engine,
            own,
            #[cfg(feature = "tiers")]
            default: 0,
            listed: HashSet::default(),
            keeps_usage: None,
        }
    }

    #[cfg(feature = "tiers")]
    pub(super) fn tiered<O: std::hash::Hash>(
        state: &'a crate::limiter::tiers::state::TieredState<O>,
        tiers: &'a crate::Tiers<O>,
        with_listed: bool,
    ) -> Self {
        let engine = &*state.engine;
        let own =
            tiers.iter().filter_map(|(name, _)| Some((Some(name), engine.plans_of_tier(name)?)));
        let hash = |key| state.hasher.hash(key, crate::limiter::hasher::Purpose::Read);
        Self {
            engine,
            own: own.collect(),
            default: tiers.iter().position(|(name, _)| name == tiers.default_tier()).unwrap_or(0),
            listed: tiers
                .listed
                .keys()
                .filter(|_| with_listed)
                .map(|key| Key::own(hash(key)).hash)
                .collect(),
            keeps_usage: Some(tiers.keep_usage),
        }
    }

    /// The caller keeps policies from changing, as for the calls below.
    pub(super) fn contents(&self) -> Contents {
        let (engine, mut contents) = (self.engine, Contents::begin(self.engine));
        let now = contents.saved.now;
        let mut sections = HashMap::<_, Section, ahash::RandomState>::default();
        let mut add = |plan: &Plan, key: Option<(u64, SavedUsage)>| {
            let own = engine.plan_of_its_owner(plan).filter(|own| own.salt == plan.salt);
            // A log does not know its count.
            let policy =
                own.filter(|_| !plan.params.algorithm.fits_a_word()).unwrap_or(*plan).policy;
            let role = if own.is_some() { Role::Own } else { Role::Other };
            let section = sections.entry((plan.owner.tier, role, policy)).or_insert_with(|| {
                let origin = Origin { role, tier: self.tier_of(plan).map(String::from) };
                Section::new(origin, engine, &Plan { policy, ..*plan }, now)
            });
            if let Some((hash, standing)) = key {
                section.add(hash, &standing, (&plan.params, now));
            }
        };
        // Even with no keys, a calendar's section tells which windows have been granted.
        self.own.iter().for_each(|(_, [plan, _])| add(plan, None));
        engine.each_count(|hash, plan| {
            let standing = engine.standing(hash, plan);
            if !standing.is_new() {
                add(plan, Some((hash, standing)));
            }
        });
        contents.sections = sections.into_values().collect();
        contents
            .sections
            .sort_by_cached_key(|section| (section.origin.clone(), section.policy.to_string()));
        contents
    }

    fn tier_of(&self, _plan: &Plan) -> Option<&str> {
        #[cfg(feature = "tiers")]
        return self.engine.name_of_tier(_plan);
        #[cfg(not(feature = "tiers"))]
        None
    }

    /// The plans of the limiter or tier whose own policy the section's keys were under.
    fn owner_of(&self, section: &Section) -> Option<&[Plan; 2]> {
        let found = self.own.iter().find(|(name, _)| *name == section.origin.tier.as_deref());
        found.map(|(_, plans)| plans).filter(|_| section.origin.role == Role::Own)
    }

    /// Does all that can fail, and nothing that a call can see.
    pub(super) fn prepare(&self, contents: &Contents) -> Result<(), Error> {
        for section in contents.sections.iter().filter(|_| self.keeps_usage != Some(true)) {
            let fits = self
                .owner_of(section)
                .map_or(Ok(()), |[own, _]| section.must_carry_over_to(&own.policy));
            let of_tier = |error: Error| match &section.origin.tier {
                Some(name) => error.of(format!("tier {name:?}")),
                None => error,
            };
            fits.map_err(of_tier)?;
        }
        let mut blocks = contents.blocks_at(Instant::on(self.engine.clock()));
        blocks.next().map_or(Ok(()), |_| self.engine.enable_blocks())
    }

    /// The plans, for keys that are not listed and for those that are, that keep the section's usage
    /// under its own policy.
    fn keeping(&self, section: &Section) -> [Plan; 2] {
        #[cfg(feature = "tiers")]
        if let Some(keeps_usage) = self.keeps_usage {
            let tier = section.origin.tier.as_deref();
            let (_, own) =
                self.own.iter().find(|(name, _)| *name == tier).unwrap_or(&self.own[self.default]);
            return own
                .map(|own| self.engine.plan_to_keep(section.policy, tier, !keeps_usage, &own));
        }
        [self.engine.plan_of_call(section.policy); 2]
    }

    pub(super) fn restore(&self, contents: &Contents, restored: &mut Restored) {
        let engine = self.engine;
        let times = [contents.saved, Instant::on(engine.clock())];
        // In the first format, a key that had changed tier left a copy behind.
        let is_wanted = |it: &&Section| {
            !it.policy.algorithm().stores_nothing()
                && (it.origin.role != Role::Copy || self.keeps_usage == Some(false))
        };
        let sections: Vec<_> =
            contents.sections.iter().filter(is_wanted).map(|it| self.destination(it)).collect();
        let mut sums = Sums::new(&sections);
        for to in &sections {
            let (section, [plan, _]) = (to.section, to.own.unwrap_or_else(|| to.keeping()));
            if let Some(window) = section.first_window() {
                engine.raise_watermark(&plan, window);
            }
            section.each_key(
                times,
                (engine.clock().unix_offset(), engine.capacity_of(&plan)),
                |hash, standing| {
                    let (is_listed, now) = (usize::from(self.listed.contains(&hash)), times[1].now);
                    let (standing, is_repeated) = sums.add(to, (hash, plan.salt), standing);
                    let used = standing.used(&plan.params, now);
                    let stays = section.policy.keeps_rate_for(used, &plan.policy);
                    let plan =
                        if stays { to.keeping() } else { to.own.unwrap_or_else(|| to.keeping()) }
                            [is_listed];
                    let merged = engine.restore_count(hash, &plan, &standing);
                    if let Some(new) = to
                        .reshaped
                        .map(|plans| plans[is_listed])
                        .filter(|_| merged == Merged::Stored)
                    {
                        let cost = standing.used(&plan.params, now).min(new.params.capacity);
                        engine.restore_count(
                            hash,
                            &new,
                            &SavedUsage::of_call(&new.params, cost, now),
                        );
                    }
                    if section.keys_to_count() > 0 && !is_repeated {
                        restored.count(merged);
                    }
                },
            );
        }
    }

    fn destination<'s>(&'s self, section: &'s Section) -> Destination<'s> {
        let owner = self
            .owner_of(section)
            .copied()
            .filter(|[own, _]| !own.params.algorithm.stores_nothing());
        let own = owner.filter(|[own, _]| section.policy.carries_over_to(&own.policy));
        Destination {
            plans: self,
            section,
            own,
            reshaped: owner.filter(|_| own.is_none()),
            keeping: Default::default(),
        }
    }
}

/// Where one section's usage goes.
struct Destination<'a> {
    plans: &'a Plans<'a>,
    section: &'a Section,
    /// Its owner's plans of today, if they have its shape.
    own: Option<[Plan; 2]>,
    /// The same if they have another. Its usage then also counts there, as if just used.
    reshaped: Option<[Plan; 2]>,
    keeping: std::cell::OnceCell<[Plan; 2]>,
}

impl Destination<'_> {
    /// Made only if it is needed, since it takes an id for good.
    fn keeping(&self) -> [Plan; 2] {
        *self.keeping.get_or_init(|| self.plans.keeping(self.section))
    }

    fn salt(&self) -> u64 {
        self.own.unwrap_or_else(|| self.keeping())[0].salt
    }
}

/// Adds up a key's usage in tiers that had counts of their own, and now share one.
struct Sums {
    /// How many sections have keys for each salt.
    sections: HashMap<u64, usize, ahash::RandomState>,
    seen: HashMap<(u64, u64), SavedUsage, ahash::RandomState>,
}

impl Sums {
    fn new(all: &[Destination<'_>]) -> Self {
        let mut sections = HashMap::default();
        for to in all.iter().filter(|to| to.section.keys_to_count() > 0) {
            *sections.entry(to.salt()).or_default() += 1;
        }
        Self { sections, seen: HashMap::default() }
    }

    /// The count's usage so far, and whether an earlier section had it too.
    fn add(
        &mut self,
        to: &Destination<'_>,
        count: (u64, u64),
        standing: &SavedUsage,
    ) -> (SavedUsage, bool) {
        if to.section.keys_to_count() == 0 || self.sections.get(&count.1) < Some(&2) {
            return (standing.clone(), false);
        }
        let earlier = self.seen.remove(&count);
        let is_repeated = earlier.is_some();
        let sum = standing.clone().merged(earlier.unwrap_or_default(), Merge::Sum);
        self.seen.insert(count, sum.clone());
        (sum, is_repeated)
    }
}
