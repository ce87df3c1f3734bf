//! The way to one key's limit, for callers that outlast a single call.

use std::sync::Arc;

use crate::engine::{Engine, Key};
use crate::policy::Policy;

#[derive(Clone)]
pub(crate) struct Route {
    pub engine: Arc<Engine>,
    pub key: Key,
}

impl Route {
    pub(crate) fn new((engine, key): (&Arc<Engine>, Key)) -> Self {
        Self { engine: engine.clone(), key }
    }

    /// The policy in force for the key, which can change at any time.
    pub(crate) fn policy(&self) -> Policy {
        self.engine.policy(self.key)
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.engine.is_blocked(self.key.hash)
    }
}
