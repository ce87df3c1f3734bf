//! Reading the IETF's `RateLimit` header, a structured field (RFC 9651).

use std::time::Duration;

use http::HeaderMap;
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::quotas::Quota;

/// The quotas of every line that parses.
pub(super) fn quotas(headers: &HeaderMap) -> impl Iterator<Item = Quota> {
    let lines = headers.get_all("ratelimit").into_iter().map(|line| line.as_bytes());
    lines.flat_map(|line| from_list(line).unwrap_or_else(|| Vec::from_iter(from_dictionary(line))))
}

/// `"name";r=0;t=30` up to draft 11, and `"name";a=0;w=30` from draft 12.
fn from_list(line: &[u8]) -> Option<Vec<Quota>> {
    let members: List = Parser::new(line).parse().ok()?;
    let quotas = members.iter().filter_map(|member| {
        let ListEntry::Item(item) = member else { return None };
        let parameter = |key: &str| item.params.get(key);
        quota(parameter("r"), parameter("t")).or_else(|| quota(parameter("a"), parameter("w")))
    });
    Some(quotas.collect())
}

/// `limit=100, remaining=0, reset=50`, as in earlier drafts.
fn from_dictionary(line: &[u8]) -> Option<Quota> {
    let members: Dictionary = Parser::new(line).parse().ok()?;
    let member = |key: &str| match members.get(key)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    quota(member("remaining"), member("reset"))
}

fn quota(remaining: Option<&BareItem>, reset: Option<&BareItem>) -> Option<Quota> {
    let count = |item: Option<&BareItem>| u64::try_from(i64::from(item?.as_integer()?)).ok();
    Some(Quota { is_exhausted: count(remaining)? == 0, wait: Duration::from_secs(count(reset)?) })
}
