//! A refused request's key. It is found again when a hook asks, so no other request pays for it.

use std::any::Any;
use std::net::IpAddr;

use super::head::RequestHead;
use super::redact::redacted;
use crate::AddressKey;
use crate::http::Rule;

/// Takes a copy of a key if that is a `K`. Unlike a `str`, it can pass as [`Any`].
struct Slot<K: ?Sized> {
    copy: fn(&K) -> Box<dyn Any>,
    copied: Option<Box<dyn Any>>,
}

/// Leaves a copy of `key` in `slot`, if that is for a `K`.
pub(in crate::http) fn offer<K: ?Sized + 'static>(key: &K, slot: &mut dyn Any) {
    if let Some(slot) = slot.downcast_mut::<Slot<K>>() {
        slot.copied = Some((slot.copy)(key));
    }
}

/// What `rule` charges the request to, if that is a `K`.
pub(in crate::http) fn key_of<K: ToOwned + ?Sized + 'static>(
    rule: &Rule,
    request: &RequestHead<'_>,
) -> Option<K::Owned> {
    let mut slot = Slot::<K> { copy: |key| Box::new(key.to_owned()), copied: None };
    rule.limiter.offer_key(rule, request, &mut slot);
    slot.copied?.downcast().ok().map(|key| *key)
}

/// The same for a log, if it is text, an address or an integer. Any text may be a secret: a
/// closure can take it from a header as well as `by_header` can.
pub(in crate::http) fn text_of(rule: &Rule, request: &RequestHead<'_>) -> Option<String> {
    macro_rules! first_of {
        ($($key:ty),*) => {
            None$(.or_else(|| key_of::<$key>(rule, request).map(|key| key.to_string())))*
        };
    }
    first_of!(AddressKey)
        .or_else(|| first_of!(str, String).map(|key| redacted(&key)))
        .or_else(|| first_of!(IpAddr, u64, i64, u32, i32, u128, usize, u16))
}
