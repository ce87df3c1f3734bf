//! The calendars that the process has used, by id. A policy is `Copy` and a check takes no lock, so
//! they name a calendar by its id here.
//!
//! An id is a zone's slot above a unit's position, which counts from 1 so that no id is zero. The
//! slots are a hash table of zone names with linear probing, and none is ever emptied.

use std::sync::OnceLock;

use jiff::tz::TimeZone;

use super::{Calendar, Unit};

const UNIT_BITS: u32 = 6;
/// The time zone database has about 600 names.
const SLOTS: usize = 1 << (u16::BITS - UNIT_BITS);

/// Every calendar of one zone, in the order of [`Unit::all`].
type Zone = Box<[Calendar]>;

static ZONES: [OnceLock<Zone>; SLOTS] = [const { OnceLock::new() }; SLOTS];

#[inline]
pub(super) fn get(id: u16) -> Option<&'static Calendar> {
    let (slot, position) = (usize::from(id >> UNIT_BITS), usize::from(id) % (1 << UNIT_BITS));
    ZONES[slot].get()?.get(position.wrapping_sub(1))
}

/// Locks and allocates only for a zone that has not been used before.
pub(super) fn id_for(unit: Unit, zone: &str) -> Result<u16, String> {
    let home = hash(zone) % SLOTS;
    for slot in (home..SLOTS).chain(0..home) {
        let calendars = match ZONES[slot].get() {
            Some(calendars) => calendars,
            None => {
                let loaded = load(zone)?;
                // Another thread may fill the slot first, with this zone or another.
                ZONES[slot].get_or_init(|| loaded)
            }
        };
        if calendars[0].zone_name().eq_ignore_ascii_case(zone) {
            return Ok((slot << UNIT_BITS | (unit.position() + 1)) as u16);
        }
    }
    Err(format!("more than {SLOTS} time zones are in use"))
}

/// Ignores letter case, as zone names do. Only real zones are stored, so it needs no secret seed.
fn hash(name: &str) -> usize {
    let add = |hash: usize, byte: u8| hash.wrapping_mul(31).wrapping_add(byte.into());
    name.bytes().map(|byte| byte.to_ascii_lowercase()).fold(0, add)
}

#[cold]
fn load(name: &str) -> Result<Zone, String> {
    let has_name =
        |zone: &TimeZone| zone.iana_name().is_some_and(|it| it.eq_ignore_ascii_case(name));
    let zone = TimeZone::get(name).ok().filter(has_name).ok_or_else(|| {
        format!("unknown time zone {name:?}; use an IANA name, as in `10/day in Europe/Paris`")
    })?;
    Ok(Unit::all().map(|unit| Calendar::new(unit, zone.clone())).collect())
}
