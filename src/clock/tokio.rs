//! tokio's time, which a test can pause.

use tokio::time::Instant;

use super::nanos;

/// Follows [`tokio::time`], so that a limiter obeys `pause` and `advance`. It is for tests: it
/// starts at zero, which is the Unix epoch, and is slower than the default clock.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use dripgate::{DirectLimiter, TokioClock};
///
/// let limiter = DirectLimiter::builder("1/h".parse()?).clock(TokioClock::new()).build()?;
/// let start = tokio::time::Instant::now();
/// limiter.wait(1).await?;
/// limiter.wait(1).await?;
/// assert_eq!(start.elapsed().as_secs(), 3600);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct TokioClock {
    start: Instant,
}

impl TokioClock {
    /// A clock at zero. Make it inside the runtime whose time it should follow.
    pub fn new() -> Self {
        Self { start: Instant::now() }
    }

    pub(super) fn nanos(&self) -> u64 {
        nanos(self.start.elapsed())
    }
}

impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}
