//! What the script says.

use super::call::{CallLimit, RefundToken, ScriptCall};
use super::names::Tag;
use super::policy::MICROSECOND;
use crate::algorithm::{Figures, Outcome};
use crate::decision::Decision;

/// What the script said of a key's block. Spans are nanoseconds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BlockNotice {
    Clear,
    Holds(u64),
    /// This call's refusal started it.
    Started(u64),
}

impl BlockNotice {
    /// How much longer the block lasts; zero for none.
    pub(crate) fn left(self) -> u64 {
        if let Self::Holds(left) | Self::Started(left) = self { left } else { 0 }
    }
}

/// Why the script decided nothing, and has to be asked again.
pub(crate) enum Retry {
    /// The limiter has blocks for this many nanoseconds, and the call named no block key.
    Flagged(u64),
    /// The server's Unix time, in nanoseconds, is in none of the calendar windows that were sent.
    WrongDate(u64),
}

/// What the script said of one limit.
pub(crate) struct Reply {
    /// The policy's own, whatever `block` says.
    pub decision: Decision,
    pub block: BlockNotice,
    pub charged: u64,
    pub token: Option<RefundToken>,
    pub retry: Option<Retry>,
    /// The answer to an action that reads something other than a count.
    data: Box<[u8]>,
}

/// An entry in a limiter's list of blocks.
pub(crate) struct BlockChange {
    pub tag: Tag,
    /// Its place in the order of changes.
    pub position: u64,
    /// The nanoseconds that the block still lasts, or `None` if it was lifted.
    pub left: Option<u64>,
}

impl Reply {
    /// The answer to `ReadShapes`.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = &str> {
        str::from_utf8(&self.data).unwrap_or_default().split_whitespace()
    }

    /// The answer to `CountInstances`: the round, and the number of instances.
    pub(crate) fn instances(&self) -> Option<(u64, u64)> {
        let mut data = Replies(&self.data);
        data.number().zip(data.number())
    }

    /// The answer to `ReadBlocks`.
    pub(crate) fn block_changes(&self) -> impl Iterator<Item = BlockChange> {
        let mut data = Replies(&self.data);
        std::iter::from_fn(move || data.block_change())
    }
}

/// Reads the script's answer from front to back.
pub(crate) struct Replies<'a>(pub &'a [u8]);

impl Replies<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    pub(crate) fn number(&mut self) -> Option<u64> {
        self.bytes().map(|bytes| f64::from_le_bytes(bytes) as u64)
    }

    fn span(&mut self) -> Option<u64> {
        self.number().map(|micros| micros.saturating_mul(MICROSECOND))
    }

    pub(crate) fn block_change(&mut self) -> Option<BlockChange> {
        let (tag, position, left) = (Tag(self.bytes()?), self.number()?, self.span()?);
        Some(BlockChange { tag, position, left: (self.bytes()? == [0]).then_some(left) })
    }

    fn notice(&mut self) -> Option<BlockNotice> {
        let notice = match self.0.first()? {
            4 => BlockNotice::Holds,
            5 => BlockNotice::Started,
            _ => return Some(BlockNotice::Clear),
        };
        self.bytes::<1>()?;
        self.span().map(notice)
    }

    /// The replies to the next call. The error is a key whose value the script cannot read.
    pub(crate) fn of<'c>(&mut self, call: &'c ScriptCall) -> Result<Vec<Reply>, &'c str> {
        let mut unreadable = None;
        let replies = call.limits.iter().filter_map(|CallLimit { key, record, .. }| {
            self.reply(record.capacity()).or_else(|| unreadable.replace(key.as_str()).and(None))
        });
        let replies = replies.collect();
        unreadable.map_or(Ok(replies), Err)
    }

    fn reply(&mut self, limit: u64) -> Option<Reply> {
        let block = self.notice()?;
        let ([outcome, has_token], charged) = (self.bytes()?, self.number()?);
        let (used, span) = (self.number()?, self.span()?);
        let (retry_after, delay) = if outcome == 0 { (0, span) } else { (span, 0) };
        let (reset_after, refill_after) = (self.span()?, self.span()?);
        let figures = Figures {
            limit,
            used,
            remaining: limit.saturating_sub(used),
            retry_after,
            reset_after,
            refill_after,
            delay,
        };
        let token = if has_token == 1 { Some(RefundToken(self.bytes()?)) } else { None };
        let data =
            self.0.split_off(..if outcome == 8 { span / MICROSECOND } else { 0 } as usize)?.into();
        let (outcome, retry) = match outcome {
            0 | 8 => (Outcome::Allowed, None),
            1 => (Outcome::Limited, None),
            2 => (Outcome::Impossible, None),
            6 => (Outcome::Unavailable, Some(Retry::Flagged(span))),
            7 => (Outcome::Unavailable, Some(Retry::WrongDate(span))),
            _ => return None,
        };
        Some(Reply {
            decision: Decision::new(outcome, figures),
            block,
            charged,
            token,
            retry,
            data,
        })
    }
}
