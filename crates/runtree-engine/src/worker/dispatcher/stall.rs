//! Detects subscriptions that have stopped delivering.
//!
//! If a queue is deleted and declared again, RabbitMQ can keep a consumer that it no longer serves.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use runtree_core::{
    schema::{Queue, QueueClass},
    to_millis,
    types::HashSet,
};

use super::Dispatcher;
use crate::worker::session::Session;

/// A subscription is reset if it has no event for this long while its queue is stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A third of `STALL_TIMEOUT`, which bounds the delay that polling adds to it.
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A queue is stalled if its oldest outbox entry is older than this: half of `STALL_TIMEOUT`.
const MAX_ENTRY_AGE: Duration = Duration::from_millis(1_500);

/// Periodically yields the queues whose oldest run has exceeded `MAX_ENTRY_AGE` although this
/// worker has a free slot.
pub(super) fn find_stalled_queues(session: &Session) -> impl Stream<Item = HashSet<Queue>> {
    let engine = session.engine();
    stream::repeat(()).then(async move |()| {
        tokio::time::sleep(engine.config.get_poll_interval(STALL_CHECK_INTERVAL)).await;
        if session.worker.slots.available_permits() == 0 {
            return HashSet::default();
        }
        let oldest_entries = engine
            .reader
            .read_oldest_outbox_entries(QueueClass::Children..=QueueClass::Roots)
            .await
            .unwrap_or_default();
        let cutoff = engine.clock.now() - to_millis(MAX_ENTRY_AGE);
        let stalled_entries =
            oldest_entries.into_values().filter(|entry| entry.dispatched_at < cutoff);
        stalled_entries.map(|entry| entry.queue).collect()
    })
}

impl Dispatcher {
    /// Unsubscribes the connected consumers of `stalled_queues` that have reached `STALL_TIMEOUT`.
    /// They subscribe again at the next grant.
    pub(super) fn reset_stalled_consumers(&mut self, stalled_queues: &HashSet<Queue>) {
        for index in 0..self.consumers.len() {
            let consumer = &self.consumers[index];
            let is_connected =
                consumer.subscription.is_some() && !self.disconnected.contains(&index);
            if is_connected
                && consumer.last_event_at.elapsed() >= STALL_TIMEOUT
                && stalled_queues.contains(&consumer.queue)
            {
                self.unsubscribe(index);
            }
        }
    }
}
