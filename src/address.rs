//! A client's address as a key.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::error::{Error, ErrorKind};

/// A client's address as a key: an IPv4 address, or the network of an IPv6 address.
///
/// One IPv6 client holds a whole network, usually a /64, and could otherwise use a new address for
/// every request. IPv4-mapped addresses are unmapped first, or a dual-stack socket would put every
/// IPv4 client in one network.
///
/// ```
/// use dripgate::AddressKey;
/// use std::net::IpAddr;
///
/// let key = |text: &str| AddressKey::new(text.parse::<IpAddr>().unwrap());
/// assert_eq!(key("2001:db8::1"), key("2001:db8::2"));
/// assert_eq!(key("2001:db8::1").to_string(), "2001:db8::/64");
/// assert_eq!(key("::ffff:192.0.2.1"), key("192.0.2.1"));
/// ```
///
/// It parses from what it prints, also in a config file under the `serde` feature. An IPv6 address
/// without a length is its /64. A listed IPv6 key matches only clients grouped by the same length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressKey {
    network: IpAddr,
    prefix: u8,
}

impl AddressKey {
    /// The IPv6 prefix length that [`new`](Self::new) groups by.
    pub const DEFAULT_IPV6_PREFIX: u8 = 64;

    /// The key of `address`, with IPv6 grouped by /64.
    #[inline]
    pub fn new(address: IpAddr) -> Self {
        Self::with_ipv6_prefix(address, Self::DEFAULT_IPV6_PREFIX)
    }

    /// The key of `address`, with IPv6 grouped by its first `prefix` bits: all of them from 128 up.
    #[inline]
    pub fn with_ipv6_prefix(address: IpAddr, prefix: u8) -> Self {
        match address.to_canonical() {
            network @ IpAddr::V4(_) => Self { network, prefix: 32 },
            IpAddr::V6(address) => {
                let host_bits = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
                let network = Ipv6Addr::from_bits(address.to_bits() & !host_bits).into();
                Self { network, prefix: prefix.min(128) }
            }
        }
    }

    /// The IPv4 address, or the first address of the IPv6 network.
    pub fn address(&self) -> IpAddr {
        self.network
    }
}

// A derived hash takes a round for each field, and every request waits for it.
impl Hash for AddressKey {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self.network {
            IpAddr::V4(address) => state.write_u64(u64::from(address.to_bits()) << 8 | 0xFF),
            IpAddr::V6(network) => {
                state.write_u8(self.prefix);
                state.write_u128(network.to_bits());
            }
        }
    }
}

impl From<IpAddr> for AddressKey {
    fn from(address: IpAddr) -> Self {
        Self::new(address)
    }
}

impl From<SocketAddr> for AddressKey {
    fn from(peer: SocketAddr) -> Self {
        Self::new(peer.ip())
    }
}

impl fmt::Display for AddressKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network {
            IpAddr::V6(network) => write!(f, "{network}/{}", self.prefix),
            address => write!(f, "{address}"),
        }
    }
}

impl FromStr for AddressKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let key = match text.trim().split_once('/') {
            None => text.trim().parse().ok().map(Self::new),
            Some((address, bits)) => {
                let key = |(address, bits)| (Self::with_ipv6_prefix(address, bits), bits);
                let parsed = address.parse().ok().zip(bits.parse().ok()).map(key);
                parsed.and_then(|(key, bits)| (key.prefix == bits).then_some(key))
            }
        };
        key.ok_or_else(|| {
            let shown: String = text.chars().take(64).collect();
            let message = format!(
                "{shown:?} is neither one IPv4 address nor an IPv6 network; write it as in \
                 `192.0.2.1` or `2001:db8::/64`"
            );
            Error::new(ErrorKind::InvalidConfig, message)
        })
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for AddressKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for AddressKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
