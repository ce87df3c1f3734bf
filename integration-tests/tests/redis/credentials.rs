//! Passwords that change, and that no error may show.

use std::sync::{Arc, Mutex};

use dripgate::fleet::RedisStore;

use crate::{PATIENT, Server, eventually, limiter};

#[tokio::test]
async fn each_new_connection_gets_the_password_of_the_moment() {
    let server = Server::start();
    let token = Arc::new(Mutex::new(Ok("first")));
    let current = token.clone();
    let builder = RedisStore::builder(server.url()).timeout(PATIENT).credentials(move || {
        let token: Result<&str, &str> = *current.lock().unwrap();
        async move { token.map(|token| ("app".into(), token.into())) }
    });
    server.run("ACL SETUSER app on >first ~* +@all");
    let store = builder.connect().await.unwrap();
    let limiter = limiter(&store, "api", "10/month");
    assert!(!limiter.check("key").await.is_degraded());

    *token.lock().unwrap() = Err("the vault is sealed");
    server.run("ACL SETUSER app resetpass >second");
    assert_eq!(server.command::<u64>(&["CLIENT", "KILL", "USER", "app"]), 1);
    let is_reported = || store.last_error().is_some_and(|it| it.to_string().contains("is sealed"));
    eventually("the cause is reported", async || is_reported()).await;
    assert!(limiter.check("key").await.is_degraded());

    *token.lock().unwrap() = Ok("second");
    eventually("the server is back", async || store.is_available()).await;
    let decision = limiter.check("key").await;
    assert_eq!((decision.used(), decision.is_degraded()), (3, false));
}

#[tokio::test]
async fn a_server_that_lacks_a_command_of_the_handshake_does_not_get_the_password_shown() {
    for (command, query, cause) in [("HELLO", "?protocol=resp3", "resp3"), ("AUTH", "", "")] {
        let server =
            Server::start_with(|| ["--rename-command", command, "GONE"].map(Into::into).into());
        // The server quotes only the start of a long one.
        for password in ["hunter2".into(), "hunter2".repeat(100)] {
            let url = format!("redis://app:{password}@127.0.0.1:{}{query}", server.port);
            for builder in [
                RedisStore::builder(&url),
                RedisStore::cluster([&url]),
                RedisStore::sentinel([&url], "any"),
            ] {
                let error = format!("{:?}", builder.timeout(PATIENT).connect().await.unwrap_err());
                assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
            }
        }
    }
}
