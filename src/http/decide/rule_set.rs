//! The rules that decide a request together.
//!
//! A layer has up to two sets: its enforced rules, and those in a dry run. The second sees only
//! requests that the first has already admitted and charged, so it cannot change that decision.

use std::sync::Arc;

use crate::http::config::LayerConfig;
use crate::http::response::names::unused_name;
use crate::http::{Dialect, Rule};

/// Rules that charge a request all or none.
pub(in crate::http) struct RuleSet {
    pub rules: Vec<Rule>,
    pub is_dry_run: bool,
    /// `None` in a dry run, which clients must not see.
    pub dialect: Dialect,
    /// The dry run that follows these rules.
    pub next: Option<Arc<RuleSet>>,
    pub config: LayerConfig,
}

impl RuleSet {
    /// The layer's first set, which leads to the other.
    pub(in crate::http) fn first_of(config: LayerConfig) -> Arc<Self> {
        let is_enforced = |rule: &Rule| !config.is_dry_run && !rule.is_dry_run;
        let (mut enforced, mut dry_run): (Vec<_>, Vec<_>) =
            config.all_rules.iter().cloned().partition(is_enforced);
        // The enforced rules are named first, so that a dry run changes no name that clients see.
        let mut names = Vec::new();
        for rule in enforced.iter_mut().chain(&mut dry_run) {
            rule.alias = unused_name(rule.limiter.name(), &names).map(Box::from);
            names.push(rule.name().to_owned());
        }
        let set = |rules, is_dry_run, next| {
            let dialect = if is_dry_run { Dialect::None } else { config.dialect };
            Arc::new(Self { rules, is_dry_run, dialect, next, config: config.clone() })
        };
        match (enforced.is_empty(), dry_run.is_empty()) {
            (_, true) => set(enforced, false, None),
            (true, false) => set(dry_run, true, None),
            (false, false) => set(enforced, false, Some(set(dry_run, true, None))),
        }
    }
}
