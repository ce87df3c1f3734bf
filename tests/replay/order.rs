//! Reordering, late requests and several files.

use crate::run::{assert_has, clean, file, gzip, read, replay, table};

const SECONDS: &str = "--time-format=unix";

#[test]
fn disorder_within_the_window_is_a_stable_sort() {
    for seed in 0..5 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rows: Vec<_> =
            (0..10_000u64).map(|line| (1000 + line / 10 - random.u64(..=60), line)).collect();
        let log = table(rows.clone());
        rows.sort();
        let sorted: Vec<_> = rows.iter().map(|(time, key)| format!("{time} {key} 1")).collect();
        assert_eq!(clean(&[SECONDS], log), sorted, "seed {seed}");
    }
}

#[test]
fn a_late_request_is_decided_and_reported() {
    let log = table([(100, "a"), (200, "b"), (140, "edge"), (90, "late"), (201, "c")]);
    let run = read(&[], &log);
    assert_eq!(run.requests(), ["100 a 1", "140 edge 1", "140 late 1", "200 b 1", "201 c 1"]);
    assert_has(&run.stderr, &["1 request came late", "--reorder-window 110s", "line 5: "]);

    let late = &replay(&["-p", "1/s", "--json"], &log).json()["late"];
    assert_eq!((&late["count"], &late["first"][0]["line"]), (&1.into(), &5.into()));
    for window in ["110", "110s", "2min", "1d"] {
        assert_eq!(clean(&["--reorder-window", window], &log)[0], "90 late 1");
    }
}

#[test]
fn a_full_buffer_lets_the_oldest_go_and_says_so() {
    let log = table([(11, "a"), (12, "b"), (13, "c"), (10, "d")]);
    assert_eq!(clean(&["--reorder-limit", "3"], &log)[0], "10 d 1");
    let run = read(&["--reorder-limit", "2"], &log);
    assert_eq!(run.requests(), ["11 a 1", "11 d 1", "12 b 1", "13 c 1"]);
    assert_has(&run.stderr, &["1 request came late", "pass a higher --reorder-limit"]);
}

#[test]
fn one_wrong_date_makes_no_other_line_late() {
    let log = table([(10, "a"), (900_000, "wrong"), (12, "c"), (11, "b")]);
    assert_eq!(clean(&[SECONDS], log), ["10 a 1", "11 b 1", "12 c 1", "900000 wrong 1"]);
    let decades = read(&[], table([(0, "wrong"), (1_700_000_000, "a")]));
    assert_has(&decades.stderr, &["exact for only 10 years"]);
}

#[test]
fn files_are_merged_by_time() {
    let new = file("merge.log", table([(5000, "c"), (9000, "e")]));
    let old = file("merge.log.1.gz", gzip(table([(1, "a"), (2, "b")])));
    let empty = file("merge.empty", "");
    let requests = clean(&[SECONDS, &new, &empty, "-", &old], "{\"ts\":7000,\"key\":\"d\"}");
    assert_eq!(requests, ["1 a 1", "2 b 1", "5000 c 1", "7000 d 1", "9000 e 1"]);
}

#[test]
fn the_advised_window_is_enough() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut logs = vec![vec![10_000, 10_001, 20_000, 0]];
    logs.extend(
        (0..60).map(|_| (0..7).map(|_| random.u64(..12) * 1900 + random.u64(..3)).collect()),
    );
    for mut times in logs {
        let log = table(times.iter().map(|time| (time, "a")));
        let warning = read(&[SECONDS], &log).stderr;
        let advised =
            warning.split_whitespace().skip_while(|word| *word != "--reorder-window").nth(1);
        times.sort();
        let sorted: Vec<_> = times.iter().map(|time| format!("{time} a 1")).collect();
        assert_eq!(
            clean(&[SECONDS, "--reorder-window", advised.unwrap_or("60s")], &log),
            sorted,
            "{log}"
        );
    }
}
