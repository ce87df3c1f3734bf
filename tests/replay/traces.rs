//! Traces of LLM calls, which have no key, two columns of cost and times from their own start.

use crate::run::{assert_has, clean, read, replay, table};

const TRACE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-14 22:13:20.0000000+00:00,400,20
2023-11-14 22:13:20.5000000+00:00,500,70
2023-11-14 22:13:21.0000000+00:00,9,2
";
const SUM: [&str; 3] = ["--no-key", "--cost", "ContextTokens+GeneratedTokens"];

#[test]
fn all_requests_share_one_limit_at_the_sum_of_their_costs() {
    let costs = ["1700000000 all 420", "1700000000.5 all 570", "1700000001 all 11"];
    assert_eq!(clean(&SUM, TRACE), costs);
    let report =
        replay(&[&SUM[..], &["-p", "sliding-log 1000/min", "--json"]].concat(), TRACE).json();
    assert_eq!(report["clients"], 1);
    assert_eq!(report["policies"][0]["requests_refused"], 1);
}

#[test]
fn a_sum_takes_nested_fields_numbers_and_spaces() {
    let log = r#"{"ts":1,"key":"a","usage":{"in":7,"out":20},"Cached tokens":300}"#;
    assert_eq!(clean(&["--cost", "usage.in + usage.out+cached_tokens+4000"], log), ["1 a 4327"]);
}

#[test]
fn a_missing_key_points_to_no_key() {
    for log in [TRACE, r#"{"timestamp":0,"input_length":5}"#, "timestamp\n1\n"] {
        assert_has(&read(&[], log).error(), &["--key", "--no-key"]);
    }
}

#[test]
fn a_column_of_times_is_a_trace() {
    assert_eq!(clean(&["--no-key"], "timestamp\n1\n2.5\n"), ["1 all 1", "2.5 all 1"]);
}

#[test]
fn a_servers_own_messages_among_its_requests_are_pointed_out() {
    let run = read(&["--no-key"], "{\"ts\":1,\"msg\":\"ready\"}\n{\"ts\":2,\"ip\":\"192.0.2.1\"}");
    assert_has(&run.stderr, &["1 line with no client"]);
}

#[test]
fn a_bad_sum_names_its_cause() {
    for (args, cause) in [
        (&["--no-key", "--cost", "ContextTokens+Output"][..], "no `Output` column"),
        (&["--no-key", "--cost", "ContextTokens+"], "a name is missing"),
        (&["--no-key", "--cost", "a+b+c+d+e+f+g"], "at most 6 fields"),
        (&["--no-key", "--key", "a"], "--no-key"),
    ] {
        assert_has(&read(args, TRACE).error(), &[cause]);
    }
    let run =
        read(&["--no-key", "--cost", "a+b"], "time,a,b\n1,1,\n2,18446744073709551615,1\n3,1,2");
    assert_eq!(run.requests(), ["3 all 3"]);
    assert_has(
        &run.stderr,
        &["line 2: the cost is empty in `b`", "line 3: the cost comes to 2^64"],
    );
}

#[test]
fn small_whole_times_need_their_unit() {
    for (rows, ending) in [(3, ""), (3, ".0"), (20_000, "")] {
        let log = table((0..rows).map(|row| (format!("{}{ending}", row * 3000), "a")));
        assert_has(&read(&[], &log).error(), &["ambiguous", "--time-format", "unix-ms"]);
        assert_eq!(clean(&["--time-format", "unix-ms"], &log)[..3], ["0 a 1", "3 a 1", "6 a 1"]);
        assert_eq!(clean(&["--time-format", "unix"], &log)[1], "3000 a 1");
    }
}

#[test]
fn a_fault_at_the_end_names_no_line_past_it() {
    let error = read(&[], table([("0", "a"), ("3000", "a")])).error();
    assert!(error.contains("ambiguous") && !error.contains("line "), "{error}");
    let cut_short = "2026-01-01T00:00:00Z stdout P 192.0.2.1 - - [01/Jan\n";
    assert_has(&read(&[], cut_short).error(), &["line 1: the file ends"]);
}

#[test]
fn times_that_can_only_be_seconds_need_no_unit() {
    for times in [["0", "999"], ["3000", "3000.25"], ["807256800", "807256801"]] {
        let expected = times.map(|time| format!("{time} a 1"));
        assert_eq!(clean(&[], table(times.map(|time| (time, "a")))), expected);
    }
}

#[test]
fn thousands_of_milliseconds_are_not_read_as_a_fraction() {
    let run = read(&["--time-format", "unix-ms"], "time,key\n0,a\n\"3,000\",a\n");
    assert_eq!(run.requests(), ["0 a 1"]);
    assert_has(&run.stderr, &["line 3: the time `3,000` may have a thousands separator"]);
}
