//! The limiters that are saved together, and which part of a save is whose.

use std::io::{Read, Seek};
use std::path::Path;
use std::sync::MutexGuard;

use super::limiter::Plans;
use super::record::{Kind, Record};
use super::sealed::{Listed, Parts};
use super::{Restored, envelope, file, invalid};
use crate::engine::Engine;
use crate::engine::save_history::{Fingerprint, History, fingerprint};
use crate::error::{Error, ErrorKind};
use crate::limiter::portable::{PortableHash, Seed};
use crate::limiter::{DirectLimiter, Limiter};
use crate::sync::unpoisoned;

/// One limiter of those that are saved together.
pub(super) trait Part {
    fn kind(&self) -> Kind;

    fn engine(&self) -> &Engine;

    /// `None` if it has no keys, or was not built to be saved.
    fn portable_hash(&self) -> Option<&PortableHash>;

    /// Keeps its policies from changing during `work`. Only a restore needs the listed keys.
    fn with_plans(&self, _with_listed: bool, work: &mut dyn FnMut(&Plans<'_>)) {
        let _steady = self.engine().lock_changes();
        work(&Plans::untiered(self.engine()));
    }
}

impl Part for DirectLimiter {
    fn kind(&self) -> Kind {
        Kind::Direct
    }

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn portable_hash(&self) -> Option<&PortableHash> {
        None
    }
}

impl<K: ?Sized> Part for Limiter<K> {
    fn kind(&self) -> Kind {
        Kind::Keyed
    }

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn portable_hash(&self) -> Option<&PortableHash> {
        self.hasher.portable.as_deref()
    }
}

#[cfg(feature = "tiers")]
impl<O: std::hash::Hash> Part for crate::limiter::tiers::state::TieredState<O> {
    fn kind(&self) -> Kind {
        Kind::Tiered
    }

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn portable_hash(&self) -> Option<&PortableHash> {
        self.hasher.portable.as_deref()
    }

    fn with_plans(&self, with_listed: bool, work: &mut dyn FnMut(&Plans<'_>)) {
        let in_force = self.lock();
        work(&Plans::tiered(self, &in_force.tiers, with_listed));
    }
}

/// In the order of their names.
pub(super) struct Together<'a>(Vec<&'a dyn Part>);

impl<'a> Together<'a> {
    /// Fails on a mistake that would otherwise show only at the first save.
    pub(super) fn of(limiters: &'a (impl Parts + ?Sized)) -> Result<Self, Error> {
        let mut listed = Listed(Vec::new());
        limiters.list(&mut listed);
        let (Listed(mut parts), name) = (listed, |part: &&'a dyn Part| part.engine().name());
        parts.sort_by_key(name);
        let is_unsaveable =
            |part: &&&dyn Part| part.kind() != Kind::Direct && part.portable_hash().is_none();
        let message = if let Some(pair) = parts.windows(2).find(|it| name(&it[0]) == name(&it[1])) {
            let name = name(&pair[0]);
            format!(
                "two limiters are named {name:?}; give each that is saved with others a `name` of its own"
            )
        } else if let Some(part) = parts.iter().find(is_unsaveable) {
            format!("the limiter {:?} was not built with `saveable`", name(part))
        } else {
            return Ok(Self(parts));
        };
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    fn histories(&self) -> impl Iterator<Item = MutexGuard<'a, History>> {
        self.0.iter().map(|part| unpoisoned(part.engine().saves.lock()))
    }

    pub(super) fn body(&self) -> Vec<u8> {
        let mut body = Vec::new();
        for part in &self.0 {
            part.with_plans(false, &mut |plans| {
                let (hash, contents) = (part.portable_hash(), plans.contents());
                // Read last: the first key may have come meanwhile.
                let seed = hash.and_then(PortableHash::agreed_seed).copied().unwrap_or_default();
                let example = hash.map_or(0, |hash| hash.example);
                let (name, kind) = (part.engine().name().into(), part.kind());
                Record { name, kind, example, seed, contents }.write(&mut body);
            });
        }
        body
    }

    pub(super) fn restore(&self, version: u32, body: &[u8]) -> Result<Restored, Error> {
        let (parts, records) = (&self.0, Record::read_all(version, body)?);
        let (mut matched, mut restored) = (Vec::new(), Restored::default());
        for record in &records {
            match parts.iter().find(|part| part.engine().name() == record.name) {
                Some(part) => matched.push((*part, record)),
                None => restored.unmatched += record.contents.keys(),
            }
        }
        if matched.is_empty() && !(records.is_empty() || parts.is_empty()) {
            let saved: Vec<_> = records.iter().take(8).map(|record| &record.name).collect();
            let ours: Vec<_> = parts.iter().map(|part| part.engine().name()).collect();
            return Err(invalid(format!("the save is of the limiters {saved:?}, not {ours:?}")));
        }
        for step in [must_fit, share_seed] {
            for (part, record) in &matched {
                step(*part, record)
                    .map_err(|error| error.of(format!("limiter {:?}", record.name)))?;
            }
        }
        for (part, Record { contents, seed, .. }) in matched {
            if let Some(hash) = part.portable_hash().filter(|_| *seed != Seed::default()) {
                hash.propose(*seed);
            }
            contents.restore_blocks(part.engine(), &mut restored);
            part.with_plans(true, &mut |plans| plans.restore(contents, &mut restored));
            drop(part.engine().reschedule_all());
        }
        self.histories().for_each(|mut history| history.has_restored = true);
        Ok(restored)
    }

    pub(super) fn restore_file(&self, path: &Path) -> Result<Option<Restored>, Error> {
        let target = file::target(path);
        let restored = self.restore_target(&target);
        // Processes can merge their saves only if they hash alike, even where the file gave no seed.
        let hashes = self.0.iter().filter_map(|part| part.portable_hash());
        for hash in hashes.filter(|hash| hash.agreed_seed().is_none()) {
            if let Some(seed) = file::common_seed(&target, &hash.drawn) {
                hash.propose(seed);
            }
        }
        restored
    }

    fn restore_target(&self, target: &Path) -> Result<Option<Restored>, Error> {
        let save = file::open(target)?.map(envelope::read).transpose().inspect_err(|error| {
            // The caller has been told, and may go on to replace it.
            if error.kind() == ErrorKind::InvalidSave {
                self.note(target, None);
            }
        })?;
        let restored =
            save.as_ref().map(|(version, body)| self.restore(*version, body)).transpose()?;
        self.note(target, save.and_then(|(_, body)| fingerprint(&body)));
        Ok(restored)
    }

    fn note(&self, path: &Path, fingerprint: Fingerprint) {
        self.histories().for_each(|mut history| history.note(path, fingerprint));
    }

    pub(super) fn save_file(&self, path: &Path) -> Result<(), Error> {
        let _alone = file::lock(path);
        let has_merged = self.merge_unknown_save(path)?;
        let body = self.body();
        file::replace(path, |file| envelope::write(&body, file))?;
        self.note(path, fingerprint(&body));
        let report = |mut history: MutexGuard<'_, History>| {
            !std::mem::replace(&mut history.has_reported_overlap, true)
        };
        if has_merged && self.histories().map(report).filter(|is_first| *is_first).count() > 0 {
            let done = "so each key has kept the higher of its two usages, and the save is made";
            return Err(overlap(done));
        }
        Ok(())
    }

    /// Takes in what another process has saved since. Fails if the file's usage would be lost.
    fn merge_unknown_save(&self, path: &Path) -> Result<bool, Error> {
        let Some(mut file) = file::open(path)? else { return Ok(false) };
        let mut start = Vec::new();
        let is_newer =
            file.by_ref().take(12).read_to_end(&mut start).is_ok() && envelope::is_newer(&start);
        let (version, body) = match file
            .rewind()
            .map_err(|cause| file::failed("read", cause))
            .and_then(|()| envelope::read(file))
        {
            Ok(save) => save,
            Err(error) if error.kind() == ErrorKind::InvalidSave && !is_newer => {
                let is_known = start.is_empty() || self.histories().all(|it| it.of(path).is_some());
                let message = "the file is damaged or is not a save, and is left as it is; check \
                               the path, or remove the file to start afresh";
                return is_known
                    .then_some(false)
                    .ok_or_else(|| Error::new(ErrorKind::SaveConflict, message));
            }
            Err(error) => return Err(error),
        };
        let (found, mut is_unread, mut has_changed) = (fingerprint(&body), false, false);
        for history in self.histories() {
            is_unread |= !history.has_restored && history.of(path).is_none();
            has_changed |= history.of(path).is_some_and(|known| known != found);
        }
        let has_usage = || {
            Record::read_all(version, &body)
                .is_ok_and(|all| all.iter().any(|it| !it.contents.is_empty()))
        };
        if !(is_unread || has_changed) || !has_usage() {
            return Ok(false);
        } else if is_unread {
            let message = "the file holds usage that has not been restored, and is left as it is; \
                           call `restore_file` first, or remove the file to start afresh";
            return Err(Error::new(ErrorKind::SaveConflict, message));
        }
        self.restore(version, &body)
            .map(|_| true)
            .map_err(|cause| overlap(&format!("and its save is left as it is, since {cause}")))
    }
}

fn overlap(outcome: &str) -> Error {
    let message = format!(
        "another process has saved to this file too, {outcome}; processes that share a limit need \
         a shared file, which is the builder's `shared`"
    );
    Error::new(ErrorKind::SaveConflict, message)
}

fn must_fit(part: &dyn Part, record: &Record) -> Result<(), Error> {
    if record.kind != part.kind() {
        return Err(invalid(format!(
            "the save is of a {}, and this is a {}",
            record.kind,
            part.kind()
        )));
    }
    if let Some(hash) = part.portable_hash().filter(|_| !record.contents.is_empty()) {
        if hash.example != record.example {
            return Err(invalid(
                "keys would hash differently than when they were saved: the key's type, its `Hash` \
                 or the example key has changed",
            ));
        } else if hash.seed().is_some_and(|seed| *seed != record.seed) {
            return Err(another_seed());
        }
    }
    let mut prepared = Ok(());
    part.with_plans(false, &mut |plans| prepared = plans.prepare(&record.contents));
    prepared
}

fn share_seed(part: &dyn Part, record: &Record) -> Result<(), Error> {
    let hash = part.portable_hash().filter(|_| !record.contents.is_empty());
    hash.is_none_or(|hash| hash.adopt(&record.seed)).then_some(()).ok_or_else(another_seed)
}

fn another_seed() -> Error {
    invalid(
        "keys would hash differently than when they were saved, since the seed differs: restore \
         before the limiter is first charged, or build both with the same `saveable_with_secret`",
    )
}
