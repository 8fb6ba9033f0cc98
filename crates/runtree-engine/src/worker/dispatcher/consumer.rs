//! The state of each queue's consumer, and its transitions.

use std::{collections::VecDeque, time::Duration};

use runtree_core::{lease::WorkerState, schema::Queue};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Dispatcher,
    subscription::{DeliveredMessage, SubscriptionEvent, run_subscription},
};

/// How long free slots are reserved for a new subscription that has not delivered yet. It is half
/// of the maximum buffering time, so that the messages of other queues do not expire meanwhile.
const FIRST_DELIVERY_TIMEOUT: Duration = Duration::from_millis(500);
/// Bounds the unacknowledged messages of one subscription, which other workers cannot receive.
const MAX_PREFETCH_COUNT: usize = 32;
/// A prefetch count that is too low by more than this factor is worth a new subscription.
const MAX_PREFETCH_RATIO: u16 = 4;
const LOG_TASK_NAME: &str = "consuming a queue";

pub(super) struct QueueConsumer {
    pub queue: Queue,
    /// `None` while the worker is unsubscribed from the queue.
    pub subscription: Option<AbortOnDropHandle<()>>,
    /// Incremented when a subscription ends, so that its late events are ignored.
    pub epoch: u64,
    pub messages: VecDeque<DeliveredMessage>,
    prefetch_count: u16,
    pub last_depth_query_at: Instant,
    pub last_event_at: Instant,
}

impl QueueConsumer {
    pub fn new(queue: Queue, slot_count: usize, now: Instant) -> Self {
        Self {
            queue,
            subscription: None,
            epoch: 0,
            messages: VecDeque::new(),
            prefetch_count: compute_prefetch_count(slot_count, 1),
            last_depth_query_at: now,
            last_event_at: now,
        }
    }

    /// Returns the age of the oldest buffered message, or zero if there is none.
    pub fn get_buffer_age(&self) -> Duration {
        self.messages.front().map_or(Duration::ZERO, |message| message.received_at.elapsed())
    }
}

/// Returns the number of messages that keeps `slot_count` slots busy, and leaves the rest of the
/// queue to other workers.
fn compute_prefetch_count(slot_count: usize, runs_per_message: usize) -> u16 {
    let message_count = 2 * slot_count / runs_per_message.max(1) + 1;
    message_count.min(slot_count + 1).min(MAX_PREFETCH_COUNT) as u16
}

impl Dispatcher {
    pub(super) fn subscribe(&mut self, index: usize) {
        let consumer = &mut self.consumers[index];
        let event_sender = self.event_sender.clone();
        let epoch = consumer.epoch;
        consumer.last_event_at = Instant::now();
        let send_event = move |event| {
            let _ = event_sender.send((index, epoch, event));
        };
        let task = run_subscription(
            self.session.clone(),
            consumer.queue.clone(),
            consumer.prefetch_count,
            send_event,
        );
        consumer.subscription = Some(AbortOnDropHandle::new(tokio::spawn(task)));
        self.unsubscribed.remove(&index);
        self.scheduler.catch_up(index);
        self.awaiting_delivery.insert(index);
        self.delivery_deadline = Instant::now() + FIRST_DELIVERY_TIMEOUT;
    }

    /// Ends the subscription, so that the broker requeues its unacknowledged messages.
    pub(super) fn unsubscribe(&mut self, index: usize) {
        let consumer = &mut self.consumers[index];
        consumer.subscription = None;
        consumer.epoch += 1;
        if let Some(message) = consumer.messages.back() {
            let run_count = message.ack_tracker.count_runs();
            consumer.prefetch_count =
                compute_prefetch_count(self.session.worker.slot_count, run_count);
        }
        consumer.messages.clear();
        self.buffered.remove(&index);
        self.awaiting_delivery.remove(&index);
        self.unsubscribed.insert(index);
    }

    pub(super) fn handle_event(&mut self, index: usize, epoch: u64, event: SubscriptionEvent) {
        if self.consumers[index].epoch != epoch {
            return;
        }
        self.consumers[index].last_event_at = Instant::now();
        if !self.buffered.contains(&index) && !self.awaiting_delivery.contains(&index) {
            self.scheduler.activate(index);
        }
        if !matches!(event, SubscriptionEvent::Opened { has_backlog: true }) {
            self.awaiting_delivery.remove(&index);
        }
        match event {
            SubscriptionEvent::Delivered(message) => self.buffer_message(index, message),
            SubscriptionEvent::Opened { .. } => {
                self.disconnected.remove(&index);
                self.update_worker_state();
            }
            SubscriptionEvent::Disconnected(error) => {
                self.disconnected.insert(index);
                if let Some(error) = error {
                    self.error_log.log_result::<()>(LOG_TASK_NAME, &Err(error));
                }
                self.update_worker_state();
            }
        }
    }

    fn buffer_message(&mut self, index: usize, message: DeliveredMessage) {
        let run_count = message.ack_tracker.count_runs();
        let required_prefetch_count =
            compute_prefetch_count(self.session.worker.slot_count, run_count);
        let consumer = &mut self.consumers[index];
        consumer.messages.push_back(message);
        self.buffered.insert(index);
        if required_prefetch_count > MAX_PREFETCH_RATIO * consumer.prefetch_count {
            // The messages have become smaller, so this prefetch count would leave slots idle.
            self.unsubscribe(index);
        }
    }

    /// Sets the worker's state to `Ready` if every consumer is connected, and otherwise to
    /// `Connecting`. It never overwrites `Stopping`.
    pub(super) fn update_worker_state(&mut self) {
        let is_connected = self.disconnected.is_empty();
        if is_connected {
            self.error_log.log_result(LOG_TASK_NAME, &Ok(()));
        }
        let new_state = if is_connected { WorkerState::Ready } else { WorkerState::Connecting };
        self.session.worker.state.send_if_modified(|state| {
            if *state == WorkerState::Stopping || *state == new_state {
                return false;
            }
            *state = new_state;
            true
        });
    }
}
