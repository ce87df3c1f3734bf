//! Policy text, calendar windows and tier files.

use serde_json::json;

use crate::run::{assert_has, file, replay, table};

/// One column of `--decisions`, joined by spaces.
fn column(name: &str, args: &[&str], log: &str) -> String {
    let run = replay(&[args, &["--decisions"]].concat(), log);
    assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""));
    let mut rows = run.stdout.lines().map(|row| row.split(',').collect::<Vec<_>>());
    let index = rows.next().unwrap().iter().position(|cell| *cell == name).unwrap();
    rows.map(|row| row[index]).collect::<Vec<_>>().join(" ")
}

#[test]
fn policies_read_as_people_type_them() {
    for (text, allowed) in [
        ("10r/s", 10),
        ("12r/m", 12),
        ("10 req/s", 10),
        ("10/s burst=20", 20),
        ("0.5/s", 1),
        ("10/1m30s", 10),
        ("1MB/s burst 0.025kB", 25),
    ] {
        let report = replay(&["-p", text, "--json"], table([(1, "a"); 30])).json();
        assert_eq!(report["policies"][0]["requests_allowed"], allowed, "{text}");
    }
    assert_has(&replay(&["-p", "10/minute;4/second"], "").error(), &["repeat --policy"]);
}

#[test]
fn a_month_turns_by_the_logs_own_times() {
    let times = ["1996-01-31T23:59:59Z", "1996-02-01T00:00:00Z", "1996-02-29T23:59:59Z"];
    let log = table(times.iter().chain(&["1996-03-01T00:00:00Z"]).map(|time| (time, "a")));
    assert_eq!(column("allowed", &["-p", "1/month"], &log), "true true false true");
    assert_eq!(column("retry_after_ns", &["-p", "1/month"], &log).trim(), "1000000000");
}

#[test]
fn a_day_in_a_zone_can_have_25_hours() {
    let times = ["2090-10-28T22:00:00Z", "2090-10-29T22:59:59Z", "2090-10-29T23:00:00Z"];
    let log = table(times.map(|time| (time, "a")));
    let policy = ["-p", "fixed-window 1/day in Europe/Paris"];
    assert_eq!(column("allowed", &policy, &log), "true false true");
}

const TIERS: &str = r#"
default = "free"
keep_usage = true

[tiers]
free = { policy = "1/s", block_when_limited = "1min" }
paid = { policy = "leaky-bucket 1/s queue 2", max_keys = 10 }

[keys]
ann = "paid"
bob = "2/h"
"2001:DB8::1" = "blocked"
"#;

#[test]
fn a_tier_file_routes_keys_and_blocks_them() {
    let tiers = ["--tiers", &file("tiers.toml", format!("\u{feff}{TIERS}"))];
    let lockout = table([(0, "x"), (0, "x"), (59, "x"), (60, "x")]);
    assert_eq!(column("allowed", &tiers, &lockout), "true false false true");
    assert_eq!(column("allowed", &tiers, &table([(0, "bob"); 3])), "true true false");
    assert_eq!(column("delay_ns", &tiers, &table([(0, "ann"); 2])), "0 1000000000");
    assert_eq!(column("allowed", &tiers, "time,ip\n0,2001:db8::2\n0,2001:db9::2"), "false true");
}

#[test]
fn a_tier_file_is_compared_with_policies() {
    let path = file("compared.toml", TIERS);
    let log = table([(0, "ann"), (0, "ann"), (0, "x")]);
    let report = replay(&["--tiers", &path, "-p", "1/s", "--json"], log).json();
    let [policy, tiers] = [0, 1].map(|index| &report["policies"][index]);
    assert_eq!((&policy["requests_refused"], &policy["delay"]), (&json!(1), &json!(null)));
    assert_eq!(tiers["policy"], format!("tiers {path}"));
    assert_eq!((&tiers["requests_refused"], &tiers["max_keys"]), (&json!(0), &json!(5_000_010)));
    assert_eq!(tiers["delay"]["requests_delayed"], 1);
}

#[test]
fn a_full_tier_is_never_silent() {
    for (when_full, warning) in [("refuse", "for lack of room"), ("evict-least-used", "eviction")] {
        let tier = format!("policy = '1/h'\nmax_keys = 8\nwhen_full = '{when_full}'");
        let path = file(when_full, format!("default = 'all'\n[tiers.all]\n{tier}"));
        let run = replay(&["--tiers", &path], table((0..500).map(|key| (1, key))));
        assert_has(&run.stderr, &[warning, "`max_keys` in the file"]);
    }
}

#[test]
fn a_bad_tier_file_names_the_cause() {
    let misspelt = file("misspelt.toml", TIERS.replace("1min", "a while"));
    for (args, parts) in [
        (&["--tiers", &misspelt][..], &["misspelt.toml", "line 6", "block_when_limited"][..]),
        (&["--tiers", "no-such.toml"], &["no-such.toml"]),
        (&["--tiers", &file("one.toml", TIERS), "-p", "1/s", "--decisions"], &["one --policy"]),
        (&[], &["--policy"]),
    ] {
        assert_has(&replay(args, table([(1, "a")])).error(), parts);
    }
}
