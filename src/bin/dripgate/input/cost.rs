//! A request's cost, which is a sum of fields and numbers.

use std::str::FromStr;

use super::decimal::Decimal;
use super::fields::{COSTS, Fields, Record};
use crate::escape::quoted;

const TOO_LARGE: &str = "the cost comes to 2^64 or more";

/// What `--cost` says.
#[derive(Clone, Default)]
pub struct CostSum {
    pub fields: Vec<String>,
    pub constant: u64,
}

impl FromStr for CostSum {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sum = Self::default();
        for term in text.strip_prefix('+').unwrap_or(text).split('+').map(str::trim) {
            match term.parse() {
                Ok(number) => sum.constant = sum.constant.checked_add(number).ok_or(TOO_LARGE)?,
                Err(_) if term.is_empty() => {
                    return Err("a name is missing; write a sum as in `input+output`".into());
                }
                Err(_) => sum.fields.push(term.into()),
            }
        }
        if sum.fields.len() > COSTS.len() {
            return Err(format!("a sum has at most {} fields", COSTS.len()));
        }
        Ok(sum)
    }
}

pub fn read(record: &Record<'_>, fields: &Fields) -> Result<u64, String> {
    let mut roles = COSTS.take_while(|&role| !fields.wanted[role].names.is_empty());
    roles.try_fold(fields.constant_cost, |sum, role| {
        let term = match record[role].text.trim_ascii() {
            b"" if fields.wanted[role].is_required => {
                return Err(format!("the cost is empty in `{}`", fields.name(role, record)));
            }
            b"" => 1,
            // How servers log a response without a body.
            b"-" => 0,
            text => whole_number(text)?,
        };
        sum.checked_add(term).ok_or_else(|| TOO_LARGE.into())
    })
}

fn whole_number(text: &[u8]) -> Result<u64, String> {
    let whole = Decimal::parse(text).filter(|number| number.is_whole() && !number.may_be_grouped());
    whole.and_then(|number| number.scaled(0)).ok_or_else(|| {
        format!(
            "the cost {} is not a whole number below 2^64 without separators, such as 1500",
            quoted(text)
        )
    })
}
