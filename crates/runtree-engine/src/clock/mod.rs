//! The state store's clock as this process knows it, and what is derived from it.

mod ids;
mod wakeup;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use runtree_core::Millis;
use runtree_storage::{StateStore, StoreStatus};
use tokio::time::Instant;

pub use self::{
    ids::IdGenerator,
    wakeup::{WakeupTimer, Wakeups},
};
use crate::Result;

/// A monotonic clock with an offset that follows the state store's time. It is valid only after
/// its first [`Clock::sync`].
pub struct Clock {
    started_at: Instant,
    /// The state store's time at `started_at`.
    offset_ms: AtomicU64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { started_at: Instant::now(), offset_ms: AtomicU64::new(0) }
    }
}

impl Clock {
    pub fn now(&self) -> Millis {
        self.offset_ms.load(Relaxed) + self.get_elapsed_ms()
    }

    fn get_elapsed_ms(&self) -> Millis {
        self.started_at.elapsed().as_millis() as Millis
    }

    /// Reads the store's state, and corrects the offset by its time.
    pub async fn sync(&self, store: &dyn StateStore) -> Result<StoreStatus> {
        let sent_at = self.get_elapsed_ms();
        let state = store.get_status().await?;
        // The time was read at some moment of the round trip. An offset within those bounds stays,
        // so that a slow reply does not move the clock.
        let min_offset_ms = state.now.saturating_sub(self.get_elapsed_ms());
        let max_offset_ms = state.now.saturating_sub(sent_at);
        let offset_ms = self.offset_ms.load(Relaxed).clamp(min_offset_ms, max_offset_ms);
        self.offset_ms.store(offset_ms, Relaxed);
        Ok(state)
    }
}
