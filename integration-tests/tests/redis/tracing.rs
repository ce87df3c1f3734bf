//! What a Redis limiter tells a `tracing` subscriber.

use std::cell::RefCell;
use std::io;
use std::time::Duration;

use dripgate::fleet::check_all;

use crate::limiter;
use crate::outage::{shut, start};

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

struct ThisThread;

impl io::Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn each_refusal_block_and_outage_is_reported_once() {
    // With only one subscriber, `tracing` lets another test's thread turn an event off for all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG);
    let _guard = tracing::subscriber::set_default(subscriber.with_writer(|| ThisThread).finish());
    let (server, _, store) = start().await;
    let api = limiter(&store, "api", "1/h");
    assert!(api.check("key").await.is_allowed() && !api.peek("key").await.is_allowed());
    assert!(!api.check("key").await.is_allowed() && api.acquire("key", 1).await.is_err());
    assert!(!check_all([api.limit("key")], 1).await.is_allowed());
    api.block_for("other", Duration::from_secs(1)).await.unwrap();
    shut(&server);
    for _ in 0..3 {
        assert!(!api.check("key").await.is_allowed());
    }
    let log = String::from_utf8(LOG.take()).unwrap();
    let counts = ["\"limited\"", "\"block_for\"", "\"outage\""].map(|it| log.matches(it).count());
    assert_eq!(counts, [6, 1, 1], "{log}");
}
