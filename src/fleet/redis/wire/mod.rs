//! The keys' names, the script, and the bytes that go to it and come back. No I/O.

pub(super) mod batch;
mod call;
pub(super) mod names;
mod operation;
mod policy;
mod reply;
mod source;

pub(super) use call::{CallOptions, RateChange, RefundToken, ScriptAction, ScriptCall, header};
pub(super) use operation::Operation;
pub(super) use policy::ScriptPolicy;
pub(super) use reply::{BlockChange, BlockNotice, Replies, Reply, Retry};
pub(super) use source::{DIGEST, SOURCE};
