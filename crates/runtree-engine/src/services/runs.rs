//! Waits for, cancels, completes and resumes runs that exist.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use runtree_core::{
    Id, Json, MismatchDecision, Run,
    lifecycle::{CancelRun, CompleteManualRun},
    limits,
    replay::ResumeRun,
    schema::RecordKind,
    types::HashSet,
};

use crate::{
    Result,
    engine::Engine,
    notification::watch::{EndedRun, RunWatch},
    reader::descendants::DescendantIterator,
    view,
};

/// The first polling interval for finalization, which usually takes one more commit.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The cap of the polling interval's exponential backoff. Once it is reached, the wait no longer
/// includes the deletion of deferred exchanges.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The operations on a run by its id, from outside any attempt.
#[derive(Clone)]
pub struct RunService {
    engine: Arc<Engine>,
}

impl RunService {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine }
    }

    /// Waits until all of `ids` have ended. An unknown id fails immediately.
    pub async fn wait_for_runs(&self, ids: Vec<Id>) -> Result<Vec<EndedRun>> {
        let mut watch = self.engine.watch_runs(ids).with_early_outputs();
        watch.refresh_runs().await?;
        watch.wait_for_all().await?;
        watch.read_outcomes().await
    }

    /// Waits until a run and all of its descendants have ended, other than detached ones.
    pub async fn wait_for_run_tree(&self, id: Id) -> Result<()> {
        let engine = &self.engine;
        let mut unfinished = vec![engine.reader.read_run(id).await?];
        let mut poll_interval = MIN_POLL_INTERVAL;
        loop {
            let open_ids = unfinished.iter().filter(|run| !run.status.is_final()).map(|run| run.id);
            let mut watch = engine.watch_runs(open_ids.collect());
            if watch.is_done() {
                // Only finalization remains. It sends no notification, so poll.
                tokio::time::sleep(poll_interval).await;
                poll_interval = (poll_interval * 3 / 2).min(MAX_POLL_INTERVAL);
            }
            watch.refresh_runs().await?;
            watch.wait_for_all().await?;
            // Each iteration traverses only the subtrees of the runs that were unfinished.
            let ids: Vec<_> = unfinished.iter().map(|run| run.id).collect();
            let mut subtree_roots = engine.reader.read_existing_runs(&ids).await?;
            let unfinished_ids: HashSet<_> = ids.into_iter().collect();
            subtree_roots.retain(|run| {
                run.parent.is_none_or(|parent_ref| !unfinished_ids.contains(&parent_ref.id))
            });
            let mut descendants =
                DescendantIterator::start(&engine.reader, subtree_roots, |child| {
                    !child.is_detached
                })
                .await?;
            unfinished.clear();
            while let Some(mut runs) = descendants.read_next_batch(&engine.reader).await? {
                // Wait briefly for a deferred exchange's deletion, but not through a broker outage.
                runs.retain(|run| {
                    !run.is_cleanup_complete()
                        && (poll_interval < MAX_POLL_INTERVAL || !run.is_finalized())
                });
                unfinished.extend(runs);
            }
            if unfinished.is_empty() {
                return Ok(());
            }
        }
    }

    /// Cancels the run `id`, and returns its new state.
    pub async fn cancel_run(&self, id: Id) -> Result<view::Run> {
        let run = self.engine.committer.commit_with_timeout(id.shard(), CancelRun(id)).await?;
        self.engine.reader.read_run_view(run).await
    }

    /// Ends a manual run with an output, or with a failure message.
    pub async fn complete_run(
        &self,
        id: Id,
        result: std::result::Result<Json, String>,
    ) -> Result<view::Run> {
        let output_bytes = result.as_ref().map_or(0, |output| output.as_str().len());
        limits::validate_payload_size(
            "the output",
            output_bytes,
            self.engine.namespace.get_max_payload(),
        )?;
        let run = self
            .engine
            .committer
            .commit_with_timeout(id.shard(), CompleteManualRun { run_id: id, result })
            .await?;
        self.engine.reader.read_run_view(run).await
    }

    /// Resumes a run that a replay mismatch has blocked, and returns its new state.
    pub async fn resume_run(
        &self,
        run_id: Id,
        decision: Option<MismatchDecision>,
    ) -> Result<view::Run> {
        let run = self
            .engine
            .committer
            .commit_with_timeout(run_id.shard(), ResumeRun { run_id, decision })
            .await?;
        self.engine.reader.read_run_view(run).await
    }

    /// Reads the parameters that `run` owns or shares.
    pub async fn read_params(&self, run: &Run) -> Result<BTreeMap<String, Json>> {
        let key = RecordKind::Params.to_key(run.get_params_owner_id());
        Ok(self.engine.reader.read_records(&[key]).await?.remove(0).unwrap_or_default())
    }
}

/// Cancels the runs of `watch` that have not ended, after one of them has failed.
pub async fn cancel_open_calls(engine: &Engine, watch: &RunWatch) -> Result<()> {
    let commits: Vec<_> = watch
        .list_open_ids()
        .map(|id| engine.committer.commit_command(id.shard(), CancelRun(id)))
        .collect();
    for commit in commits {
        commit.await?;
    }
    Ok(())
}
