//! Processes that race, die and stand still. The seed picks a moment, and the scheduler blurs it.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use dripgate::Outcome;
use fastrand::Rng;

use crate::host::{Host, keys};
use crate::image::Image;
use crate::process::{Job, Mishap, Process};

const LIMIT: u64 = 3;

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("CRASH_SEEDS").map_or(16, |seeds| seeds.parse().unwrap())
}

/// Each brings a rate of its own, and some a table, so that the file's lists are raced for too.
fn job(host: &Host, keys: usize, random: &mut Rng) -> Job {
    let job = Job::new(host, &format!("{}/day burst {LIMIT}", random.u32(1..4)), keys);
    Job { max_keys: (random.u32(..5) == 0).then_some(2 * keys), ..job }
}

fn start(jobs: &[Job]) -> Vec<Process> {
    let mut processes: Vec<_> = jobs.iter().map(Process::new).collect();
    processes.iter_mut().for_each(Process::release);
    processes
}

/// Each key has used what it had `before` and was admitted, and at most the calls that were cut off.
#[track_caller]
fn assert_counts(host: &Host, count: usize, before: u64, processes: &[Process], seed: u64) {
    let journals: Vec<_> = processes.iter().map(Process::outcomes).collect();
    let reader = host.worker("1/day burst 3");
    for (index, key) in keys(count).enumerate() {
        let told = |outcome| journals.iter().filter(|it| it.get(index) == Some(&outcome)).count();
        let cut_off = journals.iter().filter(|it| it.len() == index).count() as u64;
        let (admitted, used) = (before + told(Outcome::Allowed) as u64, reader.peek(&key).used());
        let least = if told(Outcome::Limited) > 0 { LIMIT.max(admitted) } else { admitted };
        assert!(
            (least..=LIMIT.min(admitted + cut_off)).contains(&used)
                && told(Outcome::TableFull) == 0,
            "seed {seed}, key {key}: {used} used, {admitted} admitted, {cut_off} cut off"
        );
    }
    assert_eq!(reader.stats().keys_in_debt, count, "seed {seed}: a key has two slots");
}

/// Three processes meet a mishap. A fourth must get through, and then those that were stopped go on.
fn survive(host: &Host, (count, before): (usize, u64), seed: u64, moment: fn(&mut Rng) -> Mishap) {
    let mut random = Rng::with_seed(seed);
    let mishaps = [0; 3].map(|_| moment(&mut random));
    let jobs = mishaps.map(|it| Job { mishap: Some(it), ..job(host, count, &mut random) });
    let (mut processes, mut survivor) =
        (start(&jobs), Process::new(&job(host, count, &mut random)));
    if random.bool() {
        survivor.release();
    }
    processes.iter_mut().for_each(Process::meet_mishap);
    survivor.finish().unwrap();
    assert_eq!(survivor.outcomes().len(), count);
    processes.push(survivor);
    assert_counts(host, count, before, &processes, seed);
    for process in &mut processes[..3] {
        process.resume();
        process.finish().unwrap();
    }
    assert_counts(host, count, before, &processes, seed);
    host.reboot();
    assert_counts(host, count, before, &processes, seed);
}

fn while_opening(random: &mut Rng) -> Mishap {
    let most = 1 << random.u32(7..15);
    Mishap { is_killed: random.bool(), key: None, delay: Duration::from_micros(random.u64(..most)) }
}

#[test]
fn a_process_that_dies_or_stops_while_it_creates_the_file_harms_nobody() {
    for seed in seeds() {
        let host = Host::new();
        survive(&host, (100, 0), seed, while_opening);
        assert_eq!(host.files(), ["limits.table"]);
    }
}

#[test]
fn a_process_that_dies_or_stops_while_it_charges_and_grows_the_table_harms_nobody() {
    for seed in seeds() {
        survive(&Host::new(), (2000, 0), seed, |random| Mishap {
            is_killed: random.bool(),
            key: Some(random.usize(..1700)),
            delay: Duration::from_micros(random.u64(..500)),
        });
    }
}

#[test]
fn a_process_that_dies_or_stops_while_it_replaces_the_file_after_a_reboot_harms_nobody() {
    for seed in seeds() {
        let host = Host::new();
        let worker = host.worker("1/day burst 3");
        assert!(keys(600).all(|key| worker.check(&key).is_allowed()));
        drop(worker);
        host.reboot();
        survive(&host, (600, 1), seed, while_opening);
    }
}

#[test]
fn processes_that_race_to_create_the_file_share_one_that_only_its_owner_can_read() {
    for seed in seeds() {
        let host = Host::new();
        let mut processes = start(&vec![Job::new(&host, "1/day burst 3", 300); 6]);
        processes.iter_mut().for_each(|process| process.finish().unwrap());
        assert_counts(&host, 300, 0, &processes, seed);
        assert_eq!(host.files(), ["limits.table"]);
        assert_eq!(host.path().metadata().unwrap().permissions().mode() & 0o7777, 0o600);
        assert!(Image::read(&host.path()).level(1) > 0, "the table has not grown");
    }
}
