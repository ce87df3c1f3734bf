//! The production engine under loom, on tables of two to eight slots.

mod accounts;
mod blocks;
mod clock;
mod conversion;
mod growth;
mod in_flight;
mod operations;
mod race;
mod sync;
mod table;
mod tiers;
mod world;
