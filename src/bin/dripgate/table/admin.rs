//! `reset`, `block` and `unblock`. Each says what it found, so that a mistyped key shows.

use std::time::Duration;

use serde_json::json;

use super::args::Target;
use super::standing::Standing;
use super::verdict::rounded_up;
use super::{Answer, Table};
use crate::Failure;

pub fn reset(target: &Target) -> Result<Answer, Failure> {
    let (before, after) = change(target, |table, key| {
        table.reset(key);
        Ok(())
    })?;
    let mut remarks: Vec<_> =
        before.counts().map(|count| format!("The reset cleared {count}.")).collect();
    if remarks.is_empty() {
        remarks.push("There was nothing to reset.".into());
    }
    Ok(after.answer(target, &remarks, json!({ "cleared": before.usage_json() })))
}

pub fn block(target: &Target, length: Duration) -> Result<Answer, Failure> {
    let (_, after) = change(target, |table, key| table.block_for(key, length))?;
    Ok(after.answer(target, &[], json!({})))
}

pub fn unblock(target: &Target) -> Result<Answer, Failure> {
    let (before, after) = change(target, |table, key| {
        table.unblock(key);
        Ok(())
    })?;
    let remark = match before.blocked_for {
        Some(left) => format!("The block that was lifted had {} to go.", rounded_up(left)),
        None => "There was no block to lift.".into(),
    };
    Ok(after.answer(target, &[remark], json!({ "lifted": before.blocked_for.is_some() })))
}

/// The key's standing before and after `change`, which is on the disk by then.
fn change(
    target: &Target,
    change: impl FnOnce(&Table, &[u8]) -> Result<(), dripgate::Error>,
) -> Result<(Standing, Standing), Failure> {
    let (table, key) = (Table::open(&target.file)?, target.key());
    let before = Standing::of(&table, key);
    change(&table, key)?;
    let after = Standing::of(&table, key);
    table.flush()?;
    Ok((before, after))
}
