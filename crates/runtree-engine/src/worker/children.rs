//! Creates an attempt's children. Their ids are deterministic, so a later attempt that repeats a
//! request gets the existing child.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use runtree_core::{
    ChildFingerprint, ChildKind, Code, Id, Run,
    flow::reject_streaming_children,
    lifecycle::{NewRun, SpawnChildren},
    to_millis,
    types::{HashMap, HashSet},
};

use super::{attempt::Attempt, replay::ChildReplay};
use crate::{
    Result,
    retry::retry_indefinitely,
    services::submitter::{SubmitRequest, split_into_commands},
    trace::{self, SendSpans},
};

/// The children that an attempt has requested.
#[derive(Default)]
pub struct ChildTracker {
    /// For each child fingerprint, the sequence number of the last child that was requested with
    /// it.
    last_sequence_numbers: HashMap<ChildFingerprint, u32>,
    pub completed_call_ids: HashSet<Id>,
    /// Allocated only if an earlier attempt or run may have created children.
    pub(super) replay: Option<Arc<ChildReplay>>,
}

impl Attempt {
    /// Builds the children of `request`, with their deterministic ids.
    pub(super) async fn build_children(
        self: &Arc<Self>,
        link: ChildKind,
        request: &mut SubmitRequest,
    ) -> Result<(Vec<NewRun>, SendSpans)> {
        if link == ChildKind::Call && request.is_detached {
            return Err(Code::InvalidInput
                .with_message("a call cannot be detached; use start and then wait"));
        }
        if request.scope.is_none() && !self.run.get_scope().is_empty() {
            request.scope = Some(self.run.get_scope().into());
        }
        let mut children =
            retry_indefinitely(|| self.session.worker.submitter.build_runs(request)).await?;
        reject_streaming_children(&children)?;
        self.assign_child_ids(link, request, &mut children);
        if self.run.children.count() > 0 || !self.run.get_earlier_runs().is_empty() {
            Box::pin(self.match_earlier_children(link, request, &mut children)).await?;
        }
        if let Some(journal) = self.get_loaded_journal() {
            journal.lock().confirm_entries();
        }
        if let Some(scope) = self.engine().scope.get()
            && request.is_detached
        {
            for child in &children {
                scope.add_run(child.id, false);
            }
        }
        let parent_trace = request.trace.clone().or_else(|| self.get_trace());
        let operation = ["start", "call", "queue"][link as usize];
        let send_spans = trace::start_send_spans(
            &mut children,
            parent_trace.as_ref(),
            operation,
            request.is_detached,
        );
        Ok((children, send_spans))
    }

    fn assign_child_ids(&self, link: ChildKind, request: &SubmitRequest, children: &mut [NewRun]) {
        let parent = &self.run;
        // A retry derives the ids of the run that it retries, except for queued children, which it never
        // reuses.
        let seed_id = if link == ChildKind::Queue { parent.id } else { parent.get_origin_id() };
        let name = request.target.get_written_name();
        let mut tracker = self.children.lock();
        for child in children {
            let key = child.key.as_ref().map(|key| &*key.text);
            let fingerprint =
                ChildFingerprint::for_parent(parent, (link, request.when), name, key, &child.input);
            // A key identifies one child, however often it is requested.
            let sequence_number = if key.is_some() {
                0
            } else {
                *tracker
                    .last_sequence_numbers
                    .entry(fingerprint)
                    .and_modify(|number| *number += 1)
                    .or_default()
            };
            child.id = seed_id.derive_child_id(fingerprint, sequence_number);
        }
    }

    pub(super) fn build_spawn_command(
        &self,
        child_kind: ChildKind,
        request: &SubmitRequest,
        children: Vec<NewRun>,
    ) -> SpawnChildren {
        SpawnChildren {
            parent_id: self.run.id,
            attempt: Some(self.run.attempt),
            kind: child_kind,
            when: request.when,
            is_detached: request.is_detached,
            children,
            park_after_ms: to_millis(self.engine().config.park_after),
            inline_claim: None,
        }
    }

    /// Starts or queues children.
    pub fn create_children(
        self: Arc<Self>,
        link: ChildKind,
        mut request: SubmitRequest,
    ) -> BoxFuture<'static, Result<Vec<Id>>> {
        Box::pin(async move {
            let operation = if link == ChildKind::Queue { "queue" } else { "start" };
            let _operation = self.begin_operation(operation).await?;
            let (children, _send_spans) = self.build_children(link, &mut request).await?;
            let ids = children.iter().map(|child| child.id).collect();
            self.commit_children(link, &request, children, |_| ()).await?;
            if link == ChildKind::Queue {
                self.session.worker.exchanges.publish_deferred_if_eager(self.run.id).await;
            }
            Ok(ids)
        })
    }

    /// Commits `children` in as many commands as their size requires, and passes each stored child
    /// to `on_child`.
    pub(super) async fn commit_children(
        self: &Arc<Self>,
        link: ChildKind,
        request: &SubmitRequest,
        children: Vec<NewRun>,
        mut on_child: impl FnMut(&Arc<Run>),
    ) -> Result<()> {
        for chunk in split_into_commands(children) {
            let command = self.build_spawn_command(link, request, chunk);
            let commit = self.engine().committer.commit_command(self.run.id.shard(), command);
            let spawned = commit.await?;
            for (child, _) in &spawned.children {
                on_child(child);
            }
        }
        Ok(())
    }
}
