//! The client's address behind proxies.

use dripgate::ErrorKind;
use dripgate::http::ProxyHeader::{self, Forwarded, XForwardedFor};
use dripgate::http::{RateLimitLayer, TrustedProxies};
use http::HeaderName;

use crate::support::*;

on_each_framework! {
    a_hop_over_a_unix_socket_can_be_trusted,
    an_untrusted_peer_cannot_pick_its_key,
    a_client_behind_a_trusted_proxy_cannot_pick_its_key,
}

const PROXY: &str = "10.0.0.1";
const CLIENT: &str = "203.0.113.7";
const REAL_IP: ProxyHeader = ProxyHeader::Single(HeaderName::from_static("x-real-ip"));

fn name_of(header: &ProxyHeader) -> &'static str {
    match header {
        XForwardedFor => "x-forwarded-for",
        Forwarded => "forwarded",
        _ => "x-real-ip",
    }
}

fn client(header: ProxyHeader, lines: &[&[u8]]) -> String {
    let lines: Vec<_> = lines.iter().map(|line| (name_of(&header), *line)).collect();
    let proxies = TrustedProxies::new(header, ["10.0.0.0/8", "fd00::/8"]).unwrap();
    proxies.client_address(ip(PROXY), request("/", &lines).headers()).to_string()
}

#[test]
fn x_forwarded_for_as_proxies_write_it() {
    for (line, expected) in [
        ("203.0.113.7", CLIENT),
        ("203.0.113.7:51234", CLIENT),
        ("::ffff:203.0.113.7", CLIENT),
        ("2001:db8::1", "2001:db8::1"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("[2001:DB8::1]:443", "2001:db8::1"),
        ("192.0.2.66,\t203.0.113.7 ,10.1.1.1, fd00::2, ::ffff:10.2.2.2", CLIENT),
        ("10.3.3.3, 10.2.2.2", "10.3.3.3"),
        ("203.0.113.7, ", CLIENT),
        (",203.0.113.7,, 10.2.2.2 , ,", CLIENT),
        ("2001:db8::1:51234", "2001:db8::1"),
        ("2001:db8:1:2:3:4:5:6:443", "2001:db8:1:2:3:4:5:6"),
        ("fe80::1%eth0", "fe80::1"),
        ("[fe80::1%2]:443", "fe80::1"),
        // The walk stops at what does not parse.
        ("192.0.2.66, unknown", PROXY),
        ("192.0.2.66, unix:", PROXY),
        ("192.0.2.66, junk, 10.2.2.2", "10.2.2.2"),
        ("192.0.2.66 203.0.113.7", PROXY),
        ("203.0.113.7:", PROXY),
        ("[203.0.113.7]", PROXY),
        ("203.0.113.007", PROXY),
        ("", PROXY),
    ] {
        assert_eq!(client(XForwardedFor, &[line.as_bytes()]), expected, "{line}");
    }
    assert_eq!(client(XForwardedFor, &[b"192.0.2.66", b"203.0.113.7", b"10.2.2.2"]), CLIENT);
    assert_eq!(client(XForwardedFor, &[b"203.0.113.7", b""]), CLIENT);
    assert_eq!(client(XForwardedFor, &[]), PROXY);
}

#[test]
fn forwarded_as_proxies_write_it() {
    for (line, expected) in [
        ("for=203.0.113.7", CLIENT),
        (r#"proto=https; For="203.0.113.7:80";by=10.0.0.1"#, CLIENT),
        (r#"for="203.0.113.7:_port""#, CLIENT),
        (r#"for="[2001:db8::1]:4711""#, "2001:db8::1"),
        ("for=192.0.2.66, for=203.0.113.7;proto=http, for=10.2.2.2", CLIENT),
        ("for=203.0.113.7, , for=10.2.2.2,", CLIENT),
        // A quoted value may hold anything that the client put in its `Host`.
        (r#"for=203.0.113.7;host="a,for=192.0.2.66;b""#, CLIENT),
        (r#"for=203.0.113.7;host="a\",for=192.0.2.66;b=\"\\""#, CLIENT),
        (r#"for="192.0.2.66, for="203.0.113.7""#, CLIENT),
        ("for=192.0.2.66, for=unknown", PROXY),
        ("for=192.0.2.66, for=_hidden", PROXY),
        ("for=192.0.2.66, proto=https", PROXY),
        ("for=192.0.2.66;for=203.0.113.7", PROXY),
        (r#"for=203.0.113.7;host=a""#, PROXY),
    ] {
        assert_eq!(client(Forwarded, &[line.as_bytes()]), expected, "{line}");
    }
}

#[test]
fn a_single_address_header_is_its_last_line() {
    assert_eq!(client(REAL_IP, &[b"192.0.2.66", b"203.0.113.7"]), CLIENT);
    assert_eq!(client(REAL_IP, &[b"192.0.2.66", b"10.2.2.2"]), "10.2.2.2");
    assert_eq!(client(REAL_IP, &[b"192.0.2.66", b"junk"]), PROXY);
    assert_eq!(client(REAL_IP, &[b"192.0.2.66, 203.0.113.7"]), PROXY);
}

#[test]
fn cloudfront_always_adds_a_port() {
    let name = "cloudfront-viewer-address";
    let proxies = TrustedProxies::new(ProxyHeader::Single(name.parse().unwrap()), [PROXY]).unwrap();
    for (line, expected) in [
        ("203.0.113.7:46532", CLIENT),
        ("2001:db8:1:2:3:4:5:6:46532", "2001:db8:1:2:3:4:5:6"),
        // With its port, this is an address too, in another /64.
        ("2001:db8::a:b:c:d:4430", "2001:db8::a:b:c:d"),
        ("2001:db8:::443", "2001:db8::"),
        ("[2001:db8::1]:443", "2001:db8::1"),
    ] {
        let request = request("/", &[(name, line.as_bytes())]);
        assert_eq!(proxies.client_address(ip(PROXY), request.headers()), ip(expected), "{line}");
    }
}

async fn a_hop_over_a_unix_socket_can_be_trusted() {
    let proxies = TrustedProxies::new(XForwardedFor, ["127.0.0.1", "unix:"]).unwrap();
    let server = Server::behind(RateLimitLayer::new(frozen("1/h")).trusted_proxies(proxies)).await;
    for (line, status) in [
        ("192.0.2.1, unix:", 200),
        ("192.0.2.2, unix:/run/edge.sock", 200),
        ("192.0.2.66, unix:, 192.0.2.1, unix:", 429),
    ] {
        let reply = server.send(request("/", &[("x-forwarded-for", line.as_bytes())])).await;
        assert_eq!(reply.status, status, "{line}");
    }
}

#[test]
fn text_to_the_left_never_changes_the_client() {
    let words: [&[u8]; 12] =
        [b"\"", b"\\", b",", b";", b" ", b"for=", b"=", b"[", b"\xff", b"10.9.9.9", b"::1", b":"];
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let junk: Vec<_> = (0..random.usize(..10)).map(|_| words[random.usize(..12)]).collect();
        for (header, entry) in [(XForwardedFor, CLIENT), (Forwarded, r#"for="203.0.113.7:1""#)] {
            let line = [&junk.concat(), &b", "[..], entry.as_bytes()].concat();
            assert_eq!(client(header.clone(), &[&line]), CLIENT, "{}", line.escape_ascii());
            assert_eq!(client(header, &[&junk.concat(), entry.as_bytes()]), CLIENT);
        }
    }
}

#[test]
fn the_walk_is_bounded() {
    let behind = |hops| format!("{CLIENT}{}", ", 10.2.2.2".repeat(hops));
    assert_eq!(client(XForwardedFor, &[behind(32).as_bytes()]), CLIENT);
    assert_eq!(client(XForwardedFor, &[behind(33).as_bytes()]), "10.2.2.2");
    assert_eq!(client(XForwardedFor, &[format!("{CLIENT}{}", ",".repeat(33)).as_bytes()]), PROXY);
    let padded = |spaces| format!("{}{CLIENT}", " ".repeat(spaces));
    for header in [XForwardedFor, REAL_IP] {
        assert_eq!(client(header.clone(), &[padded(16_000).as_bytes()]), CLIENT);
        assert_eq!(client(header, &[padded(17_000).as_bytes()]), PROXY);
    }
}

#[test]
fn trusted_networks() {
    let headers = request("/", &[("x-forwarded-for", CLIENT.as_bytes())]).headers().clone();
    for (network, peer, is_trusted) in [
        (" 10.0.0.1 ", PROXY, true),
        ("10.0.0.2", PROXY, false),
        ("10.0.0.9/8", "::ffff:10.1.2.3", true),
        ("::ffff:10.0.0.0/104", PROXY, true),
        ("::ffff:10.0.0.1", PROXY, true),
        ("::/0", "::ffff:10.0.0.1", false),
    ] {
        let proxies = TrustedProxies::new(XForwardedFor, [network]).unwrap();
        assert_eq!(
            proxies.client_address(ip(peer), &headers) == ip(CLIENT),
            is_trusted,
            "{network}"
        );
    }
    for bad in ["10.0.0.0/33", "proxy.internal", ""] {
        let error = TrustedProxies::new(XForwardedFor, [bad]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.to_string().contains(&format!("{bad:?}")));
    }
}

async fn an_untrusted_peer_cannot_pick_its_key() {
    let elsewhere = TrustedProxies::new(XForwardedFor, ["10.0.0.0/8"]).unwrap();
    let plain = || RateLimitLayer::new(frozen("1/h"));
    for layer in [plain(), plain().trusted_proxies(elsewhere)] {
        let server = Server::behind(layer).await;
        for (forged, status) in [(b"192.0.2.1", 200), (b"192.0.2.2", 429)] {
            let reply = server.send(request("/", &[("x-forwarded-for", forged)])).await;
            assert_eq!(reply.status, status);
        }
    }
}

async fn a_client_behind_a_trusted_proxy_cannot_pick_its_key() {
    for (header, prefix) in [(XForwardedFor, ""), (Forwarded, "for="), (REAL_IP, "")] {
        let (name, entry) = (name_of(&header), |address| format!("{prefix}{address}").into_bytes());
        let proxies = TrustedProxies::new(header, ["127.0.0.1"]).unwrap();
        let server =
            Server::behind(RateLimitLayer::new(frozen("1/h")).trusted_proxies(proxies)).await;
        let status = async |lines: &[(_, &[u8])]| server.send(request("/", lines)).await.status;

        let (real, forged) = (entry(CLIENT), entry("192.0.2.66"));
        assert_eq!(status(&[(name, &real)]).await, 200);
        let huge = [&forged[..], b","].concat().repeat(4_000);
        for left in [&forged[..], &huge, b"\xff\xfe\"", &b"\"".repeat(50_001)] {
            assert_eq!(status(&[(name, left), (name, left), (name, &real)]).await, 429);
            if name != "x-real-ip" {
                assert_eq!(status(&[(name, &[left, b", ", &real].concat())]).await, 429);
            }
        }
        assert_eq!(status(&[(name, &forged)]).await, 200, "another client");

        // Without its header a request is the proxy's own, whatever the other headers say.
        assert_eq!(status(&[]).await, 200);
        let others: [(_, &[u8]); 3] = [
            ("x-forwarded-for", b"192.0.2.9"),
            ("forwarded", b"for=192.0.2.9"),
            ("x-real-ip", b"192.0.2.9"),
        ];
        let others: Vec<_> = others.into_iter().filter(|(other, _)| *other != name).collect();
        assert_eq!(status(&others).await, 429);
    }
}
