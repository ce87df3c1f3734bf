//! A disk without room is an error or a full table, and loses nothing.

use std::process::Command;

use dripgate::Outcome;

use crate::host::{Host, keys};
use crate::image::{HEADER_BYTES, Image, PAGE};
use crate::process::{Job, Process};

const KEYS: usize = 4000;
/// Enough for a new file, and for its table to grow a few times.
const SOME_ROOM: usize = HEADER_BYTES + 20 * PAGE;

/// A process whose files cannot pass this size.
fn limited(job: &Job, bytes: usize) -> Process {
    let mut shell = Command::new("sh");
    let script = format!("trap '' XFSZ; ulimit -f {}; exec \"$@\"", bytes / 512);
    shell.args(["-c", &script, "sh"]);
    Process::through(shell, job)
}

/// A process that has a file system of this size to itself, if the system allows that.
fn on_small_disk(host: &Host, bytes: usize) -> Option<Process> {
    let unshare = || {
        let mut unshare = Command::new("unshare");
        let script = format!("mount -t tmpfs -o size={bytes} none \"$0\" && exec \"$@\"");
        unshare
            .args(["--map-root-user", "--mount", "sh", "-c", &script])
            .arg(host.directory.path());
        unshare
    };
    let is_allowed = unshare().arg("true").output().is_ok_and(|it| it.status.success());
    is_allowed.then(|| Process::through(unshare(), &Job::new(host, "1/day", KEYS)))
}

#[track_caller]
fn assert_table_filled(process: &mut Process) -> Vec<Outcome> {
    process.finish().unwrap();
    let outcomes = process.outcomes();
    assert_eq!(outcomes.len(), KEYS);
    assert!(outcomes[..500].iter().all(|it| *it == Outcome::Allowed));
    assert!(outcomes.contains(&Outcome::TableFull) && !outcomes.contains(&Outcome::Limited));
    outcomes
}

#[test]
fn creation_without_room_is_an_error_and_succeeds_once_there_is_room() {
    for bytes in (0..8).map(|pages| HEADER_BYTES + pages * PAGE).chain([PAGE]) {
        let host = Host::new();
        let complaint = limited(&Job::new(&host, "1/day", 1), bytes).finish().unwrap_err();
        assert!(complaint.contains("Io: ") && complaint.contains("File too large"), "{complaint}");
        assert_eq!(host.files().len(), usize::from(bytes >= HEADER_BYTES));
        assert!(host.worker("1/day").check("0").is_allowed());
    }
}

#[test]
fn growth_without_room_is_a_full_table_and_goes_on_once_there_is_room() {
    for is_rebooted in [false, true] {
        let host = Host::new();
        let told = assert_table_filled(&mut limited(&Job::new(&host, "1/day", KEYS), SOME_ROOM));
        if is_rebooted {
            host.reboot();
        }
        let worker = host.worker("1/day");
        for (key, told) in keys(KEYS).zip(told) {
            let due = if told == Outcome::Allowed { Outcome::Limited } else { Outcome::Allowed };
            assert_eq!(worker.check(&key).outcome(), due, "key {key}");
        }
    }
}

#[test]
fn without_room_for_the_copy_after_a_reboot_the_old_file_stays() {
    let host = Host::new();
    Process::new(&Job::new(&host, "1/day", KEYS)).finish().unwrap();
    host.reboot();
    let before = Image::read(&host.path());
    let complaint = limited(&Job::new(&host, "1/day", 1), SOME_ROOM).finish().unwrap_err();
    assert!(complaint.contains(" room "), "{complaint}");
    assert!(Image::read(&host.path()) == before);
    assert_eq!(host.files(), ["limits.table"]);
    assert_eq!(host.worker("1/day").stats().keys_in_debt, KEYS);
}

#[test]
fn a_file_system_that_is_really_full_raises_no_signal() {
    let host = Host::new();
    for bytes in [PAGE, HEADER_BYTES + PAGE] {
        let Some(mut process) = on_small_disk(&host, bytes) else {
            return eprintln!("skipped: this user cannot mount a file system");
        };
        let complaint = process.finish().unwrap_err();
        assert!(complaint.contains("Io: ") && complaint.contains("No space left"), "{complaint}");
    }
    assert_table_filled(&mut on_small_disk(&host, SOME_ROOM).unwrap());
}
