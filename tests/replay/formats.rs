//! Each format's fields, times, keys and costs.

use crate::run::{assert_has, clean, file, gzip, read, table};

pub const COMBINED: &str = r#"192.0.2.1 - ann [01/Aug/1995:02:00:00 -0400] "GET /a?q=1 HTTP/1.0" 200 17 "-" "curl \"8\""
2001:db8::7 - - [01/Aug/1995:08:00:01 +0200] "POST /b HTTP/1.1" 304 - "http://x/" "Bot"
"#;
pub const NGINX: &str = r#"{"time_iso8601":"1995-08-01T02:00:00-04:00","remote_addr":"192.0.2.1","request":"GET /a?q=1 HTTP/1.0","body_bytes_sent":"17","agent":"Bot"}
{"time_local":"01/Aug/1995:06:00:01 +0000","remote_addr":"2001:db8::7","request_uri":"\/b","body_bytes_sent":0}
"#;
pub const CADDY: &str = r#"{"ts":807256800,"request":{"remote_ip":"10.0.0.1","client_ip":"192.0.2.1","uri":"/a?q=1","headers":{"X-Api-Key":["k1","k2"]}},"size":17}
{"ts":8.07256801e8,"request":{"remote_addr":"[2001:db8::7]:443","uri":"/b","headers":{"X-Api-Key":["Bot"]}},"size":0}
"#;
pub const CSV: &str = "time,client,path,bytes,agent\n807256800,192.0.2.1,/a?q=1,17,Bot\n807256801,2001:db8::7,/b,0,\n";
pub const BY_CLIENT: [&str; 2] = ["807256800 192.0.2.1 1", "807256801 2001:db8::/64 1"];

#[test]
fn every_format_gives_the_same_requests() {
    let tsv = CSV.replace(',', "\t");
    let logs = [
        ("clf", COMBINED),
        ("jsonl", NGINX),
        ("jsonl", CADDY),
        ("csv", CSV),
        ("tsv", tsv.as_str()),
    ];
    for (format, log) in logs {
        assert_eq!(clean(&[], log), BY_CLIENT, "{log}");
        assert_eq!(clean(&["--format", format], log), BY_CLIENT, "{log}");
        let by_path = clean(&["--key", "path", "--cost", "bytes"], log);
        assert_eq!(by_path, ["807256800 /a 17", "807256801 /b 0"], "{log}");
    }
}

#[test]
fn gzip_is_read_from_files_and_standard_input() {
    let (first, second) = COMBINED.split_at(100);
    let two_members = [gzip(first), gzip(second)].concat();
    assert_eq!(clean(&["-"], &two_members), BY_CLIENT);
    assert_eq!(clean(&[&file("access.log.gz", &two_members)], ""), BY_CLIENT);
}

fn keys(args: &[&str], log: &str) -> Vec<String> {
    let key = |row: &String| row[row.find(' ').unwrap() + 1..row.rfind(' ').unwrap()].to_owned();
    clean(args, log).iter().map(key).collect()
}

#[test]
fn any_named_field_can_be_the_key() {
    for (field, expected) in [
        ("user", ["ann", "-"]),
        ("method", ["GET", "POST"]),
        ("uri", ["/a?q=1", "/b"]),
        ("protocol", ["HTTP/1.0", "HTTP/1.1"]),
        ("status", ["200", "304"]),
        ("referer", ["-", "http://x/"]),
        ("User-Agent", [r#"curl \"8\""#, "Bot"]),
    ] {
        assert_eq!(keys(&["--key", field], COMBINED), expected);
    }
    assert_eq!(keys(&["--key", "request.headers.x-api-key"], CADDY), ["k1", "Bot"]);
    let flat = r#"{"at":5,"http.user":42,"request":7.5,"n":3}"#;
    assert_eq!(clean(&["--time", "at", "--key", "http.user", "--cost", "n"], flat), ["5 42 3"]);
}

#[test]
fn addresses_are_grouped_as_the_middleware_does() {
    let addresses = ["2001:DB8:0:1::1", "::ffff:192.0.2.1", "192.0.2.1:80", "fe80::1%eth0", "a:b"];
    let log = table(addresses.map(|address| (1, address)));
    assert_eq!(keys(&[], &log), addresses);
    assert_eq!(
        keys(&["--key", "client"], &log),
        ["2001:db8:0:1::/64", "192.0.2.1", "192.0.2.1", "fe80::/64", "a:b"]
    );
    assert_eq!(
        keys(&["--key", "peer", "--ipv6-prefix", "48"], &log.replace("key", "peer")),
        ["2001:db8::/48", "192.0.2.1", "192.0.2.1", "fe80::/48", "a:b"]
    );
}

#[test]
fn odd_log_lines_keep_their_client() {
    for line in [
        r#"c - - [01/Jan/1970:00:00:01 +0000] "-" 408 -"#,
        r#"c ident - [01/Jan/1970:00:00:01 +0000] "" 400 0"#,
        r#"c - Ann [x] Lee [01/Jan/1970:00:00:01 +0000] "\x16\x03\\" 400 0"#,
        r#"c - "" [01/Jan/1970:00:00:01 +0000] "GET /"raw" HTTP/1.0" 200 5"#,
        r#"example.com:443 c - - [01/Jan/1970:00:00:01 +0000] "GET / HTTP/1.1" 200 5 "-" "-" 0.1"#,
        r#"Jan  1 00:00:01 web nginx[7]: c - - [01/Jan/1970:00:00:01 +0000] "GET /" 200 5"#,
    ] {
        assert_eq!(clean(&[], line), ["1 c 1"], "{line}");
    }
}

#[test]
fn times_are_exact_in_every_form() {
    for (args, time, expected) in [
        (&[][..], "1700000000.123456789", "1700000000.123456789"),
        (&[], "1700000000.0000000019", "1700000000.000000001"),
        (&[], "1.7000000005e+09", "1700000000.5"),
        (&[], "0", "0"),
        (&[], "2023-11-14T22:13:20.000000001Z", "1700000000.000000001"),
        (&[], "2023-11-15 03:43:20+05:30", "1700000000"),
        (&[], "2023-11-14 23:13:20 +0100", "1700000000"),
        (&[], "2023-11-14 22:13:20 UTC", "1700000000"),
        (&[], "[14/Nov/2023:14:13:20.25 -0800]", "1700000000.25"),
        (&["--time-zone", "-08:00"], "2023/11/14 14:13:20", "1700000000"),
        (&["--time-zone", "-08:00"], "2023-11-14T22:13:20Z", "1700000000"),
        (&["--time-format", "unix-ms"], "1700000000123.5", "1700000000.1235"),
        (&["--time-format", "unix-us"], "1700000000000001", "1700000000.000001"),
        (&["--time-format", "unix-ns"], "1700000000000000001", "1700000000.000000001"),
        (&["--time-format", "%d.%m.%Y %H:%M:%S %z"], "14.11.2023 22:13:20 +0000", "1700000000"),
    ] {
        assert_eq!(clean(args, table([(time, "a")])), [format!("{expected} a 1")], "{time}");
    }
    let json = r#"{"ts":1700000000.123456789,"key":"a"}"#;
    assert_eq!(clean(&[], json), ["1700000000.123456789 a 1"]);
}

#[test]
fn a_time_without_a_zone_is_utc_and_says_so() {
    let run = read(&[], table([("2023-11-14 22:13:20", "a")]));
    assert_eq!(run.requests(), ["1700000000 a 1"]);
    assert_has(&run.stderr, &["read as UTC", "--time-zone"]);
}

#[test]
fn costs_are_whole_numbers_in_any_spelling() {
    let log = "time,key,cost\n1,a,\n1,a\n1,a,-\n1,a,5.0\n1,a,1.5E+03\n1,a,18446744073709551615\n";
    let costs = [1, 1, 0, 5, 1500, u64::MAX];
    assert_eq!(clean(&[], log), costs.map(|cost| format!("1 a {cost}")));
    assert_eq!(clean(&["--cost", "2"], log), ["1 a 2"; 6]);
}

#[test]
fn the_first_forwarded_address_is_the_client_with_a_warning() {
    let clf = r#"192.0.2.1, 10.0.0.1,10.0.0.2 - - [01/Jan/1970:00:00:01 +0000] "GET /" 200 5"#;
    let json = r#"{"ts":1,"via":"192.0.2.1:80, 10.0.0.1"}"#;
    for run in [read(&[], clf), read(&["--key", "via"], json)] {
        assert_eq!(run.requests(), ["1 192.0.2.1 1"]);
        assert_has(&run.stderr, &["clients can forge it"]);
    }
}

#[test]
fn a_forwarded_address_is_not_part_of_the_user() {
    for user in ["-", "ann"] {
        let line =
            format!(r#"c - [192.0.2.1] - {user} [01/Jan/1970:00:00:01 +0000] "GET /" 200 5"#);
        assert_eq!(keys(&["--key", "user"], &line), [user]);
        assert_eq!(keys(&[], &line), ["c"]);
    }
}

#[test]
fn day_numbers_are_not_taken_for_seconds() {
    for log in [
        "time,key\n43068.29091,a\n",
        "date;time;key\n43068;0,29091;a\n",
        "date,time,key\n43068,6:58:54.624,a\n",
    ] {
        assert_has(&read(&[], log).error(), &["spreadsheet's day number", "--time-format"]);
        let days = clean(&["--time-format", "spreadsheet", "--time-zone", "UTC"], log);
        assert_eq!(days, ["1511938734.624 a 1"]);
    }
    assert_eq!(clean(&["--time-format", "unix"], table([(43068.5, "a")])), ["43068.5 a 1"]);
    assert_eq!(clean(&[], table([(0.5, "a"), (43068.5, "a")])), ["0.5 a 1", "43068.5 a 1"]);
}

#[test]
fn a_date_beside_a_small_number_is_not_dropped_in_silence() {
    let run = |time| read(&[], format!("date,time,key\n2023-11-14,{time},a\n"));
    assert_has(&run("221320").error(), &["--date", "--time-format"]);
    assert_has(&run("0.92592").stderr, &["the date was not used", "--time-format"]);
    let args = ["--time-format", "%Y%m%d %H%M%S", "--time-zone", "UTC", "--date", "day"];
    assert_eq!(clean(&args, "day,time,key\n20231114,221320,a\n"), ["1700000000 a 1"]);
    assert_eq!(clean(&[], "date,time,key\n2023-11-14,1700000000,a\n"), ["1700000000 a 1"]);
}

#[test]
fn the_client_is_found_among_the_words_before_the_ident() {
    let line = |start| format!(r#"{start} - - [01/Jan/1970:00:00:01 +0000] "GET /" 200 5"#);
    for (start, client) in [
        ("192.0.2.1 shop.example", "192.0.2.1"),
        ("192.0.2.1 51234", "192.0.2.1"),
        ("192.0.2.1 (10.0.0.2)", "192.0.2.1"),
        ("2001:db8::7 shop.example:443", "2001:db8::/64"),
        ("10.0.0.2:80 192.0.2.1", "192.0.2.1"),
        ("10.0.0.2:80 host.example", "host.example"),
        ("blog.example:80 192.0.2.1", "192.0.2.1"),
        ("- 192.0.2.1", "192.0.2.1"),
        ("access.log.1:192.0.2.1", "192.0.2.1"),
        ("access.log.1:17:192.0.2.1", "192.0.2.1"),
        ("/var/log/access.2.gz:2001:db8::7", "2001:db8::/64"),
        ("access_log:host.example", "host.example"),
    ] {
        assert_eq!(keys(&[], &line(start)), [client], "{start}");
    }

    let proxied = [line("192.0.2.1 10.0.0.2"), line("- 10.0.0.3")].join("\n");
    let run = read(&[], &proxied);
    assert_eq!(run.requests(), ["1 10.0.0.2 1", "1 10.0.0.3 1"]);
    assert_has(&run.stderr, &["1 line began with several addresses", "--key first_address"]);
    assert_eq!(keys(&["--key", "first_address"], &proxied), ["192.0.2.1", "10.0.0.3"]);
}
