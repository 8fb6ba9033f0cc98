//! Calls children, and waits for their outputs.

use std::{pin::pin, sync::Arc};

use futures_util::future::BoxFuture;
use runtree_core::{
    ChildKind, Code, Status,
    lifecycle::{NewRun, QuarantineMode, SpawnChildren},
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    attempt::Attempt,
    wait_state::{RunCondition, WaitKind, WakeOn},
};
use crate::{
    Result,
    notification::watch::{EndedRun, RunWatch},
    retry::retry_indefinitely,
    services::{runs::cancel_open_calls, submitter::SubmitRequest},
    trace::SendSpans,
};

impl Attempt {
    /// Calls the children of `request`, and returns them once all have succeeded.
    pub fn call_children(
        self: Arc<Self>,
        request: SubmitRequest,
    ) -> BoxFuture<'static, Result<Vec<EndedRun>>> {
        // Boxed, so that its memory can be freed before a long wait.
        let mut request = Box::new(request);
        Box::pin(async move {
            let _operation = self.begin_operation("call").await?;
            let (children, send_spans) =
                Box::pin(self.build_children(ChildKind::Call, &mut request)).await?;
            let watch = if self.has_limit() {
                let attempt = self.clone();
                let wait = async move { attempt.watch_calls(request, children, send_spans).await };
                Box::pin(self.spawn_wait(wait)).await?
            } else {
                self.watch_calls(request, children, send_spans).await?
            };
            let completed_ids = watch
                .list_ended_runs()
                .filter(|call| call.is_call_tree_complete())
                .map(|call| call.id);
            self.children.lock().completed_call_ids.extend(completed_ids);
            Box::pin(watch.read_call_outputs()).await
        })
    }

    /// Creates the calls, and returns once all have succeeded or one has ended without success.
    async fn watch_calls(
        self: &Arc<Self>,
        request: Box<SubmitRequest>,
        children: Vec<NewRun>,
        send_spans: SendSpans,
    ) -> Result<RunWatch> {
        let engine = self.engine();
        let mut watch = engine.watch_runs(children.iter().map(|child| child.id).collect());
        if self.run.children.call_count > 0 {
            Box::pin(self.replay_calls(&mut watch)).await?;
        }
        if !watch.is_done() {
            let is_new = self.run.children.call_count == 0 && self.run.retry_of.is_none();
            let is_limited = |child: &NewRun| {
                child.metadata.as_ref().is_some_and(|metadata| metadata.admission.is_some())
            };
            let kind = if is_new && !children.iter().any(is_limited) {
                WaitKind::UnblockedChildren
            } else {
                WaitKind::Children
            };
            let wake_on = WakeOn { runs: RunCondition::AllOrFailure, ..WakeOn::default() };
            let (wait_guard, slot) = self.begin_wait(kind, Some(&mut watch), wake_on)?;
            let call = async {
                Box::pin(self.commit_calls(&request, children, slot, &mut watch)).await?;
                drop(request);
                drop(send_spans);
                if !watch.is_done() {
                    wait_guard.allow_suspension();
                }
                watch.wait_for_all_or_failure().await?;
                // A suspension would abandon the cancellation, and the failure would wake it again.
                wait_guard.prevent_suspension().await?;
                // This precedes the wait for a slot, because the open calls may hold every slot.
                Box::pin(cancel_open_calls(engine, &watch)).await
            };
            wait_guard.run_wait(pin!(call)).await?;
        }
        Ok(watch)
    }

    /// Updates `watch` with the stored calls, without a write, if an earlier attempt created them
    /// and all have ended.
    async fn replay_calls(self: &Arc<Self>, watch: &mut RunWatch) -> Result<()> {
        let stored_calls =
            retry_indefinitely(|| self.engine().reader.read_existing_runs(watch.get_ids())).await?;
        if stored_calls.len() == watch.get_ids().len()
            && stored_calls
                .iter()
                .all(|call| call.status.is_final() && call.is_listed_by(self.run.id))
        {
            for call in &stored_calls {
                watch.update_run(call);
            }
        }
        Ok(())
    }

    /// Commits the calls. A single call is claimed in the same commit, if this worker has its
    /// activity and a slot.
    async fn commit_calls(
        self: &Arc<Self>,
        request: &SubmitRequest,
        children: Vec<NewRun>,
        slot: Option<OwnedSemaphorePermit>,
        watch: &mut RunWatch,
    ) -> Result<()> {
        let session = self.session.clone();
        // An at-most-once run cannot be requeued, so a draining worker still executes its calls.
        let may_start_locally = !session.is_exclusive()
            && (!session.draining.is_cancelled() || self.run.is_at_most_once());
        let local_claim = match &children[..] {
            // Flow batches are excluded, so that they are distributed over the workers.
            [child] if !request.is_batch && request.flow_role.is_none() && may_start_locally => {
                session.build_claim(&child.activity, vec![child.id], QuarantineMode::None)
            }
            _ => None,
        };
        let slot = slot.or_else(|| session.worker.slots.clone().try_acquire_owned().ok());
        let Some((claim, slot)) = local_claim.zip(slot) else {
            return self
                .commit_children(ChildKind::Call, request, children, |call| watch.update_run(call))
                .await;
        };
        let owner = claim.owner.clone();
        let command = SpawnChildren {
            inline_claim: Some(claim),
            ..self.build_spawn_command(ChildKind::Call, request, children)
        };
        let commit = session.engine().committer.commit_command(command.parent_id.shard(), command);
        // A separate task, because a claimed run must start even if its caller's future is dropped.
        let start_task = self.session.tasks.spawn(async move {
            let mut spawned = commit.await?;
            let calls = spawned.children.iter().map(|(call, _)| call.clone());
            let claimed_calls = calls.filter(|call| {
                call.status == Status::Running && call.owner.as_ref() == Some(&owner)
            });
            session.start_attempts(claimed_calls.collect(), spawned.claim_entry.take(), slot, None);
            Ok(spawned)
        });
        let spawned = start_task
            .await
            .unwrap_or_else(|_| Err(Code::Fenced.with_message("the worker has stopped")))?;
        for (call, _) in &spawned.children {
            watch.update_run(call);
        }
        Ok(())
    }
}
