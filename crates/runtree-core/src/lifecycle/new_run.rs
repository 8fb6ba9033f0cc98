//! Creates the records of roots and children.

use std::{mem, sync::Arc};

use super::{
    hooks::initialize_run,
    payload::{get_external_size, store_payload},
    reuse::{inherit_results, mark_retried},
    schedule_run,
};
use crate::{
    limiter,
    schema::{
        ChildList, ChildOrigin, ChildRef, IdempotencyKey, ParentRef, Payload, PendingReplies,
        Record, RecordKind, ReplyTo, Run, RunMetadata,
    },
    transaction::{RUN_OVERHEAD_BYTES, Transaction},
    types::{ChildKind, Id, Json, Millis, Status, Trace, When},
};

/// A request for a run.
#[derive(Clone, Debug)]
pub struct NewRun {
    pub id: Id,
    pub activity: Arc<str>,
    pub input: Json,
    pub key: Option<IdempotencyKey>,
    pub is_high_priority: bool,
    pub delay_ms: Millis,
    pub timeout_ms: Option<Millis>,
    pub trace: Option<Box<Trace>>,
    pub reply_to: Option<Box<ReplyTo>>,
    /// For a child, any value of `params_owner_id` requests its parent's parameters.
    pub metadata: Option<Box<RunMetadata>>,
    /// For a child of a retry, the ended run that it retries and whose results it reuses.
    pub retry_of: Option<Id>,
}

/// How a new child relates to its parent.
#[derive(Clone, Copy)]
pub(super) struct ChildOptions {
    pub kind: ChildKind,
    /// Ignored unless the child is queued.
    pub when: When,
    /// The parent's attempt that requests the child, if one does.
    pub attempt: Option<u32>,
    pub is_detached: bool,
}

impl NewRun {
    pub fn new(id: Id, activity: Arc<str>, input: Json) -> Self {
        Self {
            id,
            activity,
            input,
            key: None,
            is_high_priority: false,
            delay_ms: 0,
            timeout_ms: None,
            trace: None,
            reply_to: None,
            metadata: None,
            retry_of: None,
        }
    }

    /// Estimates the bytes that creating the run adds to a commit.
    pub fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES + self.input.as_str().len()
    }

    /// Creates, schedules and writes a root. The caller must know that it does not exist yet.
    pub(crate) fn create_root(&self, tx: &mut Transaction) -> Arc<Run> {
        let mut run = self.create_record(tx);
        initialize_run(tx, &mut run);
        schedule_run(tx, &mut run, self.delay_ms);
        tx.write_run(run)
    }

    /// Creates a `Deferred` child of `parent`. The caller must write both runs.
    pub(super) fn create_child(
        &self,
        tx: &mut Transaction,
        parent: &mut Run,
        options: ChildOptions,
    ) -> Run {
        let ChildOptions { kind, when, attempt, is_detached } = options;
        let mut child = self.create_record(tx);
        let when = (kind == ChildKind::Queue).then_some(when);
        child.parent = Some(ParentRef { id: parent.id, child_kind: kind, when, attempt });
        if !is_detached {
            join_run_tree(parent, &mut child, kind);
        }
        if let Some(original) = self.retry_of.and_then(|run_id| tx.read_run(run_id)) {
            inherit_results(tx, &mut child, &original);
            child.metadata_mut().is_reuse_forced = parent.metadata().is_reuse_forced;
            mark_retried(tx, &original, child.id);
        }
        append_child(
            tx,
            parent,
            ChildRef { id: child.id, kind, is_detached, origin: ChildOrigin::Created },
        );
        initialize_run(tx, &mut child);
        child
    }

    /// Builds a `Deferred` run and adds it to the creation indexes. The caller must write it.
    pub(crate) fn create_record(&self, tx: &mut Transaction) -> Run {
        tx.index_created_run(self.id, &self.activity);
        self.build_record(tx)
    }

    pub(super) fn build_record(&self, tx: &mut Transaction) -> Run {
        let pending_replies = self.reply_to.as_deref().map(|recipient| {
            Box::new(PendingReplies { recipients: vec![recipient.clone()], ..Default::default() })
        });
        Run {
            id: self.id,
            activity: self.activity.clone(),
            status: Status::Deferred,
            input: store_payload(tx, RecordKind::Input, self.id, &self.input),
            output: Payload::External,
            error: None,
            parent: None,
            root_id: None,
            depth: 0,
            key: self.key.clone().map(Box::new),
            retry_of: self.retry_of,
            is_high_priority: self.is_high_priority,
            delay_ms: self.delay_ms,
            timeout_ms: self.timeout_ms,
            trace: self.trace.clone(),
            dispatch_number: 0,
            attempt: 0,
            failure_count: 0,
            worker_loss_count: 0,
            owner: None,
            is_waiting: false,
            is_quarantined: false,
            is_cancel_requested: false,
            created_at: tx.now(),
            due_at: 0,
            started_at: None,
            ended_at: None,
            progress: None,
            log_page_count: 0,
            log_bytes: 0,
            children: ChildList::default(),
            finalization: None,
            deferred_exchange: None,
            pending_replies,
            metadata: self.metadata.clone(),
            idle_intervals: None,
            payload_bytes: Some(get_external_size(&self.input)),
        }
    }
}

/// Gives `child` what it inherits within a run tree: the root, the trace, the parameters and the
/// permit delegators.
fn join_run_tree(parent: &Run, child: &mut Run, kind: ChildKind) {
    child.root_id = Some(parent.get_root_id());
    child.depth = parent.depth + 1;
    if child.trace.is_none() {
        child.trace = parent.trace.clone();
    }
    if parent.metadata.is_none() && child.metadata.is_none() {
        return;
    }
    let delegators = limiter::get_child_delegators(parent, kind, child.get_limit_key());
    let mut metadata = child.metadata.take().map(|metadata| *metadata).unwrap_or_default();
    metadata.delegators = delegators;
    if metadata.params_owner_id.is_some() {
        metadata.params_owner_id = Some(parent.get_params_owner_id());
    }
    child.metadata = metadata.into_optional_box();
}

/// Appends `child` to the child list of `parent`, and writes the page that it fills.
pub(crate) fn append_child(tx: &mut Transaction, parent: &mut Run, child: ChildRef) {
    let children = &mut parent.children;
    if child.kind == ChildKind::Call {
        children.call_count += 1;
    }
    children.tail.push(child);
    if children.tail.len() == ChildList::PAGE_SIZE as usize {
        let key = RecordKind::Children.to_page_key(parent.id, children.full_page_count);
        tx.write_record(key, Record::Children(Arc::new(mem::take(&mut children.tail))));
        children.full_page_count += 1;
    }
}
