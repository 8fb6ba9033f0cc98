//! Time in milliseconds.

use std::time::Duration;

/// Milliseconds: a duration, or a Unix timestamp on the state store's clock.
pub type Millis = u64;

pub(crate) const HOUR_MS: Millis = 60 * 60 * 1_000;

/// Small enough that adding any duration to any timestamp cannot overflow.
const MAX_DURATION_MS: u128 = 1 << 60;

/// Converts `duration` to whole milliseconds, rounding up so that no timer fires early.
pub fn to_millis(duration: Duration) -> Millis {
    duration.as_nanos().div_ceil(1_000_000).min(MAX_DURATION_MS) as Millis
}
