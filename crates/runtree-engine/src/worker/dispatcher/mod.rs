//! The dispatcher: it consumes the worker's queues, and claims runs as slots become free.
//!
//! A message may carry more runs than the worker can start. The surplus is buffered only while no
//! other worker can be idle, and for one second at most. The dispatcher then unsubscribes from the
//! queue, which requeues its messages, and subscribes again when it has a free slot.

mod consumer;
mod grant;
mod rebalance;
mod scheduler;
mod stall;
mod subscription;

use std::{collections::BTreeSet, pin::pin, sync::Arc};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use runtree_core::schema::{Queue, QueueClass};
use runtree_storage::QueueDepth;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior},
};

use self::{
    consumer::QueueConsumer, rebalance::REBALANCE_DELAY, scheduler::Scheduler,
    stall::find_stalled_queues, subscription::SubscriptionEvent,
};
use super::{direct_claim, session::Session};
use crate::{Result, error_log::ErrorLogThrottle};

/// Sends a consumer's index, the epoch of its subscription, and an event of that subscription.
type EventSender = mpsc::UnboundedSender<(usize, u64, SubscriptionEvent)>;
/// Resolves to a consumer's index, its epoch when the query began, and the depth of its queue.
type DepthQuery = BoxFuture<'static, (usize, u64, Result<QueueDepth>)>;

/// A consumer is identified by its index in `consumers`, and the sets contain such indexes.
struct Dispatcher {
    session: Arc<Session>,
    /// The consumers of the child queues, followed by as many consumers of the root queues.
    consumers: Vec<QueueConsumer>,
    event_sender: EventSender,
    /// The consumers that have buffered messages.
    buffered: BTreeSet<usize>,
    /// The consumers that subscribe again when a slot is free.
    unsubscribed: BTreeSet<usize>,
    /// The consumers that are not connected to the broker.
    disconnected: BTreeSet<usize>,
    /// The consumers that have just subscribed and may have a backlog. They keep their position in
    /// the schedule until `delivery_deadline`.
    awaiting_delivery: BTreeSet<usize>,
    delivery_deadline: Instant,
    scheduler: Scheduler,
    depth_queries: FuturesUnordered<DepthQuery>,
    error_log: ErrorLogThrottle,
}

/// Runs the dispatcher's event loop until `session` begins to drain.
pub(super) async fn run_dispatcher(session: Arc<Session>) {
    let (event_sender, mut event_receiver) = mpsc::unbounded_channel();
    let mut dispatcher = Dispatcher::new(session.clone(), event_sender);
    let mut buffer_check_timer = tokio::time::interval(REBALANCE_DELAY);
    buffer_check_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Outlives an iteration, so that it keeps its position in the semaphore's FIFO queue, where it
    // competes with parents that resume.
    let mut slot_request = None;
    let mut stalled_queues = pin!(find_stalled_queues(&session));
    let mut single_runs = session.engine().notifications.subscribe_to_single_runs();
    loop {
        if !dispatcher.has_work() {
            slot_request = None;
        } else if slot_request.is_none() {
            slot_request = Some(session.worker.slots.clone().acquire_owned().boxed());
        }
        tokio::select! {
            biased;
            () = session.draining.cancelled() => return,
            Some((index, epoch, event)) = event_receiver.recv() => {
                dispatcher.handle_event(index, epoch, event);
            }
            _ = buffer_check_timer.tick(), if dispatcher.needs_buffer_check() => {
                dispatcher.check_buffers();
            }
            Some((index, epoch, depth)) = dispatcher.depth_queries.next() => {
                dispatcher.rebalance_messages(index, epoch, depth);
            }
            Some(queues) = stalled_queues.next() => dispatcher.reset_stalled_consumers(&queues),
            Some(Ok(slot)) = OptionFuture::from(slot_request.as_mut()) => {
                slot_request = None;
                dispatcher.grant_slots(slot);
            }
            record = single_runs.recv() => {
                if let Ok(record) = record && dispatcher.is_idle() {
                    direct_claim::claim_notified_run(&session, &record);
                }
            }
        }
    }
}

impl Dispatcher {
    /// Subscribes to the child queue and the root queue of each registered activity.
    fn new(session: Arc<Session>, event_sender: EventSender) -> Self {
        let now = Instant::now();
        let mut consumers = Vec::new();
        for class in [QueueClass::Children, QueueClass::Roots] {
            for activity in session.worker.registrations.keys() {
                let queue = Queue { class, activity: activity.clone() };
                consumers.push(QueueConsumer::new(queue, session.worker.slot_count, now));
            }
        }
        let mut dispatcher = Self {
            disconnected: (0..consumers.len()).collect(),
            scheduler: Scheduler::new(consumers.iter().map(|consumer| consumer.queue.class)),
            session,
            consumers,
            event_sender,
            buffered: BTreeSet::new(),
            unsubscribed: BTreeSet::new(),
            awaiting_delivery: BTreeSet::new(),
            delivery_deadline: now,
            depth_queries: FuturesUnordered::new(),
            error_log: ErrorLogThrottle::default(),
        };
        for index in 0..dispatcher.consumers.len() {
            dispatcher.subscribe(index);
        }
        dispatcher.update_worker_state();
        dispatcher
    }

    /// Whether the consumer at `index` may start runs. None may during an exclusive window.
    fn is_eligible(&self, index: usize) -> bool {
        !self.session.is_exclusive()
            && !self.session.worker.is_queue_paused(&self.consumers[index].queue)
    }

    fn has_ineligible_consumers(&self) -> bool {
        self.session.is_exclusive() || self.session.worker.is_at_max_waiting()
    }

    /// Whether the worker would accept any run, and no earlier run can be waiting for it.
    fn is_idle(&self) -> bool {
        self.buffered.is_empty()
            && self.unsubscribed.is_empty()
            && self.disconnected.is_empty()
            && self.awaiting_delivery.is_empty()
            && !self.has_ineligible_consumers()
    }
}
