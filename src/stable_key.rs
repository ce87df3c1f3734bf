//! Keys as bytes that are the same on every machine and in every build.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use crate::address::AddressKey;

/// A key that every instance turns into the same bytes. [`Hash`](std::hash::Hash) makes no such
/// promise: its output depends on the platform and the compiler's version.
///
/// | key | bytes |
/// |---|---|
/// | text and byte strings | themselves |
/// | integers, addresses and [`AddressKey`] | their `Display` form |
/// | `()` | none |
/// | tuples | each part, followed by its length as eight little-endian bytes |
///
/// A type of your own can pass on to one of these:
///
/// ```
/// use dripgate::fleet::StableKey;
///
/// struct Member {
///     tenant: u32,
///     name: String,
/// }
///
/// impl StableKey for Member {
///     fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
///         (self.tenant, &self.name).write_key(write);
///     }
/// }
/// ```
pub trait StableKey {
    /// Hands the key's bytes to `write`, in pieces of any size.
    fn write_key(&self, write: &mut dyn FnMut(&[u8]));
}

/// A [`StableKey`] that a [shared file](crate::Builder::shared) takes. Text, bytes, integers,
/// addresses, and tuples of them and pointers to them all are. A type of your own says so in one line:
///
/// ```
/// # use dripgate::{SharedKey, fleet::StableKey};
/// struct Name<'a>(&'a str);
///
/// impl StableKey for Name<'_> {
///     fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
///         self.0.write_key(write);
///     }
/// }
///
/// // SAFETY: its `StableKey` is for every lifetime.
/// unsafe impl SharedKey for Name<'_> {}
/// ```
///
/// Without that line, a limiter on a file does not compile:
///
/// ```compile_fail,E0599
/// # use dripgate::{Limiter, Policy, fleet::StableKey};
/// # struct Name<'a>(&'a str);
/// impl StableKey for Name<'static> {
///     fn write_key(&self, _: &mut dyn FnMut(&[u8])) {}
/// }
///
/// Limiter::<Name<'static>>::builder(Policy::blocked()).shared("limits.table");
/// ```
///
/// # Safety
///
/// The type's `StableKey` must not depend on its lifetimes, as one for `Name<'static>` alone does,
/// because a limiter also takes keys that borrow for less time than its own type says. A type that
/// has no lifetime and no type parameter always meets this.
#[cfg(feature = "shared")]
#[allow(unsafe_code)]
pub unsafe trait SharedKey: StableKey {}

/// Beside each `StableKey` of this file.
macro_rules! shared_key {
    ([$($generics:tt)*] $key:ty) => {
        #[cfg(feature = "shared")]
        #[allow(unsafe_code)]
        // SAFETY: no `StableKey` here names a lifetime, and each part of the key is a `SharedKey`.
        unsafe impl<$($generics)*> SharedKey for $key {}
    };
}

macro_rules! as_bytes {
    ($($key:ty),*) => {$(
        shared_key!([] $key);
        impl StableKey for $key {
            #[inline]
            fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
                write(self.as_ref());
            }
        }
    )*};
}
as_bytes!(str, String, [u8], Vec<u8>);

shared_key!([const N: usize] [u8; N]);
impl<const N: usize> StableKey for [u8; N] {
    fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
        write(self);
    }
}

fn write_text(key: &dyn Display, write: &mut dyn FnMut(&[u8])) {
    struct Text<'a>(&'a mut dyn FnMut(&[u8]));
    impl Write for Text<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            (self.0)(text.as_bytes());
            Ok(())
        }
    }
    // Neither the writer nor these keys can fail.
    let _ = write!(Text(write), "{key}");
}

macro_rules! as_text {
    ($($key:ty),*) => {$(
        shared_key!([] $key);
        impl StableKey for $key {
            fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
                write_text(self, write);
            }
        }
    )*};
}
as_text!(IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, AddressKey);

macro_rules! as_digits {
    ($($key:ty),*) => {$(
        shared_key!([] $key);
        impl StableKey for $key {
            #[inline]
            fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
                // The same text. A check in a shared file is short enough to notice `Display`.
                #[cfg(feature = "shared")]
                write(itoa::Buffer::new().format(*self).as_bytes());
                #[cfg(not(feature = "shared"))]
                write_text(self, write);
            }
        }
    )*};
}
as_digits!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! as_pointee {
    ($($pointer:ty $(: $bound:ident)?),*) => {$(
        shared_key!([K: SharedKey $(+ $bound)? + ?Sized] $pointer);
        impl<K: StableKey $(+ $bound)? + ?Sized> StableKey for $pointer {
            fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
                (**self).write_key(write);
            }
        }
    )*};
}
as_pointee!(&K, Box<K>, Arc<K>, Cow<'_, K>: ToOwned);

shared_key!([]());
impl StableKey for () {
    fn write_key(&self, _: &mut dyn FnMut(&[u8])) {}
}

/// The length tells `("ab", "c")` from `("a", "bc")`. It comes last so that nothing is buffered.
fn write_part(part: &impl StableKey, write: &mut dyn FnMut(&[u8])) {
    let mut length = 0;
    part.write_key(&mut |bytes| {
        length += bytes.len() as u64;
        write(bytes);
    });
    write(&length.to_le_bytes());
}

macro_rules! as_parts {
    ($($part:ident $index:tt),*) => {
        shared_key!([$($part: SharedKey),*] ($($part,)*));
        impl<$($part: StableKey),*> StableKey for ($($part,)*) {
            fn write_key(&self, write: &mut dyn FnMut(&[u8])) {
                $(write_part(&self.$index, write);)*
            }
        }
    };
}
as_parts!(A 0, B 1);
as_parts!(A 0, B 1, C 2);
as_parts!(A 0, B 1, C 2, D 3);
