#!/usr/bin/env bash
# Takes each safeguard out of a scratch copy of the sources, and requires its model to fail.
# With --match, it only requires that each is still there to be taken out. Any other argument
# picks the models whose names start with it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target} RUST_BACKTRACE=0
scratch=$CARGO_TARGET_DIR/safeguards
rm -rf "$scratch"
mkdir -p "$scratch"
cp -r "$root"/{Cargo.toml,Cargo.lock,README.md,benches,docs,examples,integration-tests,loom-tests,src,tests} "$scratch"
cd "$scratch"
# Under another version, the copy shares its dependencies' builds with the real models, and no more.
sed 's/^version = .*/version = "0.0.0-safeguards"/' "$root/loom-tests/Cargo.toml" >loom-tests/Cargo.toml
mode=${1:-}
safeguards=()
models=()

# without SAFEGUARD MODEL FILE OLD NEW [AFTER]
# The first expression OLD, past the text AFTER, becomes NEW whenever $WITHOUT is this safeguard's
# number. So one build serves them all.
without() {
    local safeguard=$1 model=$2 file=src/$3 old=$4 new=$5 after=${6:-} source rest
    source=$(<"$file")
    [[ $source == *"$after"*"$old"* ]] || { echo "$file no longer holds: $after $old" >&2; exit 1; }
    grep -q "fn ${model#*::}()" "loom-tests/tests/models/${model%::*}.rs" ||
        { echo "there is no model $model" >&2; exit 1; }
    rest=${source#*"$after"}
    printf '%s(if std::env::var_os("WITHOUT").is_none_or(|it| it != "%s") { %s } else { %s })%s\n' \
        "${source%"$rest"}${rest%%"$old"*}" "${#models[@]}" "$old" "$new" "${rest#*"$old"}" >"$file"
    safeguards+=("$safeguard")
    models+=("$model")
}

# The table
without 'a CAS that compares the tag (T1)' table::a_charge_races_reuse_by_a_lookalike \
    store/table/slot.rs '[self.tag.0, self.word]' '[self.slot.0.load()[0], self.word]' 'fn swap('
without "a second look at a refusal's slot (T1)" table::a_refusal_races_reuse engine/check/mod.rs \
    'seen.is_unchanged()' 'true' 'fn attempt('
without 'a tombstone (T2)' table::a_key_past_its_home_is_found_while_a_neighbour_leaves \
    store/table/slot.rs 'self.swap(TOMBSTONE)' 'self.swap([0, 0])'
without 'the count of keys past a bucket (T3)' table::a_key_past_its_home_is_found_while_a_neighbour_leaves \
    store/table/level.rs 'self.has_overflowed(self.home(key) / 2)' 'false'
without 'the second search (T4)' table::first_calls_pick_different_slots store/table/insert.rs \
    'self.unless_duplicate(key, Claim { table: self, level, seen }, caller)' \
    'Some(Claim { table: self, level, seen })'
without 'the fence before that search (T4)' table::first_calls_pick_different_slots \
    store/table/insert.rs 'fence_after_write()' ''
without 'a decision after that search' table::a_duplicate_comes_and_goes_during_an_insert \
    store/table/insert.rs 'decide(None)' '(Change::Put(entry), result)'
without 'a nonce that never repeats (T5)' table::an_insert_stalls_while_its_key_comes_and_goes \
    store/table/insert.rs 'nonce.0' '0'
without 'the look for a duplicate before evicting (T6)' table::a_first_call_may_evict_but_not_its_duplicate \
    store/table/vacancy.rs '!is_absent' 'false'
without 'a clock reading after the word' table::threads_hold_different_clock_readings engine/check/mod.rs \
    'hash ^ target.salt' 'match time { Time::Given(_) => hash ^ target.salt,
        _ => return self.attempt(level, target, hash, cost, Time::Given(self.read(time))) }' 'fn attempt('

# Growth
without 'freezing a slot before its copy (G1)' growth::a_charge_races_a_move store/table/growth.rs \
    'slot.freeze()' ''
without 'a search that leaves a frozen slot alone (G1)' growth::a_refund_races_a_move \
    store/table/level.rs 'seen.is_frozen()' 'false'
without 'a last look at the mark before a copy (G2)' growth::a_late_copy_finds_an_unused_slot \
    store/table/insert.rs '!is_wanted()' 'false' 'fn insert_copy('
without 'the same before a pending copy goes live (G2)' growth::a_late_copy_finds_a_tombstone \
    store/table/insert.rs 'is_wanted()' 'true' 'Ok(Some(claim)) if'
without 'the fence before that look (G2)' growth::a_late_copy_finds_an_unused_slot \
    store/table/growth.rs 'fence(Ordering::Acquire)' '' 'let is_wanted'
without "moving the whole of a key's path (G3)" growth::a_key_past_its_home_is_charged_during_a_move \
    store/table/growth.rs '!old.has_overflowed(bucket)' 'true'
without 'a number that falls only in a settled level (G3)' \
    in_flight::a_call_leaves_while_its_bucket_is_half_moved store/table/numbers.rs 'level.is_migrated()' 'true'
without 'a level that is still the latest after a claim (G4)' growth::an_insert_past_its_home_races_a_move \
    store/table/insert.rs 'ours.table.is_latest(ours.level)' 'true'

# Plans and their ids
without "a check's second load of the version (P1)" tiers::a_check_stalls_while_its_plan_is_rewritten \
    engine/check/mod.rs 'self.is_current(target.version)' 'true' 'fn attempt('
without 'the same after reading the copy of the default plan (P1)' \
    tiers::a_check_stalls_while_the_default_plan_is_copied engine/check/mod.rs \
    'self.is_current(target.version)' 'true' 'fn attempt('
without 'the same after reading a record (P1)' conversion::a_record_is_read_while_its_id_is_reused \
    engine/word.rs 'self.is_current(plan.version)' 'true' 'fn reading_of('
without 'the fence before that load (P1)' conversion::a_plan_is_read_while_its_cell_is_rewritten \
    engine/mod.rs 'fence(Ordering::Acquire)' '' 'fn is_current('
without 'a new version once a change is in force (P3)' conversion::an_insert_races_the_freeing_of_its_id \
    engine/change.rs 'self.next_version()' '' 'retired.extend('
without 'freeing an id only if no write is under way (P3)' conversion::an_insert_stalls_while_its_id_is_reused \
    engine/change.rs 'self.store.tables().all(Table::is_idle)' 'true'
without 'a look at the version once an insert is counted (P3)' \
    conversion::an_insert_stalls_while_its_id_is_reused store/table/insert.rs \
    'caller.is_current()' 'true' 'begin_write()'
without 'the same for a conversion (P3)' conversion::a_conversion_stalls_while_its_id_is_reused \
    store/table/mod.rs 'caller.is_current()' 'true' 'let _write'
without 'the fence before that look (P3)' conversion::an_insert_races_the_freeing_of_its_id \
    store/table/counters.rs 'fence_after_write()' ''

# Accounts
without 'the account flag (P4)' accounts::a_check_races_a_waiter_that_joins engine/word.rs \
    'count.account.is_some()' 'false' 'fn update_word('
without 'a check that heeds the flag (P4)' accounts::a_check_races_the_first_receipt engine/check/mod.rs \
    'state < HAS_ACCOUNT' 'true' 'fn attempt('
without 'a reset that heeds the flag (P4)' accounts::a_reset_races_a_waiter_and_a_check engine/reset.rs \
    'entry.word >= HAS_ACCOUNT' 'false'
without 'clearing the flag whenever an account closes (P4)' accounts::a_call_races_the_last_receipt \
    engine/account/mod.rs 'is_needed && account.is_flagged' 'is_needed == account.is_flagged'
without 'a time from before the waiters are served' accounts::a_check_races_the_window_that_a_waiter_needs \
    engine/account/calls.rs 'Some(self.clock.now())' 'None'
without 'the rollback' operations::a_group_rolls_back_when_its_last_limit_fills limiter/group.rs \
    'refused' '0' 'distinct(limits).take('

# Tiers
without 'a pending slot for every insert among tiers (T4)' tiers::first_calls_come_to_different_tables \
    store/table/insert.rs 'caller.other_tables().is_none()' 'true'
without "the second search of the other tiers' tables (T4)" tiers::first_calls_come_to_different_tables \
    store/table/insert.rs 'duplicate_elsewhere(key, ours.table, others.chain([self]))' 'Ok(None)'
without 'a key that changes table only when it has recovered' tiers::a_key_is_looked_for_in_a_table_that_grows \
    store/table/mod.rs 'caller.weigher()(seen.entry()) == 0' 'true'
without 'a new version before the default changes (D2)' tiers::a_key_is_assigned_as_the_default_changes \
    engine/directory/change.rs 'self.engine.next_version()' '' 'fn set_default('
without "a new version before a key's own policy is overwritten (P1)" \
    tiers::a_keys_own_policy_gives_its_place_to_another engine/directory/change.rs \
    'engine.next_version()' '' 'free_policies.pop()'

# Blocks
without 'the flag that sends checks to the blocks' blocks::the_first_block_races_a_check engine/block.rs \
    'HAS_BLOCKS' '0' 'self.slow_path_flags.fetch_or('
without 'a second look at a block that has run out' blocks::a_block_is_extended_as_it_runs_out \
    engine/block.rs '*latest != end' 'false'
without "the mark of a block's home bucket (T3)" blocks::a_block_past_its_home_holds_while_a_neighbour_is_lifted \
    store/table/level.rs 'self.read_mark(self.home(key) / 2)' '0u64' 'fn lacks_at_home('
without 'one start for a block' blocks::one_of_two_refusals_starts_the_block store/blocks.rs \
    'known <= start' 'true'

# Calls in flight
without 'a queue served by whoever leaves (F2)' in_flight::a_permit_is_dropped_as_a_waiter_joins \
    limiter/in_flight/semaphores.rs 'self.serve_key(hash)' ''
without 'a flag that bars newcomers (F2)' in_flight::a_newcomer_races_a_waiter_for_a_freed_permit \
    limiter/in_flight/semaphores.rs 'entered(word, weight, self.limit_of(&request))' \
    'Some(entered(word & MOST, weight, self.limit_of(&request))? | word & WAITING)'
without 'a permit passed on by a dropped wait' in_flight::a_waiter_gives_up_as_it_is_handed_a_permit \
    limiter/in_flight/wait.rs 'self.state.semaphores.leave(permits)' ''
without 'a limit read after the word' in_flight::the_limit_falls_before_a_call_enters \
    limiter/in_flight/semaphores.rs 'self.limit_of(&request)' 'limit' 'entered(word, weight, '
without 'one limit around a refusal' in_flight::the_limit_falls_after_a_call_has_left \
    limiter/in_flight/semaphores.rs 'entered(word, weight, limit).is_none()' \
    'return Err(refusal(word, weight, limit))'

# The clock
without "the second load of a segment's start" clock::a_reading_races_the_next_segment \
    clock/interpolator.rs 'segment.start.load(Relaxed) == start' 'true'
without 'retiring a segment before the next is written' clock::a_reading_races_the_next_segment \
    clock/interpolator.rs 'segment.start.store(ticks ^ 1 << 63, Relaxed)' ''
without "the reader's fence" clock::a_reading_races_the_next_segment clock/interpolator.rs 'fence(Acquire)' ''
without "the writer's fence" clock::a_reading_races_the_next_segment clock/interpolator.rs 'fence(Release)' ''

[[ $mode != --match ]] || exit 0
cargo test -p dripgate-loom --no-run >log 2>&1 || { cat log >&2; exit 1; }
survivors=0
for number in "${!models[@]}"; do
    safeguard=${safeguards[number]} model=${models[number]}
    [[ $model == "$mode"* ]] || continue
    # Only a wrong answer counts, not a crash or a search that ran out of steps.
    if ! WITHOUT=$number cargo test -p dripgate-loom -- --exact "$model" --nocapture >log 2>&1 &&
        grep -q 'panicked at loom-tests/tests/models/' log; then
        echo "without $safeguard, $model fails"
    else
        echo "UNGUARDED: without $safeguard, $model finds nothing"
        survivors=$((survivors + 1))
    fi
done
exit $((survivors > 0))
