//! The record of a run.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    AttemptOwner, ChildList, DeferredExchangeState, FinalizationCursor, FinalizationPhase,
    IdempotencyKey, IdleIntervals, ParentRef, Payload, PendingReplies, RunMetadata,
};
use crate::types::{Failure, Id, Millis, Progress, Status, Trace};

/// The stored state of one execution of an activity, across all of its attempts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub id: Id,
    pub activity: Arc<str>,
    pub status: Status,
    pub input: Payload,
    /// Meaningful only once the run has succeeded.
    pub output: Payload,
    /// The failure of the run or of its latest failed attempt.
    pub error: Option<Box<Failure>>,

    pub parent: Option<ParentRef>,
    /// `None` for a root.
    pub root_id: Option<Id>,
    /// The number of ancestors in its run tree.
    pub depth: u32,
    pub key: Option<Box<IdempotencyKey>>,
    /// The ended run that this one retries.
    pub retry_of: Option<Id>,
    /// It was submitted with high priority, or is a root that another run is waiting for.
    pub is_high_priority: bool,
    pub delay_ms: Millis,
    pub timeout_ms: Option<Millis>,
    pub trace: Option<Box<Trace>>,

    /// How many times it has become pending. It identifies stale outbox and wait queue entries.
    pub dispatch_number: u32,
    /// How many times it has been claimed. It is the fencing token for every write by a worker.
    pub attempt: u32,
    pub failure_count: u32,
    /// How many attempts lost their worker while executing, as opposed to waiting.
    pub worker_loss_count: u32,
    pub owner: Option<AttemptOwner>,
    /// The current attempt is in a wait, or the run is suspended.
    pub is_waiting: bool,
    /// It is waiting to be tested, or is in its test window. See [`crate::recovery`].
    pub is_quarantined: bool,
    /// A cancellation was accepted. It propagates to started and called descendants, even if this
    /// run had already ended.
    pub is_cancel_requested: bool,

    pub created_at: Millis,
    /// When a scheduled run is due, or when a pending run became pending.
    pub due_at: Millis,
    /// When it was first claimed.
    pub started_at: Option<Millis>,
    pub ended_at: Option<Millis>,

    pub progress: Option<Progress>,
    pub log_page_count: u32,
    pub log_bytes: u32,
    pub children: ChildList,
    /// Set while an ended run's children remain to be processed.
    pub finalization: Option<FinalizationCursor>,
    pub deferred_exchange: Option<DeferredExchangeState>,
    pub pending_replies: Option<Box<PendingReplies>>,
    /// Read it through [`Run::metadata`].
    pub metadata: Option<Box<RunMetadata>>,
    pub idle_intervals: Option<Box<IdleIntervals>>,
    /// The size of its input, output and flow items that have records of their own. `None` in a
    /// format 1 record, until that is migrated.
    #[serde(default)]
    pub payload_bytes: Option<u64>,
}

impl Run {
    /// Returns the id of the root of its run tree, which may be its own.
    pub fn get_root_id(&self) -> Id {
        self.root_id.unwrap_or(self.id)
    }

    /// The fencing check: whether `attempt` is running and may write.
    pub fn is_current_attempt(&self, attempt: u32) -> bool {
        self.status == Status::Running && self.attempt == attempt && !self.is_suspended()
    }

    /// Whether the run and all of its calls, transitively, have ended.
    pub fn is_call_tree_complete(&self) -> bool {
        self.status.is_final()
            && self
                .finalization
                .is_none_or(|cursor| cursor.phase == FinalizationPhase::ReleaseQueued)
    }

    /// Whether the run has ended and all of its children have been processed.
    pub fn is_finalized(&self) -> bool {
        self.status.is_final() && self.finalization.is_none()
    }

    /// Whether the run has ended and needs no more work in the state store or the broker.
    pub fn is_cleanup_complete(&self) -> bool {
        self.is_finalized() && self.deferred_exchange.is_none() && self.pending_replies.is_none()
    }

    /// Whether retention may delete the run: its cleanup is complete, except for replies that their
    /// queue has rejected.
    pub fn is_deletable(&self) -> bool {
        self.is_finalized()
            && self.deferred_exchange.is_none()
            && self.pending_replies.as_ref().is_none_or(|replies| replies.nack_count > 0)
    }

    /// Whether the latest attempt was claimed with `recoveries = 0`. Built-in runs are claimed with
    /// the settings of their flow's item activity, which do not apply to them.
    pub fn is_at_most_once(&self) -> bool {
        !self.is_built_in() && self.owner.as_ref().is_some_and(|owner| owner.recoveries == 0)
    }

    /// Makes the run pending with a new dispatch number. The caller must also add it to the outbox.
    pub(crate) fn make_pending(&mut self, now: Millis) {
        self.status = Status::Pending;
        self.due_at = now;
        self.dispatch_number += 1;
    }

    pub(crate) fn add_payload_bytes(&mut self, byte_count: u64) {
        *self.payload_bytes.get_or_insert(0) += byte_count;
    }
}
