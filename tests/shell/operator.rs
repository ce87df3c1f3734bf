//! `peek`, `reset`, `block` and `unblock`, beside a running server.

use std::net::IpAddr;

use dripgate::{DirectLimiter, Limiter, Outcome, TieredLimiter, Tiers};
use serde_json::json;

use crate::shell::{Shell, policy};

const FREE: &str = "fixed-window 100/30d from-first";
const PAID: &str = "fixed-window 5000/30d from-first";
const SHAPE: &str = "fixed-window N/30d from-first";

#[test]
fn peek_names_the_policy_of_its_verdict_and_charges_nothing() {
    let shell = Shell::new();
    let server = shell.server(FREE);
    assert!(server.check_n("alice", 99).is_allowed());
    let text = shell.run(0, "dripgate peek f alice").stdout;
    let verdict =
        format!("Under the file's policy, `{FREE}`: a cost of 1 fits, with 99 of 100 used.");
    assert!(text.starts_with("`alice` is not blocked.\n") && text.contains(&verdict), "{text}");

    let peeked = shell.json(0, "dripgate peek f alice --cost 2");
    assert_eq!(peeked["usage"], json!([{ "used": 99, "counted_like": SHAPE }]));
    assert_eq!(peeked["decision"]["outcome"], "limited");
    assert_eq!(peeked["decision"]["policy_from"], "file");
    assert_eq!(server.peek("alice").used(), 99);
    assert_eq!(shell.json(0, "dripgate peek f nobody")["usage"], json!([]));
}

#[test]
fn a_key_on_another_plan_is_not_judged_by_the_files_policy() {
    let shell = Shell::new();
    let server = shell.server(FREE);
    // The file keeps one record for the two plans, with the first one's count.
    assert!(server.under(policy(PAID)).check("bob").is_allowed());
    let larger = "fixed-window 6000/30d from-first";
    assert!(server.under(policy(larger)).check_n("alice", 5_500).is_allowed());

    let peeked = shell.json(0, "dripgate peek f alice");
    assert_eq!((&peeked["usage"][0]["used"], &peeked["decision"]), (&json!(5_500), &json!(null)));
    assert!(shell.run(0, "dripgate peek f alice").stdout.contains("--policy"));
    let decision = &shell.json(0, &format!("dripgate peek f alice -p '{larger}'"))["decision"];
    assert_eq!((&decision["allowed"], &decision["remaining"]), (&json!(true), &json!(500)));
}

#[test]
fn no_command_shows_another_customers_limit() {
    for (bobs, alices, shown) in [
        (
            "77777/month in Asia/Tokyo",
            "900/month in Asia/Tokyo",
            "fixed-window N/month in Asia/Tokyo",
        ),
        ("sliding-counter 77777/30d", "sliding-counter 88888/30d", "sliding-counter N/30d"),
        ("leaky-bucket 5/d queue 77777", "5/d burst 9", "token-bucket 5/d burst N"),
    ] {
        let shell = Shell::new();
        let server = shell.server(FREE);
        assert!(server.under(policy(bobs)).check("bob").is_allowed());
        for command in ["peek", "peek --json", "reset", "reset --json"] {
            assert!(server.under(policy(alices)).check("alice").is_allowed());
            let text = shell.run(0, &format!("dripgate {command} f alice")).stdout;
            assert!(text.contains(shown) && !text.contains("77777"), "{text}");
        }
    }
}

#[test]
fn a_tiers_usage_is_shown_and_reset() {
    for keep_usage in [true, false] {
        let shell = Shell::new();
        let tiers = format!(
            "default = 'free'\nkeep_usage = {keep_usage}\n\
             [tiers]\nfree = '{FREE}'\npaid = '{PAID}'\n[keys]\nalice = 'paid'"
        );
        let tiers: Tiers<String> = toml::from_str(&tiers).unwrap();
        let server = TieredLimiter::<str>::builder(tiers).shared(shell.file()).build().unwrap();
        assert!(server.check_n("alice", 900).is_allowed());
        assert!(server.check_n("bob", 40).is_allowed());

        let peeked = shell.json(0, "dripgate peek f alice");
        assert_eq!(peeked["usage"], json!([{ "used": 900, "counted_like": SHAPE }]));
        assert_eq!(peeked["decision"], json!(null));
        assert_eq!(shell.json(0, "dripgate peek f bob")["decision"]["remaining"], 60);
        let given = shell.json(0, &format!("dripgate peek f alice -p '{PAID}'"));
        assert_eq!(given["decision"]["remaining"], json!(keep_usage.then_some(4_100)));
        shell.run(0, "dripgate check f bob && dripgate wait f bob && dripgate check f carol");
        assert_eq!(server.peek("carol").used(), 1);

        shell.run(0, "dripgate reset f alice");
        assert_eq!((server.peek("alice").used(), server.peek("bob").used()), (0, 42));
    }
}

#[test]
fn reset_clears_every_count_and_leaves_the_block() {
    let shell = Shell::new();
    let server = shell.server(FREE);
    assert!(server.check_n("alice", 100).is_allowed());
    assert!(server.under(policy("5/30d")).check_n("alice", 5).is_allowed());
    shell.run(0, "dripgate block f alice --for 1d");

    let reset = shell.json(0, "dripgate reset f alice");
    assert_eq!((reset["cleared"].as_array().unwrap().len(), &reset["usage"]), (2, &json!([])));
    assert!(reset["blocked_for_seconds"].is_f64());
    assert_eq!(server.usage("alice"), []);
    assert!(shell.run(0, "dripgate reset f alcie").stdout.contains("nothing to reset"));
}

#[test]
fn a_block_holds_in_the_server_until_it_is_lifted() {
    let shell = Shell::new();
    let server = shell.server(FREE);
    assert!(server.check_n("alice", 7).is_allowed());
    shell.run(0, "dripgate block f alice --for 2d");
    assert_eq!(server.check("alice").outcome(), Outcome::Blocked);
    let shorter = shell.json(0, "dripgate block f alice --for 1min");
    assert!((86_400.0..=172_800.0).contains(&shorter["blocked_for_seconds"].as_f64().unwrap()));
    assert_eq!(shorter["usage"][0]["used"], 7);
    assert_eq!(shell.json(1, "dripgate check f alice")["outcome"], "blocked");

    assert_eq!(shell.json(0, "dripgate unblock f alice")["lifted"], true);
    assert_eq!(server.check("alice").used(), 8);
    assert_eq!(shell.json(0, "dripgate unblock f alice")["lifted"], false);
    shell.run(0, "dripgate block f alice --for 18446744073709551615");
    assert_eq!(server.check("alice").outcome(), Outcome::Blocked);
}

#[test]
fn numbers_addresses_and_a_direct_limiter_are_reached_by_their_text() {
    let shell = Shell::new();
    let numbers = Limiter::<i64>::builder(policy(FREE)).shared(shell.file()).build().unwrap();
    let addresses = Limiter::<IpAddr>::builder(policy(FREE)).shared(shell.file()).build().unwrap();
    let direct = DirectLimiter::builder(policy(FREE)).shared(shell.file()).build().unwrap();
    assert!(numbers.check_n(&-42, 1).is_allowed());
    assert!(addresses.check_n(&"203.0.113.7".parse().unwrap(), 2).is_allowed());
    assert!(direct.check_n(3).is_allowed());
    for (key, used) in [("-42", 1), ("203.0.113.7", 2), ("''", 3)] {
        assert_eq!(shell.json(0, &format!("dripgate peek f {key}"))["usage"][0]["used"], used);
    }
}
