//! Divides a connection's `channel_max` among its users, so that none can exhaust it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Three quarters of the channels are for subscriptions, and an eighth for deferred exchanges. The
/// rest covers the shared channels, and dropped channels whose close is not yet confirmed.
pub(super) struct ChannelBudget {
    subscriptions: Arc<Semaphore>,
    deferred_exchanges: Semaphore,
}

impl ChannelBudget {
    pub fn new(channel_max: u16) -> Self {
        let get_share = |eighths: usize| (usize::from(channel_max) * eighths / 8).max(1);
        Self {
            subscriptions: Arc::new(Semaphore::new(get_share(6))),
            deferred_exchanges: Semaphore::new(get_share(1)),
        }
    }

    /// Returns `None` if the subscription needs another connection.
    pub fn try_acquire_for_subscription(&self) -> Option<OwnedSemaphorePermit> {
        self.subscriptions.clone().try_acquire_owned().ok()
    }

    /// Waits, because a deferred exchange holds its channel for only a few round trips.
    pub async fn acquire_for_deferred_exchange(&self) -> SemaphorePermit<'_> {
        self.deferred_exchanges.acquire().await.expect("the semaphore is never closed")
    }
}
