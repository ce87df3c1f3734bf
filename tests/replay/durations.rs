//! Logs that are stamped when a request ends.

use crate::run::{assert_has, clean, read, replay};
use crate::servers::{BY_CLIENT, ENVOY};

#[test]
fn downloads_that_start_together_are_decided_together() {
    let line = |took| format!(r#"{{"msec":{},"ip":"a","request_time":{took}}}"#, 100 + took);
    let log = [1, 3, 5, 7, 9].map(line).join("\n");
    let at_end = replay(&["-p", "2/s", "--json"], &log);
    assert_eq!(at_end.json()["policies"][0]["requests_refused"], 0);
    assert_has(&at_end.stderr, &["--duration request_time"]);
    let at_start = replay(&["-p", "2/s", "--json", "--duration", "request_time"], &log);
    assert_eq!(at_start.json()["policies"][0]["requests_refused"], 3);
    assert_eq!(at_start.stderr, "");
}

#[test]
fn the_unit_comes_from_the_value_the_flag_or_the_name() {
    for (name, value, unit) in [
        ("took", "1500ms", &["--duration-unit", "ns"][..]),
        ("took", "1.5s", &[]),
        ("took_ms", "1500000", &["--duration-unit", "us"]),
        ("took_ms", "1500", &[]),
        ("Took (us)", "1500000", &[]),
        ("time-taken", "1500", &[]),
        ("time-taken", "1.500", &[]),
    ] {
        let log = format!("time,key,{name}\n10,a,{value}\n11,b,-\n");
        let requests = clean(&[&["--duration", name], unit].concat(), log);
        assert_eq!(requests, ["8.5 a 1", "11 b 1"], "{name} {value}");
    }
    let run = read(&["--duration", "took"], "time,key,took\n10,a,2\n10,b,11\n10,c,long\n");
    assert_eq!(run.requests(), ["8 a 1"]);
    assert_has(&run.stderr, &["read as seconds", "before 1970", "`long` is not a number"]);
}

#[test]
fn nginx_adds_its_request_time_to_the_combined_format() {
    for added in ["2.500", "rt=2.500 urt=0.100", r#""203.0.113.9" 2.500"#] {
        let line = format!(
            r#"c - - [01/Jan/1970:00:00:10 +0000] "GET /" 200 5 "-" "Bot 1.000 x" {added}"#
        );
        assert_has(&read(&[], &line).stderr, &["--duration request_time"]);
        assert_eq!(clean(&["--duration", "request_time"], &line), ["7.5 c 1"]);
    }
}

#[test]
fn nothing_is_subtracted_from_a_start() {
    let run = read(&["--duration", "duration"], ENVOY);
    assert_eq!(run.requests(), BY_CLIENT);
    assert_has(&run.stderr, &["not subtracted from `start_time`"]);
}

#[test]
fn a_request_that_outlasts_the_window_gets_one_that_is_enough() {
    let log = "time,key,took_s\n700,a,0\n900,b,0\n901,long,500\n";
    assert_has(&read(&["--duration", "took_s"], log).stderr, &["--reorder-window 499s"]);
    assert_eq!(clean(&["--duration", "took_s", "--reorder-window", "499s"], log)[0], "401 long 1");
}

#[test]
fn traefik_is_replayed_at_its_start_in_either_zone() {
    for name in ["StartUTC", "StartLocal"] {
        let start = format!(r#""{name}":"1970-01-01T01:00:10+01:00""#);
        let line = format!(r#"{{"ClientHost":"a",{start},"time":"1970-01-01T00:00:15Z"}}"#);
        assert_eq!(clean(&[], line), ["10 a 1"]);
    }
}

#[test]
fn a_time_that_may_be_a_duration_gets_a_warning() {
    let json = r#"{"timestamp":"2023-11-14T22:13:20Z","time":0.250,"ip":"a"}"#;
    for log in [json, "timestamp,time,ip\n2023-11-14T22:13:20Z,250,a\n"] {
        assert_has(&read(&[], log).stderr, &["if it is a duration, pass --time timestamp"]);
        assert_eq!(clean(&["--time", "timestamp"], log), ["1700000000 a 1"]);
    }
}

#[test]
fn a_line_without_its_duration_says_so() {
    let line = r#"c - - [01/Jan/1970:00:00:10 +0000] "GET /" 200 5"#;
    let error = read(&["--duration", "request_time"], line).error();
    assert_has(&error, &["no duration in `request_time`"]);
}
