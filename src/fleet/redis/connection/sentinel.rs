//! Asking Sentinels which server is the primary.
//!
//! The `redis` crate's Sentinel client is not used: it believes the first Sentinel to answer, and
//! asks only when connecting. A primary that has been replaced can go on taking writes for seconds,
//! and all that it is charged meanwhile is lost.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{ConnectionInfo, RedisResult, Value, from_redis_value};

use super::context::StoreContext;
use super::endpoint::Endpoint;
use super::silence::within;
use crate::error::Error;
use crate::sync::unpoisoned;

/// The Sentinel that leads a failover names the new primary with the first event. The others, and
/// it too a moment later, do so with the second.
const EVENTS: [&str; 2] = ["+promoted-slave", "+switch-master"];

/// A Sentinel's announcement that the primary has changed.
pub(super) struct Failover {
    pub from: Endpoint,
    pub to: Endpoint,
}

pub(super) struct Sentinels {
    service: String,
    sentinels: Vec<Sentinel>,
}

struct Sentinel {
    endpoint: Endpoint,
    /// How to connect to a primary that it names, but for the host and port.
    primary_settings: Endpoint,
    /// Kept for as long as it answers.
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Sentinels {
    pub(super) fn new(
        addresses: Vec<ConnectionInfo>,
        service: String,
        primary_settings: impl Fn(&ConnectionInfo) -> Endpoint,
    ) -> Self {
        let sentinel = |info: ConnectionInfo| {
            let primary_settings = primary_settings(&info);
            // A Sentinel has no databases, so the number is meant for the primary.
            let settings = info.redis_settings().clone().set_db(0);
            let endpoint = Endpoint::new(info.set_redis_settings(settings), None);
            Sentinel { endpoint, primary_settings, connection: Mutex::new(None) }
        };
        Self { service, sentinels: addresses.into_iter().map(sentinel).collect() }
    }

    /// The primary by the latest failover that any Sentinel knows of. Unless it is `current`, it
    /// must agree that it is one.
    pub(super) async fn find_primary(
        &self,
        current: Option<&Endpoint>,
        context: &StoreContext,
    ) -> Result<Endpoint, Error> {
        let patience = context.patience();
        let asked = self.sentinels.iter().map(|it| within(patience, it.ask(&self.service)));
        let answers = join_all(asked).await;
        let is_current = |it: &Endpoint| current.map(Endpoint::address) == Some(it.address());
        let newest = answers.iter().flatten().max_by_key(|(epoch, it)| (epoch, is_current(it)));
        let Some((_, primary)) = newest else { return Err(self.report(&answers, context)) };
        if is_current(primary) {
            return Ok(primary.clone());
        }
        let cause = match within(patience, role(primary)).await {
            Ok(role) if role == "master" => return Ok(primary.clone()),
            Ok(role) => format!("its role is {role}"),
            Err(error) => error.to_string(),
        };
        let cause = format!("the Sentinels' primary for {:?}: {cause}", self.service);
        Err(context.report(primary.address(), &cause))
    }

    /// Passes on each failover as it is announced, and never returns.
    pub(super) async fn listen(&self, patience: Duration, announce: impl Fn(Failover)) {
        let announce = &announce;
        let listening = self.sentinels.iter().map(|sentinel| {
            sentinel.endpoint.listen(&EVENTS, patience, move |event| {
                let event = String::from_utf8_lossy(event);
                if let Some(failover) = sentinel.failover(&self.service, &event) {
                    announce(failover);
                }
            })
        });
        join_all(listening).await;
    }

    /// Each Sentinel's cause, since one may be down and another refuse the password.
    fn report<T>(&self, answers: &[RedisResult<T>], context: &StoreContext) -> Error {
        let causes = self.sentinels.iter().zip(answers).filter_map(|(sentinel, answer)| {
            Some(format!("{}: {}", sentinel.endpoint.address(), answer.as_ref().err()?))
        });
        let causes = causes.collect::<Vec<_>>().join("; ");
        context.keep(format!("no Sentinel named a primary for {:?}: {causes}", self.service))
    }
}

impl Sentinel {
    /// Reads either of the `EVENTS`, if it is about `service`.
    fn failover(&self, service: &str, event: &str) -> Option<Failover> {
        let (["slave", _, host, port, "@", name, old_host, old_port]
        | [name, old_host, old_port, host, port]) = event.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let server =
            |host, port: &str| Some(self.primary_settings.sibling(host, port.parse().ok()?));
        (name == service)
            .then_some(Failover { from: server(old_host, old_port)?, to: server(host, port)? })
    }

    /// The number of the latest failover that it knows of, and the primary.
    async fn ask(&self, service: &str) -> RedisResult<(u64, Endpoint)> {
        let kept = unpoisoned(self.connection.lock()).take();
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.endpoint.connect().await?,
        };
        let command = |name| redis::cmd("SENTINEL").arg(name).arg(service).clone();
        // Until a failover ends, this has the new epoch but the old address.
        let state: HashMap<String, String> = command("MASTER").query_async(&mut connection).await?;
        let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
        let (host, port): (String, u16) =
            command("GET-MASTER-ADDR-BY-NAME").query_async(&mut connection).await?;
        *unpoisoned(self.connection.lock()) = Some(connection);
        Ok((epoch, self.primary_settings.sibling(&host, port)))
    }
}

async fn role(server: &Endpoint) -> RedisResult<String> {
    let fields: Vec<Value> = redis::cmd("ROLE").query_async(&mut server.connect().await?).await?;
    Ok(from_redis_value(fields.into_iter().next().unwrap_or(Value::Nil))?)
}
