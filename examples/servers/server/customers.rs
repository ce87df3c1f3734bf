//! Who has which plan. A file stands in for your database; the limiters never see it.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::RwLock;

use dripgate::Policy;
use serde::Deserialize;

/// What authentication attaches to a request.
#[derive(Clone, Copy)]
pub struct Customer {
    pub id: u64,
    pub requests: Policy,
    pub words: Policy,
    pub billing_day: u8,
    pub streams: u64,
}

pub struct Customers {
    file: PathBuf,
    by_api_key: RwLock<HashMap<String, Customer>>,
}

impl Customers {
    pub fn open(file: PathBuf) -> Result<Self, String> {
        let customers = Self { file, by_api_key: RwLock::default() };
        customers.reload().map(|()| customers)
    }

    /// A file with any fault changes nothing.
    pub fn reload(&self) -> Result<(), String> {
        let read = read(&self.file).map_err(|why| format!("{}: {why}", self.file.display()))?;
        *self.by_api_key.write().unwrap() = read;
        Ok(())
    }

    /// Your query goes here.
    pub async fn find(&self, api_key: &str) -> Option<Customer> {
        self.by_api_key.read().unwrap().get(api_key).copied()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    plans: HashMap<String, PlanRow>,
    customers: Vec<CustomerRow>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanRow {
    requests: Policy,
    words_per_month: u64,
    streams: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CustomerRow {
    id: u64,
    api_keys: Vec<String>,
    plan: String,
    billing_day: u8,
}

fn read(file: &Path) -> Result<HashMap<String, Customer>, Box<dyn Error>> {
    let Tables { plans, customers } = toml::from_str(&std::fs::read_to_string(file)?)?;
    let mut by_api_key = HashMap::new();
    for CustomerRow { id, api_keys, plan, billing_day } in customers {
        let plan = plans.get(&plan).ok_or(format!("customer {id}: there is no plan {plan:?}"))?;
        let words = Policy::calendar_month(plan.words_per_month)
            .and_then(|month| month.with_billing_day(billing_day))
            .map_err(|why| format!("customer {id}: {why}"))?;
        let customer =
            Customer { id, requests: plan.requests, words, billing_day, streams: plan.streams };
        for api_key in api_keys {
            if let Some(other) = by_api_key.insert(api_key, customer) {
                return Err(format!("customers {} and {id} share an API key", other.id).into());
            }
        }
    }
    Ok(by_api_key)
}
