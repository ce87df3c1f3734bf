//! The records that the script takes.

use std::sync::Arc;

use super::names::Tag;
use super::operation::Operation;
use super::policy::{LARGEST, MICROSECOND, ScriptPolicy};

/// The script's `FULL`. Every cost from here up has the same effect.
const FULL: u64 = 2 * LARGEST;
/// The script's `HORIZON`, in microseconds: the longest block.
const HORIZON: u64 = 4 * LARGEST;

/// From this code on, an action reads no count and needs no policy.
const UNCOUNTED: u8 = 11;

/// What the script needs to refund a charge. Only the script reads it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RefundToken(pub(super) [u8; 56]);

#[derive(Clone, Copy)]
pub(crate) enum ScriptAction {
    Decide {
        operation: Operation,
        wants_token: bool,
    },
    Refund {
        token: RefundToken,
        tokens: u64,
        charged: u64,
        keeps_later_turns: bool,
    },
    Credit(u64),
    /// Charges for a call that was admitted earlier, so a bucket keeps the rate that it has now.
    Settle {
        cost: u64,
        wants_token: bool,
    },
    /// Adds all that the source key holds, and deletes that.
    Move,
    /// Makes a block or a flag last at least this many nanoseconds. Zero only reads it.
    Block(u64),
    Delete,
    ReadShapes,
    /// Raises a flag as `Block` does, and tells the other instances of the key's block. Zero tells
    /// them that it was lifted.
    ListBlock(Tag, u64),
    /// Reads one page of the changes to the list of blocks.
    ReadBlocks {
        after: u64,
    },
    /// Counts this instance, unless the server is still in the round that it was last counted in.
    CountInstances {
        last_round: u64,
    },
}

impl ScriptAction {
    /// Whether, on a bucket, it can take or leave a gap between reserved turns.
    pub(crate) const fn meets_turns(&self) -> bool {
        matches!(
            self,
            Self::Decide { operation: Operation::Reserve(1..) | Operation::Wait { .. }, .. }
                | Self::Refund { .. }
                | Self::Credit(_)
        )
    }
}

/// A change of a limiter's own bucket from one rate to another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RateChange([u64; 5]);

impl RateChange {
    /// `None` unless both are buckets, of different rates. `at` is on the store's clock.
    pub(crate) fn new(from: ScriptPolicy, to: ScriptPolicy, at: u64) -> Option<Self> {
        let differ =
            from.rate > 0 && to.rate > 0 && (from.rate, from.period) != (to.rate, to.period);
        differ.then_some(Self([from.rate, from.period, to.rate, to.period, at / MICROSECOND]))
    }
}

/// What a limit's call heeds beside its own key. The default is nothing.
#[derive(Default)]
pub(crate) struct CallOptions {
    pub block: Option<String>,
    /// Without a block key, the call must be retried if this flag is set. With one, a new block
    /// sets it.
    pub flag: Option<Arc<str>>,
    /// Whether the caller knows of a block that the script will not see.
    pub is_held: bool,
    /// The nanoseconds for which a refusal blocks the key. It needs a block key.
    pub block_when_limited: u64,
    /// Where a bucket keeps the gaps between its reserved turns, or a from-first window the calls
    /// that it could move to.
    pub ledger: Option<String>,
    /// The list that is to have this count's shape.
    pub shapes: Option<String>,
    /// A count of the same shape, to take usage over from.
    pub source: Option<String>,
    /// Whether the source is then kept equal to this count, instead of deleted.
    pub keeps_source: bool,
    /// Whether it may name no side key, since its slot is moving.
    pub is_alone: bool,
    pub rate_changes: Option<Arc<Vec<RateChange>>>,
}

/// What the script does to one key.
#[derive(PartialEq)]
pub(crate) struct WireRecord {
    code: u8,
    wants_token: bool,
    is_held: bool,
    keeps_source: bool,
    least: u64,
    most: u64,
    script_policy: ScriptPolicy,
    block_span: u64,
    /// A refund token, or a tag.
    payload: Option<[u8; 56]>,
    rate_changes: Option<Arc<Vec<RateChange>>>,
}

impl WireRecord {
    pub(super) fn capacity(&self) -> u64 {
        self.script_policy.capacity
    }

    /// The `has_` flags of `prelude.lua`, given which side keys the record has.
    pub(super) fn needs(
        &self,
        [block, ledger, shapes, source]: [bool; SIDE_KEYS],
    ) -> [bool; SCRIPT_PARTS] {
        let code = self.code;
        let counts = |kinds: &[u8]| code < UNCOUNTED && kinds.contains(&self.script_policy.kind);
        [
            counts(&[1, 2]),
            counts(&[3, 4, 7]),
            counts(&[5]),
            counts(&[6]),
            ledger && counts(&[1, 2]),
            shapes || code == 13,
            source && code < UNCOUNTED,
            block || self.is_held || code == 11,
            matches!(code, 6..=8),
            code >= 14,
        ]
    }

    /// Appends the record, after the part that says which keys it is for.
    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        let Self { code, wants_token, is_held, keeps_source, least, most, script_policy, .. } =
            *self;
        let ScriptPolicy { kind, capacity, period, rate, .. } = script_policy;
        bytes.extend([code, kind, wants_token.into(), is_held.into(), keeps_source.into()]);
        let changes = self.rate_changes.as_deref().map_or(&[][..], Vec::as_slice);
        bytes.push(changes.len() as u8);
        let block_span = self.block_span.div_ceil(MICROSECOND).min(HORIZON);
        for number in [least, most, capacity, period, rate, block_span] {
            bytes.extend((number as f64).to_le_bytes());
        }
        bytes.extend(self.payload.iter().flatten());
        let (edges, change) = (
            script_policy.edges().filter(|_| code < UNCOUNTED),
            changes.iter().flat_map(|it| it.0),
        );
        bytes.extend(
            edges.into_iter().flatten().chain(change).flat_map(|it| (it as f64).to_le_bytes()),
        );
    }
}

pub(super) const SIDE_KEYS: usize = 4;
pub(super) const SCRIPT_PARTS: usize = 10;

/// One limit of a call: its record, and the keys that the record is for.
pub(crate) struct CallLimit {
    pub key: String,
    /// Its block, ledger, shapes and source.
    pub side_keys: [Option<String>; SIDE_KEYS],
    pub flag_key: Option<Arc<str>>,
    pub record: WireRecord,
}

/// Limits to be decided together, whose keys share a Cluster slot.
#[derive(Default)]
pub(crate) struct ScriptCall {
    pub slot: u16,
    pub limits: Vec<CallLimit>,
}

impl ScriptCall {
    pub(crate) fn push(
        &mut self,
        key: String,
        script_policy: ScriptPolicy,
        action: ScriptAction,
        options: CallOptions,
    ) {
        use ScriptAction::*;
        let (code, least, most) = match action {
            Decide { operation, .. } => match operation {
                Operation::Take { least, most } => (1, least, most),
                Operation::Peek(cost) | Operation::Trial(cost) => (2, cost, cost),
                Operation::Charge(cost) => (3, cost, cost),
                Operation::Reserve(cost) => (4, cost, cost),
                Operation::Wait { cost, patience } => (5, cost, patience / MICROSECOND),
            },
            Refund { tokens, charged, keeps_later_turns, .. } => {
                (6 + u8::from(keeps_later_turns), tokens, charged)
            }
            Credit(cost) => (8, cost, 0),
            Settle { cost, .. } => (9, cost, 0),
            Move => (10, 0, 0),
            Block(_) => (11, 0, 0),
            Delete => (12, 0, 0),
            ReadShapes => (13, 0, 0),
            ListBlock(..) => (14, 0, 0),
            ReadBlocks { after } => (15, after, 0),
            CountInstances { last_round } => (16, last_round, 0),
        };
        let record = WireRecord {
            code,
            wants_token: matches!(
                action,
                Decide { wants_token: true, .. } | Settle { wants_token: true, .. }
            ),
            is_held: options.is_held,
            keeps_source: options.keeps_source,
            rate_changes: options.rate_changes,
            least: if let ReadBlocks { .. } = action { least } else { least.min(FULL) },
            most: most.min(FULL),
            script_policy,
            block_span: if let Block(span) | ListBlock(_, span) = action {
                span
            } else {
                options.block_when_limited
            },
            payload: match action {
                Refund { token, .. } => Some(token.0),
                ListBlock(tag, _) => Some(std::array::from_fn(|at| *tag.0.get(at).unwrap_or(&0))),
                _ => None,
            },
        };
        let side_keys = [options.block, options.ledger, options.shapes, options.source];
        // Most calls have one limit, and a vector would start at four.
        self.limits.reserve_exact(1);
        self.limits.push(CallLimit { key, side_keys, flag_key: options.flag, record });
    }

    /// An action that needs no policy.
    pub(crate) fn bare(slot: u16, key: String, action: ScriptAction, options: CallOptions) -> Self {
        let mut call = Self { slot, limits: Vec::new() };
        call.push(key, ScriptPolicy::PROBE, action, options);
        call
    }

    pub(crate) fn has_several_keys(&self) -> bool {
        let is_other = |limit: &CallLimit| Some(limit.key.as_str()) != self.keys().next();
        self.limits
            .iter()
            .any(|limit| limit.side_keys.iter().any(Option::is_some) || is_other(limit))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.limits.iter().map(|limit| limit.key.as_str())
    }
}

/// The start of the script's argument. Times are microseconds since the Unix epoch. The script
/// uses `own_time` only to tell how long ago a rate changed, so it need not match the server's.
pub(crate) fn header(
    own_time: u64,
    is_supplied: bool,
    deadline: Option<u64>,
    random: u64,
) -> Vec<u8> {
    let supplied_time = if is_supplied { own_time as f64 } else { -1.0 };
    let deadline = deadline.map_or(f64::MAX, |time| time as f64);
    let numbers = [supplied_time, deadline, (random >> 12) as f64, own_time as f64];
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}
