//! The tower layer, behind real servers on loopback and called in process.

mod allocation;
#[cfg(all(feature = "metrics", feature = "serde"))]
mod example;
mod grpc;
mod headers;
mod keys;
mod proxies;
mod receipts;
mod refusals;
mod shaping;
mod support;
