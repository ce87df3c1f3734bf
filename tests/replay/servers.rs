//! The logs of servers, proxies and clouds, with no flag to say whose they are.

use crate::run::{assert_has, clean, read};

pub const IIS: &str = "\
#Software: Microsoft Internet Information Services 10.0
#Date: 2023-11-14 22:13:20
#Fields: date time s-ip cs-uri-stem cs-uri-query c-ip cs(User-Agent) sc-bytes
2023-11-14 22:13:20 10.1.1.1 /a q=1 203.0.113.9 Bot+\"x 17
#Fields: sc-bytes c-ip time date cs-uri-stem
23 2001:db8::7 22:13:21 2023-11-14 /b
";
const CLOUDFRONT: &str = "\
#Version: 1.0
#Fields: date time x-edge-location sc-bytes c-ip cs-uri-stem x-forwarded-for
2023-11-14\t22:13:20\tCDG50\t17\t203.0.113.9\t/a\t10.9.9.9
2023-11-14\t22:13:21\tCDG50\t23\t2001:db8::7\t/b\t-
";
pub const ALB: &str = r#"h2 2023-11-14T22:13:29.000000Z app/api/77 203.0.113.9:4001 10.1.1.1:8080 0.001 8.998 0.001 200 200 5 17 "GET https://api.test:443/a?q=1 HTTP/2.0" "Bot "x" 1" ECDHE TLSv1.2 arn:aws:tg "Root=1-a" "api.test" "arn:aws:cert" 1 2023-11-14T22:13:20.000000Z "forward" "-" "-"
http 2023-11-14T22:13:22.000000Z app/api/77 2001:db8::7:443 - -1 -1 -1 503 - 5 23 "GET http://api.test:80/b HTTP/1.1" "-" - - - "-" "-" "-" -1 2023-11-14T22:13:21.000000Z "forward" "-" "-"
"#;
const ELB: &str = r#"2023-11-14T22:13:20.000000Z front 203.0.113.9:4001 10.1.1.1:80 0.00004 0.5 0.00002 200 200 5 17 "GET http://api.test:80/a?q=1 HTTP/1.1" "Bot" - -
2023-11-14T22:13:21.000000Z front 2001:db8::7:4002 - -1 -1 -1 504 0 5 23 "GET http://api.test:80/b HTTP/1.1"
"#;
pub const HAPROXY: &str = r#"203.0.113.9:4001 [14/Nov/2023:22:13:20.000] in~ api/n1 1/0/2/30/33 200 17 - - ---- 3/3/1/1/0 0/0 {api.test|Bot 1} {} "GET /a?q=1 HTTP/1.1"
2001:db8::7:4002 [14/Nov/2023:22:13:21.000] in api/<NOSRV> 0/-1/-1/-1/+4 503 +23 - - SC-- 3/3/1/0/+1 0/0 "GET /b HTTP/1.1"
"#;
pub const ENVOY: &str = r#"[2023-11-14T22:13:20.000Z] "GET /a?q=1 HTTP/2" 200 - 5 17 33 31 "203.0.113.9" "Bot "x" 1" "r1" "api.test" "10.1.1.1:80"
[2023-11-14T22:13:21.000Z] "GET /b HTTP/1.1" 503 UF,URX 5 23 9 - "2001:db8::7" "-" "r2" "api.test" "-"
"#;
pub const ISTIO: &str = r#"[2023-11-14T22:13:20.000Z] "GET /a?q=1 HTTP/2" 200 - via_upstream - "-" 5 17 33 31 "10.9.9.9" "Bot" "r1" "api" "10.1.1.1:80" outbound|80||api 10.1.1.2:5000 10.1.1.3:80 203.0.113.9:4001 - default
[2023-11-14T22:13:21.000Z] "GET /b HTTP/1.1" 503 UF upstream_reset{x} - "TLS error: 1" 5 23 9 - "-" "-" "r2" "api" "-" - - 10.1.1.3:80 [2001:db8::7]:4002 api.test -
"#;
const ENVOY_JSON: &str = r#"{"start_time":"2023-11-14T22:13:20.000Z","duration":33,"x_forwarded_for":"10.9.9.9","downstream_remote_address":"203.0.113.9:4001","path":"/a?q=1","bytes_received":5,"bytes_sent":17}
{"start_time":"2023-11-14T22:13:21.000Z","duration":9,"x_forwarded_for":null,"downstream_remote_address":"[2001:db8::7]:4002","path":"/b","bytes_received":5,"bytes_sent":23}
"#;
const TRAEFIK: &str = r#"{"ClientHost":"203.0.113.9","DownstreamContentSize":17,"Duration":9000000000,"RequestPath":"/a?q=1","StartUTC":"2023-11-14T22:13:20Z","time":"2023-11-14T22:13:29Z"}
{"ClientAddr":"[2001:db8::7]:4002","DownstreamContentSize":23,"Duration":1000,"RequestPath":"/b","StartUTC":"2023-11-14T22:13:21Z","time":"2023-11-14T22:13:21Z"}
"#;
const CLOUDFLARE: &str = r#"{"ClientIP":"203.0.113.9","ClientRequestURI":"/a?q=1","EdgeResponseBytes":17,"EdgeStartTimestamp":1700000000000000000}
{"ClientIP":"2001:db8::7","ClientRequestURI":"/b","EdgeResponseBytes":23,"EdgeStartTimestamp":1700000001}
"#;
const GOOGLE_CLOUD: &str = r#"{"httpRequest":{"remoteIp":"203.0.113.9","requestUrl":"https://api.test/a?q=1","responseSize":"17"},"timestamp":"2023-11-14T22:13:20Z"}
{"httpRequest":{"remoteIp":"2001:db8::7","requestUrl":"https://api.test/b","responseSize":"23"},"timestamp":"2023-11-14T22:13:21Z"}
"#;
const KONG: &str = r#"{"request":{"uri":"/a?q=1","size":5},"response":{"status":200,"size":17},"latencies":{"request":33},"client_ip":"203.0.113.9","started_at":1700000000000}
{"request":{"uri":"/b","size":5},"response":{"status":503,"size":23},"latencies":{"request":9},"client_ip":"2001:db8::7","started_at":1700000001000}
"#;
const API_GATEWAY: &str = r#"{"requestId":"r1","ip":"203.0.113.9","requestTime":"14/Nov/2023:22:13:20 +0000","resourcePath":"/a","responseLength":"17"}
{"requestId":"r2","sourceIp":"2001:db8::7","requestTimeEpoch":1700000001000,"resourcePath":"/b","responseLength":"23"}
"#;
const AZURE: &str = r#"{"timeStamp":"2023-11-14T22:13:20+00:00","properties":{"clientIP":"203.0.113.9","requestUri":"/a?q=1","receivedBytes":5,"sentBytes":17}}
{"time":"2023-11-14T22:13:21.0000000Z","properties":{"clientIp":"2001:db8::7","requestUri":"https://api.test:443/b","responseBytes":"23"}}
"#;
const EXTRA_FIELD: &str = r#"203.0.113.9 - - [14/Nov/2023:22:13:20 +0000] api.test "GET /a?q=1 HTTP/1.1" 200 17
2001:db8::7 - - [14/Nov/2023:22:13:21 +0000] "api.test" "GET /b HTTP/1.1" 200 23 "-" "Bot"
"#;
const TWO_COLUMNS: &str = "Date,Time,IP Address,URL,Bytes
2023-11-14,22:13:20,203.0.113.9,/a?q=1,17
2023-11-14,22:13:21,2001:db8::7,/b,23
";
const JSON: [&str; 7] = [ENVOY_JSON, TRAEFIK, CLOUDFLARE, GOOGLE_CLOUD, KONG, API_GATEWAY, AZURE];
const TEXT: [&str; 9] =
    [IIS, CLOUDFRONT, ALB, ELB, HAPROXY, ENVOY, ISTIO, EXTRA_FIELD, TWO_COLUMNS];
pub const BY_CLIENT: [&str; 2] = ["1700000000 203.0.113.9 1", "1700000001 2001:db8::/64 1"];

#[track_caller]
fn assert_reads(args: &[&str], log: &str) {
    let args = [args, &["--time-zone", "UTC"]].concat();
    assert_eq!(clean(&args, log), BY_CLIENT, "{log}");
    let by_path = clean(&[&args[..], &["--key", "path", "--cost", "bytes"]].concat(), log);
    assert_eq!(by_path, ["1700000000 /a 17", "1700000001 /b 23"], "{log}");
}

#[test]
fn every_server_gives_the_same_requests() {
    TEXT.iter().chain(&JSON).for_each(|log| assert_reads(&[], log));
    for (format, log) in [("w3c", IIS), ("alb", ALB), ("haproxy", HAPROXY), ("istio", ISTIO)] {
        assert_reads(&["--format", format], log);
    }
}

#[test]
fn every_server_reads_with_no_key() {
    for log in TEXT.iter().chain(&JSON) {
        let requests = clean(&["--no-key", "--cost", "bytes+100", "--time-zone", "UTC"], log);
        assert_eq!(requests, ["1700000000 all 117", "1700000001 all 123"], "{log}");
    }
}

#[test]
fn a_request_time_that_is_a_duration_is_not_taken_for_the_time() {
    let log = r#"{"at":1700000000,"ip":"203.0.113.9","requestTime":0.25}"#;
    assert_has(&read(&[], log).error(), &["is a duration", "--time"]);
    assert_eq!(clean(&[], log.replace("\"at", "\"ts")), BY_CLIENT[..1]);
}

#[test]
fn every_format_reads_inside_every_wrapping() {
    let docker = |line: &str| {
        serde_json::json!({"log": format!("{line}\n"), "stream": "stdout", "time": "x"}).to_string()
    };
    for log in TEXT.iter().chain(&JSON) {
        assert_reads(&[], &log.lines().map(|line| docker(line) + "\n").collect::<String>());
        for prefix in [
            "2024-01-01T00:00:00.123456789Z stdout F ",
            "2024-01-01T00:00:00.123456789Z ",
            "[pod/api-7d9/proxy] ",
            "api-1  | ",
            "\x1b[36mapi_1  |\x1b[0m 2024-01-01T00:00:00.1Z ",
            "<134>1 2024-01-01T00:00:00Z host api 71 - - ",
            r#"<134>1 2024-01-01T00:00:00+01:00 host api - - [a@1 b="\] - \""][c@1] "#,
            "Jan  1 00:00:00 host api[71]: ",
        ] {
            let wrapped: String = log.lines().map(|line| format!("{prefix}{line}\n")).collect();
            assert_reads(&[], &wrapped);
        }
    }
}

#[test]
fn a_line_that_a_container_cut_is_joined() {
    let (first, second) = ENVOY.trim_end().split_once('\n').unwrap();
    let (start, end) = first.split_at(70);
    let cri = [("stdout P", start), ("stderr F", second), ("stdout F", end)]
        .map(|(tag, text)| format!("2024-01-01T00:00:00Z {tag} {text}\n"));
    assert_reads(&[], &cri.concat());
    let docker = [start.into(), format!("{end}\n"), format!("{second}\n")]
        .map(|log| format!("{}\n", serde_json::json!({"log": log, "stream": "stdout"})));
    assert_reads(&[], &docker.concat());
    let cut = read(&[], cri[..2].concat());
    assert_eq!(cut.requests(), BY_CLIENT[1..]);
    assert_has(&cut.stderr, &["ends before the last part"]);
}

#[test]
fn a_servers_own_messages_are_skipped() {
    let run = read(&[], format!("{{\"level\":\"info\",\"ts\":1}}\nready, at last\n{ISTIO}"));
    assert_eq!(run.requests(), BY_CLIENT);
    assert_has(&run.stderr, &["skipped 2 lines"]);
}

#[test]
fn requests_from_two_services_are_pointed_out() {
    let (first, second) = ENVOY.split_once('\n').unwrap();
    assert_eq!(clean(&[], format!("api-1 | {first}\napi-2 | {second}")), BY_CLIENT);
    let run = read(&[], format!("edge-1 | {first}\napi-1 | {second}"));
    assert_has(&run.stderr, &["`edge`, `api`", "counts twice"]);
}

#[test]
fn lines_that_rsyslog_folded_count_in_full() {
    let line = ENVOY.lines().next().unwrap();
    let log = format!("Nov 14 22:13:20 host envoy: message repeated 3 times: [ {line}]");
    assert_eq!(clean(&[], log), [BY_CLIENT[0]; 3]);
}

#[test]
fn json_reads_as_one_array() {
    for log in JSON {
        let items: Vec<serde_json::Value> =
            log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_reads(&[], &serde_json::to_string(&items).unwrap());
        assert_reads(&[], &serde_json::to_string_pretty(&items).unwrap().replace('\n', "\r\n"));
        assert_reads(&[], &format!("{:#}\n{:#}\n", items[0], items[1]));
    }
}

#[test]
fn an_array_may_be_longer_than_a_line_and_have_its_newest_first() {
    let item = |time| format!(r#"{{"ts":{time},"key":"a","note":"{}"}}"#, "]".repeat(1000));
    let items: Vec<_> = (0..3000).rev().map(item).collect();
    let expected: Vec<_> = (0..3000).map(|time| format!("{time} a 1")).collect();
    assert_eq!(clean(&["--time-format", "unix"], format!("[{}]", items.join(","))), expected);
}

#[test]
fn a_broken_item_costs_only_itself() {
    let log =
        "[\n {\"ts\": 1,\n  \"key\": \"a\"},\n {\"ts\": 2,\n {\"ts\": 3, \"key\": \"c\"},\n {\"ts";
    let run = read(&[], log);
    assert_eq!(run.requests(), ["1 a 1", "3 c 1"]);
    assert_has(&run.stderr, &["skipped 2 lines", "line 4: ", "line 6: "]);
}

#[test]
fn w3c_times_are_in_utc_whatever_the_zone() {
    assert_eq!(clean(&[], IIS), BY_CLIENT);
    assert_eq!(clean(&["--time-zone", "Asia/Tokyo"], IIS), BY_CLIENT);
}

#[test]
fn a_header_cannot_pose_as_istios_client() {
    let forged = r#""x" "r" "api" "-" - - 10.1.1.3:80 198.51.100.66:1 - "Bot""#;
    assert_eq!(clean(&[], ISTIO.replace("\"Bot\"", forged)), BY_CLIENT);
}

#[test]
fn a_pattern_reads_any_other_format() {
    let squid = "1700000000.000     33 203.0.113.9 TCP_MISS/200 17 GET http://api.test/a?q=1 -\n\
                 1700000001.000      9 2001:db8::7 TCP_HIT/200 23 GET http://api.test/b -\n";
    let s3 = r#"9f1 media [14/Nov/2023:22:13:20 +0000] 203.0.113.9 - 3E5 REST.GET.OBJECT a "GET /a?q=1 HTTP/1.1" 200 - 17 17
9f1 media [14/Nov/2023:22:13:21 +0000] 2001:db8::7 - 3E6 REST.GET.OBJECT b "GET /b HTTP/1.1" 200 - 23 23"#;
    let bare = "14.11.2023,22:13:20,203.0.113.9,/a,17\n14.11.2023,22:13:21,2001:db8::7,/b,23\n";
    for (log, args) in [
        (squid, &[r"^(?<time>\S+) +\d+ (?<client>\S+) \S+ (?<bytes>\d+) \S+ (?<url>\S+)"][..]),
        (
            s3,
            &[
                r#"^\S+ \S+ \[(?<time>[^]]+)\] (?<client>\S+) [^"]+"(?<request>[^"]*)" \S+ \S+ (?<bytes>\S+)"#,
            ],
        ),
        (
            bare,
            &[
                "^(?<date>.*),(?<time>.*),(?<ip>.*),(?<path>.*),(?<bytes>.*)",
                "--time-format=%d.%m.%Y %H:%M:%S",
            ],
        ),
    ] {
        assert_reads(&[&["--pattern"], args].concat(), log);
        assert_has(&read(&[], log).error(), &["--pattern"]);
    }
}

#[test]
fn a_pattern_that_does_not_fit_says_why() {
    for (pattern, cause) in [
        ("(?<time>", "unclosed group"),
        (r"(?<when>\d+)", "its groups are when"),
        (r"^(?<time>\d+);(?<key>.*)", "line 1: `1,a` does not match --pattern"),
    ] {
        assert_has(&read(&["--pattern", pattern], "1,a\n").error(), &[cause]);
    }
}
