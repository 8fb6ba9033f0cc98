//! An attempt's outstanding waits. An attempt holds no slot while it has any.

use std::{collections::BTreeMap, hash::BuildHasher, pin::Pin, sync::Arc};

use runtree_core::{
    Id, Millis, Problem,
    lifecycle::AttemptUpdate,
    schema::{VictimPriority, WaitSet},
};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{attempt::Attempt, operation::build_attempt_over_error, suspender::RegistryKey};
use crate::{
    Result,
    notification::{
        Watcher,
        watch::{OPEN_SAMPLE_SIZE, RunWatch},
    },
    trace,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    /// A wait on children of the run, with no timeout.
    Children,
    /// The same, if no child is waiting or limited, so that the wait cannot complete a cycle.
    UnblockedChildren,
    /// A wait on arbitrary runs, with no timeout.
    OtherRuns,
    /// A wait that cannot deadlock, because it can end without the end of another run, for example
    /// by its timeout.
    DeadlockFree,
    /// A wait on the descendant that has been delegated the run's permit.
    Delegate,
    /// A wait that has its result, so that the run is about to resume.
    Finished,
}

/// Which of a wait's runs must end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RunCondition {
    #[default]
    All,
    /// All, or one that does not succeed.
    AllOrFailure,
    /// All, and the outcome of each must be recorded before retention can delete it.
    AllRecorded,
    Any,
}

/// What ends a wait.
#[derive(Default)]
pub struct WakeOn {
    pub runs: RunCondition,
    pub signal_name: Option<Arc<str>>,
    pub deadline: Option<Millis>,
    /// One of its runs is an inbox item, whose end wakes no suspended run.
    pub has_inbox_item: bool,
}

/// The parts of a wait that few waits have.
pub(super) struct WaitDetails {
    pub wake_on: WakeOn,
    /// Its runs, if the watcher's sample cannot hold them all.
    pub all_ids: Vec<Id>,
}

pub(super) struct Wait {
    kind: WaitKind,
    pub run_condition: RunCondition,
    /// It has nothing to do until its condition is met, so it can be suspended.
    is_suspendable: bool,
    pub watcher: Option<Arc<Watcher>>,
    pub details: Option<Box<WaitDetails>>,
}

impl Wait {
    pub fn get_wake_on(&self) -> Option<&WakeOn> {
        self.details.as_ref().map(|details| &details.wake_on)
    }

    fn is_timed_or_signal(&self) -> bool {
        self.get_wake_on()
            .is_some_and(|wake_on| wake_on.deadline.is_some() || wake_on.signal_name.is_some())
    }

    /// Returns its alternatives in the wait-for graph, or `None` if they are not all known.
    fn list_alternatives(&self) -> Option<Vec<Vec<Id>>> {
        let sample = self.watcher.as_ref()?.get_open_sample();
        if self.run_condition != RunCondition::Any {
            return Some(vec![sample]);
        }
        let is_complete = self.details.as_ref().is_none_or(|details| details.all_ids.is_empty());
        is_complete.then(|| sample.into_iter().map(|id| vec![id]).collect())
    }
}

#[derive(Default)]
pub(super) struct Waits {
    /// The wait with number 0. It is stored inline, because most attempts have no other.
    first: Option<Wait>,
    /// By wait number, starting at 1.
    others: BTreeMap<u32, Wait>,
    /// A hash of the [`WaitSet`] in the run's record, if that has one.
    published_hash: Option<u64>,
    /// Whether the attempt is registered with the session's deadlock monitor.
    is_monitored: bool,
    /// Whether the run's permit is offered to descendants, or has not been reclaimed yet.
    pub is_permit_delegated: bool,
    /// The operations in progress, including those that are waiting.
    pub operation_count: u32,
    suspendable_count: u32,
    /// When a wait last began or ended.
    pub changed_at: Option<Instant>,
    /// Set while the session's suspender may select the attempt.
    pub registry_key: Option<RegistryKey>,
    pub is_suspension_requested: bool,
}

impl Waits {
    fn count(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Wait> + Clone {
        self.first.iter().chain(self.others.values())
    }

    fn has_kind(&self, kind: WaitKind) -> bool {
        self.iter().any(|wait| wait.kind == kind)
    }

    fn insert(&mut self, wait: Wait) -> u32 {
        if self.first.is_none() {
            self.first = Some(wait);
            return 0;
        }
        let number = self.others.last_key_value().map_or(1, |(last_number, _)| last_number + 1);
        self.others.insert(number, wait);
        number
    }

    fn get_mut(&mut self, number: u32) -> Option<&mut Wait> {
        if number == 0 { self.first.as_mut() } else { self.others.get_mut(&number) }
    }

    /// Whether every operation in progress is a wait that allows suspension.
    pub fn is_suspendable(&self) -> bool {
        self.suspendable_count > 0
            && self.suspendable_count == self.operation_count
            && self.suspendable_count as usize == self.count()
    }

    fn set_suspendable(&mut self, number: u32, is_suspendable: bool) {
        let Some(wait) = self.get_mut(number) else { return };
        let was_suspendable = std::mem::replace(&mut wait.is_suspendable, is_suspendable);
        self.suspendable_count =
            self.suspendable_count + u32::from(is_suspendable) - u32::from(was_suspendable);
    }

    /// Returns the signals that the waits are for, and their earliest deadline.
    pub fn list_signals_and_deadline(&self) -> (Vec<Arc<str>>, Option<Millis>) {
        let conditions = self.iter().filter_map(Wait::get_wake_on);
        let mut names =
            Vec::from_iter(conditions.clone().filter_map(|wake_on| wake_on.signal_name.clone()));
        names.sort_unstable();
        names.dedup();
        (names, conditions.filter_map(|wake_on| wake_on.deadline).min())
    }

    /// Whether the run is in a wait with no timeout, and no wait is about to return.
    pub fn may_delegate_permit(&self) -> bool {
        use WaitKind::{Children, OtherRuns, UnblockedChildren};
        self.iter().any(|wait| matches!(wait.kind, Children | UnblockedChildren | OtherRuns))
            && !self.has_kind(WaitKind::Finished)
    }

    /// Returns the run's edges in the wait-for graph, or `None` if it can resume without the end of
    /// another run.
    pub fn build_wait_set(&self, has_limit: bool) -> Option<WaitSet> {
        // Regardless of its other waits, the run resumes only after its delegate ends.
        if let Some(wait) = self.iter().find(|wait| wait.kind == WaitKind::Delegate) {
            return Some(WaitSet {
                targets: wait.list_alternatives()?,
                priority: VictimPriority::Never,
            });
        }
        if self.count() == 0
            || self.has_kind(WaitKind::DeadlockFree)
            || self.has_kind(WaitKind::Finished)
        {
            return None;
        }
        let priority = if self.has_kind(WaitKind::OtherRuns) {
            VictimPriority::WaitsOnNonChild
        } else if has_limit {
            VictimPriority::HoldsPermit
        } else {
            VictimPriority::Never
        };
        let alternatives: Option<Vec<_>> = self.iter().map(Wait::list_alternatives).collect();
        Some(WaitSet { targets: alternatives?.concat(), priority })
    }
}

impl Attempt {
    /// Registers a wait on the open runs of `watch`. It returns the attempt's slot, which the
    /// caller releases or passes to a locally claimed call.
    pub fn begin_wait(
        self: &Arc<Self>,
        kind: WaitKind,
        watch: Option<&mut RunWatch>,
        wake_on: WakeOn,
    ) -> Result<(WaitGuard<'_>, Option<OwnedSemaphorePermit>)> {
        let first_target = watch.as_ref().and_then(|watch| watch.list_open_ids().next());
        let has_one_target =
            watch.as_ref().is_some_and(|watch| watch.list_open_ids().nth(1).is_none());
        let ids = watch.as_ref().map_or(&[][..], |watch| watch.get_ids());
        let all_ids = if ids.len() > OPEN_SAMPLE_SIZE { ids.to_vec() } else { Vec::new() };
        let run_condition = wake_on.runs;
        let has_details = !all_ids.is_empty()
            || wake_on.has_inbox_item
            || wake_on.deadline.is_some()
            || wake_on.signal_name.is_some();
        let details = has_details.then(|| Box::new(WaitDetails { wake_on, all_ids }));
        let watcher = watch.map(RunWatch::share_watcher);
        let wait = Wait { kind, run_condition, is_suspendable: false, watcher, details };
        let is_timed_or_signal = wait.is_timed_or_signal();
        let mut state = self.state.lock();
        if state.is_over {
            return Err(build_attempt_over_error());
        }
        let waits = &mut state.waits;
        self.withdraw_wait_set(waits);
        let number = waits.insert(wait);
        waits.changed_at = Some(Instant::now());
        self.update_registration(waits);
        let is_only_wait = waits.count() == 1;
        if is_only_wait {
            self.session.worker.add_waiting_run(&self.run, 1);
        }
        // Fast path: one update fully describes a wait on a single child, so it needs no
        // monitoring.
        let is_single_child_wait = is_only_wait
            && has_one_target
            && kind == WaitKind::UnblockedChildren
            && !self.has_limit();
        match first_target {
            Some(child) if is_single_child_wait => {
                self.send_update(AttemptUpdate::WaitingOnChild(child));
                waits.published_hash = Some(0);
            }
            _ => {
                if is_only_wait {
                    self.send_update(AttemptUpdate::Waiting(first_target));
                }
                let needs_monitor = kind != WaitKind::DeadlockFree || !is_only_wait;
                if needs_monitor && !std::mem::replace(&mut waits.is_monitored, true) {
                    self.session.deadlock_monitor.add(self);
                }
            }
        }
        if is_timed_or_signal {
            self.publish_signals_and_deadline(waits);
        }
        self.notify_permit_holder();
        Ok((WaitGuard { attempt: self, number }, state.slot.take()))
    }

    fn publish_signals_and_deadline(&self, waits: &Waits) {
        // The update lists every wait, so for very many its cost would be quadratic.
        if waits.count() <= OPEN_SAMPLE_SIZE {
            let (signal_names, deadline) = waits.list_signals_and_deadline();
            self.send_update(AttemptUpdate::WaitingFor { signal_names, deadline });
        }
    }

    fn notify_permit_holder(&self) {
        if self.has_limit() {
            self.changed.notify_waiters();
        }
    }

    /// Removes the published wait set, because a stale one could show a cycle that no longer
    /// exists.
    fn withdraw_wait_set(&self, waits: &mut Waits) {
        if waits.published_hash.take().is_some() {
            self.send_update(AttemptUpdate::Waits(None));
        }
    }

    /// Writes the wait set to the run's record, if it has changed. Returns whether one of the waits
    /// could be selected as the victim of a deadlock.
    pub(super) fn publish_wait_set(&self) -> bool {
        let waits = &mut self.state.lock().waits;
        let wait_set = waits.build_wait_set(self.has_limit());
        let is_candidate =
            wait_set.as_ref().is_some_and(|wait_set| wait_set.priority != VictimPriority::Never);
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new();
        let hash = wait_set.as_ref().map(|wait_set| hasher.hash_one(wait_set));
        if std::mem::replace(&mut waits.published_hash, hash) != hash {
            self.send_update(AttemptUpdate::Waits(wait_set));
        }
        is_candidate
    }

    /// Fails the wait on `target` with `error`, unless the wait set has been withdrawn.
    pub(super) fn fail_wait(&self, target: Id, error: Problem) {
        let state = self.state.lock();
        let mut watchers = state.waits.iter().filter_map(|wait| wait.watcher.as_ref());
        if state.waits.published_hash.is_some()
            && let Some(watcher) =
                watchers.find(|watcher| watcher.get_open_sample().contains(&target))
        {
            watcher.fail_wait(error);
        }
    }
}

/// An outstanding wait. Dropping the guard unregisters it.
pub struct WaitGuard<'a> {
    attempt: &'a Arc<Attempt>,
    number: u32,
}

impl WaitGuard<'_> {
    /// Allows suspension, now that the wait's condition is all that it needs.
    pub fn allow_suspension(&self) {
        let waits = &mut self.attempt.state.lock().waits;
        waits.set_suspendable(self.number, true);
        self.attempt.update_registration(waits);
    }

    /// Prevents suspension. If that has begun, it returns an error once the attempt has ended.
    pub async fn prevent_suspension(&self) -> Result<()> {
        {
            let mut state = self.attempt.state.lock();
            if state.interruption.is_none() {
                state.waits.set_suspendable(self.number, false);
                self.attempt.update_registration(&mut state.waits);
                return Ok(());
            }
        }
        Err(Box::pin(self.attempt.wait_until_over()).await)
    }
    /// Awaits `wait`, then the run's permit if that was delegated and, if no other wait is
    /// outstanding, a slot.
    pub async fn run_wait<T>(&self, wait: Pin<&mut impl Future<Output = Result<T>>>) -> Result<T> {
        let attempt = self.attempt;
        let _span =
            trace::start_operation_span(attempt.get_trace(), || "wait".into()).map(Box::new);
        let resume = async {
            let result = wait.await;
            Box::pin(self.prepare_to_resume()).await?;
            result
        };
        // A thread or a task that the activity spawned is not dropped with the attempt, so its wait
        // must end explicitly.
        tokio::select! {
            biased;
            error = attempt.wait_until_over() => Err(error),
            result = resume => result,
        }
    }

    async fn prepare_to_resume(&self) -> Result<()> {
        let attempt = self.attempt;
        self.prevent_suspension().await?;
        if attempt.has_limit() {
            let kind = attempt
                .state
                .lock()
                .waits
                .get_mut(self.number)
                .map(|wait| std::mem::replace(&mut wait.kind, WaitKind::Finished));
            attempt.notify_permit_holder();
            if kind != Some(WaitKind::Delegate) {
                attempt.wait_until(|state| !state.waits.is_permit_delegated).await;
            }
        }
        if attempt.state.lock().waits.count() == 1 {
            let slot = attempt.session.worker.slots.clone().acquire_owned().await.ok();
            let mut state = attempt.state.lock();
            if state.waits.count() == 1 && !state.is_over {
                state.slot = slot;
            }
        }
        Ok(())
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        let attempt = self.attempt;
        let mut state = attempt.state.lock();
        // The record of a run that is being suspended keeps its waits.
        let is_ending = state.is_ending();
        let waits = &mut state.waits;
        waits.set_suspendable(self.number, false);
        let wait =
            if self.number == 0 { waits.first.take() } else { waits.others.remove(&self.number) };
        attempt.update_registration(waits);
        attempt.notify_permit_holder();
        if waits.count() > 0 {
            waits.changed_at = Some(Instant::now());
            if !is_ending {
                attempt.withdraw_wait_set(waits);
                if wait.is_some_and(|wait| wait.is_timed_or_signal()) {
                    attempt.publish_signals_and_deadline(waits);
                }
            }
            return;
        }
        waits.published_hash = None;
        if std::mem::take(&mut waits.is_monitored) {
            attempt.session.deadlock_monitor.remove(attempt);
        }
        attempt.session.worker.add_waiting_run(&attempt.run, -1);
        if !is_ending {
            attempt.send_update(AttemptUpdate::Resumed);
            // A dropped wait cannot await a slot. If none is free, the attempt resumes without one.
            if state.slot.is_none() {
                state.slot = attempt.session.worker.slots.clone().try_acquire_owned().ok();
            }
        }
    }
}
