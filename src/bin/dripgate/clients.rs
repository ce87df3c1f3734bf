//! Every distinct key, stored once and numbered.

use std::ops::Range;

use hashbrown::HashTable;

/// All the different keys together. A `u32` counts their bytes.
const MAX_KEYS_GIB: usize = 2;

/// A key's number. They count up from zero, so they index plain vectors.
pub type ClientId = u32;

#[derive(Default)]
pub struct Clients {
    ids: HashTable<Entry>,
    hasher: ahash::RandomState,
    keys: Keys,
}

/// Room for any IPv4 address.
const SHORT_KEY_BYTES: usize = 15;

/// It has a copy of its key or says where that is, which spares a lookup cache misses.
enum Entry {
    Short { id: ClientId, length: u8, bytes: [u8; SHORT_KEY_BYTES] },
    Long { id: ClientId, bytes: Range<u32> },
}

impl Entry {
    fn new(id: ClientId, key: &[u8], start: u32) -> Self {
        if key.len() > SHORT_KEY_BYTES {
            return Self::Long { id, bytes: start..start + key.len() as u32 };
        }
        let mut bytes = [0; SHORT_KEY_BYTES];
        bytes[..key.len()].copy_from_slice(key);
        Self::Short { id, length: key.len() as u8, bytes }
    }

    fn key<'a>(&'a self, keys: &'a Keys) -> &'a [u8] {
        match self {
            Self::Short { length, bytes, .. } => &bytes[..usize::from(*length)],
            Self::Long { bytes, .. } => &keys.bytes[bytes.start as usize..bytes.end as usize],
        }
    }
}

/// Keys end to end, which saves an allocation for each.
#[derive(Default)]
pub struct Keys {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Keys {
    pub fn push(&mut self, key: &[u8]) {
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len());
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start..self.ends[index]]
    }
}

impl Clients {
    pub fn id(&mut self, key: &[u8]) -> Result<ClientId, String> {
        let Self { ids, hasher, keys } = self;
        let hash = hasher.hash_one(key);
        let known = ids.find(hash, |entry| entry.key(keys) == key);
        if let Some(Entry::Short { id, .. } | Entry::Long { id, .. }) = known {
            return Ok(*id);
        }
        let id = ClientId::try_from(keys.ends.len())
            .map_err(|_| format!("there are more than {} different keys", ClientId::MAX))?;
        if keys.bytes() + key.len() > MAX_KEYS_GIB << 30 {
            return Err(format!("the different keys come to more than {MAX_KEYS_GIB} GiB"));
        }
        keys.bytes.try_reserve(key.len()).map_err(|_| "the different keys do not fit in memory")?;
        let entry = Entry::new(id, key, keys.bytes() as u32);
        keys.push(key);
        ids.insert_unique(hash, entry, |entry| hasher.hash_one(entry.key(keys)));
        Ok(id)
    }

    pub fn key(&self, id: ClientId) -> &[u8] {
        self.keys.get(id as usize)
    }

    pub fn len(&self) -> usize {
        self.keys.ends.len()
    }
}

/// A number for each client, zero until it is set.
#[derive(Default)]
pub struct PerClient(Vec<u64>);

impl PerClient {
    pub fn get(&self, id: ClientId) -> u64 {
        self.0.get(id as usize).copied().unwrap_or(0)
    }

    pub fn get_mut(&mut self, id: ClientId) -> &mut u64 {
        let index = id as usize;
        if index >= self.0.len() {
            self.0.resize(index + 1, 0);
        }
        &mut self.0[index]
    }

    pub fn nonzero(&self) -> impl Iterator<Item = ClientId> {
        self.0.iter().zip(0..).filter(|(value, _)| **value > 0).map(|(_, id)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_differ_only_in_length_keep_their_numbers() {
        let mut clients = Clients::default();
        for length in (0..100).chain(0..100) {
            let key = vec![0; length as usize];
            assert_eq!((clients.id(&key), clients.key(length)), (Ok(length), &key[..]));
        }
    }
}
