//! A request as the layer's closures see it, and who sent it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use http::{Extensions, HeaderMap, Method, Request, Uri};

use super::proxies::{TrustedProxies, Unusable};
use crate::AddressKey;

type FindPeer = dyn Fn(&Extensions) -> Option<IpAddr> + Send + Sync;

/// How a request's client is found.
#[derive(Clone)]
pub(in crate::http) struct Addressing {
    pub find_peer: Option<Arc<FindPeer>>,
    pub proxies: Option<TrustedProxies>,
    pub ipv4_prefix: u8,
    pub ipv6_prefix: u8,
}

impl Default for Addressing {
    fn default() -> Self {
        let ipv6_prefix = AddressKey::DEFAULT_IPV6_PREFIX;
        Self { find_peer: None, proxies: None, ipv4_prefix: 32, ipv6_prefix }
    }
}

/// A request without its body.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
    addressing: &'a Addressing,
    /// The client's address, if the layer trusts any proxies.
    forwarded_for: Option<IpAddr>,
}

impl<'a> RequestHead<'a> {
    /// [`read_forwarding_header`](Self::read_forwarding_header) must come next.
    #[inline(always)]
    pub(in crate::http) fn new<B>(request: &'a Request<B>, addressing: &'a Addressing) -> Self {
        let (headers, extensions) = (request.headers(), request.extensions());
        let (method, uri) = (request.method(), request.uri());
        Self { method, uri, headers, extensions, addressing, forwarded_for: None }
    }

    /// Reads the forwarding header once for all the rules, and says why if it is of no use.
    #[inline(always)]
    pub(in crate::http) fn read_forwarding_header(&mut self) -> Option<Unusable> {
        let proxies = self.addressing.proxies.as_ref()?;
        let (client, unusable) = proxies.resolve(self.peer()?, self.headers);
        self.forwarded_for = Some(client);
        unusable
    }

    /// Whether a browser is asking for permission under CORS, which it does without credentials.
    pub(in crate::http) fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(ORIGIN)
            && self.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
    }

    /// The request's method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &'a Uri {
        self.uri
    }

    /// The request's headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// What the server and outer layers have attached, such as the authenticated user. Under
    /// actix-web, it has the types that the layer's `actix_extension` names.
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }

    /// The client's address: the peer's, or the one that trusted proxies report. `None` if the
    /// server supplies no peer address.
    #[inline(always)]
    pub fn client_address(&self) -> Option<IpAddr> {
        self.forwarded_for.or_else(|| Some(self.peer()?.to_canonical()))
    }

    /// [`client_address`](Self::client_address) as a key, grouped by the layer's prefixes.
    #[inline(always)]
    pub fn address_key(&self) -> Option<AddressKey> {
        let Addressing { ipv4_prefix, ipv6_prefix, .. } = *self.addressing;
        // A key unmaps its address itself.
        let client = match self.forwarded_for {
            Some(client) => client,
            None => self.peer()?,
        };
        Some(AddressKey::with_prefixes(client, ipv4_prefix, ipv6_prefix))
    }

    #[inline(always)]
    fn peer(&self) -> Option<IpAddr> {
        match &self.addressing.find_peer {
            Some(find_peer) => find_peer(self.extensions),
            None => known_peer(self.extensions),
        }
    }
}

#[inline(always)]
fn known_peer(extensions: &Extensions) -> Option<IpAddr> {
    #[cfg(feature = "axum")]
    if let Some(peer) = extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
        return Some(peer.ip());
    }
    #[cfg(feature = "tonic")]
    if let Some(connection) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return connection.remote_addr().map(|peer| peer.ip());
    }
    #[cfg(feature = "axum")]
    if let Some(mock) = extensions.get::<axum::extract::connect_info::MockConnectInfo<SocketAddr>>()
    {
        return Some(mock.0.ip());
    }
    extensions.get().map(SocketAddr::ip)
}

// Headers and queries may hold secrets.
impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut head = f.debug_struct("RequestHead");
        head.field("method", self.method).field("path", &self.uri.path()).finish_non_exhaustive()
    }
}
