//! Publishes the messages that commits have added to the outbox.
//!
//! Each message is attempted once. Its outbox entry remains until its runs are claimed, so the
//! outbox relay republishes any message that is dropped here.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::OptionFuture, stream::FuturesUnordered};
use runtree_core::{
    schema::{Queue, RunBatchMessage},
    types::HashMap,
};
use runtree_storage::Broker;
use tokio::sync::{Notify, mpsc};

use crate::{backlog_gauge::BacklogGauge, error_log::ErrorLogThrottle};

/// No further request is received while this many messages await the broker's confirm.
const MAX_IN_FLIGHT: usize = 256;
/// Messages are dropped while the backlog is this large, which bounds memory if the broker is slow.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
/// Producers are slowed at this backlog, well before messages are dropped.
const BACKPRESSURE_BYTES: usize = MAX_BACKLOG_BYTES / 4;
/// How long messages that no caller awaits are buffered after the previous message of their queue,
/// unless they fill the buffer first.
const PUBLISH_LINGER: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Publisher {
    sender: mpsc::UnboundedSender<PublishRequest>,
    backlog: BacklogGauge,
    flush_linger: Arc<Notify>,
    is_linger_enabled: bool,
}

struct PublishRequest {
    queue: Queue,
    message: RunBatchMessage,
    is_awaited: bool,
}

/// The state of a queue that has messages in flight, or is lingering after their confirms.
#[derive(Default)]
struct QueueState {
    in_flight_count: usize,
    /// Small messages are merged here meanwhile, since RabbitMQ's cost is mostly per message.
    buffer: MessageBuffer,
}

#[derive(Default)]
struct MessageBuffer {
    message: RunBatchMessage,
    size_bytes: usize,
    is_awaited: bool,
}

impl QueueState {
    /// Takes the buffered message, and counts it as in flight.
    fn start_publish(&mut self) -> MessageBuffer {
        self.in_flight_count += 1;
        std::mem::take(&mut self.buffer)
    }
}

/// Merges and publishes messages, as in Nagle's algorithm: small messages are buffered while their
/// queue has a message in flight.
async fn run_publisher(
    broker: Arc<dyn Broker>,
    mut receiver: mpsc::UnboundedReceiver<PublishRequest>,
    backlog: BacklogGauge,
    flush_linger: Arc<Notify>,
) {
    let error_log = &ErrorLogThrottle::default();
    let mut queues = HashMap::<Queue, QueueState>::default();
    let broker = &broker;
    let backlog = &backlog;
    let flush_linger = &flush_linger;
    let publish_buffer = |queue: Queue, MessageBuffer { message, size_bytes, is_awaited }| {
        // Created before the publish, so that it receives every later `flush_linger` notification.
        let linger_timer =
            (!is_awaited).then(|| tokio::time::timeout(PUBLISH_LINGER, flush_linger.notified()));
        async move {
            error_log.log_result("publishing", &broker.publish(&queue, message.encode()).await);
            backlog.subtract(size_bytes);
            (queue, linger_timer)
        }
    };
    let mut publishes = FuturesUnordered::new();
    let mut linger_timers = FuturesUnordered::new();
    loop {
        let queue = tokio::select! {
            biased;
            Some((queue, linger_timer)) = publishes.next() => {
                linger_timers.push(OptionFuture::from(linger_timer).map(|_| queue));
                continue;
            }
            Some(queue) = linger_timers.next() => {
                queues.entry(Queue::clone(&queue)).or_default().in_flight_count -= 1;
                queue
            }
            Some(request) = receiver.recv(), if publishes.len() < MAX_IN_FLIGHT => {
                let PublishRequest { queue, message, is_awaited } = request;
                let state = queues.entry(queue.clone()).or_default();
                let size_bytes = message.estimate_size_bytes();
                let run_count = state.buffer.message.records.len() + message.records.len();
                if state.buffer.size_bytes > 0 && (message.is_merge_disabled || run_count > RunBatchMessage::MAX_RUN_COUNT) {
                    publishes.push(publish_buffer(queue.clone(), state.start_publish()));
                }
                state.buffer.message.outbox_entries.extend(message.outbox_entries);
                state.buffer.message.records.extend(message.records);
                state.buffer.size_bytes += size_bytes;
                state.buffer.is_awaited |= is_awaited;
                if message.is_merge_disabled || state.buffer.message.records.len() == RunBatchMessage::MAX_RUN_COUNT {
                    publishes.push(publish_buffer(queue.clone(), state.start_publish()));
                }
                if is_awaited {
                    flush_linger.notify_waiters();
                }
                queue
            }
            else => return,
        };
        match queues.get_mut(&queue).filter(|state| state.in_flight_count == 0) {
            Some(state) if state.buffer.size_bytes > 0 => {
                publishes.push(publish_buffer(queue, state.start_publish()));
            }
            Some(_) => {
                queues.remove(&queue);
            }
            None => {}
        }
    }
}

impl Publisher {
    pub fn start(broker: Arc<dyn Broker>, is_linger_enabled: bool) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let backlog = BacklogGauge::default();
        let flush_linger = Arc::new(Notify::new());
        tokio::spawn(run_publisher(broker, receiver, backlog.clone(), flush_linger.clone()));
        Self { sender, backlog, flush_linger, is_linger_enabled }
    }

    pub fn publish(&self, queue: Queue, message: RunBatchMessage) {
        self.enqueue_request(PublishRequest { queue, message, is_awaited: true });
    }

    /// Like [`Publisher::publish`], but `message` may linger to be merged with later messages.
    pub fn publish_with_linger(&self, queue: Queue, message: RunBatchMessage) {
        self.enqueue_request(PublishRequest {
            queue,
            message,
            is_awaited: !self.is_linger_enabled,
        });
    }

    /// Ends all current lingers, since a caller may be waiting for one of the buffered runs.
    pub fn flush_linger(&self) {
        self.flush_linger.notify_waiters();
    }

    fn enqueue_request(&self, request: PublishRequest) {
        if self.backlog.get() < MAX_BACKLOG_BYTES {
            self.backlog.add(request.message.estimate_size_bytes());
            let _ = self.sender.send(request);
        }
    }

    /// Like [`Publisher::publish`], if `should_publish` resolves to true. [`Publisher::flush`]
    /// waits for it to resolve.
    pub fn publish_if(
        &self,
        queue: Queue,
        message: RunBatchMessage,
        should_publish: impl Future<Output = bool> + Send + 'static,
    ) {
        let publisher = self.clone();
        publisher.backlog.add(1);
        tokio::spawn(async move {
            if should_publish.await {
                publisher.publish(queue, message);
            }
            publisher.backlog.subtract(1);
        });
    }

    /// Waits until every queued message has been attempted.
    pub async fn flush(&self) {
        self.flush_linger();
        self.backlog.wait_until_below(1).await;
    }

    /// Applies backpressure to a producer of many messages while the broker is behind.
    pub async fn wait_for_capacity(&self) {
        self.backlog.wait_for_capacity(BACKPRESSURE_BYTES).await;
    }
}
