//! Receives the state store's commit notifications, over one connection for the whole process. A
//! watched run is read again when it is notified, after each reconnect, and periodically.

pub mod topics;
pub mod watch;

use std::{
    collections::hash_map::Entry,
    sync::{Arc, Once, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use runtree_core::{
    Id, Problem, Run,
    schema::{CommitNotification, decode_record},
    types::{HashMap, HashSet},
};
use runtree_storage::StateStore;
use tokio::{
    sync::{Notify, broadcast},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use self::topics::{TopicNotifier, TopicSubscription};
use crate::{
    error_log::ErrorLogThrottle,
    reader::Reader,
    retry::{Backoff, retry_indefinitely},
    scope::SharedScope,
};

/// The minimum interval at which all watched runs are read, in case a notification was lost.
pub const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Lengthens the recheck interval when many runs are watched, to bound the load on the state store.
const MAX_RECHECKS_PER_MS: u64 = 2;
/// The runs in one read. Their watchers are notified without waiting for the remaining reads.
const READ_PAGE_SIZE: usize = 1_000;
/// Only a recent run is worth claiming directly, so a slow subscriber skips older ones.
const SINGLE_RUN_CAPACITY: usize = 2;

/// The part of a [`watch::RunWatch`] that the hub and deadlock detection share.
#[derive(Default)]
pub struct Watcher {
    /// If set, the watcher is also notified when this attempt must stop.
    attempt: Option<u32>,
    /// The updates that the watch has not processed yet. A run that was not found is `None`.
    updates: Mutex<Vec<(Id, Option<Arc<Run>>)>>,
    updated: Notify,
    /// Some of the runs that have not ended, for deadlock detection.
    open_sample: Mutex<Vec<Id>>,
    failure: OnceLock<Box<Problem>>,
}

impl Watcher {
    pub fn get_open_sample(&self) -> Vec<Id> {
        self.open_sample.lock().clone()
    }

    /// Ends the wait with `error`.
    pub fn fail_wait(&self, error: Problem) {
        self.failure.get_or_init(|| Box::new(error));
        self.updated.notify_one();
    }

    /// Whether `run` has ended, or shows that the watched attempt must stop.
    fn is_satisfied_by(&self, run: &Run) -> bool {
        // A record that predates the attempt's claim is not a stop request.
        let must_stop = |attempt| {
            run.attempt >= attempt && (run.is_cancel_requested || !run.is_current_attempt(attempt))
        };
        run.status.is_final() || self.attempt.is_some_and(must_stop)
    }
}

pub struct NotificationHub {
    store: Arc<dyn StateStore>,
    reader: Reader,
    scope: SharedScope,
    recheck_interval: Duration,
    closed: CancellationToken,
    pub topics: TopicNotifier,
    /// Broadcasts the record of a commit's only pending run. See
    /// [`CommitNotification::single_pending_run`].
    single_runs: broadcast::Sender<Bytes>,
    watchers_by_run: Mutex<HashMap<Id, Vec<Arc<Watcher>>>>,
    /// The watched runs that must be read again.
    stale_ids: Mutex<HashSet<Id>>,
    has_stale_ids: Notify,
    tasks_started: Once,
    /// When a stop request last arrived, or may have been missed during a reconnect.
    last_stop_request_at: Mutex<Instant>,
}

impl NotificationHub {
    /// The hub's tasks start at the first watch or subscription, and stop when `closed` is
    /// cancelled.
    pub fn new(
        store: Arc<dyn StateStore>,
        scope: SharedScope,
        recheck_interval: Duration,
        closed: CancellationToken,
    ) -> Self {
        Self {
            reader: Reader::new(store.clone()),
            store,
            scope,
            recheck_interval,
            closed,
            topics: TopicNotifier::default(),
            single_runs: broadcast::Sender::new(SINGLE_RUN_CAPACITY),
            watchers_by_run: Mutex::default(),
            stale_ids: Mutex::default(),
            has_stale_ids: Notify::new(),
            tasks_started: Once::new(),
            last_stop_request_at: Instant::now().into(),
        }
    }

    /// Sends each of `runs` to the watchers that it satisfies, and unregisters those from that run.
    pub fn notify_watchers<'a>(&self, runs: impl Iterator<Item = (Id, Option<&'a Arc<Run>>)>) {
        let mut watchers_by_run = self.watchers_by_run.lock();
        for (id, run) in runs {
            let Entry::Occupied(mut entry) = watchers_by_run.entry(id) else { continue };
            entry.get_mut().retain(|watcher| {
                let should_notify = run.is_none_or(|run| watcher.is_satisfied_by(run));
                if should_notify {
                    watcher.updates.lock().push((id, run.cloned()));
                    watcher.updated.notify_one();
                }
                // The watcher of a missing run stays registered, since the run may be about to be
                // created.
                !should_notify || run.is_none()
            });
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }

    pub fn has_no_watchers(&self) -> bool {
        self.watchers_by_run.lock().is_empty()
    }

    pub fn is_only_watched_run(&self, id: Id) -> bool {
        let watchers_by_run = self.watchers_by_run.lock();
        watchers_by_run.len() == 1 && watchers_by_run.contains_key(&id)
    }

    fn handle_notification(&self, notification: &[u8]) {
        // A notification in a later release's format is ignored. The periodic recheck finds its
        // changes.
        let Ok(CommitNotification {
            run_ids,
            has_stop_request,
            records,
            topic_ids,
            single_pending_run: single_run,
        }) = CommitNotification::decode(notification)
        else {
            return;
        };
        if let Some(record) = single_run {
            let _ = self.single_runs.send(record);
        }
        for topic_id in Id::decode_all(&topic_ids) {
            self.topics.notify_topic(topic_id);
        }
        if has_stop_request {
            *self.last_stop_request_at.lock() = Instant::now();
        }
        let ids: Vec<_> = Id::decode_all(&run_ids).collect();
        if !records.is_empty() && ids.iter().any(|id| self.watchers_by_run.lock().contains_key(id))
        {
            let runs: Vec<Arc<Run>> =
                records.iter().flat_map(|record| decode_record(record)).collect();
            self.notify_watchers(runs.iter().map(|run| (run.id, Some(run))));
        }
        self.schedule_read(&ids);
    }

    /// Marks the watched runs among `ids` as stale.
    fn schedule_read(&self, ids: &[Id]) {
        let watchers_by_run = self.watchers_by_run.lock();
        let mut watched_ids = ids.iter().filter(|id| watchers_by_run.contains_key(id)).peekable();
        if watched_ids.peek().is_some() {
            self.stale_ids.lock().extend(watched_ids);
            self.has_stale_ids.notify_one();
        }
    }

    /// Marks all watched runs as stale, and returns their number.
    fn schedule_read_of_all_runs(&self) -> usize {
        let ids: Vec<_> = self.watchers_by_run.lock().keys().copied().collect();
        self.schedule_read(&ids);
        ids.len()
    }
}

async fn receive_notifications(hub: &NotificationHub) {
    let error_log = ErrorLogThrottle::default();
    let mut backoff = Backoff::new();
    loop {
        let notifications = hub.store.subscribe_to_notifications().await;
        error_log.log_result("subscribing to commit notifications", &notifications);
        if let Ok(mut notifications) = notifications {
            *hub.last_stop_request_at.lock() = Instant::now();
            hub.schedule_read_of_all_runs();
            hub.topics.notify_all_topics();
            while let Some(notification) = notifications.next().await {
                hub.handle_notification(&notification);
            }
        }
        backoff.sleep().await;
    }
}

async fn read_stale_runs(hub: &NotificationHub) {
    loop {
        hub.has_stale_ids.notified().await;
        let mut ids = Vec::from_iter(std::mem::take(&mut *hub.stale_ids.lock()));
        ids.sort_unstable_by_key(|id| id.shard());
        for ids in ids.chunks(READ_PAGE_SIZE) {
            // After an error the runs count as missing, so each watch reads its own runs and
            // reports its own error.
            let runs = retry_indefinitely(|| hub.reader.read_durable_runs(ids))
                .await
                .unwrap_or_else(|_| vec![None; ids.len()]);
            hub.notify_watchers(ids.iter().copied().zip(runs.iter().map(Option::as_ref)));
        }
    }
}

async fn recheck_periodically(hub: &NotificationHub) {
    loop {
        let watched_count = hub.schedule_read_of_all_runs() as u64;
        let min_interval = Duration::from_millis(watched_count / MAX_RECHECKS_PER_MS);
        tokio::time::sleep(hub.recheck_interval.max(min_interval)).await;
    }
}

impl NotificationHub {
    /// Starts the tasks that receive notifications, unless they are running.
    fn start_tasks(self: &Arc<Self>) {
        self.tasks_started.call_once(|| {
            let hub = self.clone();
            tokio::spawn(async move {
                let tasks = async {
                    tokio::join!(
                        receive_notifications(&hub),
                        read_stale_runs(&hub),
                        recheck_periodically(&hub)
                    )
                };
                hub.closed.run_until_cancelled(tasks).await;
            });
        });
    }

    /// Subscribes to the records of runs that were the only pending run of their commit. Delivery
    /// is best-effort.
    pub fn subscribe_to_single_runs(self: &Arc<Self>) -> broadcast::Receiver<Bytes> {
        self.start_tasks();
        self.single_runs.subscribe()
    }

    /// Subscribes to every later commit that notifies the topic `id`.
    pub fn subscribe_to_topic(self: &Arc<Self>, id: Id) -> TopicSubscription {
        self.start_tasks();
        self.topics.subscribe(id)
    }
}
