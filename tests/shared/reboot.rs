//! What a file keeps through a reboot and a power cut.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use dripgate::{Limiter, Outcome};

use crate::host::{Host, KEY, START, keys, policy};
use crate::image::*;

const HOUR: Duration = Duration::from_secs(3600);

fn on_system_clock(host: &Host, text: &str) -> Limiter<str> {
    Limiter::builder(policy(text)).shared(host.path()).build().unwrap()
}

#[test]
fn time_spent_down_counts_as_refill_and_blocks_and_months_stay() {
    let host = Host::new();
    let policies = ["24/day", "fixed-window 24/day", "sliding-counter 24/day", "24/month"];
    let (mut worker, model) = (host.worker("1/s"), host.in_memory("1/s"));
    for limiter in [&worker, &model] {
        assert!(policies.iter().all(|it| limiter.under(policy(it)).check_n(KEY, 20).is_allowed()));
        limiter.block_for("blocked", 30 * HOUR).unwrap();
    }
    for hours in [0, 5, 12, 12, 2, 24, 400] {
        drop(worker);
        host.reboot();
        host.clock.advance(hours * HOUR);
        worker = host.worker("1/s");
        let standing = |limiter: &Limiter<str>| {
            let used = policies.map(|it| limiter.under(policy(it)).peek(KEY).used());
            (used, limiter.peek("blocked").retry_after())
        };
        assert_eq!(standing(&worker), standing(&model), "after {hours} more hours");
    }
}

#[test]
fn a_clock_that_has_gone_back_grants_nothing() {
    for text in ["5/h", "fixed-window 5/h", "sliding-counter 5/h", "5/month"] {
        let host = Host::new();
        let worker = host.worker(text);
        host.clock.advance(1000 * HOUR);
        assert!(worker.check_n(KEY, 5).is_allowed());
        drop(worker);
        for time in [START, START - 1000 * HOUR, Duration::ZERO, START + 1000 * HOUR] {
            host.reboot();
            host.clock.set(time);
            assert_eq!(
                host.worker(text).check(KEY).outcome(),
                Outcome::Limited,
                "{text}, {time:?}"
            );
        }
    }
}

/// The wall clock cannot be set here, so the file's clock is instead, before anything is counted.
#[test]
fn the_files_clock_restarts_at_the_wall_clock_but_never_earlier_than_it_was() {
    for (days_ahead, used) in [(-3, 7), (400, 10)] {
        let host = Host::new();
        drop(on_system_clock(&host, "unlimited"));
        let image = Image::read(&host.path()).with_word(LATEST_TIME, 0);
        let offset = image.word(CLOCK_OFFSET).wrapping_add_signed(days_ahead * 86_400_000_000_000);
        image.with_identity_word(CLOCK_OFFSET, offset).write(&host.path());
        let worker = on_system_clock(&host, "1/day burst 10");
        assert!(worker.check_n(KEY, 10).is_allowed());
        let latest = worker.now().max(SystemTime::UNIX_EPOCH.elapsed().unwrap());
        // Another process's clock is set in step to some microseconds.
        let latest = latest - Duration::from_millis(1);
        drop(worker);
        host.reboot();
        let worker = on_system_clock(&host, "1/day burst 10");
        assert!((latest..latest + HOUR).contains(&worker.now()));
        assert_eq!(worker.peek(KEY).used(), used);
    }
}

#[test]
fn a_reset_or_an_unblock_after_a_growth_stays() {
    for grower_has_died in [false, true] {
        let host = Host::new();
        let (grower, other) = (host.worker("1/day"), host.worker("1/day"));
        for key in keys(1000) {
            assert!(grower.check(&key).is_allowed());
            grower.block_for(&key, HOUR).unwrap();
        }
        drop(grower);
        if grower_has_died {
            let file = fs::File::options().write(true).open(host.path()).unwrap();
            for offset in [0, 1].map(flushed_level) {
                std::os::unix::fs::FileExt::write_all_at(&file, &[0; 8], offset as u64).unwrap();
            }
        }
        for key in keys(500) {
            other.reset(&key);
            other.unblock(&key);
        }
        drop(other);
        host.reboot();
        let worker = host.worker("1/day");
        for (index, key) in keys(1000).enumerate() {
            let due = if index < 500 { (Outcome::Allowed, 0) } else { (Outcome::Blocked, 1) };
            let decision = worker.peek(&key);
            assert_eq!((decision.outcome(), decision.used()), due, "{key}, {grower_has_died}");
        }
    }
}

#[test]
fn a_table_that_was_full_keeps_every_key() {
    let host = Host::new();
    let open = || host.builder("1/day").max_keys(3000).build().unwrap();
    let worker = open();
    let admitted: Vec<_> = keys(9000).filter(|key| worker.check(key).is_allowed()).collect();
    assert!(admitted.len() < 9000);
    drop(worker);
    for _ in 0..2 {
        host.reboot();
        let worker = open();
        assert!(admitted.iter().all(|key| worker.check(key).outcome() == Outcome::Limited));
    }
}

#[test]
fn the_new_file_has_the_old_ones_mode_and_a_link_still_leads_to_it() {
    let host = Host::new();
    assert!(host.worker("1/day").check(KEY).is_allowed());
    let target = host.directory.path().join("target");
    fs::rename(host.path(), &target).unwrap();
    std::os::unix::fs::symlink(&target, host.path()).unwrap();
    fs::set_permissions(&target, Permissions::from_mode(0o660)).unwrap();
    host.reboot();
    assert!(!host.worker("1/day").check(KEY).is_allowed());
    assert!(host.path().is_symlink() && host.files().len() == 2);
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o7777, 0o660);
}

#[test]
fn a_copy_whose_maker_died_is_put_in_place_or_made_again_if_it_is_gone() {
    for is_gone in [false, true] {
        let host = Host::new();
        assert!(host.worker("5/day").check(KEY).is_allowed());
        let old = Image::read(&host.path());
        assert!(host.worker("5/day").check(KEY).is_allowed());
        let successor = old.word(BOOT) >> 32 << 32 | 7;
        if !is_gone {
            fs::rename(host.path(), host.path().with_extension(format!("table.{successor:016x}")))
                .unwrap();
        }
        old.with_word(SUCCESSOR, successor).rebooted().write(&host.path());
        assert_eq!(host.worker("5/day").peek(KEY).used(), if is_gone { 1 } else { 2 });
        assert_eq!(host.files(), ["limits.table"]);
    }
}

/// A disk on which each sector is as in any of `images`, the first of which was flushed. Only the
/// lists past the first page are always the latest, since they are flushed as they change.
fn after_power_cut(images: &[Image], random: &mut fastrand::Rng) -> Image {
    let (flushed, last) = (&images[0], images.last().unwrap());
    let (mut disk, sector) = (last.clone(), if random.bool() { PAGE } else { 512 });
    let first_page = random.choice(images).unwrap();
    disk.0[..PAGE].copy_from_slice(&first_page.0[..PAGE]);
    disk.0.truncate(random.choice(images).unwrap().0.len().max(first_page.0.len()));
    for start in (HEADER_BYTES..disk.0.len()).step_by(sector) {
        let written = random.choice(images).unwrap().0.get(start..start + sector);
        disk.0[start..][..sector].copy_from_slice(written.unwrap_or(&[0; PAGE][..sector]));
    }
    // No later flush of a growth has ended, or these sectors could not be as old.
    let unflushed = |disk: Image, offset| disk.with_word(offset, flushed.word(offset));
    [0, 1].map(flushed_level).into_iter().fold(disk, unflushed).rebooted()
}

#[test]
fn after_a_power_cut_the_file_has_at_least_what_was_flushed() {
    const KEYS: usize = 2000;
    let mut growths = 0;
    for seed in 0..10 {
        let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(seed));
        let (worker, mut used) = (host.worker("100/day"), vec![0; KEYS]);
        let mut charge = |used: &mut [u64], rate: usize| {
            let under = worker.under(policy(&format!("{}/day burst 100", 100 + rate)));
            for _ in 0..random.usize(1..700) {
                let key = random.usize(..KEYS);
                used[key] += u64::from(under.check(&key.to_string()).is_allowed());
            }
        };
        charge(&mut used, 0);
        worker.block_for(KEY, HOUR).unwrap();
        worker.flush().unwrap();
        let (flushed, mut images) = (used.clone(), vec![Image::read(&host.path())]);
        for rate in 1..5 {
            charge(&mut used, rate);
            keys(100).for_each(|key| worker.block_for(&format!("{rate}/{key}"), HOUR).unwrap());
            images.push(Image::read(&host.path()));
        }
        drop(worker);
        growths += images[4].level(1) - images[0].level(1);
        for cut in [2, 3, 5, 5] {
            after_power_cut(&images[..cut], &mut random).write(&host.path());
            let worker = host.worker("100/day");
            for (index, key) in keys(KEYS).enumerate() {
                let found = worker.peek(&key).used();
                assert!((flushed[index]..=used[index]).contains(&found), "seed {seed}, key {key}");
            }
            assert_eq!(worker.peek(KEY).retry_after(), Some(HOUR));
        }
    }
    assert!(growths >= 10);
}
