//! Creates children idempotently.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    ClaimRuns, NewRun,
    finalize::release_queued_child,
    new_run::{ChildOptions, append_child},
    reuse::reuse_child,
    schedule_run,
};
use crate::{
    deferred, journal,
    reply::add_reply_recipient,
    schema::{ParentRef, Run},
    transaction::{Command, Transaction},
    types::{ChildKind, Code, Id, Millis, Problem, Status, When, limits::MAX_TREE_DEPTH},
};

/// Creates children, or finds those that an earlier request created.
///
/// It writes the parent's record, so the transaction that ends the parent sees every child.
#[derive(Clone)]
pub struct SpawnChildren {
    pub parent_id: Id,
    /// The parent's attempt that makes the request. `None` for a client, which may only queue.
    pub attempt: Option<u32>,
    pub kind: ChildKind,
    pub when: When,
    pub is_detached: bool,
    pub children: Vec<NewRun>,
    /// The delay before queued children are published to a deferred exchange.
    pub park_after_ms: Millis,
    /// Claims the children for the parent's worker, instead of publishing them.
    pub inline_claim: Option<ClaimRuns>,
}

#[derive(Debug, Default)]
pub struct SpawnedChildren {
    /// The children in the requested order, each with whether it is new.
    pub children: Vec<(Arc<Run>, bool)>,
    /// The `ClaimedAttempts` entry, if `inline_claim` claimed any.
    pub claim_entry: Option<Bytes>,
}

impl SpawnChildren {
    fn validate_parent(&self, parent: &Run) -> Result<(), Problem> {
        if let Some(attempt) = self.attempt
            && (!parent.is_current_attempt(attempt) || parent.is_cancel_requested)
        {
            return Err(Code::Fenced.with_message(format!(
                "this attempt of run {} is over, so it cannot create children",
                parent.id
            )));
        }
        if !self.is_detached && parent.depth >= MAX_TREE_DEPTH {
            return Err(Code::OverLimit.with_message(format!(
                "the run tree is at its depth limit of {MAX_TREE_DEPTH}; a detached child starts a \
                 new run tree"
            )));
        }
        Ok(())
    }

    /// Records that this attempt also requests a deferred `child` of an earlier attempt. Otherwise
    /// the parent's success would skip the child.
    fn reattach_child(&self, tx: &mut Transaction, child: Arc<Run>) -> Arc<Run> {
        if child.status == Status::Deferred
            && let Some(parent) = child.parent
            && parent.attempt.is_some()
            && parent.attempt != self.attempt
        {
            let mut child = Run::clone(&child);
            child.parent = Some(ParentRef { attempt: self.attempt, ..parent });
            return tx.write_run(child);
        }
        child
    }

    fn create_child(&self, tx: &mut Transaction, parent: &mut Run, new_run: &NewRun) -> Arc<Run> {
        let options = ChildOptions {
            kind: self.kind,
            when: self.when,
            attempt: self.attempt,
            is_detached: self.is_detached,
        };
        let mut child = new_run.create_child(tx, parent, options);
        if self.kind != ChildKind::Queue {
            schedule_run(tx, &mut child, new_run.delay_ms);
        } else if parent.is_call_tree_complete() {
            let is_in_exchange = false;
            return release_queued_child(tx, parent, child, is_in_exchange);
        } else {
            parent.children.queued_count += 1;
            deferred::schedule_publish(tx, parent, self.park_after_ms);
        }
        tx.write_run(child)
    }

    /// Applies `inline_claim`. If that is not possible, the children are published as usual.
    fn claim_inline(&self, tx: &mut Transaction, spawned: &mut SpawnedChildren) {
        let Some(claim) = &self.inline_claim else { return };
        // In an earlier attempt, the name may have resolved to an activity that this worker lacks.
        for ((child, _), new_run) in spawned.children.iter().zip(&self.children) {
            if child.get_routing_activity() != new_run.activity {
                return;
            }
        }
        // The claim fails if the worker has lost its claim permission.
        let Ok(claimed) = claim.apply(tx) else { return };
        spawned.claim_entry = claimed.claim_entry;
        for (child, _) in &mut spawned.children {
            if let Some(claimed_child) = tx.read_run(child.id) {
                *child = claimed_child;
            }
        }
    }
}

impl Command for SpawnChildren {
    type Output = SpawnedChildren;

    fn apply(&self, tx: &mut Transaction) -> Result<SpawnedChildren, Problem> {
        let parent = tx.read_existing_run(self.parent_id)?;
        self.validate_parent(&parent)?;
        let previous_child_count = parent.children.count();
        if previous_child_count > 0 {
            for new_run in &self.children {
                tx.check_run_readable(new_run.id)?;
            }
        }
        let mut parent = Run::clone(&parent);
        let mut spawned = SpawnedChildren::default();
        for new_run in &self.children {
            if let Some(child) = tx.read_run_expecting_absent(new_run.id) {
                let mut child = add_reply_recipient(tx, child, new_run.reply_to.as_deref())?;
                if parent.retry_of.is_some() && !child.is_listed_by(parent.id) {
                    let child_ref;
                    (child, child_ref) =
                        reuse_child(tx, &mut parent, &child, self.kind, self.is_detached);
                    append_child(tx, &mut parent, child_ref);
                }
                spawned.children.push((self.reattach_child(tx, child), false));
            } else {
                if self.attempt.is_some() {
                    journal::confirm_entries(&mut parent);
                }
                spawned.children.push((self.create_child(tx, &mut parent, new_run), true));
            }
        }
        if parent.children.count() != previous_child_count {
            tx.write_run(parent);
        }
        self.claim_inline(tx, &mut spawned);
        Ok(spawned)
    }

    fn estimate_size_bytes(&self) -> usize {
        self.children.iter().map(NewRun::estimate_size_bytes).sum()
    }
}
