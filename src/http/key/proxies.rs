//! Which peers may speak for a client.

use std::net::IpAddr;

use http::HeaderMap;
use ipnet::{IpNet, Ipv4Net};

use super::forwarded::{Entry, ProxyHeader};
use crate::{Error, ErrorKind};

/// Bounds the work on a header that lists trusted or empty entries without end.
const MAX_HOPS: usize = 32;

/// Why a forwarding header did not name the client, so that a proxy's address stands in.
#[derive(Clone, Copy)]
pub(crate) enum Unusable {
    Missing,
    Malformed,
    TooManyHops,
    /// The peer, or a hop over a Unix socket, is not among the trusted.
    Untrusted,
}

/// The proxies in front of a server, and the one header that they write.
///
/// ```
/// use dripgate::http::{ProxyHeader, TrustedProxies};
///
/// let proxies = TrustedProxies::new(ProxyHeader::XForwardedFor, ["10.0.0.0/8", "::1"])?;
///
/// // The client wrote the first entry, and two proxies the others.
/// let mut headers = http::HeaderMap::new();
/// headers.insert("x-forwarded-for", "192.0.2.66, 203.0.113.7, 10.0.0.2".parse()?);
/// assert_eq!(proxies.client_address("10.0.0.1".parse()?, &headers).to_string(), "203.0.113.7");
///
/// // From anyone else, the header counts for nothing.
/// assert_eq!(proxies.client_address("192.0.2.1".parse()?, &headers).to_string(), "192.0.2.1");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrustedProxies {
    header: ProxyHeader,
    networks: Vec<IpNet>,
    trusts_unix_sockets: bool,
}

impl TrustedProxies {
    /// Trusts `header` from `networks`, each an address, a CIDR range, or `unix:` for the hops that
    /// nginx reports under that name. Fails on anything else.
    pub fn new(
        header: ProxyHeader,
        networks: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let mut proxies = Self { header, networks: Vec::new(), trusts_unix_sockets: false };
        for text in networks {
            match text.as_ref() {
                text if text.trim() == "unix:" => proxies.trusts_unix_sockets = true,
                text => proxies.networks.push(network(text)?),
            }
        }
        Ok(proxies)
    }

    /// The first address that is not trusted, starting at `peer` and going through the header
    /// from the right. Empty entries are skipped, and IPv4-mapped addresses unmapped.
    ///
    /// If the header ends first, has an entry that does not parse, or lists more than 32 trusted
    /// hops, this is the last trusted address reached.
    pub fn client_address(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        self.resolve(peer, headers).0
    }

    /// The client's address, and why the header was of no use if it was not.
    pub(super) fn resolve(&self, peer: IpAddr, headers: &HeaderMap) -> (IpAddr, Option<Unusable>) {
        let mut client = peer.to_canonical();
        if !self.trusts(client) {
            let has_header = headers.contains_key(self.header.name());
            return (client, has_header.then_some(Unusable::Untrusted));
        }
        let (mut hops, mut unusable) = (0, Some(Unusable::Missing));
        self.header.walk(headers, |entry| {
            let goes_on;
            (goes_on, unusable) = match entry {
                Entry::Address(address) => {
                    client = address.to_canonical();
                    (self.trusts(client), None)
                }
                Entry::Empty => (true, unusable),
                Entry::UnixSocket if self.trusts_unix_sockets => (true, unusable),
                Entry::UnixSocket => (false, Some(Unusable::Untrusted)),
                // Skipping it would walk into the client's own text.
                Entry::Malformed => (false, Some(Unusable::Malformed)),
            };
            hops += 1;
            if goes_on && hops > MAX_HOPS {
                unusable = Some(Unusable::TooManyHops);
                return false;
            }
            goes_on
        });
        (client, unusable)
    }

    fn trusts(&self, address: IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(&address))
    }
}

fn network(text: &str) -> Result<IpNet, Error> {
    let trimmed = text.trim();
    let parsed = trimmed.parse().or_else(|_| trimmed.parse::<IpAddr>().map(IpNet::from));
    let network = parsed.map_err(|_| {
        let message = format!(
            "the trusted proxy {text:?} is not an address or a network, such as 10.0.0.1, \
             10.0.0.0/8 or fd00::/8, nor `unix:`"
        );
        Error::new(ErrorKind::InvalidConfig, message)
    })?;
    // Addresses are unmapped before they are compared, so networks must be too.
    Ok(match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpAddr::V4(address), Some(prefix)) => Ipv4Net::new_assert(address, prefix).into(),
        _ => network,
    })
}
