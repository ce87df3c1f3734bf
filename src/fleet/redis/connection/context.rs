//! What every part of one store shares.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::ConnectionAddr;
use tokio::runtime::Handle;
use tokio::sync::{Notify, broadcast};

use super::flush::Unawaited;
use crate::clock::Clock;
use crate::error::{Error, ErrorKind};
use crate::sync::unpoisoned;

/// The least time allowed for connecting and probing, and for a burst to arrive.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);

/// How the keys are spread over servers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Deployment {
    /// One server has them all, and Sentinels may say which.
    Unsharded,
    /// One endpoint passes each script to a shard.
    Sharded,
    Cluster,
}

impl Deployment {
    pub(super) fn is_sharded(self) -> bool {
        self != Self::Unsharded
    }
}

pub(crate) struct StoreContext {
    pub prefix: String,
    pub timeout: Duration,
    pub(super) deployment: Deployment,
    pub clock: Clock,
    pub runtime: Handle,
    /// Has the Cluster or the Sentinels asked again where the primaries are.
    pub(super) owners_changed: Notify,
    /// Each change to a block that a server announces, followed by the name of its limiter's list.
    pub block_changes: broadcast::Sender<Arc<[u8]>>,
    pub(super) last_error: Mutex<Option<Error>>,
    pub(super) unawaited: Unawaited,
}

impl StoreContext {
    pub(super) fn patience(&self) -> Duration {
        self.timeout.max(LEAST_PATIENCE)
    }

    /// Keeps a server's failure for `RedisStore::last_error`. An address holds no password.
    pub(super) fn report(&self, server: &ConnectionAddr, cause: &dyn Display) -> Error {
        let cause = cause.to_string();
        let advice = match self.deployment {
            Deployment::Unsharded if cause.to_ascii_uppercase().contains("CROSSSLOT") => {
                "; connect with `RedisStore::cluster` if it is part of a Cluster, or with \
                 `RedisStore::sharded` if it has shards behind one endpoint"
            }
            Deployment::Unsharded if cause.contains("unknown command 'EVALSHA'") => {
                "; if it is a Sentinel, connect with `RedisStore::sentinel`"
            }
            Deployment::Sharded if cause.contains("Moved") => {
                "; it is part of a Cluster, so connect with `RedisStore::cluster`"
            }
            _ => "",
        };
        self.keep(format!("Redis at {server}: {cause}{advice}"))
    }

    pub(crate) fn keep(&self, failure: String) -> Error {
        let error = Error::new(ErrorKind::Unavailable, failure);
        *unpoisoned(self.last_error.lock()) = Some(error.clone());
        error
    }
}
