//! What a replay prints. The JSON and the decision rows are stable; the rest is for people.

mod decisions;
mod report;
mod summary;
mod warnings;

pub use decisions::DecisionWriter;
pub use report::{Report, json};
pub use summary::summary;
pub use warnings::{advice, warnings};

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `1 line`, `2 lines`.
fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}
