//! The layer under tower and actix-web, behind real servers on loopback and called in process.

#[macro_use]
mod frameworks;

mod actix;
mod adapter;
mod allocation;
mod blocks;
mod compile_errors;
mod cors;
mod dry_runs;
mod example;
mod grpc;
mod headers;
mod in_flight;
mod keys;
mod plans;
mod proxies;
mod receipts;
mod refusals;
mod shaping;
mod support;
