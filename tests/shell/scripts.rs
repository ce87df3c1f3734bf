//! `check` and `wait`, as scripts use them.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use dripgate::Limiter;
use serde_json::json;

use crate::shell::{Shell, policy};

fn until(is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn check_creates_the_file_and_later_calls_use_its_policy() {
    let shell = Shell::new();
    let first = shell.run(0, "dripgate check f k --policy 5/30d --cost 3");
    assert_eq!(first.stdout + &first.stderr, "");
    assert_eq!(
        shell.json(0, "dripgate check f k"),
        json!({
            "key": "k", "policy": "token-bucket 5/30d", "policy_from": "file", "cost": 1,
            "allowed": true, "outcome": "allowed", "limit": 5, "used": 4, "remaining": 1,
            "retry_after_seconds": null,
        })
    );
    let refused = shell.json(1, "dripgate check f k --cost 2");
    assert_eq!((&refused["outcome"], &refused["used"]), (&json!("limited"), &json!(4)));
    assert!(refused["retry_after_seconds"].as_f64().unwrap() > 5.0 * 86_400.0);
    let never = shell.run(1, "dripgate check f k --cost 6");
    assert!(never.stdout.is_empty() && never.stderr.contains("can never fit"), "{never:?}");
    shell.run(0, "dripgate check f k && ! dripgate check f k && dripgate check f other");
}

#[test]
fn a_given_policy_shares_the_count_and_leaves_the_servers_policy_recorded() {
    let shell = Shell::new();
    let server = shell.server("10/30d");
    shell.run(0, "dripgate check f k --policy 20/30d --cost 4");
    shell.run(0, "dripgate wait f k --policy 30/30d --cost 3");
    assert_eq!(server.peek("k").used(), 7);
    assert_eq!(Limiter::<str>::open(shell.file()).unwrap().policy(), policy("10/30d"));
}

#[test]
fn a_file_without_a_policy_asks_for_one_and_gains_none() {
    let shell = Shell::new();
    let _server = shell.server("blocked");
    shell.run(0, "dripgate check f k --policy 1/30d");
    for command in ["check", "wait"] {
        assert!(shell.error(&format!("dripgate {command} f k")).contains("--policy"));
    }
}

#[test]
fn scripts_that_race_to_create_the_file_share_one_limit() {
    for command in ["check", "wait --within 1min"] {
        let line = format!("dripgate {command} f github --policy 25/30d && echo sent");
        let script =
            format!("for _ in 1 2 3 4 5 6; do for _ in 1 2 3 4 5 6; do {line}; done & done");
        let run = Shell::new().run(0, &format!("{script}; wait"));
        assert_eq!(run.stdout, "sent\n".repeat(25), "{run:?}");
        assert_eq!(run.stderr.matches("is over the limit").count(), 11, "{run:?}");
    }
}

/// A slow machine only makes the turns later, so this asserts no more than that none came early.
#[test]
fn scripts_that_wait_all_go_and_none_before_its_turn() {
    for text in ["20/s burst 1", "fixed-window 2/100ms from-first"] {
        let line = format!("dripgate wait f github --policy '{text}' && echo sent");
        let script =
            format!("for _ in 1 2 3 4; do for _ in 1 2 3 4 5; do {line}; done & done; wait");
        let started = Instant::now();
        let run = Shell::new().run(0, &script);
        assert!(started.elapsed() >= Duration::from_millis(900));
        assert_eq!((run.stdout, run.stderr), ("sent\n".repeat(20), String::new()));
    }
}

#[test]
fn a_wait_that_would_take_too_long_charges_nothing() {
    let shell = Shell::new();
    let server = shell.server("1/30d");
    assert_eq!(shell.json(0, "dripgate wait f k --within 0")["used"], 1);
    let refused = shell.json(1, "dripgate wait f k --within 1h");
    assert!(refused["retry_after_seconds"].as_f64().unwrap() > 29.0 * 86_400.0);
    assert!(refused["used"] == 1 || refused["used"].is_null(), "{refused}");
    assert_eq!(server.peek("k").used(), 1);
    assert_eq!(shell.json(1, "dripgate wait f k --policy blocked")["outcome"], "blocked");
}

#[test]
fn an_interrupted_wait_gives_its_turn_back_and_dies_of_its_signal() {
    let shell = Shell::new();
    let server = shell.server("1/30d");
    for (name, number, used) in [("TERM", 15, 1), ("INT", 2, 1), ("HUP", 1, 1), ("KILL", 9, 2)] {
        assert!(server.check(name).is_allowed());
        // Tests that run in the background inherit signals that are ignored.
        let script = format!("exec env --default-signal=INT,HUP dripgate wait f {name}");
        let mut waiter = shell.command(&script).spawn().unwrap();
        until(|| server.peek(name).used() > 1);
        shell.run(0, &format!("kill -{name} {}", waiter.id()));
        assert_eq!(waiter.wait().unwrap().signal(), Some(number));
        assert_eq!(server.peek(name).used(), used, "{name}");
    }
}

#[test]
fn a_wait_outlasts_a_signal_that_it_was_told_to_ignore() {
    let shell = Shell::new();
    let server = shell.server("1/30d");
    assert!(server.check("k").is_allowed());
    let mut waiter = shell.command("trap '' HUP; exec dripgate wait f k").spawn().unwrap();
    until(|| server.peek("k").used() > 1);
    shell.run(0, &format!("kill -HUP {} && dripgate reset f k", waiter.id()));
    assert!(waiter.wait().unwrap().success());
    assert_eq!(server.peek("k").used(), 1);
}

#[test]
fn a_reset_lets_a_waiting_script_go() {
    let shell = Shell::new();
    let server = shell.server("1/30d");
    assert!(server.check("k").is_allowed());
    let mut waiter = shell.command("exec timeout 120 dripgate wait f k").spawn().unwrap();
    until(|| server.peek("k").used() > 1);
    shell.run(0, "dripgate reset f k");
    assert!(waiter.wait().unwrap().success());
    assert_eq!(server.peek("k").used(), 1);
}

#[test]
fn a_refusal_is_still_one_when_nobody_reads_it() {
    let (shell, (reader, writer)) = (Shell::new(), std::io::pipe().unwrap());
    drop(reader);
    let mut check = shell.command("dripgate check f k --policy blocked --json");
    assert_eq!(check.stdout(writer).output().unwrap().status.code(), Some(1));
}
