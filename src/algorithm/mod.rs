//! The arithmetic: pure functions of a state, a time and a cost. No atomics, and no clock
//! but that a calendar window asks how the wall clock is set.
//!
//! Each algorithm is a [`Gauge`], a key's standing at one instant. [`grant`] turns a gauge and a
//! [`Request`] into an answer, so every operation has one implementation. Times are nanoseconds
//! since the Unix epoch. State 0 is a new key in every algorithm.

pub(crate) mod bucket;
#[cfg(feature = "calendar")]
mod calendar;
pub(crate) mod counter;
mod dispatch;
mod forecast;
mod gauge;
pub(crate) mod ledger;
pub(crate) mod log;
mod params;
mod request;
mod ring;
#[cfg(feature = "save")]
pub(crate) mod standing;
mod ticks;
pub(crate) mod window;

pub(crate) use dispatch::{per_algorithm, with_gauge};
pub(crate) use forecast::Forecast;
pub(crate) use gauge::{ConstantGauge, Gauge, MaxDelay, Turn, WordGauge};
pub(crate) use params::Params;
pub use request::Outcome;
pub(crate) use request::{Figures, Grant, Request, grant};
