//! The call by which a server shows that it can run the script and write.

use std::sync::LazyLock;

use super::context::StoreContext;
use crate::fleet::redis::wire::names::slot_of;
use crate::fleet::redis::wire::{CallOptions, Operation, ScriptAction, ScriptCall, ScriptPolicy};

pub(super) const SLOTS: u16 = 16_384;

/// For each slot, a number whose digits hash to it.
static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![0; SLOTS.into()];
    let (mut missing, mut number) = (SLOTS, 0_u32);
    while missing > 0 {
        number += 1;
        let tag = &mut tags[usize::from(slot_of(number.to_string().as_bytes()))];
        missing -= u16::from(*tag == 0);
        *tag = number;
    }
    tags
});

/// Writes a key in `slot`, if the server has slots.
pub(super) fn probe_call(context: &StoreContext, slot: u16) -> ScriptCall {
    let tags = match context.deployment.is_sharded() {
        true => vec![TAGS[usize::from(slot % SLOTS)].to_string()],
        // They lie in different slots, which shows a sharded server that was taken for a plain one.
        false => vec!["a".into(), "b".into()],
    };
    let mut call = ScriptCall::default();
    let action = ScriptAction::Decide { operation: Operation::Charge(1), wants_token: false };
    for tag in tags {
        let key = format!("{}:v1:{{{tag}}}:probe", context.prefix);
        call.push(key, ScriptPolicy::PROBE, action, CallOptions::default());
    }
    call
}
