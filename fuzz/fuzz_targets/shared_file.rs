//! No content of a shared file makes a process panic, read out of bounds or loop for ever.
//!
//! The input is a list of edits to a real file, with or without their checksums made right, and a list
//! of calls. A file that is refused must stay as it is.

#![no_main]

#[allow(dead_code)]
#[path = "../../tests/shared/image.rs"]
mod image;

use std::path::Path;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Waker};
use std::time::Duration;

use dripgate::{Error, ErrorKind, Limiter, ManualClock, Policy, Tier, TieredLimiter, Tiers};
use dripgate::{WhenFull, check_all};
use image::*;
use libfuzzer_sys::fuzz_target;

static POLICY: LazyLock<[Policy; 8]> = LazyLock::new(|| {
    [
        "10/min",
        "30/min",
        "leaky-bucket 10/min",
        "fixed-window 10/min",
        "fixed-window 10/min from-first",
        "sliding-counter 10/min",
        "10/month",
        "7/h",
    ]
    .map(|text| text.parse().unwrap())
});
/// An edit can claim arrays of any size, and must not fill the disk.
const MOST_BYTES: u64 = 64 << 20;

struct Limiters {
    keyed: [Limiter<u8>; 2],
    tiered: TieredLimiter<u8>,
    clock: ManualClock,
}

fn open(path: &Path) -> Result<Limiters, Error> {
    let clock = ManualClock::new();
    clock.set(Duration::from_secs(1_800_000_000));
    let keyed = || Limiter::builder(POLICY[0]).clock(clock.clone()).shared(path);
    let evicting = keyed().max_keys(12).when_full(WhenFull::EvictLeastUsed);
    let keyed = [keyed().build()?, evicting.block_when_limited(Duration::from_secs(9)).build()?];
    let mut tiers = Tiers::new("a", POLICY[6]);
    tiers.set_tier("b", Tier::new(POLICY[1]).max_keys(4)).assign_policy(2, POLICY[5]);
    let tiered = TieredLimiter::builder(tiers).clock(clock.clone()).shared(path).build()?;
    Ok(Limiters { keyed, tiered, clock })
}

fn directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

static FILE: LazyLock<Image> = LazyLock::new(|| {
    let most = libc::rlimit { rlim_cur: MOST_BYTES, rlim_max: MOST_BYTES };
    // SAFETY: the one installs no handler, and the other reads a live value.
    unsafe {
        (libc::signal(libc::SIGXFSZ, libc::SIG_IGN), libc::setrlimit(libc::RLIMIT_FSIZE, &most))
    };
    let directory = directory();
    let path = directory.path().join("limits.table");
    drop(open(&path).unwrap());
    // The same seed in every run, so that a finding can be repeated.
    let seeded = |image: Image, word: usize| {
        image.with_identity_word(
            SEED + 8 * word,
            0x9E37_79B9_7F4A_7C15_u64.rotate_left(7 * word as u32),
        )
    };
    (0..8).fold(Image::read(&path), seeded).write(&path);
    let Limiters { keyed, tiered, .. } = open(&path).unwrap();
    for key in 0..60 {
        _ = keyed[usize::from(key % 4 == 0)].under(POLICY[usize::from(key % 7)]).charge(&key, 4);
        _ = tiered.in_tier(["a", "b"][usize::from(key % 2)]).charge(&(key % 8), 1);
    }
    (50..70).for_each(|key| keyed[0].block_for(&key, Duration::from_secs(99)).unwrap());
    drop((keyed, tiered));
    Image::read(&path)
});

/// Most of a file is empty, so a place is one of these parts and a word in it.
fn edited(image: Image, (part, place, how, value): (u8, u16, u8, u64)) -> Image {
    let array = |number| FILE.array(usize::from(part / 8 % 5), number);
    let level = FILE.level(usize::from(part / 8 % 5));
    let range = match part % 8 {
        0 => 0..TIERS + 32,
        1 => table(0)..table(6),
        2 => POLICIES..POLICIES + 8 * 16,
        3 => RECORDS..RECORDS + RECORD_BYTES * 12,
        4 => array(usize::from(place % 2)).start..array(usize::from(place % 2)).start + 32,
        5 => array(2 * level + 2).start..array(2 * level + 2).start + (128 << level).max(512),
        6 => array(2 * level + 3).start..array(2 * level + 3).start + 32,
        _ => HEADER_BYTES..FILE.0.len(),
    };
    let offset = range.start + 8 * (usize::from(place / 2) % (range.len() / 8));
    let (old, other) = (image.word(offset), range.start + 8 * (value as usize % (range.len() / 8)));
    let image = match how % 6 {
        0 => image.with_word(offset, value),
        1 => image.with_word(offset, old ^ 1 << (value % 64)),
        2 if part % 8 == 3 => {
            // The text of one record in another, which no edit of a word would come to.
            let text = |at: usize| at - (at - RECORDS) % RECORD_BYTES + 32;
            let mut image = image;
            image.0.copy_within(text(other)..text(other) + 152, text(offset));
            image
        }
        2 => image.with_word(offset, FILE.word(other)),
        3 => image.with_number(offset, value >> 13 >> (value % 51)),
        4 => image.with_number(offset, (old >> 13) ^ 1 << (value % 51)),
        _ => (offset..range.end.min(offset + 512))
            .step_by(8)
            .fold(image, |it, at| it.with_word(at, value)),
    };
    let record = offset - offset.saturating_sub(RECORDS) % RECORD_BYTES;
    match part % 8 {
        0 if how < 192 => image.sealed(0..128),
        3 if how < 192 => image.sealed(record..record + RECORD_BYTES),
        _ => image,
    }
}

fn call(Limiters { keyed, tiered, clock }: &Limiters, (kind, key, choice): (u8, u8, u8)) {
    let (limiter, policy) = (&keyed[usize::from(kind / 128)], POLICY[usize::from(choice % 8)]);
    let (under, cost) = (limiter.under(policy), u64::from(choice / 16));
    let show = |decision| _ = format!("{decision:?}");
    match kind % 20 {
        0 => show(limiter.check(&key)),
        1 => show(under.check_n(&key, cost)),
        2 => show(under.peek(&key)),
        3 => show(under.charge(&key, cost)),
        4 => limiter.credit(&key, cost),
        5 => _ = under.acquire(&key, 3).map(|receipt| receipt.settle(cost)),
        6 => _ = under.reserve(&key, cost).map(|receipt| receipt.cancel()),
        7 => {
            let mut waits = [cost, 1].map(|cost| under.wait(&key, cost));
            let (mut is_over, mut context) = ([false; 2], Context::from_waker(Waker::noop()));
            for _ in 0..2 {
                for (wait, is_over) in waits.iter_mut().zip(&mut is_over) {
                    *is_over = *is_over || Pin::new(wait).poll(&mut context).is_ready();
                }
                clock.advance(Duration::from_secs(cost));
            }
        }
        8 => limiter.reset(&key),
        9 => _ = limiter.block_for(&key, Duration::from_secs(cost)),
        10 => limiter.unblock(&key),
        11 => _ = (limiter.usage(&key), limiter.stats(), tiered.stats()),
        12 => _ = limiter.set_policy(policy),
        13 => _ = limiter.replace_policy(policy),
        14 => show(tiered.in_tier(["a", "b"][usize::from(choice % 2)]).check(&key)),
        15 => _ = tiered.update_tiers(|tiers| _ = tiers.set_tier("c", policy).assign(key, "c")),
        16 => _ = check_all([under.limit(&key), tiered.limit(&key)], cost),
        17 => (0..=key).for_each(|key| _ = under.charge(&key, 1)),
        18 => _ = limiter.flush(),
        _ => clock.advance(Duration::from_secs(u64::from(key) << cost)),
    }
}

type Input = (bool, Option<u16>, Vec<(u8, u16, u8, u64)>, Vec<(u8, u8, u8)>);

fuzz_target!(|input: Input| {
    let (is_rebooted, cut, edits, calls) = input;
    let file = if is_rebooted { FILE.clone().rebooted() } else { FILE.clone() };
    let mut file = edits.into_iter().fold(file, edited);
    file.0.truncate(file.0.len().saturating_sub(20 * usize::from(cut.unwrap_or(0))));
    let directory = directory();
    let path = directory.path().join("limits.table");
    file.write(&path);

    // It adds nothing that could be refused, so an error here is about the file as it was.
    if let Err(error) =
        Limiter::<u8>::builder(Policy::unlimited()).clock(ManualClock::new()).shared(&path).build()
    {
        let is_kept = error.kind() != ErrorKind::InvalidSharedFile || Image::read(&path) == file;
        assert!(is_kept && !error.to_string().contains(char::is_control), "{error:?}");
    }
    if let Ok(limiters) = open(&path) {
        calls.into_iter().take(64).for_each(|it| call(&limiters, it));
        (0..70).for_each(|key| call(&limiters, (1, key, 16 + key % 7)));
    }
    if let Ok(tool) = Limiter::<u8>::open(&path) {
        _ = (tool.usage(&1), tool.check(&1), tool.block_for(&2, Duration::MAX));
    }
});
