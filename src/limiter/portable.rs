//! A secretly seeded hash that is the same in every build and on every processor.
//!
//! It is part of the saved format, version 1, and must never change.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use rapidhash::v3::{
    DEFAULT_RAPID_SECRETS, RapidSecrets, rapidhash_v3_inline, rapidhash_v3_seeded,
};

use super::hasher::Purpose;
use crate::error::{Error, ErrorKind};

const SHORTEST_SECRET: usize = 16;

/// rapidhash's seed and its seven secrets.
pub(crate) type Seed = [u64; 8];

pub(crate) struct PortableHash {
    /// Settled by the first key, unless a secret or a save with usage has given it before.
    seed: OnceLock<Seed>,
    /// What the first key settles on: the seed of other processes that use the same save.
    proposed: OnceLock<Seed>,
    /// In its place, if there is none. Drawn ahead, so that the first check makes no system call.
    pub drawn: Seed,
    /// The example key's hash under a public seed.
    pub example: u64,
}

/// What a builder was told.
#[derive(Clone)]
pub(crate) struct Saving {
    example: u64,
    secret: Option<Vec<u8>>,
}

impl Saving {
    pub(crate) fn new(example_key: impl Hash, secret: Option<&[u8]>) -> Self {
        Self {
            example: hash_with(DEFAULT_RAPID_SECRETS, example_key),
            secret: secret.map(Into::into),
        }
    }

    pub(crate) fn build(self) -> Result<Arc<PortableHash>, Error> {
        let invalid = |message| Error::new(ErrorKind::InvalidConfig, message);
        let mut drawn = Seed::default();
        for (word, index) in drawn.iter_mut().zip(1..) {
            *word = match &self.secret {
                Some(secret) if secret.len() < SHORTEST_SECRET => {
                    return Err(invalid(format!(
                        "the secret has {} bytes, and needs at least {SHORTEST_SECRET} random ones",
                        secret.len()
                    )));
                }
                Some(secret) => rapidhash_v3_seeded(secret, &RapidSecrets::seed_cpp(index)),
                None => getrandom::u64().map_err(|cause| {
                    invalid(format!("the system gives no random seed: {cause}"))
                })?,
            };
        }
        let seed = if self.secret.is_some() { drawn.into() } else { OnceLock::new() };
        Ok(Arc::new(PortableHash { seed, proposed: OnceLock::new(), drawn, example: self.example }))
    }
}

impl PortableHash {
    #[inline(always)]
    pub(crate) fn hash(&self, key: impl Hash, purpose: Purpose) -> u64 {
        let [seed, secrets @ ..] = *match purpose {
            Purpose::Store => self.seed.get_or_init(|| *self.proposed.get().unwrap_or(&self.drawn)),
            Purpose::Read => self.seed.get().unwrap_or(&self.drawn),
        };
        hash_with(RapidSecrets { seed, secrets }, key)
    }

    pub(crate) fn seed(&self) -> Option<&Seed> {
        self.seed.get()
    }

    /// The seed that it has, or has agreed to take.
    pub(crate) fn agreed_seed(&self) -> Option<&Seed> {
        self.seed.get().or(self.proposed.get())
    }

    /// A save with usage can still give it another, until the first key comes.
    pub(crate) fn propose(&self, seed: Seed) {
        _ = self.proposed.set(seed);
    }

    /// False if it has another seed already.
    pub(crate) fn adopt(&self, seed: &Seed) -> bool {
        self.seed.get_or_init(|| *seed) == seed
    }
}

#[inline(always)]
pub(super) fn hash_with(secrets: RapidSecrets, key: impl Hash) -> u64 {
    let mut chain = Chain(secrets);
    key.hash(&mut chain);
    chain.finish()
}

/// Hashes each write with the hash so far for a seed.
struct Chain(RapidSecrets);

macro_rules! write_little_endian {
    ($($write:ident: $type:ty as $written:ty),*) => {$(
        #[inline(always)]
        fn $write(&mut self, number: $type) {
            self.write(&(number as $written).to_le_bytes());
        }
    )*};
}

// The signed writes call these, but for `isize`, whose sign must be extended.
impl Hasher for Chain {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0.seed = rapidhash_v3_inline::<true, true, false>(bytes, &self.0);
    }

    write_little_endian!(
        write_u8: u8 as u8, write_u16: u16 as u16, write_u32: u32 as u32, write_u64: u64 as u64,
        write_u128: u128 as u128, write_usize: usize as u64, write_isize: isize as i64
    );

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.seed
    }
}
