//! Saves on disk, which no limiter overwrites without having read them.

use std::path::{Path, PathBuf};

use dripgate::{ErrorKind, Limiter, Saveable};

use super::{START, build, clock_at};
use crate::rig::KEY;

/// An empty folder, which is removed with it.
struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let name = format!("{name}-{}", std::process::id());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0);
    }
}

fn unrestored() -> Limiter<str> {
    build("100/h", &clock_at(START))
}

fn started(path: &Path) -> Limiter<str> {
    let limiter = unrestored();
    limiter.restore_file(path).unwrap();
    limiter
}

fn spend_and_save(path: &Path, cost: u64) {
    let limiter = started(path);
    assert!(limiter.check_n(KEY, cost).is_allowed());
    limiter.save_file(path).unwrap();
}

#[test]
fn a_limiter_that_never_restored_leaves_a_good_save_alone() {
    let folder = Folder::new("unrestored");
    let path = folder.0.join("state");
    spend_and_save(&path, 60);
    let forgetful = unrestored();
    for _ in 0..2 {
        let error = forgetful.save_file(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SaveConflict);
        assert!(error.to_string().contains("restore_file"), "{error}");
        assert!(forgetful.check("other").is_allowed());
    }
    assert_eq!(started(&path).peek(KEY).used(), 60);
}

#[test]
fn a_limiter_whose_restore_failed_leaves_the_save_alone() {
    let folder = Folder::new("failed");
    let path = folder.0.join("state");
    spend_and_save(&path, 60);
    let reshaped = build("sliding-log 100/h", &clock_at(START));
    assert_eq!(reshaped.restore_file(&path).unwrap_err().kind(), ErrorKind::CannotCarryOver);
    assert_eq!(reshaped.save_file(&path).unwrap_err().kind(), ErrorKind::SaveConflict);
    assert_eq!(started(&path).peek(KEY).used(), 60);
}

#[test]
fn finding_no_save_at_one_path_gives_no_right_to_overwrite_another() {
    let folder = Folder::new("mistyped");
    let path = folder.0.join("state");
    spend_and_save(&path, 60);
    let mistaken = started(&folder.0.join("stale"));
    assert_eq!(mistaken.save_file(&path).unwrap_err().kind(), ErrorKind::SaveConflict);
    assert_eq!(started(&path).peek(KEY).used(), 60);
}

#[test]
fn a_limiter_may_save_again_where_it_saved_first() {
    let folder = Folder::new("again");
    let (path, limiter) = (folder.0.join("state"), unrestored());
    for used in 1..3 {
        assert!(limiter.check(KEY).is_allowed());
        limiter.save_file(&path).unwrap();
        assert_eq!(started(&path).peek(KEY).used(), used);
    }
}

#[test]
fn of_two_that_share_a_file_the_second_keeps_the_higher_usage_and_says_so_once() {
    let folder = Folder::new("overlap");
    let path = folder.0.join("state");
    spend_and_save(&path, 10);
    let [first, second] = [(); 2].map(|()| started(&path));
    for (limiter, costs) in [(&first, [50, 7, 0]), (&second, [20, 9, 4])] {
        [KEY, "a", "b"].iter().zip(costs).for_each(|(key, cost)| _ = limiter.check_n(key, cost));
    }
    let used = || [KEY, "a", "b"].map(|key| started(&path).peek(key).used());
    first.save_file(&path).unwrap();
    let error = second.save_file(&path).unwrap_err();
    assert_eq!((error.kind(), used()), (ErrorKind::SaveConflict, [60, 9, 4]));
    assert!(error.to_string().contains("shared file"), "{error}");

    assert!(first.check_n(KEY, 5).is_allowed());
    assert_eq!(first.save_file(&path).unwrap_err().kind(), ErrorKind::SaveConflict);
    assert!(second.check("b").is_allowed());
    second.save_file(&path).unwrap();
    assert_eq!(used(), [65, 9, 5]);
}

#[cfg(unix)]
#[test]
fn a_link_stays_and_its_target_is_written_even_the_first_time() {
    let folder = Folder::new("link");
    let (link, target) = (folder.0.join("link"), folder.0.join("volume/state"));
    std::fs::create_dir(folder.0.join("volume")).unwrap();
    std::os::unix::fs::symlink("volume/state", &link).unwrap();
    for used in [3, 6] {
        spend_and_save(&link, 3);
        assert!(link.is_symlink());
        assert_eq!(started(&target).peek(KEY).used(), used);
    }
}

#[test]
fn calls_that_store_nothing_do_not_stop_a_restore() {
    let folder = Folder::new("peek");
    let (path, limiter) = (folder.0.join("state"), unrestored());
    spend_and_save(&path, 60);
    assert_eq!(limiter.peek(KEY).used(), 0);
    limiter.credit(KEY, 1);
    limiter.reset(KEY);
    limiter.unblock(KEY);
    assert_eq!(limiter.restore_file(&path).unwrap().unwrap().restored, 1);
    assert_eq!(limiter.peek(KEY).used(), 60);
}

#[test]
fn a_file_that_cannot_be_read_is_replaced_only_after_a_restore_has_reported_it() {
    let folder = Folder::new("unreadable");
    let (path, limiter) = (folder.0.join("state"), unrestored());
    let mut cut_short = Vec::new();
    limiter.save(&mut cut_short).unwrap();
    cut_short.pop();
    for content in [b"someone's notes".to_vec(), cut_short] {
        let limiter = unrestored();
        std::fs::write(&path, &content).unwrap();
        assert_eq!(limiter.save_file(&path).unwrap_err().kind(), ErrorKind::SaveConflict);
        assert_eq!(std::fs::read(&path).unwrap(), content);

        assert_eq!(limiter.restore_file(&path).unwrap_err().kind(), ErrorKind::InvalidSave);
        limiter.save_file(&path).unwrap();
        assert!(unrestored().restore_file(&path).unwrap().is_some());
    }
}

/// Two limiters that have started from `path` each spend on a key of their own, and save.
fn assert_both_save(path: &Path, [first, second]: [Limiter<str>; 2]) {
    assert!(first.check_n("a", 30).is_allowed() && second.check_n("b", 40).is_allowed());
    first.save_file(path).unwrap();
    assert!(second.save_file(path).unwrap_err().to_string().contains("the save is made"));
    second.save_file(path).unwrap();
    assert_eq!(["a", "b"].map(|key| started(path).peek(key).used()), [30, 40]);
}

#[test]
fn two_that_start_at_once_with_no_file_merge_their_saves() {
    let folder = Folder::new("together");
    for round in 0..10 {
        let (path, gun) = (folder.0.join(round.to_string()), std::sync::Barrier::new(2));
        let start = || {
            let limiter = unrestored();
            gun.wait();
            assert_eq!(limiter.restore_file(&path).unwrap(), None);
            limiter
        };
        let both = std::thread::scope(|scope| {
            [scope.spawn(start), scope.spawn(start)].map(|thread| thread.join().unwrap())
        });
        assert!(!path.exists());
        assert_both_save(&path, both);
    }
}

#[test]
fn two_that_start_from_a_file_with_no_usage_merge_their_saves() {
    let folder = Folder::new("no-usage");
    let [idle, recovered, damaged] = ["idle", "recovered", "damaged"].map(|it| folder.0.join(it));
    unrestored().save_file(&idle).unwrap();
    assert_both_save(&idle, [started(&idle), started(&idle)]);

    let running = unrestored();
    running.acquire(KEY, 1).unwrap().refund();
    running.save_file(&recovered).unwrap();
    // A save in between, from a process that has had no call, passes the seed on.
    started(&recovered).save_file(&recovered).unwrap();
    assert_both_save(&recovered, [running, started(&recovered)]);

    std::fs::write(&damaged, "dripgate").unwrap();
    let both = [unrestored(), unrestored()];
    assert!(both.iter().all(|limiter| limiter.restore_file(&damaged).is_err()));
    assert_both_save(&damaged, both);
}

#[test]
fn after_finding_no_file_a_limiter_can_restore_another() {
    let folder = Folder::new("backup");
    let backup = folder.0.join("backup");
    spend_and_save(&backup, 60);
    let limiter = started(&folder.0.join("state"));
    assert_eq!(limiter.restore_file(&backup).unwrap().unwrap().restored, 1);
    assert_eq!(limiter.peek(KEY).used(), 60);
}
