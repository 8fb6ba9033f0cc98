//! Publishes the long waits of this worker's attempts, and fails those that are deadlocked.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use runtree_core::{
    Id,
    deadlock::Deadlock,
    types::{HashMap, HashSet},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{attempt::Attempt, session::Session};
use crate::{Result, error_log::ErrorLogThrottle, services::deadlock::find_deadlocks};

/// The age at which a wait is published, and the interval between checks. A deadlock must be found
/// by two consecutive checks, because a check does not read a consistent snapshot.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The pause between checks is at least this multiple of a check's duration, so that reading a
/// large wait-for graph does not dominate the load on the state store.
const IDLE_TIME_FACTOR: u32 = 10;
/// The waits from which one traversal starts, which bounds the records that are in memory at once.
const MAX_WAITS_PER_TRAVERSAL: usize = 2_000;

struct WaitingAttempt {
    wait_started_at: Instant,
    attempt: Weak<Attempt>,
}

#[derive(Default)]
pub(super) struct DeadlockMonitor {
    /// By run id and attempt number.
    attempts: Mutex<HashMap<(Id, u32), WaitingAttempt>>,
    attempt_added: Notify,
}

impl DeadlockMonitor {
    pub fn add(&self, attempt: &Arc<Attempt>) {
        let key = (attempt.run.id, attempt.run.attempt);
        let waiting =
            WaitingAttempt { wait_started_at: Instant::now(), attempt: Arc::downgrade(attempt) };
        self.attempts.lock().insert(key, waiting);
        self.attempt_added.notify_one();
    }

    pub fn remove(&self, attempt: &Attempt) {
        self.attempts.lock().remove(&(attempt.run.id, attempt.run.attempt));
    }

    fn list_long_waits(&self) -> Vec<Arc<Attempt>> {
        let now = Instant::now();
        let attempts = self.attempts.lock();
        attempts
            .values()
            .filter(|waiting| now - waiting.wait_started_at >= CHECK_INTERVAL)
            .filter_map(|waiting| waiting.attempt.upgrade())
            .collect()
    }
}

pub(super) async fn run_deadlock_monitor(session: Arc<Session>) {
    let monitor = &session.deadlock_monitor;
    let check_loop = async {
        let error_log = ErrorLogThrottle::default();
        let mut suspected_deadlocks = Vec::new();
        let mut last_added_at = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let started_at = Instant::now();
            let result = check_waits(&session, &mut suspected_deadlocks).await;
            error_log.log_result("checking for deadlocks", &result);
            sleep((started_at.elapsed() * IDLE_TIME_FACTOR).saturating_sub(CHECK_INTERVAL)).await;
            let max_backoff = session.engine().config.runtime.max_deadlock_check_backoff;
            let backoff = if suspected_deadlocks.is_empty() {
                max_backoff.min(last_added_at.elapsed() / 2)
            } else {
                Duration::ZERO
            };
            if timeout(backoff, monitor.attempt_added.notified()).await.is_ok() {
                last_added_at = Instant::now();
            }
        }
    };
    session.stopped.run_until_cancelled(check_loop).await;
}

/// Publishes the long waits and searches the wait-for graph. It fails the victim of each deadlock
/// that is already in `suspected_deadlocks`, and replaces that list with the new ones.
async fn check_waits(session: &Session, suspected_deadlocks: &mut Vec<Deadlock>) -> Result<()> {
    let previous_deadlocks: HashSet<_> =
        suspected_deadlocks.drain(..).map(|deadlock| (deadlock.victim, deadlock.target)).collect();
    for attempts in session.deadlock_monitor.list_long_waits().chunks(MAX_WAITS_PER_TRAVERSAL) {
        check_attempts(session, attempts, &previous_deadlocks, suspected_deadlocks).await?;
    }
    Ok(())
}

async fn check_attempts(
    session: &Session,
    attempts: &[Arc<Attempt>],
    previous_deadlocks: &HashSet<(Id, Id)>,
    suspected_deadlocks: &mut Vec<Deadlock>,
) -> Result<()> {
    let candidates: HashMap<_, _> = attempts
        .iter()
        .filter(|attempt| attempt.publish_wait_set())
        .map(|attempt| (attempt.run.id, attempt))
        .collect();
    if candidates.is_empty() {
        return Ok(());
    }
    session.engine().committer.flush().await;
    let candidate_ids = Vec::from_iter(candidates.keys().copied());
    let deadlocks =
        find_deadlocks(&session.engine().reader, &session.worker.catalog, &candidate_ids).await?;
    for deadlock in deadlocks {
        if previous_deadlocks.contains(&(deadlock.victim, deadlock.target)) {
            tracing::warn!("failing a deadlocked wait: {}", deadlock.error);
            candidates[&deadlock.victim].fail_wait(deadlock.target, deadlock.error);
        } else {
            suspected_deadlocks.push(deadlock);
        }
    }
    Ok(())
}
