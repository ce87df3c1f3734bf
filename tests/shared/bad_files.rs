//! A file that is not a whole shared table is refused with its cause, and stays as it is.

use std::time::Duration;

use dripgate::{ErrorKind, Limiter, Outcome};

use crate::host::{Host, KEY, keys};
use crate::image::*;

/// It has two policies, and its table has grown.
fn good_file(host: &Host) -> Image {
    let workers = [host.worker("2/day"), host.worker("1/day")];
    assert!(keys(1000).all(|key| workers[1].check(&key).is_allowed()));
    drop(workers);
    Image::read(&host.path())
}

#[track_caller]
fn assert_refused(host: &Host, image: &Image, cause: &str) {
    image.write(&host.path());
    for error in [host.builder("1/day").build().err(), Limiter::<str>::open(host.path()).err()] {
        let error = error.expect("the file was opened");
        let message = error.to_string();
        assert!(message.contains(cause) && message.contains("limits.table"), "{message}");
        assert_eq!(error.kind(), ErrorKind::InvalidSharedFile);
    }
    assert!(Image::read(&host.path()) == *image, "the file has changed");
    assert_eq!(host.files(), ["limits.table"]);
}

#[test]
fn an_empty_foreign_or_newer_file_is_refused() {
    let host = Host::new();
    let newer = good_file(&host).with_identity_word(VERSION, 2);
    assert_refused(&host, &newer, "has version 2");
    assert_refused(&host, &Image(newer.0[..16].into()), "has version 2");
    assert_refused(&host, &Image(Vec::new()), "is empty");
    for foreign in [&b"x"[..], b"[limits]\nalice = 10\n", b"dripgate\x02\0\0\0", &[0; 2 << 20]] {
        assert_refused(&host, &Image(foreign.into()), "is not a shared table");
    }
}

#[test]
fn a_path_that_leads_to_no_file_is_refused() {
    let host = Host::new();
    let message = |path| host.builder("1/s").shared(path).build().unwrap_err().to_string();
    assert!(message(host.directory.path().into()).contains("is not a regular file"));
    assert!(message(host.path().join("deeper")).contains("No such file"));
    assert_eq!(Limiter::<str>::open(host.path()).unwrap_err().kind(), ErrorKind::Io);
    assert!(host.files().is_empty());
    std::os::unix::fs::symlink("nowhere", host.path()).unwrap();
    assert!(message(host.path()).contains("a link to nothing"));
}

#[test]
fn a_truncated_file_is_refused() {
    let host = Host::new();
    for good in [good_file(&host), Image::read(&host.path()).rebooted()] {
        let all = good.0.len();
        for length in [8, 12, 16, PAGE, HEADER_BYTES - 1, HEADER_BYTES, all - PAGE, all - 1] {
            assert_refused(&host, &Image(good.0[..length].into()), "is cut short");
        }
    }
}

#[test]
fn a_flipped_bit_in_the_header_is_refused() {
    let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(1));
    let good = good_file(&host);
    let parts = [
        ((BOOT..168).chain(TIERS..TIERS + 8), "damaged in its header"),
        ((table(1)..extent(1, 14)).chain(table(255)..table(255) + 8), "its list of tables"),
        ((POLICIES..POLICIES + 24).chain(RECORDS..RECORDS + RECORD_BYTES), "its list of policies"),
    ];
    for (offsets, cause) in parts {
        for offset in offsets.step_by(8) {
            let flipped = good.clone().with_word(offset, good.word(offset) ^ 1 << random.u32(..64));
            assert_refused(
                &host,
                &if random.bool() || offset < 128 { flipped } else { flipped.rebooted() },
                cause,
            );
        }
    }
    for bit in 0..64 {
        let flipped = good.clone().with_word(LATEST_TIME, good.word(LATEST_TIME) ^ 1 << bit);
        assert_refused(&host, &flipped, "damaged in its header");
    }
}

#[test]
fn a_table_that_names_a_level_which_it_cannot_be_at_is_refused() {
    let host = Host::new();
    let good = good_file(&host);
    let (progress, level) = (good.array(1, 0).start, good.level(1) as u64);
    for wrong in [0, level + 1, 15, 16, u32::MAX.into()] {
        assert_refused(&host, &good.clone().with_word(progress, wrong << 32), "is damaged");
    }
    let unlisted = good.with_number(flushed_level(1), level + 1);
    assert_refused(&host, &unlisted.rebooted(), "its list of tables");
}

#[test]
fn arrays_that_overlap_or_are_about_to_are_refused() {
    let host = Host::new();
    let good = good_file(&host);
    let overlapping = good.clone().with_word(extent(0, 2), good.word(extent(1, 2)));
    assert_refused(&host, &overlapping, "its list of tables");
    let reserved = good.number(RESERVED_PAGES);
    assert_refused(&host, &good.with_number(RESERVED_PAGES, reserved - 1), "its list of tables");
}

#[test]
fn a_policy_that_has_vanished_from_the_list_is_refused() {
    let host = Host::new();
    assert_refused(&host, &good_file(&host).with_word(POLICIES, 0), "its list of policies");

    // After a reboot, a copy that stopped at the gap would lose the keys of every later policy.
    let host = Host::new();
    drop([host.worker("1/h"), host.worker("2/h")]);
    let rebooted = Image::read(&host.path()).rebooted();
    assert_refused(&host, &rebooted.with_word(POLICIES, 0), "its list of policies");
}

#[test]
fn a_clock_at_the_end_of_time_is_refused() {
    let host = Host::new();
    let good = good_file(&host);
    assert_refused(&host, &good.clone().with_identity_word(CLOCK_OFFSET, 1 << 63), "its clock");
    assert_refused(&host, &good.with_number(LATEST_TIME, (1 << 51) - 1).rebooted(), "its clock");
}

#[test]
fn a_record_whose_text_is_of_another_shape_is_not_believed() {
    let host = Host::new();
    assert!(host.worker("fixed-window 5/day").check(KEY).is_allowed());
    let text = u64::from_le_bytes(*b"5/day\0\0\0");
    let image = Image::read(&host.path()).with_word(RECORDS + 32, text);
    image.sealed(RECORDS..RECORDS + RECORD_BYTES).write(&host.path());
    let error = host.builder("fixed-window 5/day").build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSharedFile);
    assert_eq!(host.worker("fixed-window 9/day").check(KEY).used(), 1);
}

/// No checksum can cover the marks. An insert that finds the key only by its own would never end.
#[test]
fn a_table_whose_marks_are_lost_answers_every_call() {
    let host = Host::new();
    let open = || host.builder("1/day").max_keys(1000).build().unwrap();
    let worker = open();
    assert!(keys(1800).filter(|key| worker.check(key).is_allowed()).count() > 1700);
    drop(worker);
    let mut image = Image::read(&host.path());
    let marks = image.array(1, 3);
    image.0[marks].fill(0);
    image.write(&host.path());

    let (worker, (sender, answers)) = (open(), std::sync::mpsc::channel());
    std::thread::spawn(move || sender.send(keys(1800).map(|key| worker.check(&key)).collect()));
    let answers: Vec<_> = answers.recv_timeout(Duration::from_secs(30)).expect("it never ends");
    assert!(answers.iter().filter(|it| it.outcome() == Outcome::Limited).count() > 1600);
}
