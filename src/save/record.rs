//! One limiter's part of a save.

use std::fmt;
use std::time::Duration;

use super::Restored;
use super::fields::{Fields, PutField, damaged};
use super::section::Section;
use crate::clock::Clock;
use crate::engine::Engine;
use crate::error::Error;
use crate::limiter::portable::Seed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Direct,
    Keyed,
    Tiered,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["DirectLimiter", "Limiter", "TieredLimiter"][*self as usize])
    }
}

/// One instant, on a limiter's clock and on the wall clock.
#[derive(Clone, Copy)]
pub(super) struct Instant {
    pub now: u64,
    pub wall: u64,
}

impl Instant {
    pub(super) fn on(clock: &Clock) -> Self {
        let now = clock.now();
        Self { now, wall: clock.wall_time(now) }
    }

    /// No time has passed if the clock has gone back.
    pub(super) fn since(self, saved: Self) -> u64 {
        self.wall.saturating_sub(saved.wall)
    }
}

pub(super) struct Record {
    pub name: String,
    pub kind: Kind,
    /// The example key's hash.
    pub example: u64,
    pub seed: Seed,
    pub contents: Contents,
}

pub(super) struct Contents {
    pub saved: Instant,
    /// Each blocked key's hash, and the time that its block had left.
    pub blocks: Vec<(u64, u64)>,
    pub sections: Vec<Section>,
}

impl Contents {
    /// The blocks of `engine`'s limiter, and no sections yet.
    pub(super) fn begin(engine: &Engine) -> Self {
        let saved = Instant::on(engine.clock());
        Self { saved, blocks: engine.blocks_left(saved.now), sections: Vec::new() }
    }

    pub(super) fn keys(&self) -> u64 {
        self.sections.iter().map(Section::keys_to_count).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty() && self.sections.iter().all(Section::is_empty)
    }

    /// The blocks that have not ended by `now`, each with what is left of it.
    pub(super) fn blocks_at(&self, now: Instant) -> impl Iterator<Item = (u64, Duration)> {
        let left = move |length: u64| length.saturating_sub(now.since(self.saved));
        let blocks = self.blocks.iter().map(move |(hash, length)| (*hash, left(*length)));
        blocks.filter(|(_, left)| *left > 0).map(|(hash, left)| (hash, Duration::from_nanos(left)))
    }

    pub(super) fn restore_blocks(&self, engine: &Engine, restored: &mut Restored) {
        for (hash, left) in self.blocks_at(Instant::on(engine.clock())) {
            match engine.block_for(hash, left) {
                Ok(()) => restored.blocks += 1,
                Err(_) => restored.left_out += 1,
            }
        }
    }
}

impl Record {
    pub(super) fn write(&self, body: &mut Vec<u8>) {
        let Contents { saved, blocks, sections } = &self.contents;
        body.put_bytes(self.name.as_bytes());
        body.put_number(self.kind as u64);
        body.extend([self.example].iter().chain(&self.seed).flat_map(|word| word.to_le_bytes()));
        [saved.now, saved.wall, blocks.len() as u64].into_iter().for_each(|it| body.put_number(it));
        for (hash, left) in blocks {
            body.put_hash(*hash);
            body.put_number(*left);
        }
        body.put_number(sections.len() as u64);
        sections.iter().for_each(|section| section.write(body));
    }

    /// Checks every field, so that restoring them cannot fail.
    pub(super) fn read_all(version: u32, body: &[u8]) -> Result<Vec<Self>, Error> {
        let (mut fields, mut records) = (Fields(body), Vec::new());
        while !fields.is_empty() {
            records.push(Self::read(version, &mut fields)?);
        }
        let is_in_order = records.is_sorted_by(|one, next| one.name < next.name);
        is_in_order.then_some(records).ok_or_else(|| damaged("its limiters are out of order"))
    }

    fn read(version: u32, fields: &mut Fields<'_>) -> Result<Self, Error> {
        let name = fields.text()?.into();
        let kind = fields.one_of(&[Kind::Direct, Kind::Keyed, Kind::Tiered])?;
        let (example, mut seed) = (fields.word()?, Seed::default());
        for word in &mut seed {
            *word = fields.word()?;
        }
        let saved = Instant { now: fields.number()?, wall: fields.number()? };
        // These grow item by item, so a count that is too high only runs out of fields.
        let (mut blocks, mut sections) = (Vec::new(), Vec::new());
        for _ in 0..fields.number()? {
            blocks.push((fields.hash()?, fields.number()?));
        }
        for _ in 0..fields.number()? {
            sections.push(Section::read(version, kind, fields)?);
        }
        Ok(Self { name, kind, example, seed, contents: Contents { saved, blocks, sections } })
    }
}
