//! The client layer, around hyper's client or in reqwest, and against a server on loopback.

mod backoff;
mod blocks;
mod headers;
mod reqwest;
mod simulation;
mod stack;
mod support;
mod waiting;
