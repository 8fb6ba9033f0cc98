//! Returns buffered runs to the broker when another worker could start them sooner.

use std::time::Duration;

use futures_util::FutureExt;
use runtree_core::outbox::RepublishRuns;
use runtree_storage::QueueDepth;
use tokio::time::Instant;

use super::Dispatcher;
use crate::Result;

/// How long runs are buffered before the dispatcher checks whether another worker could be idle.
/// Short activities free their slots sooner, and so cause no query.
pub(super) const REBALANCE_DELAY: Duration = Duration::from_millis(25);
/// Limits the load that one consumer's depth queries put on the broker.
const DEPTH_QUERY_INTERVAL: Duration = Duration::from_millis(100);
/// A message that has been buffered this long is requeued, whatever the depth of its queue.
const MAX_BUFFER_AGE: Duration = Duration::from_secs(1);

impl Dispatcher {
    /// Whether the event loop must wake periodically: to check buffers and the delivery deadline,
    /// or to notice that an unsubscribed consumer has become eligible.
    pub(super) fn needs_buffer_check(&self) -> bool {
        !self.buffered.is_empty()
            || !self.awaiting_delivery.is_empty()
            || (!self.unsubscribed.is_empty() && self.has_ineligible_consumers())
    }

    /// Requeues the buffers that have reached `MAX_BUFFER_AGE`, and queries the queue depth for
    /// those that have reached `REBALANCE_DELAY`.
    pub(super) fn check_buffers(&mut self) {
        if self.delivery_deadline <= Instant::now() {
            self.awaiting_delivery.clear();
        }
        for index in self.buffered.clone() {
            let consumer = &mut self.consumers[index];
            let buffer_age = consumer.get_buffer_age();
            if buffer_age >= MAX_BUFFER_AGE {
                self.unsubscribe(index);
            } else if buffer_age >= REBALANCE_DELAY
                && consumer.last_depth_query_at.elapsed() >= DEPTH_QUERY_INTERVAL
            {
                consumer.last_depth_query_at = Instant::now();
                let broker = self.session.engine().broker.clone();
                let queue = consumer.queue.clone();
                let epoch = consumer.epoch;
                let query = async move { (index, epoch, broker.get_queue_depth(&queue).await) };
                self.depth_queries.push(query.boxed());
            }
        }
    }

    /// Splits and requeues a consumer's buffered messages if `depth` shows that its queue is empty
    /// and has other consumers, which may therefore be idle.
    pub(super) fn rebalance_messages(
        &mut self,
        index: usize,
        epoch: u64,
        depth: Result<QueueDepth>,
    ) {
        let Ok(QueueDepth { ready_count, consumer_count }) = depth else { return };
        if ready_count != 0 || consumer_count < 2 {
            return;
        }
        let consumer = &self.consumers[index];
        if consumer.epoch != epoch || consumer.get_buffer_age() < REBALANCE_DELAY {
            return;
        }
        // The parts go to the tail of the queue, which preserves the order because it is empty.
        let parts_per_message = (consumer_count as usize).div_ceil(consumer.messages.len());
        for message in &consumer.messages {
            if parts_per_message <= 1 || message.runs.len() <= 1 {
                continue;
            }
            let outbox_entries = &message.ack_tracker.outbox_entries;
            // At least two parts, which prevents the entries from being merged again.
            let message_count = parts_per_message.div_ceil(outbox_entries.len()).max(2);
            for outbox_entry in outbox_entries.iter().cloned() {
                let committer = &self.session.engine().committer;
                let commit = committer.commit_command(
                    outbox_entry.shard(),
                    RepublishRuns { outbox_entry, message_count },
                );
                self.session.tasks.spawn(commit);
            }
        }
        self.unsubscribe(index);
    }
}
