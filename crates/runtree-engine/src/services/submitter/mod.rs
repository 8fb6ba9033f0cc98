//! Submits roots, and runs that are queued from outside their parent.

mod batching;
mod external;
mod request;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use runtree_core::{
    ChildFingerprint, ChildKind, Code, Id, Problem,
    flow::{is_streaming_flow, reject_streaming_children},
    lifecycle::{NewRun, SpawnChildren, SubmitRuns},
    schema::CATALOG_SHARD,
    to_millis,
};

pub use self::{
    batching::{MAX_COMMAND_BYTES, split_by_size, split_into_commands, split_ordered_batches},
    external::{AcceptedSubmission, Submission, SubmittedRun},
    request::{SubmitRequest, add_input_number},
};
use super::{catalog::Catalog, deferred_exchanges::DeferredExchanges, runs::cancel_open_calls};
use crate::{
    engine::Engine,
    notification::watch::EndedRun,
    trace::{self, SendSpans},
};

/// The number of commands that one call has in flight, which overlaps their round trips.
const MAX_CONCURRENT_COMMITS: usize = 4;

/// Validates and commits the runs that no attempt creates.
#[derive(Clone)]
pub struct Submitter {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    exchanges: Arc<DeferredExchanges>,
}

impl Submitter {
    pub fn new(
        engine: Arc<Engine>,
        catalog: Arc<Catalog>,
        exchanges: Arc<DeferredExchanges>,
    ) -> Self {
        Self { engine, catalog, exchanges }
    }

    /// Validates `request`, and builds its runs as roots with ids. It commits no run.
    pub async fn build_roots(
        &self,
        request: &SubmitRequest,
    ) -> Result<(Vec<NewRun>, SendSpans), Problem> {
        let mut runs = self.build_runs(request).await?;
        if request.shares_params {
            return Err(Code::InvalidInput
                .with_message("a root run has no parent, so it has no parameters to share"));
        }
        let mut first_name = String::new();
        if request.key.is_some() {
            let scope = request.scope.as_deref().unwrap_or_default();
            let definition = self.catalog.resolve_target(&request.target, scope).await?;
            first_name = self.catalog.get_first_name(&definition).await?;
        }
        for run in &mut runs {
            run.id = match &run.key {
                Some(key) => Id::from_root_key(&first_name, &key.text),
                None => self.engine.ids.generate_id(),
            };
            if is_streaming_flow(run) {
                run.id = run.id.with_shard(CATALOG_SHARD);
            }
            if let Some(scope) = self.engine.scope.get() {
                scope.add_run(run.id, run.key.is_some());
            }
        }
        let send_spans = trace::start_send_spans(&mut runs, request.trace.as_ref(), "start", false);
        Ok((runs, send_spans))
    }

    /// Commits `runs`. Returns the existing runs of their idempotency keys that have already ended.
    pub async fn commit_roots(
        &self,
        runs: Vec<NewRun>,
    ) -> Result<Vec<Arc<runtree_core::Run>>, Problem> {
        let mut ended_runs = Vec::new();
        for batch in split_ordered_batches(runs, |run| run) {
            ended_runs.extend(self.commit_batch(batch).await?);
        }
        Ok(ended_runs)
    }

    async fn commit_batch(
        &self,
        runs: Vec<NewRun>,
    ) -> Result<Vec<Arc<runtree_core::Run>>, Problem> {
        // The runs of one limiter must be committed in order.
        let may_be_limited = runs.first().is_some_and(|run| run.metadata.is_some());
        let concurrency = if may_be_limited { 1 } else { MAX_CONCURRENT_COMMITS };
        let mut commands = Vec::new();
        for mut chunk in split_into_commands(runs) {
            chunk.sort_by_key(|run| run.id.shard());
            while let Some(shard) = chunk.last().map(|run| run.id.shard()) {
                let shard_start = chunk.partition_point(|run| run.id.shard() < shard);
                commands.push((shard, chunk.split_off(shard_start)));
            }
        }
        let commit = |(shard, runs): (_, Vec<NewRun>)| async move {
            self.engine.admit(runs.iter().map(NewRun::estimate_size_bytes).sum()).await?;
            self.engine.committer.commit_with_timeout(shard, SubmitRuns(runs)).await
        };
        if commands.len() == 1 {
            return commit(commands.remove(0)).await;
        }
        let commits = futures_util::stream::iter(commands).map(|command| async move {
            self.engine.publisher.wait_for_capacity().await;
            commit(command).await
        });
        Box::pin(commits.buffered(concurrency).try_concat()).await
    }

    /// Submits the runs of `request`, and returns their ids once they are durable.
    pub async fn start_runs(&self, request: SubmitRequest) -> Result<Vec<Id>, Problem> {
        let (runs, _send_spans) = self.build_roots(&request).await?;
        let ids = runs.iter().map(|run| run.id).collect();
        self.commit_roots(runs).await?;
        Ok(ids)
    }

    /// Submits the runs of `request`, and waits for them. The first failure cancels the others.
    pub async fn call_runs(&self, request: SubmitRequest) -> Result<Vec<EndedRun>, Problem> {
        if request.is_detached {
            return Err(Code::InvalidInput.with_message("a call cannot be detached"));
        }
        let (runs, send_spans) = self.build_roots(&request).await?;
        let mut watch =
            self.engine.watch_runs(runs.iter().map(|run| run.id).collect()).with_early_outputs();
        for ended_run in &self.commit_roots(runs).await? {
            watch.update_run(ended_run);
        }
        drop(send_spans);
        if request.key.is_some() && !watch.is_done() {
            // An idempotency key outlives its run's record, and a deleted run sends no
            // notification.
            watch.refresh_runs().await?;
        }
        watch.wait_for_all_or_failure().await?;
        cancel_open_calls(&self.engine, &watch).await?;
        watch.read_call_outputs().await
    }

    /// Builds the command that queues a run after `parent`.
    pub(super) async fn build_queue_command(
        &self,
        request: &SubmitRequest,
        parent: Id,
    ) -> Result<(SpawnChildren, SendSpans), Problem> {
        let engine = &self.engine;
        let mut children = self.build_runs(request).await?;
        reject_streaming_children(&children)?;
        let child = &mut children[0];
        child.id = match &request.key {
            None => engine.ids.generate_id().with_shard(parent.shard()),
            Some(key) => {
                let name = request.target.get_written_name();
                let fingerprint = ChildFingerprint::new(
                    ChildKind::Queue,
                    request.when,
                    name,
                    Some(key),
                    &child.input,
                );
                parent.derive_child_id(fingerprint, 0)
            }
        };
        let send_spans = match &request.trace {
            Some(caller_trace) => trace::start_send_spans(
                &mut children,
                Some(caller_trace),
                "queue",
                request.is_detached,
            ),
            // The child joins its parent's trace.
            None => SendSpans::default(),
        };
        let command = SpawnChildren {
            parent_id: parent,
            attempt: None,
            kind: ChildKind::Queue,
            when: request.when,
            is_detached: request.is_detached,
            children,
            park_after_ms: to_millis(engine.config.park_after),
            inline_claim: None,
        };
        Ok((command, send_spans))
    }

    /// Submits a run that starts after `parent` has ended, and returns its id.
    pub async fn queue_run(&self, request: SubmitRequest, parent: Id) -> Result<Id, Problem> {
        let (command, _send_spans) = self.build_queue_command(&request, parent).await?;
        let id = command.children[0].id;
        self.engine.admit(command.children[0].estimate_size_bytes()).await?;
        self.engine.committer.commit_with_timeout(parent.shard(), command).await?;
        self.exchanges.publish_deferred_if_eager(parent).await;
        Ok(id)
    }
}
