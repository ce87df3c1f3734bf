//! A shared file at the edges: its header, its repair after a reboot, and its first waiter.

use dripgate::{Error, ErrorKind, Limiter};

use crate::in_a_file::File;
use crate::in_a_file::image::*;
use crate::rig::{Expect, KEY, of, policy, seconds};
use crate::task::Task;

impl File {
    fn try_open(&self, text: &str) -> Result<Limiter<str>, Error> {
        self.builder(text).max_keys(64).build()
    }

    /// The file once `KEY` has used `cost` more.
    fn after_check(&self, cost: u64) -> Image {
        self.open("10/h").check_n(KEY, cost).passes();
        Image::read(&self.path())
    }
}

#[test]
fn damage_that_no_checksum_shows_is_refused_with_its_place() {
    let file = File::new();
    for count in 1..4 {
        file.open("10/h").under(of("N/d", count)).check(KEY).passes();
    }
    let good = Image::read(&file.path());
    for (image, cause) in [
        (good.clone().with_number(RESERVED_PAGES, 274).rebooted(), "its header"),
        (good.clone().with_word(POLICIES + 16, 0), "its list of policies"),
        (good.with_word(table(1), 0), "its list of tables"),
    ] {
        image.write(&file.path());
        let message = file.try_open("10/h").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_process_notes_the_time_when_it_closes_the_file() {
    let (file, noted) = (File::new(), |file: &File| Image::read(&file.path()).number(LATEST_TIME));
    let (limiter, before) = (file.open("1/s"), noted(&file));
    file.1.advance(seconds(1e10));
    drop(limiter);
    assert!(noted(&file) > before);
}

#[test]
fn after_a_power_cut_a_key_that_is_twice_in_one_level_keeps_the_larger_debt() {
    for order in [[0, 1], [1, 0]] {
        let file = File::new();
        let images = [file.after_check(3), file.after_check(5)];
        let mut disk = images[1].clone();
        let slot = disk.array(1, 2).step_by(16).find(|it| disk.word(*it) != 0).unwrap();
        for (place, from) in [slot, slot + 16].into_iter().zip(order) {
            disk.0[place..][..16].copy_from_slice(&images[from].0[slot..][..16]);
        }
        disk.rebooted().write(&file.path());
        assert_eq!(file.open("10/h").peek(KEY).used(), 8);
    }
}

#[test]
fn a_replaced_file_names_the_boot_of_its_successor() {
    let file = File::new();
    let (image, old) = (file.after_check(1), file.0.path().join("old"));
    let boot = image.word(BOOT);
    image.rebooted().write(&file.path());
    std::fs::hard_link(file.path(), &old).unwrap();
    file.open("10/h");
    assert_eq!(Image::read(&old).word(SUCCESSOR) >> 32, boot >> 32);
}

#[test]
fn a_successor_that_cannot_be_put_in_place_is_an_error() {
    let file = File::new();
    let image = file.after_check(1);
    let successor = image.word(BOOT) >> 32 << 32 | 7;
    std::fs::create_dir(file.path().with_extension(format!("{successor:016x}"))).unwrap();
    image.with_word(SUCCESSOR, successor).rebooted().write(&file.path());
    assert_eq!(file.try_open("10/h").unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_receipt_outlasts_a_change_of_policy() {
    let file = File::new();
    let limiter = file.open("10/h");
    file.1.advance(seconds(9_000.0));
    let receipt = limiter.acquire(KEY, 5).unwrap();
    limiter.set_policy(policy("20/h")).unwrap();
    receipt.refund();
    limiter.peek(KEY).passes().leaving(20);
}

#[test]
fn a_late_refund_of_more_than_the_burst_takes_nothing_from_another_process() {
    let file = File::new();
    let [ours, theirs] = [(); 2].map(|()| file.open("1/s burst 4"));
    let receipt = ours.reserve(KEY, 10).unwrap();
    file.1.advance(seconds(11.0));
    theirs.acquire(KEY, 4).unwrap().settle(3);
    receipt.refund();
    ours.peek(KEY).passes().leaving(1);
}

#[test]
fn waiters_keep_their_turns_through_what_does_not_delay_them() {
    let events: [fn([&Limiter<str>; 2]); 3] = [
        |[ours, _]| ours.block_for(KEY, seconds(1.0)).unwrap(),
        |[_, theirs]| {
            theirs.charge(KEY, 1).passes();
            theirs.credit(KEY, 1);
        },
        |[ours, _]| ours.under(policy("1/s burst 30")).acquire(KEY, 1).unwrap().refund(),
    ];
    for (index, event) in events.into_iter().enumerate() {
        let file = File::new();
        let [ours, theirs] = [(); 2].map(|()| file.open("1/s burst 4"));
        ours.check_n(KEY, 4).passes();
        let waiters = [4.0, 8.0].map(|it| Task::queued(ours.wait(KEY, 4).within(seconds(it))));
        event([&ours, &theirs]);
        for mut waiter in waiters {
            for _ in 0..4 {
                let early = waiter.result();
                assert!(early.is_none(), "{index}: {early:?}");
                file.1.advance(seconds(1.0));
            }
            assert!(waiter.result().unwrap().is_ok(), "{index}");
        }
    }
}

#[test]
fn a_wait_is_not_refused_because_of_waiters_whose_turns_have_passed() {
    let file = File::new();
    let limiter = file.open("1/s burst 4");
    limiter.check_n(KEY, 4).passes();
    let _unpolled = [(); 3].map(|()| Task::queued(limiter.wait(KEY, 4)));
    file.1.advance(seconds(20.0));
    assert!(Task::new(limiter.wait(KEY, 4).within(seconds(0.0))).result().unwrap().is_ok());
}
