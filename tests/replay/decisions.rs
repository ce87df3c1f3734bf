//! `--decisions`, and what keys can do to any output.

use crate::run::{assert_has, clean, finish, replay, start, table};

const HEADER: &str = "time,key,cost,allowed,remaining,retry_after_ns,reset_after_ns,delay_ns\n";

#[test]
fn a_token_bucket_gives_exact_rows() {
    let log = "time,key,cost\n1700000000,a,2\n1700000000.999999999,a,1\n1700000001,a,1\n\
               1700000001,b,3\n1700000001.50,a,0\n";
    let run = replay(&["--policy", "1/s burst 2", "--decisions"], log);
    let rows = "1700000000,a,2,true,0,,2000000000,0\n\
                1700000000.999999999,a,1,false,0,1,1000000001,0\n\
                1700000001,a,1,true,0,,2000000000,0\n\
                1700000001,b,3,false,2,,0,0\n\
                1700000001.5,a,0,true,0,,1500000000,0\n";
    assert_eq!(run.stdout, HEADER.to_owned() + rows);
    assert_has(&run.stderr, &["can never admit 1 request with a cost above 2"]);
}

#[test]
fn a_leaky_bucket_queues() {
    let run = replay(&["-p", "leaky-bucket 1/s queue 2", "--decisions"], table([(5, "a"); 3]));
    let rows = "5,a,1,true,1,,1000000000,0\n\
                5,a,1,true,0,,2000000000,1000000000\n\
                5,a,1,false,0,1000000000,2000000000,0\n";
    assert_eq!(run.stdout, HEADER.to_owned() + rows);
}

#[test]
fn the_clock_starts_at_the_first_row() {
    // This window's state has room for little more than ten years.
    let args = ["-p", "fixed-window 16000000/s from-first", "--cost", "16000000", "--json"];
    let log = table([(9_000_000_000u64, "a"), (9_000_000_000, "a"), (9_000_000_001, "a")]);
    assert_eq!(replay(&args, log).json()["policies"][0]["requests_refused"], 1);
}

#[test]
fn keys_come_back_as_correct_csv() {
    let keys = ["a,b", "say \"hi\"", "two\nlines", "two\r\n\r\nmore", " padded ", "t\tab", "é=\\"];
    let log = table(keys.map(|key| (1, format!("\"{}\"", key.replace('"', "\"\"")))));
    assert_eq!(clean(&[], log), keys.map(|key| format!("1 {key} 1")));
}

#[test]
fn keys_that_differ_in_stray_bytes_stay_apart() {
    let log = b"time,key\n1,caf\xe9\n1,caf\xe8\n";
    assert_eq!(clean(&[], log), ["1 caf\\xe9 1", "1 caf\\xe8 1"]);
    assert_eq!(replay(&["-p", "1/s", "--json"], log).json()["clients"], 2);
}

#[test]
fn no_output_carries_a_terminal_escape() {
    let key = "\x1b]0;x\x07\u{9b}2J\x7f\u{202e}";
    let log = table([("1", key), (key, "broken")]);
    let run = |mode: &[&str]| replay(&[&["-p", "blocked"], mode].concat(), &log);
    let (text, json, rows) = (run(&[]), run(&["--json"]), run(&["--decisions"]));
    let unreadable = replay(&["-p", "blocked"], format!("text of {key}")).error();

    for output in [&text.stdout, &text.stderr, &rows.stdout, &unreadable] {
        assert_has(output, &["\\x1b]0;x\\x07\\u{9b}2J\\x7f\\u{202e}"]);
    }
    for output in [&text.stdout, &text.stderr, &rows.stdout, &unreadable, &json.stdout] {
        assert!(!output.contains(['\x1b', '\x07', '\u{9b}', '\x7f', '\u{202e}']), "{output:?}");
    }
    assert_eq!(json.json()["policies"][0]["most_refused"][0]["key"], key);
}

#[test]
fn a_key_cannot_forge_a_line_of_the_summary() {
    let run = replay(&["-p", "blocked"], "time,key\n1,\"a\r\nb\"\n");
    assert_has(&run.stdout, &["a\\x0d\\x0ab"]);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let log = table((0..30_000).map(|time| (1_700_000_000 + time, "a")));
    for mode in [&["--decisions"][..], &["--json"], &[]] {
        let mut child = start(&[&["-p", "1/s"], mode].concat());
        drop(child.stdout.take());
        let run = finish(child, log.as_bytes());
        assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""), "{mode:?}");
    }
}

#[test]
fn a_formula_stays_text_unless_exact_keys_are_asked_for() {
    let formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "'=1+1", "--"];
    let others = ["-", "-5", "+1.5", "7", "a=b", "'a"];
    let log = |keys: &[&str]| table(keys.iter().map(|key| (1, format!("\"{key}\""))));
    assert_eq!(clean(&[], log(&formulas)), formulas.map(|key| format!("1 '{key} 1")));
    assert_eq!(clean(&[], log(&others)), others.map(|key| format!("1 {key} 1")));
    assert_eq!(clean(&["--exact-keys"], log(&formulas)), formulas.map(|key| format!("1 {key} 1")));
    assert_eq!(clean(&["--exact-keys"], log(&["\x1b"])), ["1 \x1b 1"]);
}
