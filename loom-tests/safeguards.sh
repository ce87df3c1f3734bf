#!/usr/bin/env bash
# Takes each safeguard out of a scratch copy of the sources, and requires its model to fail.
# With --match, it only requires that each is still there to be taken out. Any other argument
# picks the models whose names start with it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$root/target/safeguards
rm -rf "$scratch/tree"
mkdir -p "$scratch/tree"
cp -r "$root"/{Cargo.toml,Cargo.lock,README.md,benches,docs,examples,integration-tests,loom-tests,src,tests} "$scratch/tree"
cd "$scratch/tree"
export CARGO_TARGET_DIR=$scratch/target RUST_BACKTRACE=0
survivors=0
mode=${1:-}

# without SAFEGUARD MODEL FILE OLD NEW
without() {
    local safeguard=$1 model=$2 file=src/$3 old=$4 new=$5 source
    source=$(<"$file")
    [[ $source == *"$old"* ]] || { echo "$file no longer holds: $old" >&2; exit 1; }
    grep -q "fn ${model#*::}()" "loom-tests/tests/models/${model%::*}.rs" ||
        { echo "there is no model $model" >&2; exit 1; }
    [[ $model == "$mode"* ]] || return 0
    printf '%s\n' "${source/"$old"/"$new"}" >"$file"
    cargo test -p dripgate-loom --no-run >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2; exit 1; }
    # Only a wrong answer counts, not a crash or a search that ran out of steps.
    cargo test -p dripgate-loom -- --exact "$model" --nocapture >"$scratch/log" 2>&1 || true
    if grep -q 'panicked at loom-tests/tests/models/' "$scratch/log"; then
        echo "without $safeguard, $model fails"
    else
        echo "UNGUARDED: without $safeguard, $model finds nothing"
        survivors=$((survivors + 1))
    fi
    cp "$root/$file" "$file"
}

without 'the second scan' table::first_calls_pick_different_slots store/table/insert.rs \
    'self.outlast_twins(hash, pending)' 'Some(pending)'
without 'a fingerprint before the slot is pending' table::first_calls_pick_different_slots \
    store/table/slot.rs 'fingerprints.set(victim.slot, hash);' ''
without 'a fingerprint that spares its neighbours' table::first_calls_of_two_keys_share_a_fingerprint_word \
    store/table/fingerprints.rs \
    'self.0.fetch_add(' 'let put = |change: u64, order| self.0.store(self.0.load(order).wrapping_add(change), order); put('
without 'the fence before that scan' table::first_calls_pick_different_slots store/table/insert.rs \
    'fence(Ordering::SeqCst);' ''
without 'a clock reading after that scan' table::a_twin_comes_and_goes_during_an_insert \
    engine/decide.rs 'let pending = self.claim(' \
    'let call = Call { at: Some(now), ..call }; let pending = self.claim('
without 'the look for a twin before evicting' table::a_first_call_may_evict_but_not_its_twin \
    store/table/insert.rs 'if in_debt && let' 'if false && let'
without 'a clock reading after the word' table::threads_hold_different_clock_readings \
    engine/check.rs \
    'let snapshot = self.store.find(hash, lookup)' \
    'let timing = &mut GivenTime(self.clock().now()); let snapshot = self.store.find(hash, lookup)'
without 'the binding' table::a_charge_races_reuse_by_a_lookalike store/table/slot.rs \
    'tag.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 8' '0'
without 'the generation' operations::a_refund_races_reuse_by_the_same_key store/table/slot.rs \
    '.wrapping_add(1) & GENERATION' ' & 0'
without 'the second load of the tag' table::a_refusal_races_reuse store/table/slot.rs \
    '(tag_cell.load(Ordering::Relaxed) == tag)' 'true'
without 'a nonce that never repeats' table::an_insert_stalls_while_its_slot_is_reused store/table/slot.rs \
    'PENDING + nonce() % (u64::MAX - PENDING)' 'PENDING + nonce() * 0'
without 'the ledger learning of checks' operations::two_refunds_leave_a_later_charge_whole \
    engine/account/bucket.rs 'ledger.reconcile(&bucket);' ''
without 'a word that holds the waiters' waiting::a_reset_races_a_waiter_and_a_check \
    algorithm/ledger/mod.rs 'is_head && call.start + units > self.seen' 'false'
without 'the rollback' operations::a_group_rolls_back_when_its_last_limit_fills limiter/group.rs \
    '.take(refused)' '.take(0)'
without 'the second load of the version' policy_change::a_check_races_a_change engine/terms.rs \
    'self.version.load(Ordering::SeqCst) == version.0' 'true'
without 'one switch time for all' policy_change::the_clock_moves_during_a_change engine/terms.rs \
    'switch.compare_exchange(time, now, Ordering::AcqRel, Ordering::Acquire)' 'Ok::<u64, u64>(0)'
without 'the sweep of pending inserts' policy_change::a_first_call_races_a_change store/table/mod.rs \
    'Word::Pending => self.cancel(&snapshot)' 'Word::Pending => true'
without 'the whole epoch in the seal' policy_change::a_check_stalls_through_two_changes \
    engine/terms.rs ' | epoch.wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 8' ''
without 'the flag that sends checks to the blocks' blocks::the_first_block_races_a_check engine/block.rs \
    'self.terms.announce_blocks(&self.environment.changes.lock());' ''
without 'a second look at a block that has run out' blocks::a_block_is_extended_as_it_runs_out \
    engine/block.rs '*latest != end' '*latest != end && false'
without 'one start for a block' blocks::one_of_two_refusals_starts_the_block store/blocks.rs \
    '|known| known <= start' '|_| true'
without 'a queue served by whoever leaves' in_flight::a_permit_is_dropped_as_a_waiter_joins \
    limiter/in_flight/seats.rs 'self.serve_key(hash, slot);' ''
without 'a flag that bars newcomers' in_flight::a_newcomer_races_a_waiter_for_a_freed_seat \
    limiter/in_flight/seats.rs '|word| entered(word, weight, self.limit())' \
    '|word| Some(entered(word & MOST, weight, self.limit())? | word & WAITING)'
without 'a seat passed on by a dropped wait' in_flight::a_waiter_gives_up_as_it_is_handed_a_seat \
    limiter/in_flight/wait.rs 'self.gate.seats.leave(seat);' ''
without 'a limit read after the word' in_flight::the_limit_falls_before_a_call_enters \
    limiter/in_flight/seats.rs 'entered(word, weight, self.limit())' 'entered(word, weight, limit)'
without 'one limit around a refusal' in_flight::the_limit_falls_after_a_call_has_left \
    limiter/in_flight/seats.rs 'Updated::Kept(_) => {}' \
    'Updated::Kept(word) => return Err(refusal(word, weight, limit)),'

exit $((survivors > 0))
