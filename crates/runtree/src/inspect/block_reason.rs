//! Explains in one sentence why a run has not ended.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    self as core, AdmissionStage, ChildKind, Json, Millis, Status, When,
    lease::{Lease, WorkerState},
    schema::{Queue, QueueClass, RecordKind},
    types::{HumanDuration, format_rate},
};
use runtree_engine::{
    Result,
    view::{RunId, WaitingFor, build_run_view},
};

use super::Inspector;

/// The maximum number of waits to follow. It bounds the reads, also in a cycle of waits.
const MAX_WAIT_CHAIN_LENGTH: usize = 24;
/// The number of child pages to search for an unfinished child, starting with the newest.
const MAX_SEARCHED_CHILD_PAGES: usize = 4;
/// A remaining time above this is rounded down to whole minutes, for readability.
const ROUND_TO_MINUTES_ABOVE_SECONDS: u64 = 3_600;

/// The result of [`Inspector::get_block_reason`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockReason {
    /// A sentence that explains the run's state. Names are enclosed in backticks.
    pub message: String,
    /// The other run that the sentence refers to, if any.
    pub related_run_id: Option<RunId>,
}

fn is_unfinished(run: &Arc<core::Run>) -> bool {
    !run.status.is_final()
}

fn get_child_kind(run: &core::Run) -> Option<ChildKind> {
    run.parent.map(|parent_ref| parent_ref.child_kind)
}

fn get_waiting_for(run: &core::Run) -> WaitingFor {
    build_run_view(run, Json::null(), Json::null()).waiting_for.unwrap_or_default()
}

// Each `describe_*` method returns the predicate of a sentence whose subject is the run.
impl Inspector {
    /// Explains what the run `id` is doing or waiting for. For a waiting parent, it follows the
    /// chain of waits to the run that blocks it. Returns `None` if the run has ended.
    pub async fn get_block_reason<O>(&self, id: RunId<O>) -> Result<Option<BlockReason>> {
        let mut run = self.engine.reader.read_run(id.to_raw()).await?;
        if run.status.is_final() {
            return Ok(None);
        }
        // The runs that wait, starting with the requested one. `run` is the end of the chain.
        let mut waiters = Vec::new();
        let mut is_chain_certain = true;
        while waiters.len() < MAX_WAIT_CHAIN_LENGTH
            && let Some(awaited) = self.find_awaited_run(&run).await?
        {
            // A parent always waits for a call, but not necessarily for a started child.
            let is_recorded = get_waiting_for(&run).runs.contains(&RunId::from_raw(awaited.id));
            is_chain_certain &= is_recorded || get_child_kind(&awaited) == Some(ChildKind::Call);
            waiters.push(std::mem::replace(&mut run, awaited));
        }
        let state = self.describe_state(&run).await?;
        let activity = &run.activity;
        let text = match &waiters[..] {
            [] => format!("It {state}."),
            _ if !is_chain_certain => {
                format!("It is waiting for other runs, and its descendant `{activity}` {state}.")
            }
            [_] => format!("It is waiting for `{activity}`, which {state}."),
            [_, intermediate, ..] => format!(
                "It is waiting, through `{}`, for `{activity}`, which {state}.",
                intermediate.activity
            ),
        };
        let related_id = if !waiters.is_empty() {
            Some(run.id)
        } else if run.status == Status::Deferred {
            run.parent.map(|parent_ref| parent_ref.id)
        } else {
            None
        };
        Ok(Some(BlockReason { message: text, related_run_id: related_id.map(RunId::from_raw) }))
    }

    /// Returns an unfinished run that `run` is probably waiting for.
    async fn find_awaited_run(&self, run: &core::Run) -> Result<Option<Arc<core::Run>>> {
        let reader = &self.engine.reader;
        if !run.is_waiting || run.is_cancel_requested {
            return Ok(None);
        }
        let waiting_for = get_waiting_for(run);
        if waiting_for.runs.is_empty() {
            return Ok(None);
        }
        let recorded_ids = Vec::from_iter(waiting_for.runs.iter().map(|id| id.to_raw()));
        let recorded_runs = reader.read_existing_runs(&recorded_ids).await?;
        if let Some(awaited) = recorded_runs.into_iter().find(is_unfinished) {
            return Ok(Some(awaited));
        }
        if !waiting_for.signals.is_empty() {
            return Ok(None);
        }
        // A wait for several runs records only some. The newest children are the likeliest
        // others, and called children are likelier than started ones.
        for page_index in (0..=run.children.full_page_count).rev().take(MAX_SEARCHED_CHILD_PAGES) {
            let children = reader.read_child_page(run, page_index).await?;
            let candidate = children
                .into_iter()
                .filter(|child| {
                    is_unfinished(child) && get_child_kind(child) != Some(ChildKind::Queue)
                })
                .min_by_key(|child| get_child_kind(child) != Some(ChildKind::Call));
            if candidate.is_some() {
                return Ok(candidate);
            }
        }
        Ok(None)
    }

    async fn describe_state(&self, run: &core::Run) -> Result<String> {
        match run.status {
            Status::Deferred => self.describe_deferred(run).await,
            Status::Scheduled => Ok(self.describe_scheduled(run)),
            Status::Pending => self.describe_pending(run).await,
            _ => self.describe_running(run).await,
        }
    }

    async fn describe_deferred(&self, run: &core::Run) -> Result<String> {
        let parent_ids = Vec::from_iter(run.parent.map(|parent_ref| parent_ref.id));
        let Some(parent) = self.engine.reader.read_existing_runs(&parent_ids).await?.pop() else {
            return Ok("is deferred until its parent ends".into());
        };
        let name = &parent.activity;
        if parent.status.is_final() {
            return Ok(format!("is deferred until the unfinished work of `{name}` has stopped"));
        }
        let condition = match run.parent.and_then(|parent_ref| parent_ref.when).unwrap_or_default()
        {
            When::Success => "only if that succeeds",
            When::Failure => "only if that fails or is cancelled",
            When::Always => "regardless of the outcome",
        };
        Ok(format!("is deferred until `{name}` ends, and runs {condition}"))
    }

    /// Returns the rounded time until `deadline`, which is zero if that has passed.
    fn get_remaining_time(&self, deadline: Millis) -> HumanDuration {
        let mut remaining_seconds =
            deadline.saturating_sub(self.engine.clock.now()).div_ceil(1_000);
        if remaining_seconds > ROUND_TO_MINUTES_ABOVE_SECONDS {
            remaining_seconds -= remaining_seconds % 60;
        }
        HumanDuration(Duration::from_secs(remaining_seconds))
    }

    fn describe_scheduled(&self, run: &core::Run) -> String {
        let remaining = self.get_remaining_time(run.due_at);
        if remaining.0.is_zero() {
            "is due, and continues as soon as a worker or coordinator processes its timer".into()
        } else if run.attempt > 0 {
            format!("failed in attempt {}, and will be retried in {remaining}", run.attempt)
        } else {
            format!("is delayed for another {remaining}")
        }
    }

    async fn describe_pending(&self, run: &core::Run) -> Result<String> {
        if run.is_blocked_by_mismatch() {
            return Ok(
                "is blocked by a replay mismatch, and stays pending until it is resumed".into()
            );
        }
        let definition = self.catalog.find_by_exact_name(&run.activity).await?;
        if run.metadata().is_manual {
            return Ok("is manual, and stays open until it is completed".into());
        }
        if let Some(definition) = definition {
            let stage = run.metadata().admission.map(|admission| admission.stage);
            if let (Some(AdmissionStage::ConcurrencyLimit), Some(limit)) = (stage, definition.limit)
            {
                let partition =
                    limit.per.map(|field| format!(" for each `{field}`")).unwrap_or_default();
                return Ok(format!(
                    "is blocked by its concurrency limit of {}{partition}",
                    limit.running
                ));
            }
            if let (Some(AdmissionStage::RateLimit), Some(rate)) = (stage, definition.rate) {
                return Ok(format!("is blocked by its rate limit of {}", format_rate(rate)));
            }
        }
        self.describe_worker_availability(run).await
    }

    /// Explains why no worker has claimed the pending `run`, which no limiter blocks.
    async fn describe_worker_availability(&self, run: &core::Run) -> Result<String> {
        let routing_activity = run.get_routing_activity();
        let has_activity = |names: &[String]| names.iter().any(|name| **name == *routing_activity);
        let mut workers = self.list_workers().await?;
        workers.retain(|worker| has_activity(&worker.activities));
        let is_any_connecting =
            workers.iter().any(|worker| worker.state == WorkerState::Connecting);
        workers.retain(|worker| worker.state == WorkerState::Ready);
        let mut leases: Vec<Lease> =
            self.engine.reader.read_all_records(RecordKind::Worker).await?;
        leases.retain(|lease| has_activity(&lease.activities));
        let is_at_max_waiting = Queue::for_run(run).class == QueueClass::Roots
            && leases.iter().all(|lease| has_activity(&lease.activities_at_max_waiting));
        let slot_count: usize = workers.iter().map(|worker| worker.slot_count).sum();
        Ok(if slot_count == 0 && is_any_connecting {
            "cannot start, because its workers cannot reach a server".into()
        } else if slot_count == 0 {
            format!("cannot start, because no worker has `{routing_activity}`")
        } else if workers.iter().all(|worker| worker.busy_count >= worker.slot_count) {
            format!("is waiting for a slot, because its workers have none free out of {slot_count}")
        } else if run.is_quarantined {
            "is quarantined after repeated worker crashes, and is waiting to run in isolation"
                .into()
        } else if is_at_max_waiting {
            "cannot start, because its workers are at max_waiting and recoveries = 0 forbids suspension".into()
        } else {
            "is waiting for a worker".into()
        })
    }

    /// Describes the waits of `run`, without the verb "is".
    fn describe_waits(&self, run: &core::Run) -> String {
        let WaitingFor { runs, signals, until, .. } = get_waiting_for(run);
        let remaining =
            until.map(|until| self.get_remaining_time(until.as_millisecond() as Millis));
        let events = match (&signals[..], remaining) {
            ([], Some(remaining)) if runs.is_empty() => {
                return format!("sleeping for another {remaining}");
            }
            ([], _) => "other runs to end".into(),
            ([name], _) => format!("the signal `{name}`"),
            (names, _) => format!("the signals `{}`", names.join("`, `")),
        };
        match remaining {
            Some(remaining) => format!("waiting for {events}, for at most another {remaining}"),
            None => format!("waiting for {events}"),
        }
    }

    async fn describe_running(&self, run: &core::Run) -> Result<String> {
        if run.is_suspended() {
            return Ok(format!("is suspended, and is {}", self.describe_waits(run)));
        }
        let worker_name = run.owner.as_ref().map_or("", |owner| &owner.worker_name);
        let workers = self.list_workers().await?;
        let is_worker_alive = workers
            .iter()
            .any(|worker| worker.name == worker_name && worker.state != WorkerState::Lost);
        Ok(if !is_worker_alive {
            format!("was running on the lost worker `{worker_name}`, and will be reclaimed")
        } else if run.is_cancel_requested {
            format!("is being cancelled, and ends once the worker `{worker_name}` has stopped it")
        } else if let Some(inbox) = run.as_flow().and_then(|flow| flow.plan.inbox.as_ref()) {
            format!("consumes the items of the inbox `{inbox}` until it is cancelled")
        } else if run.is_waiting {
            format!("is {}", self.describe_waits(run))
        } else {
            format!("is running on the worker `{worker_name}`")
        })
    }
}
