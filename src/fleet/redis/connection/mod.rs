//! Getting a call to its server. The store's `Topology` picks a `Node`, which sends calls in
//! batches over the `Session` that its `Link` keeps up.

mod address;
mod answer;
mod backlog;
mod builder;
mod cluster;
mod context;
mod endpoint;
mod flush;
mod link;
mod node;
mod probe;
mod sentinel;
mod session;
mod silence;
mod store;
mod topology;

pub use address::RedisAddress;
pub(super) use answer::{Answer, Undecided, WhenOverloaded};
pub use builder::RedisStoreBuilder;
pub(super) use flush::FlushToken;
pub(super) use node::MOST_LIMITS;
pub use store::RedisStore;
