//! The true time, and a bound on the error of the processes' clocks.

use runtree_core::Millis;
use tokio::time::Instant;

/// An arbitrary Unix time, in January 2027.
pub const START_TIME_MS: Millis = 1_800_000_000_000;
/// Covers the network latency of a clock's synchronization.
const SYNC_ERROR_MS: Millis = 10;

pub struct Clock {
    started_at: Instant,
    total_shift_ms: Millis,
    max_skew_ms: Millis,
}

impl Default for Clock {
    fn default() -> Self {
        Self { started_at: Instant::now(), total_shift_ms: 0, max_skew_ms: 0 }
    }
}

impl Clock {
    pub fn now(&self) -> Millis {
        START_TIME_MS + self.started_at.elapsed().as_millis() as Millis
    }

    pub fn record_shift(&mut self, delta_ms: i64) {
        self.total_shift_ms += delta_ms.unsigned_abs();
    }

    pub fn record_skew(&mut self, skew_ms: i64) {
        self.max_skew_ms = self.max_skew_ms.max(skew_ms.unsigned_abs());
    }

    /// Returns the largest possible difference between two clocks.
    pub fn get_tolerance_ms(&self) -> Millis {
        self.total_shift_ms + 2 * self.max_skew_ms + SYNC_ERROR_MS
    }
}
