//! The few kinds of field that a save is made of.

use super::invalid;
use crate::error::Error;
use crate::store::table::KEY_MASK;

const HASH_BYTES: usize = 7;

pub(super) fn damaged(how: &str) -> Error {
    invalid(format!("the save is damaged: {how}"))
}

fn malformed() -> Error {
    damaged("a field is malformed")
}

// Writing to a `Vec` cannot fail.
pub(super) trait PutField {
    fn put_number(&mut self, number: u64);
    fn put_signed(&mut self, number: i64);
    fn put_hash(&mut self, hash: u64);
    fn put_bytes(&mut self, bytes: &[u8]);
}

impl PutField for Vec<u8> {
    fn put_number(&mut self, number: u64) {
        _ = leb128::write::unsigned(self, number);
    }

    fn put_signed(&mut self, number: i64) {
        _ = leb128::write::signed(self, number);
    }

    fn put_hash(&mut self, hash: u64) {
        self.extend_from_slice(&hash.to_le_bytes()[..HASH_BYTES]);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_number(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// The bytes that are still to be read.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn number(&mut self) -> Result<u64, Error> {
        leb128::read::unsigned(&mut self.0).map_err(|_| malformed())
    }

    pub(super) fn signed(&mut self) -> Result<i64, Error> {
        leb128::read::signed(&mut self.0).map_err(|_| malformed())
    }

    /// The one of `choices` that a number names.
    pub(super) fn one_of<T: Copy>(&mut self, choices: &[T]) -> Result<T, Error> {
        let index = usize::try_from(self.number()?).ok();
        index.and_then(|index| choices.get(index).copied()).ok_or_else(malformed)
    }

    pub(super) fn word(&mut self) -> Result<u64, Error> {
        self.little_endian(size_of::<u64>())
    }

    pub(super) fn hash(&mut self) -> Result<u64, Error> {
        self.little_endian(HASH_BYTES).map(|hash| hash & KEY_MASK)
    }

    fn little_endian(&mut self, length: usize) -> Result<u64, Error> {
        let mut bytes = [0; 8];
        bytes[..length].copy_from_slice(self.0.split_off(..length).ok_or_else(malformed)?);
        Ok(u64::from_le_bytes(bytes))
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8], Error> {
        let length = usize::try_from(self.number()?).ok();
        length.and_then(|length| self.0.split_off(..length)).ok_or_else(malformed)
    }

    pub(super) fn text(&mut self) -> Result<&'a str, Error> {
        str::from_utf8(self.bytes()?).map_err(|_| malformed())
    }
}
