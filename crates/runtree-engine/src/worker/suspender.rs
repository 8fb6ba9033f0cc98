//! Selects the waiting attempts that a worker suspends: those that have waited for their
//! `suspend_after`, and the excess over `max_waiting`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{attempt::Attempt, session::Session, shared::WorkerShared};

/// A wait with `suspend_after` is suspended first only from this age. Before it, a program may be
/// about to request a concurrent operation on which the wait depends.
pub(super) const MIN_SETTLED_AGE: Duration = Duration::from_millis(250);

/// An attempt's position in a [`Suspender`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RegistryKey {
    /// When its `suspend_after` elapses or, if it has none, when it began to wait.
    instant: Instant,
    sequence_number: u32,
    has_suspend_after: bool,
}

#[derive(Default)]
struct Registry {
    /// The attempts with `suspend_after`, each with the time at which it began to wait.
    by_deadline: BTreeMap<RegistryKey, (Instant, Weak<Attempt>)>,
    by_age: BTreeMap<RegistryKey, Weak<Attempt>>,
    next_sequence_number: u32,
}

impl Registry {
    fn is_over_limit(&self, worker: &WorkerShared) -> bool {
        let attempt_count = self.by_deadline.len() + self.by_age.len();
        attempt_count + worker.count_unsuspendable() > worker.engine.config.max_waiting
    }

    /// Removes the next attempt that must be suspended. The wait of a deadlock's victim counts as
    /// beginning in the future, and is exempt until then, or its worker could never fail it.
    fn pop_next(&mut self, worker: &WorkerShared, now: Instant) -> Option<Weak<Attempt>> {
        let is_over_limit = self.is_over_limit(worker);
        let oldest_other_at = self.by_age.first_key_value().map(|(key, _)| key.instant);
        if let Some(entry) = self.by_deadline.first_entry() {
            let (waiting_since, _) = *entry.get();
            let is_preferred = waiting_since + MIN_SETTLED_AGE <= now
                || waiting_since <= oldest_other_at.map_or(now, |other_at| other_at.min(now));
            if entry.key().instant <= now || (is_over_limit && is_preferred) {
                return Some(entry.remove().1);
            }
        }
        let oldest_other = self.by_age.first_entry().filter(|entry| entry.key().instant <= now);
        oldest_other.filter(|_| is_over_limit).map(|entry| entry.remove())
    }

    /// Returns when [`Registry::pop_next`] may next have a result, if no attempt is added.
    fn get_next_check_time(&self, worker: &WorkerShared) -> Option<Instant> {
        let first = self.by_deadline.first_key_value();
        let exemption_ends = [
            first.map(|(_, (waiting_since, _))| *waiting_since),
            self.by_age.first_key_value().map(|(key, _)| key.instant),
        ];
        let exemption_ends =
            exemption_ends.into_iter().flatten().filter(|_| self.is_over_limit(worker));
        exemption_ends.chain(first.map(|(key, _)| key.instant)).min()
    }
}

/// The attempts of a session that can be suspended.
#[derive(Default)]
pub(super) struct Suspender {
    registry: Mutex<Registry>,
    changed: Notify,
    pub restartable_run_added: Notify,
}

impl Suspender {
    pub fn add(
        &self,
        attempt: &Arc<Attempt>,
        waiting_since: Instant,
        suspend_after: Option<Duration>,
    ) -> RegistryKey {
        let mut registry = self.registry.lock();
        registry.next_sequence_number = registry.next_sequence_number.wrapping_add(1);
        let deadline = suspend_after.and_then(|delay| waiting_since.checked_add(delay));
        let key = RegistryKey {
            instant: deadline.unwrap_or(waiting_since),
            sequence_number: registry.next_sequence_number,
            has_suspend_after: deadline.is_some(),
        };
        let mut is_next_deadline = false;
        if key.has_suspend_after {
            registry.by_deadline.insert(key, (waiting_since, Arc::downgrade(attempt)));
            is_next_deadline =
                registry.by_deadline.first_key_value().is_some_and(|(first, _)| *first == key);
        } else {
            registry.by_age.insert(key, Arc::downgrade(attempt));
        }
        if is_next_deadline || registry.is_over_limit(attempt.get_worker()) {
            self.changed.notify_one();
        }
        key
    }

    pub fn remove(&self, key: RegistryKey) {
        let mut registry = self.registry.lock();
        if key.has_suspend_after {
            registry.by_deadline.remove(&key);
        } else {
            registry.by_age.remove(&key);
        }
    }

    /// Has the limit checked again, because another run is waiting that cannot be suspended.
    pub fn check_limit(&self) {
        self.changed.notify_one();
    }
}

pub(super) async fn run_suspender(session: Arc<Session>) {
    let Suspender { registry, changed, .. } = &session.suspender;
    let suspend_loop = async {
        loop {
            // The registry's lock is released first, because an attempt takes it under its own.
            let pop_next = || registry.lock().pop_next(&session.worker, Instant::now());
            while let Some(attempt) = pop_next() {
                if let Some(attempt) = attempt.upgrade() {
                    attempt.request_suspension();
                }
            }
            let next_deadline = registry.lock().get_next_check_time(&session.worker);
            match next_deadline {
                Some(deadline) => drop(timeout_at(deadline, changed.notified()).await),
                None => changed.notified().await,
            }
        }
    };
    session.stopped.run_until_cancelled(suspend_loop).await;
}
