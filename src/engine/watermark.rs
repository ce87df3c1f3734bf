//! Keeps a step back of the wall clock from granting a calendar window twice.
//!
//! A key's own word never returns to an earlier window. A key that has lost its word cannot be told
//! from a new one, so new keys start after the latest window whose count has been forgotten.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::algorithm::Params;
#[cfg(feature = "calendar")]
use crate::policy::range::CALENDAR_COUNT_BITS;

/// The Unix time at which that window ended. Relaxed: it is raised before a slot is taken, and the
/// slot carries it to whoever then misses the key.
#[derive(Default)]
pub(crate) struct Watermark {
    own: AtomicU64,
    #[cfg(feature = "shared")]
    file: Option<std::sync::Arc<crate::store::file::SharedFile>>,
}

impl Watermark {
    #[cfg(feature = "shared")]
    pub(super) fn in_file(file: std::sync::Arc<crate::store::file::SharedFile>) -> Self {
        Self { file: Some(file), ..Self::default() }
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        #[cfg(feature = "shared")]
        if let Some(file) = &self.file {
            return file.watermark();
        }
        &self.own
    }

    pub(super) fn clear(&self) {
        self.word().store(0, Relaxed);
    }

    /// Whether a clock that showed this window can have been right.
    #[cfg(feature = "save")]
    pub(crate) fn is_believable(number: u64, params: &Params, now: u64) -> bool {
        let ahead = number.saturating_sub(params.window_of(0, now));
        ahead.saturating_mul(params.scale) <= crate::policy::range::CALENDAR_FARTHEST_AHEAD
    }

    /// Lets a recovered `state` be forgotten at `now`.
    #[inline]
    pub(super) fn raise_above(&self, _state: u64, _params: &Params, _now: u64) {
        #[cfg(feature = "calendar")]
        if _params.algorithm.is_calendar() {
            let after = _state.div_ceil(1 << CALENDAR_COUNT_BITS);
            self.raise_to(after.min(_params.window_of(0, _now)), _params);
        }
    }

    /// Makes this the first window that a new key may count in.
    #[cfg(any(feature = "calendar", feature = "save"))]
    pub(super) fn raise_to(&self, _number: u64, _params: &Params) {
        #[cfg(feature = "calendar")]
        if let Some(start) =
            _params.unix_start(_number).filter(|it| *it > self.word().load(Relaxed))
        {
            self.word().fetch_max(start, Relaxed);
        }
    }

    /// The state of a key that has no word. Like any other, it moves on to a later window.
    #[inline]
    pub(super) fn new_state(&self, _params: &Params, _now: u64) -> u64 {
        #[cfg(feature = "calendar")]
        if _params.algorithm.is_calendar() {
            let number = _params.number_if_ahead(self.word().load(Relaxed), _now);
            return number.map_or(0, |number| number << CALENDAR_COUNT_BITS);
        }
        0
    }
}
