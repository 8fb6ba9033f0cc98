//! Suspends one attempt. See [`runtree_core::suspension`].

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use runtree_core::{
    Id, Millis, Status,
    schema::WakeConditions,
    suspension::{AddWaiter, NotifyWaiter, PrepareSuspension},
};
use tokio::time::Instant;

use super::{
    attempt::{Attempt, AttemptState},
    operation::Interruption,
    suspender::MIN_SETTLED_AGE,
    wait_state::{RunCondition, Waits},
};
use crate::{Result, notification::watch::OPEN_SAMPLE_SIZE, retry::retry_indefinitely};

/// The `suspend_after` of a run whose restart is staggered. See [`runtree_core::recovery`].
const STAGGERED_SUSPEND_AFTER: Duration = Duration::from_secs(1);
/// How long the victim of a deadlock stays in memory, so that its worker can fail its wait.
const DEADLOCK_VICTIM_DELAY: Duration = Duration::from_secs(10);
/// How often a run that waits for an inbox item is woken to look for the item's run.
const INBOX_ITEM_POLL_INTERVAL_MS: Millis = 60_000;
/// The number of runs with which one command registers a waiter.
const MAX_TARGETS_PER_COMMAND: usize = 256;

/// An attempt's waits at the moment when it was stopped.
pub(super) struct SuspensionPlan {
    /// Its run groups are filled in from `run_waits`.
    command: PrepareSuspension,
    run_waits: Vec<(RunCondition, Vec<Id>)>,
}

impl Attempt {
    /// Returns the time until which the run is suspended whenever it waits, if that is ahead.
    fn get_stagger_deadline(&self) -> Option<Millis> {
        let suspend_until = self.run.metadata().recovery?.late_wait_losses.suspend_until;
        (suspend_until > self.engine().clock.now()).then_some(suspend_until)
    }

    pub(super) fn get_suspend_after(&self) -> Option<Duration> {
        let declared = self.get_definition().and_then(|definition| definition.suspend_after);
        let staggered = self.get_stagger_deadline().map(|_| STAGGERED_SUSPEND_AFTER);
        declared.into_iter().chain(staggered).min()
    }

    /// Adds the attempt to its session's suspender or removes it, after a change to `waits`.
    pub(super) fn update_registration(self: &Arc<Self>, waits: &mut Waits) {
        let suspender = &self.session.suspender;
        waits.is_suspension_requested = false;
        if let Some(key) = waits.registry_key.take() {
            suspender.remove(key);
        }
        let Some(mut waiting_since) = waits.changed_at.filter(|_| waits.is_suspendable()) else {
            return;
        };
        if self.run.is_at_most_once() {
            return suspender.check_limit();
        }
        let suspend_after = self.get_suspend_after();
        if self.run.metadata().continuation.is_some_and(|state| state.is_deadlock_victim) {
            waiting_since += DEADLOCK_VICTIM_DELAY;
        } else if suspend_after == Some(Duration::ZERO) {
            // Without a round trip through the suspender, not even the shortest wait escapes.
            waits.is_suspension_requested = true;
            return self.changed.notify_waiters();
        }
        waits.registry_key = Some(suspender.add(self, waiting_since, suspend_after));
    }

    /// Asks the attempt's own task to suspend it, if it is still only waiting.
    pub(super) fn request_suspension(&self) {
        let waits = &mut self.state.lock().waits;
        waits.is_suspension_requested = waits.registry_key.is_some();
        self.changed.notify_waiters();
    }

    /// Sets the attempt's interruption to a suspension, if it is only waiting.
    pub(super) fn try_suspend(&self, state: &mut AttemptState) {
        let waits = &state.waits;
        if !waits.is_suspendable() || state.interruption.is_some() || self.run.is_at_most_once() {
            return;
        }
        let (signal_names, deadline) = waits.list_signals_and_deadline();
        let mut conditions = WakeConditions { run_groups: Vec::new(), signal_names, deadline };
        let mut run_waits = Vec::new();
        for wait in waits.iter() {
            let Some(watcher) = &wait.watcher else { continue };
            let all_ids = wait.details.as_ref().map(|details| details.all_ids.clone());
            let ids =
                all_ids.filter(|ids| !ids.is_empty()).unwrap_or_else(|| watcher.get_open_sample());
            run_waits.push((wait.run_condition, ids));
            if wait.get_wake_on().is_some_and(|wake_on| wake_on.has_inbox_item) {
                conditions
                    .limit_deadline(Some(self.engine().clock.now() + INBOX_ITEM_POLL_INTERVAL_MS));
            }
        }
        conditions.limit_deadline(self.get_stagger_deadline().filter(|time| *time < Millis::MAX));
        conditions.limit_deadline(self.get_timeout_deadline());

        let age = waits.changed_at.map_or(Duration::ZERO, |changed_at| Instant::now() - changed_at);
        let is_settled = |suspend_after: Duration| age >= suspend_after.min(MIN_SETTLED_AGE);
        let is_restartable = !self.run.is_built_in()
            && !self.session.stopped.is_cancelled()
            && !self.get_suspend_after().is_some_and(is_settled);
        let command = PrepareSuspension {
            run_id: self.run.id,
            attempt: self.run.attempt,
            conditions,
            wait_set: waits.build_wait_set(self.has_limit()),
            offers_permit: waits.may_delegate_permit(),
            is_restartable,
            timeout_started_at: self.timeout_started_at,
        };
        state.interruption =
            Some(Box::new(Interruption::Suspension(SuspensionPlan { command, run_waits })));
    }

    /// Reduces a wait on very many runs to those that are open. If it can return, the result has a
    /// run that has ended.
    async fn read_open_ids(&self, condition: RunCondition, ids: Vec<Id>) -> Result<Vec<Id>> {
        let mut open_ids = Vec::new();
        for page in ids.chunks(4 * MAX_TARGETS_PER_COMMAND) {
            let runs = retry_indefinitely(|| self.engine().reader.read_intact_runs(page)).await?;
            for (id, run) in page.iter().zip(runs) {
                match (run.map(|run| run.status).filter(|status| status.is_final()), condition) {
                    (None, _) => open_ids.push(*id),
                    (Some(Status::Succeeded), RunCondition::AllOrFailure) => {}
                    (Some(_), RunCondition::Any | RunCondition::AllOrFailure) => {
                        return Ok(vec![*id]);
                    }
                    (Some(_), _) => {}
                }
            }
        }
        Ok(open_ids)
    }

    /// Stores the wake conditions of `plan`, and registers the run with the runs that it waits for.
    pub(super) async fn prepare_suspension(&self, plan: SuspensionPlan) -> Result<()> {
        let SuspensionPlan { mut command, run_waits } = plan;
        let mut target_ids = Vec::new();
        for (condition, mut ids) in run_waits {
            if ids.len() > OPEN_SAMPLE_SIZE {
                ids = self.read_open_ids(condition, ids).await?;
            }
            let groups = &mut command.conditions.run_groups;
            if ids.is_empty() {
                // The wait can return, so the run is not suspended, and continues in a new attempt.
                command.conditions.deadline = Some(0);
            } else if matches!(condition, RunCondition::Any | RunCondition::AllRecorded) {
                groups.extend(ids.iter().map(|id| vec![*id]));
            } else {
                // A sample that includes the last run keeps the record small. If others outlast it,
                // the run is woken early and suspended again.
                let stride = ids.len().div_ceil(OPEN_SAMPLE_SIZE);
                let sample = Vec::from_iter(ids.iter().rev().step_by(stride).copied());
                if condition == RunCondition::All {
                    ids.clone_from(&sample);
                }
                groups.push(sample);
            }
            target_ids.extend(ids);
        }
        let is_restartable = command.is_restartable;
        let committer = &self.engine().committer;
        let waiter_id = self.run.id;
        if target_ids.is_empty() {
            // The attempt's outcome follows in the same commit.
            committer.enqueue_command(waiter_id.shard(), command);
        } else {
            committer.commit_command(waiter_id.shard(), command).await?;
        }

        target_ids.sort_unstable_by_key(|id| (id.shard(), *id));
        target_ids.dedup();
        let shards = target_ids.chunk_by(|first, second| first.shard() == second.shard());
        let add_waiter = |ids: &[Id]| {
            committer
                .commit_command(ids[0].shard(), AddWaiter { waiter_id, target_ids: ids.to_vec() })
        };
        let commits = shards.flat_map(|ids| ids.chunks(MAX_TARGETS_PER_COMMAND)).map(add_waiter);
        let notices = try_join_all(Vec::from_iter(commits)).await?.concat();
        let notify = |notice| {
            committer.commit_command(waiter_id.shard(), NotifyWaiter { waiter_id, notice })
        };
        try_join_all(Vec::from_iter(notices.into_iter().map(notify))).await?;
        if is_restartable {
            self.session.suspender.restartable_run_added.notify_one();
        }
        Ok(())
    }
}
