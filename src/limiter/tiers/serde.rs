//! Tiers as a config file holds them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::Hash;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use super::config::{Assignment, Tier, Tiers};
use crate::policy::{Policy, parse_duration};
use crate::store::table::WhenFull;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TierTable {
    policy: Policy,
    max_keys: Option<usize>,
    max_log_entries: Option<usize>,
    #[serde(default)]
    when_full: WhenFull,
    block_when_limited: Option<Length>,
}

struct Length(Duration);

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // What is not text fails as an empty text does, with the form to write.
        let text = String::deserialize(deserializer).unwrap_or_default();
        let invalid = |cause| de::Error::custom(format!("invalid block_when_limited: {cause}"));
        parse_duration(&text).map(Self).map_err(invalid)
    }
}

struct TextOrTable;

impl<'de> de::Visitor<'de> for TextOrTable {
    type Value = Tier;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a policy such as \"10/s\", or a table with `policy` and `max_keys`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Tier, E> {
        text.parse().map(Tier::new).map_err(E::custom)
    }

    fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Tier, M::Error> {
        let TierTable { policy, max_keys, max_log_entries, when_full, block_when_limited } =
            TierTable::deserialize(MapAccessDeserializer::new(map))?;
        let block_when_limited = block_when_limited.map(|Length(length)| length);
        Ok(Tier { policy, max_keys, max_log_entries, when_full, block_when_limited })
    }
}

impl<'de> Deserialize<'de> for Tier {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrTable)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound = "K: Deserialize<'de> + Hash + Eq")]
struct File<K> {
    default: String,
    keep_usage: Option<bool>,
    tiers: BTreeMap<String, Tier>,
    #[serde(default = "HashMap::new")]
    keys: HashMap<K, String>,
}

impl<'de, K: Deserialize<'de> + Hash + Eq> Deserialize<'de> for Tiers<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let File { default, keep_usage, tiers, keys } = File::deserialize(deserializer)?;
        let assignment = |text: String| {
            if tiers.contains_key(&text) {
                return Ok(Assignment::Tier(text));
            }
            text.parse().map(Assignment::Own).map_err(|error| {
                let known: Vec<_> = tiers.keys().collect();
                de::Error::custom(format!(
                    "a key's value is neither one of the tiers {known:?} nor a policy: {error}"
                ))
            })
        };
        let keys = keys.into_iter().map(|(key, text)| Ok((key, Some(assignment(text)?))));
        let (edits, keep_usage) =
            (keys.collect::<Result<_, D::Error>>()?, keep_usage != Some(false));
        let tiers = Self { default, tiers, edits, keep_usage, ..Self::none() };
        tiers.must_define(std::iter::empty()).map_err(de::Error::custom)?;
        Ok(tiers)
    }
}
