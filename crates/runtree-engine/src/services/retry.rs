//! Retries ended runs. See [`runtree_core::retry`].

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree_core::{
    ChildKind, Code, Id, Run,
    retry::{
        RetryMode, RetryPlanner, RetryRun, TreePosition, build_deleted_retry_error,
        reject_dead_lettered_batch,
    },
    schema::RecordKind,
    types::HashSet,
};
use tokio::time::Instant;

use crate::{Result, engine::Engine, retry::Backoff};

/// How long a retry waits for the old run tree to stop.
const FINALIZATION_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of runs that are read at a time.
const PAGE_SIZE: usize = 1_000;
/// The number of descendants that are retried concurrently.
const MAX_CONCURRENT_RETRIES: usize = 64;

#[derive(Clone)]
pub struct RetryService {
    engine: Arc<Engine>,
}

impl RetryService {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine }
    }

    /// Retries the ended run `id` as a new root, and returns the id of that, also if it already
    /// exists. Without a `mode`, it reuses results only if that is safe.
    pub async fn retry_run(&self, id: Id, mode: Option<RetryMode>) -> Result<Id> {
        let reader = &self.engine.reader;
        let started_at = Instant::now();
        let mut backoff = Backoff::new();
        let (original, plan) = loop {
            let original = reader.read_run(id).await?;
            if let Some(retry_id) = original.metadata().retried_as {
                let retry = reader.read_existing_runs(&[retry_id]).await?.pop();
                let retry = retry.ok_or_else(|| build_deleted_retry_error(id, retry_id))?;
                return check_existing_retry(&retry, mode);
            }
            let planner = self.examine_run_tree(original.clone()).await?;
            if planner.is_finalized() {
                let reuses_results = mode != Some(RetryMode::FromStart);
                break (original, reuses_results.then(|| planner.finish(mode)).transpose()?);
            }
            if started_at.elapsed() >= FINALIZATION_TIMEOUT {
                return Err(Code::WrongStatus.with_message(format!(
                    "descendants of run {id} are still being stopped after {FINALIZATION_TIMEOUT:?}; \
                     check that a worker or a coordinator is running, and retry it again"
                )));
            }
            backoff.sleep().await;
        };
        let mut command = self.build_command(&original, mode).await?;
        if let Some(plan) = plan {
            reject_dead_lettered_batch(&original, &command.input)?;
            // The descendants come first, because a repeated request ends at an existing retry.
            let retries =
                stream::iter(plan.descendants).map(|run| self.retry_descendant(run, mode));
            command.descendant_retry_ids =
                retries.buffered(MAX_CONCURRENT_RETRIES).boxed().try_collect().await?;
            command.reuses_results = true;
            command.source_root_ids = plan.source_root_ids;
            if !plan.executes_root {
                command.output = reader.read_payloads(RecordKind::Output, &[original]).await?.pop();
            }
        }
        self.engine.committer.commit_with_timeout(id.shard(), command).await
    }

    /// Builds the command that retries `original` from the start.
    async fn build_command(
        &self,
        original: &Arc<Run>,
        mode: Option<RetryMode>,
    ) -> Result<RetryRun> {
        let input = self.engine.reader.read_input(original).await?;
        self.engine.admit(input.as_str().len()).await?;
        Ok(RetryRun {
            original_id: original.id,
            input,
            reuses_results: false,
            is_reuse_forced: mode == Some(RetryMode::KeepResults),
            output: None,
            descendant_retry_ids: Vec::new(),
            source_root_ids: Vec::new(),
        })
    }

    async fn retry_descendant(&self, run: Arc<Run>, mode: Option<RetryMode>) -> Result<Id> {
        let source_root_ids = vec![run.get_root_id()];
        let command = RetryRun {
            reuses_results: true,
            source_root_ids,
            ..self.build_command(&run, mode).await?
        };
        self.engine.committer.commit_with_timeout(run.id.shard(), command).await
    }

    /// Traverses the run tree of `root` depth-first, with each child replaced by its latest retry.
    pub(crate) async fn examine_run_tree(&self, root: Arc<Run>) -> Result<RetryPlanner> {
        let (mut planner, position) = RetryPlanner::new(root.clone())?;
        let mut unread = Vec::new();
        self.list_children(&mut planner, &root, position, &mut unread).await?;
        // Only a run that a retry has created or reused can be reached twice.
        let mut visited_ids = HashSet::default();
        while !unread.is_empty() {
            let page = unread.split_off(unread.len().saturating_sub(PAGE_SIZE));
            let ids = Vec::from_iter(page.iter().map(|(id, _)| *id));
            let runs = self.engine.reader.read_runs(&ids).await?;
            for ((id, position), run) in page.into_iter().zip(runs) {
                let Some(run) = run else {
                    if position == TreePosition::UnderExecuted {
                        planner.add_deleted_run(id);
                    }
                    continue;
                };
                let may_repeat = run.retry_of.or(run.metadata().reused_by).is_some();
                if may_repeat && !visited_ids.insert(id) {
                    continue;
                }
                if let Some(retry_id) = run.metadata().retried_as {
                    planner.add_superseded_run(&run);
                    unread.push((retry_id, position));
                } else if let Some(child_position) = planner.add_run(&run, position) {
                    self.list_children(&mut planner, &run, child_position, &mut unread).await?;
                }
            }
        }
        Ok(planner)
    }

    /// Appends the children of `parent` to `unread`, with those of the runs that it has retried.
    async fn list_children(
        &self,
        planner: &mut RetryPlanner,
        parent: &Run,
        position: TreePosition,
        unread: &mut Vec<(Id, TreePosition)>,
    ) -> Result<()> {
        let reader = &self.engine.reader;
        let mut child_refs = reader.read_child_refs(parent, 0).await?;
        if position == TreePosition::UnderExecuted {
            // The parent may have failed before it requested them.
            let earlier_ids =
                Vec::from_iter(parent.get_earlier_runs().iter().map(|earlier| earlier.id));
            for (id, run) in earlier_ids.iter().zip(reader.read_runs(&earlier_ids).await?) {
                let Some(run) = run else {
                    planner.add_deleted_run(*id);
                    continue;
                };
                planner.add_superseded_run(&run);
                let earlier_refs = reader.read_child_refs(&run, 0).await?.into_iter();
                child_refs.extend(earlier_refs.filter(|child| child.kind != ChildKind::Queue));
            }
        } else {
            child_refs.retain(|child| !child.is_detached);
        }
        unread.extend(child_refs.into_iter().map(|child| (child.id, position)));
        Ok(())
    }
}

fn check_existing_retry(retry: &Run, mode: Option<RetryMode>) -> Result<Id> {
    let actual_mode = if retry.get_earlier_runs().is_empty() {
        RetryMode::FromStart
    } else {
        RetryMode::KeepResults
    };
    if mode.is_some_and(|mode| mode != actual_mode) {
        return Err(Code::WrongStatus.with_message(format!(
            "the run was already retried as {} with the mode {actual_mode}; retry that run instead",
            retry.id
        )));
    }
    Ok(retry.id)
}
