//! Submits the runs that other services request over HTTP or AMQP.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use runtree_core::{
    self as core, Code, Definition, Id, Json, ReplyTo, SHARD_COUNT, Trace, When,
    lifecycle::{NewRun, SpawnChildren, SubmitEach},
};
use serde::Serialize;

use super::{
    SubmitRequest, Submitter, add_input_number, split_into_commands, split_ordered_batches,
};
use crate::{
    Result,
    services::catalog::ActivityTarget,
    trace::SendSpans,
    view::{Run, RunId},
};

/// Another service's request for a run. Create it with [`Submission::new`], then set the optional
/// fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Submission {
    /// The name or UUID of an `external` activity.
    pub activity: String,
    /// The run's input.
    pub input: Json,
    /// The idempotency key. See `Request::key`.
    pub key: Option<String>,
    /// How long to wait before the run starts. See `Request::delay`.
    pub delay: Duration,
    /// The run that must end before this one starts.
    pub after: Option<RunId>,
    /// Which outcomes of `after` start this run. Default: success. An error without `after`.
    pub when: Option<When>,
    pub(crate) trace: Option<Trace>,
    pub(crate) reply: Option<ReplyTo>,
}

impl Submission {
    /// Creates a request to run `activity` on `input` immediately.
    pub fn new(activity: impl Into<String>, input: Json) -> Self {
        Self {
            activity: activity.into(),
            input,
            key: None,
            delay: Duration::ZERO,
            after: None,
            when: None,
            trace: None,
            reply: None,
        }
    }

    /// Makes the run continue its publisher's trace. A malformed `traceparent` is ignored.
    pub fn continue_trace(&mut self, traceparent: &str, tracestate: &str) {
        self.trace = Trace::parse(traceparent, tracestate);
    }
}

/// The result of an accepted [`Submission`].
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged)]
#[cfg_attr(feature = "openapi", schema(as = Accepted))]
pub enum AcceptedSubmission {
    /// The new run, or the existing run of the same idempotency key.
    Run(Box<Run>),
    /// The idempotency key was used before, and retention has deleted its run.
    Removed {
        /// The id of the deleted run.
        id: RunId,
        /// Always `removed`.
        #[cfg_attr(feature = "openapi", schema(pattern = "^removed$"))]
        status: &'static str,
    },
}

impl AcceptedSubmission {
    pub(crate) fn removed(id: Id) -> Self {
        Self::Removed { id: RunId::new(id), status: "removed" }
    }
}

/// A validated submission.
pub struct PreparedSubmission {
    run: NewRun,
    /// The command that queues `run` after its parent, with no children yet. `None` for a root.
    queue_command: Option<Box<SpawnChildren>>,
    send_spans: SendSpans,
}

/// A run's id, and its record unless retention has deleted it.
pub type SubmittedRun = (Id, Option<Arc<core::Run>>);

/// The roots to commit in one shard, and the index of each among the submissions.
#[derive(Default)]
struct ShardRoots {
    indexes: Vec<usize>,
    runs: Vec<NewRun>,
}

impl Submitter {
    /// Submits runs on behalf of another service, and returns them in order once they are durable.
    ///
    /// Only `external` activities are allowed. One invalid submission fails the whole call. If the
    /// error is a conflicting idempotency key, other submissions with keys may have been committed;
    /// submitting those again returns their runs.
    pub async fn accept_submissions(
        &self,
        submissions: Vec<Submission>,
    ) -> Result<Vec<AcceptedSubmission>> {
        let engine = &self.engine;
        let is_batch = submissions.len() > 1;
        let add_context =
            |error, index| if is_batch { add_input_number(error, index) } else { error };

        let mut child_indexes = Vec::new();
        let mut parent_ids = Vec::new();
        for (index, submission) in submissions.iter().enumerate() {
            if let Some(parent) = submission.after {
                child_indexes.push(index);
                parent_ids.push(parent.0);
            }
        }
        let mut with_key = Vec::new();
        let mut without_key = Vec::new();
        for (index, result) in self.prepare_submissions(submissions).await?.into_iter().enumerate()
        {
            let prepared = result.map_err(|error| add_context(error, index))?;
            if prepared.run.key.is_some() {
                with_key.push((index, prepared));
            } else {
                without_key.push((index, prepared));
            }
        }
        let parents = engine.reader.read_runs(&parent_ids).await?;
        if let Some(missing) = parents.into_iter().position(|parent| parent.is_none()) {
            return Err(add_context(
                parent_ids[missing].to_not_found_error(),
                child_indexes[missing],
            ));
        }

        // A key may still conflict. Commit those first, so that a failed call leaves no run without
        // a key, which a retry would duplicate.
        let mut submitted = Vec::new();
        for group in [with_key, without_key] {
            let (indexes, prepared): (Vec<_>, _) =
                group.into_iter().map(|(index, prepared)| (index, Ok(prepared))).unzip();
            let results = engine
                .committer
                .run_with_timeout(self.commit_submissions(prepared).map(Ok))
                .await?;
            for (index, result) in indexes.into_iter().zip(results) {
                submitted.push((index, result.map_err(|error| add_context(error, index))?));
            }
        }
        submitted.sort_unstable_by_key(|(index, _)| *index);

        let records: Vec<_> =
            submitted.iter().filter_map(|(_, (_, record))| record.clone()).collect();
        let mut views = engine.reader.read_run_views(&records, false).await?.into_iter();
        let mut accepted = Vec::with_capacity(submitted.len());
        for (_, (id, record)) in submitted {
            accepted.push(match record.and_then(|_| views.next()) {
                Some(view) => AcceptedSubmission::Run(view.into()),
                None => AcceptedSubmission::removed(id),
            });
        }
        Ok(accepted)
    }

    /// Validates each submission independently. The outer error is an error of the state store.
    pub async fn prepare_submissions(
        &self,
        submissions: Vec<Submission>,
    ) -> Result<Vec<Result<PreparedSubmission>>> {
        if submissions.is_empty() {
            return Ok(Vec::new());
        }
        let addresses = submissions.iter().map(|submission| &*submission.activity).collect();
        let definitions = self.catalog.find_external_activities(addresses).await?;
        let mut results = Vec::with_capacity(submissions.len());
        for submission in submissions {
            results.push(match definitions[&submission.activity].clone() {
                Ok(definition) => self.prepare_submission(definition, submission).await,
                Err(error) => Err(error),
            });
        }
        let total_bytes =
            results.iter().flatten().map(|prepared| prepared.run.estimate_size_bytes()).sum();
        self.engine.admit(total_bytes).await?;
        self.engine.publisher.wait_for_capacity().await;
        Ok(results)
    }

    async fn prepare_submission(
        &self,
        definition: Definition,
        submission: Submission,
    ) -> Result<PreparedSubmission> {
        let Submission { input, key, delay, after, when, trace, reply, .. } = submission;
        if when.is_some() && after.is_none() {
            return Err(Code::InvalidInput
                .with_message("`when` needs `after`, the run whose outcome it tests"));
        }
        let request = SubmitRequest {
            key,
            delay,
            when: when.unwrap_or_default(),
            trace,
            ..SubmitRequest::new(ActivityTarget::Defined(definition), vec![input], false)
        };
        let (mut runs, queue_command, send_spans) = match after {
            None => {
                let (runs, send_spans) = self.build_roots(&request).await?;
                (runs, None, send_spans)
            }
            Some(parent) => {
                let (mut command, send_spans) =
                    self.build_queue_command(&request, parent.0).await?;
                let runs = std::mem::take(&mut command.children);
                (runs, Some(Box::new(command)), send_spans)
            }
        };
        let run = NewRun { reply_to: reply.map(Box::new), ..runs.remove(0) };
        Ok(PreparedSubmission { run, queue_command, send_spans })
    }

    /// Commits each valid submission independently, retrying through any outage. Returns one result
    /// for each of `submissions`, in order.
    pub async fn commit_submissions(
        &self,
        submissions: Vec<Result<PreparedSubmission>>,
    ) -> Vec<Result<SubmittedRun>> {
        let engine = &self.engine;
        let mut results = Vec::with_capacity(submissions.len());
        let mut roots = Vec::new();
        let mut queue_commands = Vec::new();
        // The spans end when they are dropped, after the commits.
        let mut open_spans = Vec::new();
        for (index, submission) in submissions.into_iter().enumerate() {
            match submission {
                Ok(PreparedSubmission { run, queue_command, send_spans }) => {
                    results.push(Ok((run.id, None)));
                    open_spans.push(send_spans);
                    match queue_command {
                        Some(command) => queue_commands
                            .push((index, SpawnChildren { children: vec![run], ..*command })),
                        None => roots.push((index, run)),
                    }
                }
                Err(error) => results.push(Err(error)),
            }
        }
        let commit_chunk = async |runs: Vec<NewRun>| {
            let run_count = runs.len();
            let shard = runs[0].id.shard();
            let result = engine.committer.commit_command(shard, SubmitEach(runs)).await;
            result.unwrap_or_else(|error| vec![Err(error); run_count])
        };
        let queue_child = async |(index, command): (usize, SpawnChildren)| {
            let parent = command.parent_id;
            let result = engine.committer.commit_command(parent.shard(), command).await;
            self.exchanges.publish_deferred_if_eager(parent).await;
            (index, result.map(|mut spawned| spawned.children.pop().map(|(child, _)| child)))
        };

        let mut commit_results = Vec::with_capacity(results.len());
        for batch in split_ordered_batches(roots, |(_, run)| run) {
            let mut shards: [ShardRoots; SHARD_COUNT as usize] = Default::default();
            for (index, run) in batch {
                let shard = &mut shards[usize::from(run.id.shard())];
                shard.indexes.push(index);
                shard.runs.push(run);
            }
            let mut indexes = Vec::new();
            let mut chunks = Vec::new();
            for shard in shards {
                indexes.extend(shard.indexes);
                chunks.extend(split_into_commands(shard.runs));
            }
            let chunk_results = join_all(chunks.into_iter().map(commit_chunk)).await;
            commit_results.extend(indexes.into_iter().zip(chunk_results.into_iter().flatten()));
        }
        commit_results.extend(join_all(queue_commands.into_iter().map(queue_child)).await);

        for (index, commit_result) in commit_results {
            if let Ok((id, _)) = results[index] {
                results[index] = commit_result.map(|record| (id, record));
            }
        }
        results
    }
}
