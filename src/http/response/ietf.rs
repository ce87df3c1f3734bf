//! The values of `RateLimit-Policy` and `RateLimit`: structured-field lists (RFC 9651).

use std::cell::RefCell;
use std::iter::once;
use std::sync::OnceLock;

use http::HeaderValue;

use super::status::{LimitStatus, whole_seconds};
use crate::{Algorithm, Decision, Policy};

/// A structured field's integer has at most 15 digits.
const LARGEST_INTEGER: u64 = 999_999_999_999_999;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// How many sets of limits a thread remembers.
const MAX_TEMPLATES: usize = 16;
/// How many `RateLimit` values it remembers for each.
const CACHED_VALUES: usize = 64;
/// How many `RateLimit-Policy` values the process keeps for good.
const MAX_INTERNED: usize = 64;

/// How a draft writes the two parameters of `RateLimit`. Comments here use draft 11's `r` and `t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Labels {
    remaining: [u8; 3],
    window: [u8; 3],
}

pub(super) const DRAFT_11: Labels = Labels { remaining: *b";r=", window: *b";t=" };
pub(super) const DRAFT_12: Labels = Labels { remaining: *b";a=", window: *b";w=" };

thread_local! {
    /// Per thread, because cloning a header value writes its reference count.
    static RECENT: RefCell<Vec<Template>> = const { RefCell::new(Vec::new()) };
}

/// Hands `RateLimit-Policy` and `RateLimit` to `take`, unless there are no statuses.
#[inline(always)]
pub(super) fn with_values<'a>(
    labels: Labels,
    statuses: impl Iterator<Item = &'a LimitStatus<'a>> + Clone,
    take: impl FnOnce(HeaderValue, HeaderValue),
) {
    // A thread that is shutting down goes without.
    let _ = RECENT.try_with(|recent| {
        statuses.clone().next()?;
        let recent = &mut *recent.borrow_mut();
        let position =
            recent.iter().position(|it| it.labels == labels && it.describes(statuses.clone()));
        if position.is_none() {
            recent.truncate(MAX_TEMPLATES - 1);
            recent.insert(0, Template::new(labels, statuses.clone())?);
        }
        let template = recent.get_mut(position.unwrap_or(0))?;
        let status = template.status_field(statuses)?;
        take(template.policy_field.clone(), status);
        Some(())
    });
}

/// The text that stays the same from one response to the next.
struct Template {
    labels: Labels,
    members: Vec<Member>,
    policy_field: HeaderValue,
    /// A buffer in which `RateLimit` is written.
    text: Vec<u8>,
    /// A lone limit's recent `RateLimit` values. Most clients are near their full quota, so a few
    /// values serve most responses.
    cache: Box<[(ShownFigures, Option<HeaderValue>); CACHED_VALUES]>,
}

/// `r` and `t`, which is left out when zero.
type ShownFigures = (u64, u64);

struct Member {
    name: Box<str>,
    tier: Option<Box<str>>,
    policy: Policy,
    /// The quoted name, after a comma unless it is the first.
    opening: Vec<u8>,
    /// `q` and `w`.
    rate: (u64, u64),
}

impl Member {
    /// A client may spend `r` within `t`, and is likely to pace itself by their ratio. So `t` lasts
    /// until more arrives, and until the policy's rate has yielded `r`. A fixed window's `r` lapses
    /// at its end, which is all that `t` says there.
    #[inline]
    fn figures(&self, decision: &Decision, remaining: u64) -> ShownFigures {
        let refill = || whole_seconds(decision.refill_after());
        let window = match self.policy.algorithm() {
            Algorithm::FixedWindow
            | Algorithm::FixedWindowFromFirst
            | Algorithm::CalendarWindow => refill(),
            _ if remaining == 0 => refill(),
            // Its next token is never later than that.
            algorithm if algorithm.is_bucket() => self.seconds_to_yield(remaining),
            _ => self.seconds_to_yield(remaining).max(refill()),
        };
        (remaining, window)
    }

    #[inline]
    fn seconds_to_yield(&self, amount: u64) -> u64 {
        let (quota, window) = (self.rate.0.max(1), self.rate.1);
        amount.checked_mul(window).map_or_else(
            || {
                let seconds = (u128::from(amount) * u128::from(window)).div_ceil(quota.into());
                u64::try_from(seconds).unwrap_or(u64::MAX)
            },
            |product| product.div_ceil(quota),
        )
    }
}

impl Template {
    #[cold]
    fn new<'a>(
        labels: Labels,
        statuses: impl Iterator<Item = &'a LimitStatus<'a>>,
    ) -> Option<Self> {
        let (mut members, mut text) = (Vec::new(), Vec::new());
        for status @ LimitStatus { name, tier, policy, .. } in statuses {
            let mut opening = if members.is_empty() { Vec::new() } else { b", ".to_vec() };
            push_quoted_name(&mut opening, status);
            text.extend_from_slice(&opening);
            let rate @ (quota, window) =
                if status.is_unlimited() { (0, 0) } else { quota_and_window(policy) };
            push_parameter(&mut text, b";q=", quota);
            if window > 0 {
                push_parameter(&mut text, b";w=", window);
            }
            if status.is_in_flight() {
                text.extend_from_slice(br#";qu="concurrent-requests""#);
            }
            let (name, tier) = (name.as_ref().into(), tier.as_deref().map(Box::from));
            members.push(Member { name, tier, policy: *policy, opening, rate });
        }
        let cache = Box::new([const { ((0, 0), None) }; CACHED_VALUES]);
        Some(Self { labels, members, policy_field: interned_value(&text)?, text, cache })
    }

    #[inline(always)]
    fn status_field<'a>(
        &mut self,
        statuses: impl Iterator<Item = &'a LimitStatus<'a>>,
    ) -> Option<HeaderValue> {
        let Self { labels, members, text, cache, .. } = self;
        let mut results = members.iter().zip(statuses).map(|(member, it)| (member, &it.decision));
        if members.len() > 1 {
            return serialize(
                text,
                labels,
                results.map(|(member, it)| (member, member.figures(it, it.remaining()))),
            );
        }
        let (member, decision) = results.next()?;
        let remaining = decision.remaining();
        let (seen, value) = &mut cache[remaining as usize % CACHED_VALUES];
        // A bucket's `t` follows from its `r`, unless that is zero.
        let is_known =
            seen.0 == remaining && remaining > 0 && member.policy.algorithm().is_bucket();
        let only = (member, if is_known { *seen } else { member.figures(decision, remaining) });
        if *seen != only.1 {
            // Keeping a value costs more than making one, so figures must first come twice.
            (*seen, *value) = (only.1, None);
            return serialize(text, labels, once(only));
        }
        if value.is_none() {
            *value = serialize(text, labels, once(only));
        }
        value.clone()
    }

    #[inline]
    fn describes<'a>(&self, mut statuses: impl Iterator<Item = &'a LimitStatus<'a>>) -> bool {
        let is_next = |member: &Member| {
            statuses.next().is_some_and(|status| {
                member.policy == status.policy
                    && *member.name == *status.name
                    && member.tier.as_deref() == status.tier.as_deref()
            })
        };
        self.members.iter().all(is_next) && statuses.next().is_none()
    }
}

/// A value that is cloned without a reference count, because its text is never freed. Once
/// [`MAX_INTERNED`] texts are kept so, an ordinary one.
fn interned_value(text: &[u8]) -> Option<HeaderValue> {
    static KEPT: [OnceLock<String>; MAX_INTERNED] = [const { OnceLock::new() }; MAX_INTERNED];
    let (ordinary, text) = (HeaderValue::from_bytes(text).ok()?, str::from_utf8(text).ok()?);
    let mut kept = KEPT.iter().map(|place| place.get_or_init(|| text.into()));
    Some(kept.find(|kept| *kept == text).map_or(ordinary, |kept| HeaderValue::from_static(kept)))
}

/// A `RateLimit` value, by way of the buffer `text`.
#[inline]
fn serialize<'a>(
    text: &mut Vec<u8>,
    labels: &Labels,
    members: impl Iterator<Item = (&'a Member, ShownFigures)>,
) -> Option<HeaderValue> {
    text.clear();
    for (member, (remaining, refill)) in members {
        text.extend_from_slice(&member.opening);
        push_parameter(text, &labels.remaining, remaining);
        if refill > 0 {
            push_parameter(text, &labels.window, refill);
        }
    }
    HeaderValue::from_bytes(text).ok()
}

/// Takes each `t` above `retry_after` out of a `RateLimit` value that [`serialize`] made. It is
/// optional, and may not be later than `Retry-After`.
pub(in crate::http) fn drop_refills_after(retry_after: u64, field: &mut HeaderValue) {
    let text = field.as_bytes();
    let (mut kept, mut kept_until) = (Vec::new(), 0);
    let (mut at, mut is_quoted) = (0, false);
    while let Some(rest @ [_, ..]) = text.get(at..) {
        match rest {
            [b'\\', ..] => at += 1,
            [b'"', ..] => is_quoted = !is_quoted,
            [b';', b't' | b'w', b'=', after @ ..] if !is_quoted => {
                let digits = after.iter().take_while(|byte| byte.is_ascii_digit());
                let refill = digits.clone().fold(0, |sum, it| sum * 10 + u64::from(it - b'0'));
                if refill > retry_after {
                    kept.extend_from_slice(&text[kept_until..at]);
                    kept_until = at + ";t=".len() + digits.count();
                }
            }
            _ => {}
        }
        at += 1;
    }
    if kept_until > 0 {
        kept.extend_from_slice(&text[kept_until..]);
        *field = HeaderValue::from_bytes(&kept).expect("a part of a valid value is valid");
    }
}

#[inline]
fn push_parameter(text: &mut Vec<u8>, label: &[u8; 3], value: u64) {
    text.extend_from_slice(label);
    text.extend_from_slice(itoa::Buffer::new().format(value.min(LARGEST_INTEGER)).as_bytes());
}

/// The limit's name in quotes, valid both as a structured field's string and as JSON.
pub(in crate::http) fn push_quoted_name(text: &mut Vec<u8>, status: &LimitStatus<'_>) {
    let parts = match status.tier.as_deref() {
        Some(tier) if status.name == "default" => [tier, "", ""],
        Some(tier) => [&status.name, "/", tier],
        None => [&status.name, "", ""],
    };
    let hex = |digit: u8| b"0123456789ABCDEF"[usize::from(digit & 15)];
    text.push(b'"');
    for byte in parts.into_iter().flat_map(str::bytes) {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', byte]),
            b' '..=b'~' => text.push(byte),
            _ => text.extend([b'%', hex(byte >> 4), hex(byte)]),
        }
    }
    text.push(b'"');
}

/// The policy's rate over a whole number of seconds, which is zero for `blocked`.
fn quota_and_window(policy: &Policy) -> (u64, u64) {
    let (count, period) = (policy.count(), policy.period_ns());
    if period.is_multiple_of(NANOS_PER_SECOND) {
        return (count, period / NANOS_PER_SECOND);
    }
    // The exact window can be absurd, such as years for a third of a second. Then round.
    let shortest = period.div_ceil(NANOS_PER_SECOND);
    let exact = period / greatest_common_divisor(period, NANOS_PER_SECOND);
    let window = if exact <= shortest * 1000 { exact } else { shortest };
    let quota = (u128::from(count) * u128::from(NANOS_PER_SECOND)).saturating_mul(window.into());
    (u64::try_from(quota / u128::from(period)).unwrap_or(u64::MAX), window)
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
