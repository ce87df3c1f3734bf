//! Many calls as one script's arguments. Lua is slow, so each key and each run of equal records
//! is sent once.

use hashbrown::HashMap;

use super::call::{CallLimit, SCRIPT_PARTS, SIDE_KEYS, ScriptCall, WireRecord};

/// Where a limit's keys are among the script's. Counted from 1, as Lua does.
#[derive(Clone, Copy)]
struct KeyPositions {
    key: u16,
    /// From `key` to each of its side keys; 0 for none.
    offsets: [i16; SIDE_KEYS],
    /// 0 for none.
    flag: u16,
}

/// One record, for `1 + repeats` keys that lie `stride` apart.
struct Run<'a> {
    /// The limits in the record's call.
    size: u8,
    repeats: u8,
    first: KeyPositions,
    stride: u8,
    record: &'a WireRecord,
}

impl Run<'_> {
    /// Takes in a call of one limit, if it continues the run.
    fn absorb(
        &mut self,
        KeyPositions { key, offsets, flag }: KeyPositions,
        record: &WireRecord,
    ) -> bool {
        let stride = match self.repeats {
            // Each key may be followed by its side keys.
            0 => key.saturating_sub(self.first.key).min(1 + SIDE_KEYS as u16) as u8,
            _ => self.stride,
        };
        let next = self.first.key + (u16::from(self.repeats) + 1) * u16::from(stride);
        let continues = self.size == 1
            && self.repeats < u8::MAX
            && (key, offsets, flag) == (next, self.first.offsets, self.first.flag)
            && self.record == record;
        if continues {
            (self.repeats, self.stride) = (self.repeats + 1, stride);
        }
        continues
    }
}

/// Appends the calls' records to `bytes`, and returns the keys that they count through.
pub(crate) fn encode<'a>(
    calls: impl Iterator<Item = &'a ScriptCall>,
    bytes: &mut Vec<u8>,
) -> Vec<&'a str> {
    let (mut keys, mut runs) = (Vec::new(), Vec::<Run<'_>>::new());
    let mut known =
        HashMap::with_capacity_and_hasher(calls.size_hint().0 + 1, ahash::RandomState::new());
    let mut position_of = |key: &'a str| {
        *known.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() as u16
        })
    };
    for ScriptCall { limits, .. } in calls {
        for CallLimit { key, side_keys, flag_key, record } in limits {
            // The flag goes first, so that it does not break the run's stride.
            let flag = flag_key.as_deref().map_or(0, &mut position_of);
            let key = position_of(key);
            let offset = |side: &'a Option<String>| {
                side.as_deref().map_or(key, &mut position_of) as i16 - key as i16
            };
            let positions = KeyPositions { key, offsets: side_keys.each_ref().map(offset), flag };
            let size = limits.len() as u8;
            if size > 1 || !runs.last_mut().is_some_and(|run| run.absorb(positions, record)) {
                runs.push(Run { size, repeats: 0, first: positions, stride: 0, record });
            }
        }
    }
    let mut needs = [0; SCRIPT_PARTS];
    for run in &runs {
        let its_needs = run.record.needs(run.first.offsets.map(|offset| offset != 0));
        needs.iter_mut().zip(its_needs).for_each(|(any, its)| *any |= u8::from(its));
    }
    bytes.extend(needs);
    for Run { size, repeats, first, stride, record } in runs {
        bytes.extend([size, repeats]);
        bytes.extend(first.key.to_le_bytes());
        bytes.push(stride);
        bytes.extend(first.offsets.into_iter().flat_map(i16::to_le_bytes));
        bytes.extend(first.flag.to_le_bytes());
        record.write(bytes);
    }
    keys
}
