//! Version 1 of the file, which every later release must open whole.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use dripgate::{AddressKey, DirectLimiter, Limiter, SharedKey, Tier, TieredLimiter, Tiers};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use rapidhash::v3::{RapidSecrets, rapidhash_v3_seeded};

use crate::host::{Host, keys, policy};
use crate::image::*;

const PINNED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/shared/version-1.table.gz");
const POLICY: &str = "100/day";
const SHAPES: [&str; 7] = [
    "50/day burst 70",
    "leaky-bucket 100/day",
    "fixed-window 100/day",
    "fixed-window 100/day from-first",
    "sliding-counter 100/day",
    "100/month",
    "fixed-window 1000000/7d",
];
const HOUR: Duration = Duration::from_secs(3600);

fn limiter<K: SharedKey + std::hash::Hash + ?Sized>(host: &Host) -> Limiter<K> {
    Limiter::builder(policy(POLICY)).clock(host.clock.clone()).shared(host.path()).build().unwrap()
}

fn tiered(host: &Host) -> TieredLimiter<str> {
    let mut tiers = Tiers::new("free", policy(POLICY));
    tiers.set_tier("gold", Tier::new(policy("500/month")).max_keys(10)).set_keep_usage(false);
    let builder = TieredLimiter::builder(tiers).clock(host.clock.clone());
    builder.shared(host.path()).build().unwrap()
}

/// Charges each count `times` its own cost, and requires that it has then used that cost once.
fn charge_all(host: &Host, times: u64) {
    let (text, address) = (limiter::<str>(host), "2001:db8::7".parse::<IpAddr>().unwrap());
    let direct = DirectLimiter::builder(policy(POLICY)).clock(host.clock.clone());
    let used = [
        direct.shared(host.path()).build().unwrap().charge(times),
        text.charge("Zoë", 2 * times),
        text.charge(&"long ".repeat(70), 3 * times),
        limiter::<i64>(host).charge(&-42, 4 * times),
        limiter::<IpAddr>(host).charge(&address, 5 * times),
        limiter::<AddressKey>(host).charge(&AddressKey::new(address), 6 * times),
        limiter::<(u32, String)>(host).charge(&(7, "pair".into()), 7 * times),
        tiered(host).in_tier("gold").charge("member", 8 * times),
    ];
    assert_eq!(used.map(|it| it.used()), [1, 2, 3, 4, 5, 6, 7, 8]);
    for (cost, shape) in (10..).zip(SHAPES) {
        assert_eq!(text.under(policy(shape)).charge(shape, cost * times).used(), cost, "{shape}");
    }
    assert!(keys(400).all(|key| text.charge(&key, times).used() == 1));
}

fn pinned() -> Image {
    let mut bytes = Vec::new();
    GzDecoder::new(std::fs::File::open(PINNED).unwrap()).read_to_end(&mut bytes).unwrap();
    Image(bytes)
}

#[test]
#[ignore = "it writes the pinned file if there is none, as for a new version"]
fn pin() {
    let host = Host::new();
    charge_all(&host, 1);
    limiter::<str>(&host).block_for("blocked", HOUR).unwrap();
    if let Ok(file) = std::fs::File::create_new(PINNED) {
        GzEncoder::new(file, Compression::best()).write_all(&Image::read(&host.path()).0).unwrap();
    }
}

#[test]
fn version_1_opens_whole_in_its_own_boot_and_in_a_later_one() {
    let host = Host::new();
    drop(limiter::<str>(&host));
    let current = pinned().with_identity_word(BOOT, Image::read(&host.path()).word(BOOT));
    assert!(current.word(VERSION) == 1 && current.level(1) > 0);
    for image in [current.clone(), current.rebooted()] {
        let host = Host::new();
        image.write(&host.path());
        charge_all(&host, 0);
        let text = limiter::<str>(&host);
        assert_eq!(text.peek("blocked").retry_after(), Some(HOUR));
        assert_eq!(text.stats().keys_in_debt, 415);
        // Each policy has found its record, and has not added another.
        let records = POLICIES..POLICIES + 8 * 20;
        let listed = |it: &Image| records.clone().step_by(8).filter(|at| it.word(*at) > 0).count();
        assert_eq!(listed(&Image::read(&host.path())), listed(&image));
        host.clock.advance(24 * HOUR);
        assert_eq!(
            SHAPES.map(|it| text.under(policy(it)).peek(it).used()),
            [0, 0, 0, 0, 10, 15, 16]
        );
    }
}

#[test]
fn a_reader_that_follows_the_description_finds_a_keys_debt() {
    let image = pinned();
    let [seed, secrets @ ..]: [u64; 8] = std::array::from_fn(|it| image.word(SEED + 8 * it));
    let hash = |bytes| rapidhash_v3_seeded(bytes, &RapidSecrets { seed, secrets });
    let key = (hash("Zoë".as_bytes()) ^ hash(b"")) % (1 << 56);
    let (rows, slots) = (1 << image.level(1), image.array(1, 2 + 2 * image.level(1)));
    let mut shard = slots.step_by(16).skip((key >> 51) as usize * rows * 8).take(rows * 8);
    let slot = shard.find(|slot| image.word(*slot) >> 13 == key % (1 << 51)).unwrap();
    let id = (image.word(slot) >> 1) as usize % (1 << 12);
    let record = RECORDS + RECORD_BYTES * image.number(POLICIES + 8 * (id - 3)) as usize;
    let text = std::ffi::CStr::from_bytes_until_nul(&image.0[record + 32..]).unwrap();
    assert_eq!(policy(text.to_str().unwrap()), policy(POLICY));
    assert_eq!(image.word(slot + 8), 2 * (86_400_000_000_000 / 100));
}
