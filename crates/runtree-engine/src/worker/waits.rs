//! Waits for runs: for all of them or for the first, with or without a timeout.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, try_join_all};
use runtree_core::{
    Code, Id, Json, Millis, Run, Status,
    journal::{Journal, Operation, Recorded},
    lifecycle::PrepareWait,
    schema::{OperationKind, OperationResult, RecordKind},
    to_millis,
    types::HashMap,
};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    attempt::Attempt,
    timed_waits::get_recorded_deadline,
    wait_state::{RunCondition, WaitKind, WakeOn},
};
use crate::{
    Result,
    notification::watch::{EndedRun, RunWatch},
    retry::retry_indefinitely,
    services::submitter::{MAX_COMMAND_BYTES, split_by_size},
};

/// The lower bound of a wait's timeout. Each timeout is a commit, so this bounds a polling loop.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);
/// A rough size of a recorded outcome, without its output.
const OUTCOME_OVERHEAD_BYTES: usize = 1 << 10;

/// The timeout of a wait.
struct Timeout {
    deadline: Millis,
    /// The operation under which the deadline must be recorded, if the wait does not end at once.
    unrecorded_operation: Option<Operation>,
}

/// The state of one wait.
struct RunWait {
    /// The runs whose outcomes were not recorded before the wait.
    watch: RunWatch,
    /// The outcomes of runs in other run trees, which retention may delete at any time.
    recorded_outcomes: HashMap<Id, EndedRun>,
    is_for_any: bool,
}

impl RunWait {
    fn is_done(&self) -> bool {
        self.watch.is_done() || (self.is_for_any && self.list_ended_runs().next().is_some())
    }

    fn list_ended_runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.watch.list_ended_runs().chain(self.recorded_outcomes.values().map(|ended| &ended.run))
    }
}

/// Returns the output of `future`, or `None` if `deadline` passes first.
async fn run_with_deadline<T>(
    deadline: Option<Instant>,
    future: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    match deadline {
        None => future.await.map(Some),
        Some(deadline) => timeout_at(deadline, future).await.ok().transpose(),
    }
}

fn get_outcome_operation(run_id: Id) -> Operation {
    Journal::get_unique_operation(OperationKind::RunOutcome, run_id.to_string().into())
}

impl Attempt {
    /// Drives `wait` in a separate task. An activity is not polled while it has delegated its
    /// permit, and its waits must make progress during that time.
    pub(super) async fn spawn_wait<T: Send + 'static>(
        &self,
        wait: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let task =
            AbortOnDropHandle::new(self.session.worker.runtime.spawn(wait.in_current_span()));
        task.await.unwrap_or_else(|_| Err(Code::Fenced.with_message("the worker has stopped")))
    }

    /// Waits for the runs `ids` to end. Returns `None` if they have not all ended within `timeout`.
    pub fn wait_for_runs(
        self: Arc<Self>,
        ids: Vec<Id>,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Option<Vec<EndedRun>>>> {
        Box::pin(async move {
            let _guard = self.begin_operation("wait").await?;
            if timeout.is_some() {
                return Box::pin(self.wait_with_timeout(ids, timeout)).await;
            }
            let wait = self.run_wait(&ids, false, None).await?;
            Box::pin(self.read_outcomes(wait, &ids)).await.map(Some)
        })
    }

    async fn wait_with_timeout(
        self: &Arc<Self>,
        ids: Vec<Id>,
        timeout: Option<Duration>,
    ) -> Result<Option<Vec<EndedRun>>> {
        let (operation, recorded) =
            self.begin_recorded(OperationKind::Wait, self.name_wait(&ids)).await?;
        let timeout = match recorded {
            Recorded::TimedOut => return Ok(None),
            Recorded::Result(OperationResult::Value(_)) => None,
            _ => self.build_timeout(&operation, &recorded, timeout),
        };
        let is_recorded = timeout.is_none();
        let wait = self.run_wait(&ids, false, timeout).await?;
        if !wait.is_done() {
            return self.record_results(vec![(operation, None)]).await.map(|()| None);
        }
        if !is_recorded {
            self.record_value(operation, Json::null()).await?;
        }
        self.read_outcomes(wait, &ids).await.map(Some)
    }

    /// Waits for the first of the runs `ids` to end. Returns `None` if none has within `timeout`.
    pub fn wait_for_any_run(
        self: Arc<Self>,
        ids: Vec<Id>,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Option<EndedRun>>> {
        Box::pin(async move {
            let _guard = self.begin_operation("wait_any").await?;
            if ids.is_empty() {
                return Err(Code::InvalidInput.with_message("wait_any needs at least 1 run, got 0"));
            }
            let (operation, recorded) =
                self.begin_recorded(OperationKind::WaitAny, self.name_wait(&ids)).await?;
            let (wait, index) = match recorded {
                Recorded::TimedOut if timeout.is_some() => return Ok(None),
                Recorded::Result(OperationResult::Value(index)) => {
                    let index: usize = index.decode()?;
                    (self.run_wait(&ids[index..=index], false, None).await?, index)
                }
                _ => {
                    let timeout = self.build_timeout(&operation, &recorded, timeout);
                    let wait = self.run_wait(&ids, true, timeout).await?;
                    let first_id = wait.list_ended_runs().map(|run| (run.ended_at, run.id)).min();
                    let Some(index) = first_id
                        .and_then(|(_, first_id)| ids.iter().position(|id| *id == first_id))
                    else {
                        return self.record_results(vec![(operation, None)]).await.map(|()| None);
                    };
                    self.record_value(operation, Json::encode(&index)?).await?;
                    (wait, index)
                }
            };
            Ok(self.read_outcomes(wait, &ids[index..=index]).await?.pop())
        })
    }

    /// Returns the name under which a wait for `ids` is recorded. A retry gives the same name.
    fn name_wait(&self, ids: &[Id]) -> Arc<str> {
        let texts = Vec::from_iter(ids.iter().map(|id| self.get_requested_id(*id).to_string()));
        Id::from_name_parts(&Vec::from_iter(texts.iter().map(String::as_str))).to_string().into()
    }

    fn build_timeout(
        &self,
        operation: &Operation,
        recorded: &Recorded,
        timeout: Option<Duration>,
    ) -> Option<Timeout> {
        let new_deadline = self.engine().clock.now() + to_millis(timeout?.max(MIN_TIMEOUT));
        Some(match get_recorded_deadline(recorded) {
            Some(deadline) => Timeout { deadline, unrecorded_operation: None },
            None => {
                Timeout { deadline: new_deadline, unrecorded_operation: Some(operation.clone()) }
            }
        })
    }

    async fn run_wait(
        self: &Arc<Self>,
        ids: &[Id],
        is_for_any: bool,
        timeout: Option<Timeout>,
    ) -> Result<Box<RunWait>> {
        let wait = Box::pin(self.create_wait(ids, is_for_any)).await?;
        let timeout = timeout.map(Box::new);
        if self.has_limit() {
            let attempt = self.clone();
            Box::pin(self.spawn_wait(async move { attempt.drive_wait(wait, timeout).await })).await
        } else {
            self.drive_wait(wait, timeout).await
        }
    }

    async fn create_wait(&self, ids: &[Id], is_for_any: bool) -> Result<Box<RunWait>> {
        let mut recorded_outcomes = HashMap::default();
        if let Some(journal) = self.load_existing_journal().await? {
            let journal = journal.lock();
            for id in ids {
                if let Recorded::Result(OperationResult::Run(run, output)) =
                    journal.get_recorded(&get_outcome_operation(*id))
                {
                    recorded_outcomes.insert(*id, EndedRun { run, output });
                }
            }
        }
        let open_ids = ids.iter().copied().filter(|id| !recorded_outcomes.contains_key(id));
        let watch = self.engine().watch_runs(open_ids.collect());
        Ok(Box::new(RunWait { watch, recorded_outcomes, is_for_any }))
    }

    /// Returns when `wait` is done, or its `timeout` has elapsed.
    async fn drive_wait(
        self: &Arc<Self>,
        mut wait: Box<RunWait>,
        timeout: Option<Box<Timeout>>,
    ) -> Result<Box<RunWait>> {
        let preparation = Box::pin(self.prepare_wait(&mut wait, timeout)).await?;
        let Some((kind, wake_on)) = preparation else { return Ok(wait) };
        let deadline = wake_on.deadline.and_then(|deadline| {
            let remaining_ms = deadline.saturating_sub(self.engine().clock.now());
            Instant::now().checked_add(Duration::from_millis(remaining_ms))
        });
        let (wait_guard, _) = self.begin_wait(kind, Some(&mut wait.watch), wake_on)?;
        let wait_until_done = async {
            wait_guard.allow_suspension();
            while !wait.is_done() {
                wait.watch.wait_for_next().await?;
                if wait.watch.list_new_ends().iter().any(|run| self.is_foreign(run)) {
                    wait_guard.prevent_suspension().await?;
                    Box::pin(self.record_foreign_outcomes(&mut wait)).await?;
                    if !wait.is_done() {
                        wait_guard.allow_suspension();
                    }
                }
                wait.watch.take_new_ends();
            }
            Ok(())
        };
        wait_guard.run_wait(pin!(run_with_deadline(deadline, wait_until_done))).await?;
        Ok(wait)
    }

    /// Whether retention may delete `run` before this run has ended.
    fn is_foreign(&self, run: &Run) -> bool {
        run.get_root_id() != self.run.get_root_id() && !run.is_listed_by(self.run.id)
    }

    /// Records the outcomes of the runs in other run trees that have ended since the last call.
    async fn record_foreign_outcomes(&self, wait: &mut RunWait) -> Result<()> {
        let mut runs = wait.watch.take_new_ends();
        runs.retain(|run| self.is_foreign(run));
        let outputs =
            retry_indefinitely(|| self.engine().reader.read_payloads(RecordKind::Output, &runs))
                .await?;
        let outcomes = Vec::from_iter(runs.into_iter().zip(outputs));
        let get_size = |(_, output): &(_, Json)| OUTCOME_OVERHEAD_BYTES + output.as_str().len();
        for chunk in Vec::from_iter(split_by_size(outcomes, MAX_COMMAND_BYTES, get_size)) {
            let mut results = Vec::new();
            for (run, output) in chunk {
                results.push((
                    get_outcome_operation(run.id),
                    Some(OperationResult::Run(run.clone(), output.clone())),
                ));
                wait.recorded_outcomes.insert(run.id, EndedRun { run, output });
            }
            self.record_results(results).await?;
        }
        Ok(())
    }

    /// Returns the outcomes of `ids`, which have ended, in the same order.
    async fn read_outcomes(&self, wait: Box<RunWait>, ids: &[Id]) -> Result<Vec<EndedRun>> {
        let unrecorded_ids = ids.iter().filter(|id| !wait.recorded_outcomes.contains_key(id));
        let runs =
            Vec::from_iter(unrecorded_ids.filter_map(|id| wait.watch.get_ended_run(*id).cloned()));
        let outputs =
            retry_indefinitely(|| self.engine().reader.read_payloads(RecordKind::Output, &runs))
                .await?;
        let mut outcomes =
            runs.into_iter().zip(outputs).map(|(run, output)| EndedRun { run, output });
        let get_outcome = |id| wait.recorded_outcomes.get(id).cloned().or_else(|| outcomes.next());
        Ok(ids.iter().filter_map(get_outcome).collect())
    }

    /// Reads the watched runs. For those that might otherwise never start, it commits a deadlock
    /// check and priority inheritance. Returns `None` if the wait is done.
    async fn prepare_wait(
        &self,
        wait: &mut RunWait,
        timeout: Option<Box<Timeout>>,
    ) -> Result<Option<(WaitKind, WakeOn)>> {
        let engine = self.engine();
        let waiter_id = self.run.id;
        wait.watch.track_new_ends();
        let open_runs = wait.watch.refresh_runs_indefinitely().await?;
        self.record_foreign_outcomes(wait).await?;
        if wait.is_done() {
            return Ok(None);
        }
        let possibly_blocked_runs = open_runs.iter().filter(|run| {
            run.id == waiter_id
                || run.root_id.is_none()
                || run.status == Status::Deferred
                || run.metadata().admission.is_some()
        });
        let may_delegate_permits = timeout.is_none();
        let prepare_run = |run: &Arc<Run>| {
            engine.committer.commit_command(
                run.id.shard(),
                PrepareWait { waiter_id, target_id: run.id, may_delegate_permits },
            )
        };
        try_join_all(Vec::from_iter(possibly_blocked_runs.map(prepare_run))).await?;

        let has_inbox_item = open_runs.len() < wait.watch.list_open_ids().count();
        let is_child = |run: &Arc<Run>| run.is_listed_by(waiter_id);
        let is_unblocked = |run: &Arc<Run>| !run.is_waiting && run.metadata().admission.is_none();
        let kind = if timeout.is_some() {
            WaitKind::DeadlockFree
        } else if has_inbox_item || !open_runs.iter().all(is_child) {
            WaitKind::OtherRuns
        } else if open_runs.iter().all(is_unblocked) {
            WaitKind::UnblockedChildren
        } else {
            WaitKind::Children
        };
        let runs = if wait.is_for_any {
            RunCondition::Any
        } else if open_runs.iter().any(|run| self.is_foreign(run)) {
            RunCondition::AllRecorded
        } else {
            RunCondition::All
        };
        let deadline = timeout.as_ref().map(|timeout| timeout.deadline);
        if let Some(Timeout { deadline, unrecorded_operation: Some(operation) }) =
            timeout.map(|timeout| *timeout)
        {
            self.record_results(vec![(operation, Some(OperationResult::Waiting { deadline }))])
                .await?;
        }
        Ok(Some((kind, WakeOn { runs, signal_name: None, deadline, has_inbox_item })))
    }
}
