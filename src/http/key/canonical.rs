//! One spelling for header values that mean the same, so that respelling a key gains no budget.

use std::borrow::Cow;

use http::header::{AUTHORIZATION, HOST, HeaderName, ORIGIN, PROXY_AUTHORIZATION};

/// Authentication schemes whose usual spelling is not one capital and then small letters.
const IRREGULAR_SCHEMES: [&str; 13] = [
    "ApiKey",
    "Api-Key",
    "AWS4-HMAC-SHA256",
    "DPoP",
    "GNAP",
    "HOBA",
    "JWT",
    "NTLM",
    "OAuth",
    "PrivateToken",
    "SCRAM-SHA-1",
    "SCRAM-SHA-256",
    "vapid",
];

/// What a header's grammar lets a client vary.
#[derive(Clone, Copy)]
pub(super) enum Equivalence {
    Exact,
    AnyCase,
    /// The scheme's case, and the number of spaces after it (RFC 9110).
    Credentials,
}

impl Equivalence {
    pub(super) fn of(name: &HeaderName) -> Self {
        if [AUTHORIZATION, PROXY_AUTHORIZATION].contains(name) {
            Self::Credentials
        } else if [HOST, ORIGIN].contains(name) {
            Self::AnyCase
        } else {
            Self::Exact
        }
    }

    /// Borrowed if `value` is spelled in the usual way.
    #[inline]
    pub(super) fn canonical(self, value: &str) -> Cow<'_, str> {
        match self {
            Self::AnyCase if value.bytes().any(|byte| byte.is_ascii_uppercase()) => {
                value.to_ascii_lowercase().into()
            }
            Self::Credentials => canonical_credentials(value),
            _ => value.into(),
        }
    }
}

fn canonical_credentials(value: &str) -> Cow<'_, str> {
    let Some((scheme, rest)) = value.split_once([' ', '\t']) else { return value.into() };
    let irregular = IRREGULAR_SCHEMES.iter().find(|known| known.eq_ignore_ascii_case(scheme));
    let regular = scheme.char_indices().map(|(at, letter)| match at {
        0 => letter.to_ascii_uppercase(),
        _ => letter.to_ascii_lowercase(),
    });
    let is_usual = irregular.map_or_else(|| regular.clone().eq(scheme.chars()), |it| *it == scheme);
    let secret = rest.trim_ascii_start();
    if is_usual && value[scheme.len()..].strip_prefix(' ').map(str::len) == Some(secret.len()) {
        return value.into();
    }
    let scheme: String = irregular.map_or_else(|| regular.collect(), |known| (*known).into());
    format!("{scheme} {secret}").into()
}
