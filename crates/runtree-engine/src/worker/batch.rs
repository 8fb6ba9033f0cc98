//! Starts the attempts of one claim.
//!
//! Spawning a task for each attempt, across cores, costs more than a very short activity does. So
//! one task polls them inline, in order, for as long as each completes on its first poll and within
//! the time budget. The remaining attempts are then spawned.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Duration,
    vec,
};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use runtree_core::{Run, Shard, lifecycle::FinishAttempt};
use tokio::{sync::OwnedSemaphorePermit, task::coop, time::Instant};
use tokio_util::task::TaskTracker;

use super::{
    execute::{ExecutionPermits, execute_attempt},
    session::Session,
};
use crate::Result;

/// A smaller batch gains nothing from inline polling.
const MIN_INLINE_COUNT: usize = 4;
/// The mean time that an inline attempt may take. The initial budget is `MIN_INLINE_COUNT` times
/// this.
const INLINE_TIME_BUDGET: Duration = Duration::from_micros(20);
/// How long an activity that blocks its thread may delay the other attempts of its batch.
const WATCHDOG_TIMEOUT: Duration = Duration::from_millis(1);

struct AttemptBatch {
    session: Arc<Session>,
    shard: Shard,
    /// The claim's entry in the index of claimed attempts.
    claim_entry: Option<Bytes>,
    /// The number of attempts whose outcome has not been committed.
    uncommitted_count: AtomicUsize,
    inline_queue: Mutex<InlineQueue>,
}

#[derive(Default)]
struct InlineQueue {
    /// The attempts that have not been polled.
    pending: vec::IntoIter<(Arc<Run>, ExecutionPermits)>,
    /// The commands that record the attempts which completed inline.
    completed: Vec<FinishAttempt>,
    /// The slots of the completed attempts. They are released together, so that the next claim is
    /// large too.
    slots: Option<OwnedSemaphorePermit>,
}

impl Session {
    /// Starts an attempt for each of the claimed `runs`, which must be in one shard. `slots` has a
    /// permit for each.
    pub fn start_attempts(
        self: &Arc<Self>,
        runs: Vec<Arc<Run>>,
        claim_entry: Option<Bytes>,
        mut slots: OwnedSemaphorePermit,
        quarantined_attempts: Option<TaskTracker>,
    ) {
        let Some(shard) = runs.first().map(|run| run.id.shard()) else { return };
        if let Some(entry) = &claim_entry {
            self.claim_tracker.add_claim(entry);
        }
        let assign_permits = |run| {
            let quarantine_token = quarantined_attempts.as_ref().map(TaskTracker::token);
            (run, ExecutionPermits { slot: slots.split(1), quarantine_token })
        };
        let pending = runs.into_iter().map(assign_permits).collect::<Vec<_>>().into_iter();
        let attempt_count = pending.len();
        let batch = Arc::new(AttemptBatch {
            session: self.clone(),
            shard,
            claim_entry,
            uncommitted_count: attempt_count.into(),
            inline_queue: Mutex::new(InlineQueue { pending, ..InlineQueue::default() }),
        });
        if attempt_count < MIN_INLINE_COUNT {
            return batch.spawn_remaining();
        }
        // The watchdog is spawned first, because other threads cannot steal the last task that a
        // thread spawned, which is in tokio's LIFO slot.
        let watchdog_batch = batch.clone();
        let watchdog_timer = tokio::time::sleep(WATCHDOG_TIMEOUT);
        let watchdog_task =
            tokio::spawn(watchdog_timer.map(move |()| watchdog_batch.spawn_remaining()));
        self.tasks.spawn(async move {
            batch.poll_inline();
            batch.spawn_remaining();
            watchdog_task.abort();
        });
    }
}

impl AttemptBatch {
    /// Polls the pending attempts in order, until one does not complete or the time budget is
    /// spent.
    fn poll_inline(self: &Arc<Self>) {
        let mut deadline = Instant::now() + INLINE_TIME_BUDGET * MIN_INLINE_COUNT as u32;
        while Instant::now() < deadline {
            let Some((run, permits)) = self.inline_queue.lock().pending.next() else { return };
            // Dropping this guard restores tokio's cooperative budget, so that each attempt starts
            // with the budget of a new task.
            let _budget = coop::poll_proceed(&mut Context::from_waker(Waker::noop()));
            let mut attempt = Box::pin(execute_attempt(self.session.clone(), run, permits));
            let Some((finish, slot)) = attempt.as_mut().now_or_never() else {
                return self.spawn_attempt(attempt);
            };
            let mut inline_queue = self.inline_queue.lock();
            inline_queue.completed.push(finish);
            if let Some(slot) = slot {
                match &mut inline_queue.slots {
                    Some(slots) => slots.merge(slot),
                    None => inline_queue.slots = Some(slot),
                }
            }
            deadline += INLINE_TIME_BUDGET;
        }
    }

    /// Spawns a task for each attempt that has not been polled, and commits those that completed
    /// inline.
    fn spawn_remaining(self: &Arc<Self>) {
        // Keeps `tasks` non-empty, so that a stopping worker waits for the tasks which are spawned
        // below.
        let _task_token = self.session.tasks.token();
        let InlineQueue { pending, completed, slots } =
            std::mem::take(&mut *self.inline_queue.lock());
        for (run, permits) in pending {
            self.spawn_attempt(execute_attempt(self.session.clone(), run, permits));
        }
        if !completed.is_empty() {
            let commit_finish =
                |finish| self.session.engine().committer.commit_command(self.shard, finish);
            let commits: Vec<_> = completed.into_iter().map(commit_finish).collect();
            let batch = self.clone();
            self.session.tasks.spawn(async move {
                for commit in commits {
                    batch.handle_commit_result(commit.await);
                }
            });
        }
        drop(slots);
    }

    fn spawn_attempt(
        self: &Arc<Self>,
        attempt: impl Future<Output = (FinishAttempt, Option<OwnedSemaphorePermit>)> + Send + 'static,
    ) {
        let batch = self.clone();
        // An async block would store the `attempt` future twice, in every waiting parent.
        self.session.tasks.spawn(attempt.then(async move |(finish, slot)| {
            drop(slot);
            batch.handle_commit_result(
                batch.session.engine().committer.commit_command(batch.shard, finish).await,
            );
        }));
    }

    fn handle_commit_result(&self, result: Result<()>) {
        if let Err(error) = result {
            // The claim's entry stays, so that the run is reclaimed when the lease ends.
            self.session.stop_after_store_error(&error);
        } else if let Some(entry) = &self.claim_entry
            && self.uncommitted_count.fetch_sub(1, Relaxed) == 1
        {
            self.session.claim_tracker.finish_claim(self.shard, entry);
        }
    }
}
