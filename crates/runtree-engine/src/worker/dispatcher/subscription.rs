//! Consumes one queue for the dispatcher, and reconnects with back-off after any disconnect.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{
    StreamExt,
    future::{BoxFuture, OptionFuture},
};
use parking_lot::Mutex;
use runtree_core::{
    Problem, Run, Status,
    outbox::RepublishRuns,
    schema::{OutboxEntry, Queue, RecordKind, RunBatchMessage, Version, decode_versioned_record},
};
use runtree_storage::Delivery;
use tokio::time::Instant;

use crate::{
    Result,
    engine::Engine,
    retry::{Backoff, retry_indefinitely},
    worker::session::Session,
};

type VersionedRuns = VecDeque<(Version, Arc<Run>)>;

pub(super) enum SubscriptionEvent {
    Opened { has_backlog: bool },
    Disconnected(Option<Problem>),
    Delivered(DeliveredMessage),
}

/// A message whose runs are not all claimed yet.
pub(super) struct DeliveredMessage {
    pub runs: VersionedRuns,
    pub ack_tracker: Arc<AckTracker>,
    pub received_at: Instant,
}

/// Acknowledges a message, and removes its outbox entries, once all of its runs are processed.
pub(super) struct AckTracker {
    pub outbox_entries: Vec<OutboxEntry>,
    remaining_count: AtomicUsize,
    ack: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl AckTracker {
    /// Returns the number of runs with which the message was published.
    pub fn count_runs(&self) -> usize {
        self.outbox_entries.iter().map(|outbox| outbox.runs.len()).sum()
    }

    pub async fn mark_processed(&self, engine: &Engine, run_count: usize) {
        if self.remaining_count.fetch_sub(run_count, Relaxed) != run_count {
            return;
        }
        for outbox in &self.outbox_entries {
            engine.committer.remove_outbox_entry(outbox.clone());
        }
        let ack = self.ack.lock().take();
        OptionFuture::from(ack).await;
    }
}

pub(super) async fn run_subscription(
    session: Arc<Session>,
    queue: Queue,
    prefetch_count: u16,
    send_event: impl Fn(SubscriptionEvent),
) {
    let engine = session.engine();
    let mut backoff = Backoff::new();
    loop {
        let open_consumer = async {
            let depth = session
                .worker
                .exchanges
                .declare_within_quota(|| engine.broker.get_queue_depth(&queue))
                .await?;
            Ok((depth.ready_count > 0, engine.broker.consume(&queue, prefetch_count).await?))
        };
        match open_consumer.await {
            Err(error) => send_event(SubscriptionEvent::Disconnected(Some(error))),
            Ok((has_backlog, mut deliveries)) => {
                send_event(SubscriptionEvent::Opened { has_backlog });
                while let Some(delivery) = deliveries.next().await {
                    backoff = Backoff::new();
                    if let Some(message) = process_delivery(&session, &queue, delivery).await {
                        send_event(SubscriptionEvent::Delivered(message));
                    }
                }
                send_event(SubscriptionEvent::Disconnected(None));
            }
        }
        backoff.sleep().await;
    }
}

async fn process_delivery(
    session: &Session,
    queue: &Queue,
    delivery: Delivery,
) -> Option<DeliveredMessage> {
    let Delivery { body, redelivered, ack } = delivery;
    let belongs_to_queue = |outbox: &OutboxEntry| outbox.queue.activity == queue.activity;
    let (outbox_entries, mut runs) =
        match decode_message(session.engine(), &body, redelivered).await {
            Ok((outbox_entries, runs)) if outbox_entries.first().is_some_and(belongs_to_queue) => {
                (outbox_entries, runs)
            }
            result => {
                // The state store is authoritative: a pending run of this message is published
                // again.
                if let Err(error) = result {
                    tracing::error!("dropped an unreadable message from queue {queue}: {error}");
                }
                ack.await;
                return None;
            }
        };
    if runs.len() == 1 {
        runs.retain(|(version, run)| !session.direct_claim.has_claimed(run.id, *version));
    }
    let published_at = outbox_entries[0].dispatched_at;
    session
        .oldest_delivery_times
        .lock()
        .entry(queue.clone())
        .and_modify(|oldest_at| *oldest_at = published_at.min(*oldest_at))
        .or_insert(published_at);
    let ack_tracker = Arc::new(AckTracker {
        outbox_entries,
        remaining_count: runs.len().into(),
        ack: Mutex::new(Some(ack)),
    });
    if runs.is_empty() {
        ack_tracker.mark_processed(session.engine(), 0).await;
        return None;
    }
    Some(DeliveredMessage { runs, ack_tracker, received_at: Instant::now() })
}

/// Returns the outbox entries of a message, and its runs. It fails if a record cannot be decoded.
async fn decode_message(
    engine: &Engine,
    body: &[u8],
    redelivered: bool,
) -> Result<(Vec<OutboxEntry>, VersionedRuns)> {
    let decode = |record: &bytes::Bytes| decode_versioned_record(record);
    let message = RunBatchMessage::decode(body)?;
    let mut outbox_entries: Vec<_> =
        message.outbox_entries.iter().filter_map(|entry| OutboxEntry::decode(entry)).collect();
    // `RepublishRuns` fails a run whose stored record is corrupt, and publishes the others again.
    let republish = |outbox_entries: &[OutboxEntry]| {
        for outbox_entry in outbox_entries.iter().cloned() {
            engine.committer.enqueue_command(
                outbox_entry.shard(),
                RepublishRuns { outbox_entry, message_count: 1 },
            );
        }
    };
    let runs = message.records.iter().map(decode).collect::<Result<VersionedRuns>>();
    let mut runs = runs.inspect_err(|_| republish(&outbox_entries))?;
    if !outbox_entries.is_empty() && !redelivered {
        return Ok((outbox_entries, runs));
    }
    // The records in a redelivered message are likely to be stale, as are those in a message from a
    // deferred exchange, which has no outbox entry.
    let keys: Vec<_> = runs.iter().map(|(_, run)| RecordKind::Run.to_key(run.id)).collect();
    let records = retry_indefinitely(|| engine.reader.read_raw_records(&keys)).await?;
    let current_runs = records.iter().flatten().map(decode).collect::<Result<_>>();
    runs = current_runs.inspect_err(|_| republish(&outbox_entries))?;
    runs.retain(|(_, run)| run.status == Status::Pending);
    if outbox_entries.is_empty() {
        // A message from a deferred exchange represents the first dispatch. A later dispatch has
        // its own outbox entry.
        runs.retain(|(_, run)| run.dispatch_number == 1);
        outbox_entries.extend(runs.front().map(|(_, run)| OutboxEntry::for_single_run(run)));
    }
    runs.retain(|(_, run)| {
        outbox_entries
            .iter()
            .any(|outbox_entry| outbox_entry.runs.contains(&(run.id, run.dispatch_number)))
    });
    Ok((outbox_entries, runs))
}
