//! Which instance owns a key, by rendezvous hashing (Thaler and Ravishankar, 1998).

use std::cmp::Reverse;
use std::hash::Hasher;

use super::StableKey;
use crate::error::{Error, ErrorKind};

/// Sends each key to one instance, which then enforces the key's whole limit alone.
///
/// ```
/// use dripgate::fleet::StickyRouter;
///
/// let router = StickyRouter::new(["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80"])?;
/// let owner = router.owner("alice");
///
/// // Any other process that lists the same instances agrees.
/// let elsewhere = StickyRouter::new(["10.0.0.3:80", "10.0.0.1:80", "10.0.0.2:80"])?;
/// assert_eq!(elsewhere.owner("alice"), owner);
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// When the fleet changes, make a new router. An added instance takes an equal part of the keys
/// and no other key moves; a removed one gives up only its own. A key that moves starts fresh.
///
/// The answers are the same on every platform and in every release.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StickyRouter<I = String> {
    /// Each instance, after the hash of its name.
    instances: Vec<(u64, I)>,
}

impl<I: StableKey> StickyRouter<I> {
    /// A router over these instances, in any order. Fails if there is none, or one is repeated.
    pub fn new(instances: impl IntoIterator<Item = I>) -> Result<Self, Error> {
        let instances: Vec<_> =
            instances.into_iter().map(|instance| (stable_hash(&instance), instance)).collect();
        let mut positions = hashbrown::HashMap::with_hasher(ahash::RandomState::new());
        let repeat = instances.iter().enumerate().find_map(|(position, (hash, _))| {
            positions.insert(*hash, position).map(|first| (first, position))
        });
        let message = match repeat {
            Some((first, second)) => format!(
                "the instances at positions {first} and {second} have the same name; list each once"
            ),
            None if instances.is_empty() => "a router needs at least one instance".into(),
            None => return Ok(Self { instances }),
        };
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }
}

impl<I> StickyRouter<I> {
    /// The instance that owns `key`. It allocates nothing, and scores each instance once.
    pub fn owner(&self, key: &(impl StableKey + ?Sized)) -> &I {
        let key = stable_hash(key);
        let best = self.instances.iter().max_by_key(|(name, _)| score(key, *name));
        &best.expect("`new` refuses an empty list").1
    }

    /// Every instance, from the owner of `key` down. Each is the owner once those before it are
    /// gone, so the first that is up is the one to use.
    pub fn ranked(&self, key: &(impl StableKey + ?Sized)) -> Vec<&I> {
        let key = stable_hash(key);
        let mut ranked: Vec<_> = self.instances.iter().collect();
        ranked.sort_unstable_by_key(|(name, _)| Reverse(score(key, *name)));
        ranked.into_iter().map(|(_, instance)| instance).collect()
    }
}

/// SipHash-2-4 under the all-zero key.
// Its replacement, `DefaultHasher`, is free to change its algorithm. This one names it.
#[allow(deprecated)]
fn stable_hash(key: &(impl StableKey + ?Sized)) -> u64 {
    let mut hasher = std::hash::SipHasher::new();
    key.write_key(&mut |bytes| hasher.write(bytes));
    hasher.finish()
}

/// SplitMix64's finaliser. It is one to one, so different names never tie.
fn score(key: u64, name: u64) -> u64 {
    let mixed = key ^ name;
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ mixed >> 31
}
