//! Wakes a background task for an index entry that this process has just committed.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use runtree_core::Millis;
use tokio::sync::Notify;

use super::Clock;

/// One timer for each index that is ordered by time.
#[derive(Default)]
pub struct Wakeups {
    pub timers: WakeupTimer,
    pub deferred_exchanges: WakeupTimer,
    pub limiters: WakeupTimer,
    pub deadlock_checks: WakeupTimer,
}

/// A timer whose wake-up time can be moved earlier while a task sleeps on it.
pub struct WakeupTimer {
    earliest_due_at: AtomicU64,
    rescheduled: Notify,
}

impl Default for WakeupTimer {
    fn default() -> Self {
        Self { earliest_due_at: Millis::MAX.into(), rescheduled: Notify::new() }
    }
}

impl WakeupTimer {
    pub fn wake_at(&self, due_at: Millis) {
        if self.earliest_due_at.fetch_min(due_at, Relaxed) > due_at {
            self.rescheduled.notify_one();
        }
    }

    /// Sleeps until `deadline`, or the earliest time passed to [`WakeupTimer::wake_at`] since the
    /// previous sleep, whichever is first.
    pub async fn sleep_until(&self, clock: &Clock, deadline: Millis) {
        loop {
            let remaining_ms =
                deadline.min(self.earliest_due_at.load(Relaxed)).saturating_sub(clock.now());
            let rescheduled = self.rescheduled.notified();
            if remaining_ms == 0
                || tokio::time::timeout(Duration::from_millis(remaining_ms), rescheduled)
                    .await
                    .is_err()
            {
                self.earliest_due_at.store(Millis::MAX, Relaxed);
                return;
            }
        }
    }
}
