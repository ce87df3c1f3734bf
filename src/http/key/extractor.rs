//! From a request to its key.

use std::borrow::{Borrow, Cow};

use http::HeaderName;

use super::canonical::Equivalence;
use super::head::RequestHead;
use crate::AddressKey;

/// Why a request cannot be limited.
#[derive(Clone, Copy, Debug)]
pub(in crate::http) enum KeyError {
    Missing,
    Malformed,
    NoPeer,
}

/// Lends a request's key, whether that is borrowed or made on the spot.
pub(in crate::http) trait KeyExtractor<K: ?Sized>: Send + Sync + 'static {
    fn extract<R>(
        &self,
        request: &RequestHead<'_>,
        is_listed: impl Fn(&K) -> bool,
        then: impl FnOnce(Option<&K>) -> R,
    ) -> R;

    /// Why there is no key, if that is a fault which no `WhenNoKey` may excuse.
    fn fault(&self, _: &RequestHead<'_>) -> Option<KeyError> {
        None
    }
}

pub(in crate::http) struct ByAddress;

impl KeyExtractor<AddressKey> for ByAddress {
    #[inline(always)]
    fn extract<R>(
        &self,
        request: &RequestHead<'_>,
        _: impl Fn(&AddressKey) -> bool,
        then: impl FnOnce(Option<&AddressKey>) -> R,
    ) -> R {
        then(request.address_key().as_ref())
    }

    fn fault(&self, request: &RequestHead<'_>) -> Option<KeyError> {
        request.client_address().is_none().then_some(KeyError::NoPeer)
    }
}

pub(in crate::http) struct ByHeader {
    name: HeaderName,
    equivalence: Equivalence,
}

impl ByHeader {
    /// Roomy enough for a signed token.
    const LONGEST: usize = 8 * 1024;

    pub(in crate::http) fn new(name: HeaderName) -> Self {
        Self { equivalence: Equivalence::of(&name), name }
    }

    /// The application might accept a header that is unusable here, say by reading the first of
    /// two lines. Taking it for no key would free that key from its limit.
    #[inline]
    fn value<'a>(&self, request: &RequestHead<'a>) -> Result<Option<&'a str>, KeyError> {
        let mut lines = request.headers().get_all(&self.name).iter();
        let Some(line) = lines.next() else { return Ok(None) };
        if lines.next().is_some() || line.len() > Self::LONGEST {
            return Err(KeyError::Malformed);
        }
        // An HTTP/1 parser drops the space around a value, and an HTTP/2 one may not.
        let key = str::from_utf8(line.as_bytes().trim_ascii()).map_err(|_| KeyError::Malformed)?;
        Ok(Some(key).filter(|key| !key.is_empty()))
    }
}

impl KeyExtractor<str> for ByHeader {
    #[inline(always)]
    fn extract<R>(
        &self,
        request: &RequestHead<'_>,
        is_listed: impl Fn(&str) -> bool,
        then: impl FnOnce(Option<&str>) -> R,
    ) -> R {
        let key = self.value(request).unwrap_or(None).map(|sent| {
            match self.equivalence.canonical(sent) {
                // Tiers may list a key in any spelling.
                Cow::Owned(_) if is_listed(sent) => sent.into(),
                usual => usual,
            }
        });
        then(key.as_deref())
    }

    fn fault(&self, request: &RequestHead<'_>) -> Option<KeyError> {
        self.value(request).err()
    }
}

pub(in crate::http) struct ByKey<F>(pub F);

impl<K: ?Sized, Q: Borrow<K>, F> KeyExtractor<K> for ByKey<F>
where
    F: Fn(&RequestHead<'_>) -> Option<Q> + Send + Sync + 'static,
{
    #[inline(always)]
    fn extract<R>(
        &self,
        request: &RequestHead<'_>,
        _: impl Fn(&K) -> bool,
        then: impl FnOnce(Option<&K>) -> R,
    ) -> R {
        then(self.0(request).as_ref().map(Q::borrow))
    }
}

pub(in crate::http) struct ByKeyRef<F>(pub F);

impl<K: ?Sized + 'static, F> KeyExtractor<K> for ByKeyRef<F>
where
    F: for<'a> Fn(&RequestHead<'a>) -> Option<&'a K> + Send + Sync + 'static,
{
    #[inline(always)]
    fn extract<R>(
        &self,
        request: &RequestHead<'_>,
        _: impl Fn(&K) -> bool,
        then: impl FnOnce(Option<&K>) -> R,
    ) -> R {
        then(self.0(request))
    }
}
