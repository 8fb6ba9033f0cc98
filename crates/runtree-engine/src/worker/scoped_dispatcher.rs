//! Claims only the runs in this process's [`RunScope`]. It reads them from the outbox, and never
//! consumes the queues that other workers share.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use runtree_core::{
    Run, Status,
    lease::WorkerState,
    outbox::RepublishRuns,
    schema::{
        Index, IndexScan, OutboxEntry, Queue, QueueClass, RecordKind, Version,
        decode_versioned_record,
    },
    types::HashSet,
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};

use super::session::Session;
use crate::{Result, error_log::ErrorLogThrottle, scope::RunScope};

/// Bounds the delay until a run that another process has made pending is found.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SCAN_PAGE_SIZE: usize = 256;
/// The outbox is read again after about this many runs.
const MAX_QUEUED_RUNS: usize = 4_096;

/// After an empty poll the dispatcher sleeps at least this multiple of the poll's duration, which
/// bounds its load on the state store.
const IDLE_TIME_FACTOR: u32 = 10;

#[derive(PartialEq)]
enum PollOutcome {
    RunsFound,
    Idle,
}

/// The pending runs of an outbox entry that are in the scope.
struct Batch {
    outbox_entry: OutboxEntry,
    runs: VecDeque<(Version, Arc<Run>)>,
    /// Whether the entry also has pending runs outside the scope, and so must not be removed.
    is_shared: bool,
}

struct ScopedDispatcher<'a> {
    session: &'a Arc<Session>,
    scope: &'a RunScope,
    /// The entries whose pending runs are all outside the scope.
    skipped_entries: HashSet<Bytes>,
}

pub(super) async fn run_scoped_dispatcher(session: Arc<Session>) {
    let Some(scope) = session.engine().scope.get() else { return };
    session.worker.state.send_replace(WorkerState::Ready);
    let mut dispatcher =
        ScopedDispatcher { session: &session, scope, skipped_entries: HashSet::default() };
    let poll_loop = async {
        let error_log = ErrorLogThrottle::default();
        loop {
            let started_at = Instant::now();
            let result = dispatcher.claim_pending_runs().await;
            error_log.log_result("polling for this process's runs", &result);
            if result != Ok(PollOutcome::RunsFound) {
                let idle_time = POLL_INTERVAL.max(started_at.elapsed() * IDLE_TIME_FACTOR);
                let _ = timeout(idle_time, scope.changed.notified()).await;
            }
        }
    };
    session.draining.run_until_cancelled(poll_loop).await;
    if !session.stopped.is_cancelled() {
        scope.is_closed.store(true, Relaxed);
        session.stopped.run_until_cancelled(dispatcher.publish_unclaimed_runs()).await;
    }
}

impl ScopedDispatcher<'_> {
    fn list_queues(&self) -> Vec<Queue> {
        let build_queues = |class| {
            let activities = self.session.worker.registrations.keys();
            activities.map(move |activity| Queue { class, activity: activity.clone() })
        };
        [QueueClass::Children, QueueClass::Roots].into_iter().flat_map(build_queues).collect()
    }

    async fn find_batches(&mut self, includes_paused: bool) -> Result<Vec<Batch>> {
        let engine = self.session.engine();
        if self.scope.needs_rescan.swap(false, Relaxed) {
            self.skipped_entries.clear();
        }
        let shards = self.scope.list_shards();
        let mut scans = Vec::new();
        for queue in self.list_queues() {
            if !includes_paused && self.session.worker.is_queue_paused(&queue) {
                continue;
            }
            let build_scan = |shard: &_| {
                IndexScan::new(*shard, Index::Outbox, &queue.to_outbox_prefix(), SCAN_PAGE_SIZE)
            };
            scans.extend(shards.iter().map(build_scan));
        }
        let mut batches = Vec::new();
        let mut run_count = 0;
        while !scans.is_empty() && run_count < MAX_QUEUED_RUNS {
            let pages = engine.store.scan_indexes(&scans).await?;
            for entry in pages.iter().flatten() {
                if run_count < MAX_QUEUED_RUNS
                    && let Some(batch) = self.read_batch(entry).await?
                {
                    run_count += batch.runs.len();
                    batches.push(batch);
                }
            }
            // Only a scan that returned a full page continues, after that page's last entry.
            let mut pages = pages.into_iter();
            scans.retain_mut(|scan| {
                if let Some(mut page) = pages.next()
                    && page.len() == SCAN_PAGE_SIZE
                    && let Some(last_entry) = page.pop()
                {
                    scan.advance_cursor(last_entry);
                    return true;
                }
                false
            });
        }
        Ok(batches)
    }

    /// Returns `None` if `entry` has no pending run in the scope, and removes it if it has none at
    /// all.
    async fn read_batch(&mut self, entry: &Bytes) -> Result<Option<Batch>> {
        let engine = self.session.engine();
        let Some(outbox_entry) = OutboxEntry::decode(entry) else { return Ok(None) };
        if self.skipped_entries.contains(entry) {
            return Ok(None);
        }
        let keys: Vec<_> =
            outbox_entry.runs.iter().map(|(id, _)| RecordKind::Run.to_key(*id)).collect();
        let records = engine.reader.read_raw_records(&keys).await?;
        let mut batch = Batch { outbox_entry, runs: VecDeque::new(), is_shared: false };
        for ((_, dispatch_number), record) in batch.outbox_entry.runs.iter().zip(records) {
            match record.as_deref().map(decode_versioned_record::<Arc<Run>>) {
                None => {}
                Some(Ok((_, run)))
                    if run.status != Status::Pending || run.dispatch_number != *dispatch_number => {
                }
                Some(Ok((version, run))) if self.scope.contains(&run) => {
                    batch.runs.push_back((version, run))
                }
                Some(_) => batch.is_shared = true,
            }
        }
        if !batch.runs.is_empty() {
            return Ok(Some(batch));
        }
        if batch.is_shared {
            self.skipped_entries.insert(entry.clone());
        } else {
            engine.committer.remove_outbox_entry(batch.outbox_entry);
        }
        Ok(None)
    }

    /// Reads the pending runs in the scope, and claims them as slots become free.
    async fn claim_pending_runs(&mut self) -> Result<PollOutcome> {
        let session = self.session;
        let batches = self.find_batches(false).await?;
        let Some(oldest_at) = batches.iter().map(|batch| batch.outbox_entry.dispatched_at).min()
        else {
            return Ok(PollOutcome::Idle);
        };
        for Batch { outbox_entry, mut runs, is_shared } in batches {
            while !runs.is_empty() {
                if session.worker.is_queue_paused(&outbox_entry.queue) {
                    return Ok(PollOutcome::RunsFound);
                }
                let slots = self.acquire_slots(runs.len(), oldest_at).await;
                let claim =
                    session.claim_runs(runs.drain(..slots.num_permits()).collect(), slots, None);
                let Ok(result) = session.tasks.spawn(claim).await else {
                    return Ok(PollOutcome::Idle);
                };
                result?;
            }
            if !is_shared {
                session.engine().committer.remove_outbox_entry(outbox_entry);
            }
        }
        Ok(PollOutcome::RunsFound)
    }

    /// Acquires between 1 and `max_count` slots. While it waits, the lease reports `oldest_at` as
    /// the oldest delivery time of each queue, so that no outbox relay considers the runs
    /// lost and publishes them.
    async fn acquire_slots(&self, max_count: usize, oldest_at: u64) -> OwnedSemaphorePermit {
        let session = self.session;
        let acquire_slot = async {
            while session.is_exclusive() {
                sleep(POLL_INTERVAL).await;
            }
            session
                .worker
                .slots
                .clone()
                .acquire_owned()
                .await
                .expect("the semaphore is never closed")
        };
        let report_delivery_times = async {
            loop {
                session
                    .oldest_delivery_times
                    .lock()
                    .extend(self.list_queues().into_iter().map(|queue| (queue, oldest_at)));
                sleep(POLL_INTERVAL).await;
            }
        };
        let mut slots = tokio::select! {
            biased;
            never = report_delivery_times => never,
            slot = acquire_slot => slot,
        };
        let extra_count = session.worker.slots.available_permits().min(max_count - 1);
        if let Ok(extra_slots) =
            session.worker.slots.clone().try_acquire_many_owned(extra_count as u32)
        {
            slots.merge(extra_slots);
        }
        slots
    }

    /// Publishes the unclaimed runs for other workers. The outbox relay of a coordinator
    /// publishes any that this misses.
    async fn publish_unclaimed_runs(&mut self) {
        let batches = self.find_batches(true).await.unwrap_or_default();
        for Batch { outbox_entry, .. } in batches.into_iter().filter(|batch| !batch.is_shared) {
            self.session.engine().committer.enqueue_command(
                outbox_entry.shard(),
                RepublishRuns { outbox_entry, message_count: 1 },
            );
        }
    }
}
