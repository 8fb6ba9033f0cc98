//! The optional part of a run's record.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    AdmissionStage, AdmissionState, Continuation, EarlierRun, FlowRole, JournalState,
    MismatchState, PermitDelegation, Run, Suspension, TriggerOrigin,
};
use crate::types::{Id, Millis, Status, get_name_scope};

/// Fields that few runs need. They are boxed, so that other runs stay small.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunMetadata {
    /// The run's scope, if that differs from its activity's.
    pub scope: Option<Arc<str>>,
    /// The ancestor, or the retried run, whose parameters the run shares.
    pub params_owner_id: Option<Id>,
    /// A parameters record is stored under the run's own id.
    pub has_params: bool,
    pub is_manual: bool,
    pub admission: Option<AdmissionState>,
    /// The runs that may delegate a permit to this run or its descendants, as (limiter id, run id).
    pub delegators: Vec<(Id, Id)>,
    pub flow_role: Option<FlowRole>,
    pub trigger_origin: Option<TriggerOrigin>,
    /// The run's retry.
    pub retried_as: Option<Id>,
    #[serde(default)]
    pub recovery: Option<RecoveryState>,
    #[serde(default)]
    pub delegation: Option<PermitDelegation>,
    /// The size of the latest attempt's log tail, which is the last page of the log.
    #[serde(default)]
    pub log_tail_bytes: u32,
    /// The size of its parameters record, rounded up to a power of two.
    #[serde(default)]
    pub params_bytes: u32,
    /// It created children under format 1, so its later attempts and its retries derive their ids
    /// in the same way.
    #[serde(default)]
    pub has_format_1_child_ids: bool,
    #[serde(default)]
    pub journal: Option<JournalState>,
    /// A mailbox is stored for the run's own id.
    #[serde(default)]
    pub has_mailbox: bool,
    #[serde(default)]
    pub suspension: Option<Box<Suspension>>,
    #[serde(default)]
    pub continuation: Option<Continuation>,
    /// A suspended run may be waiting for this one.
    #[serde(default)]
    pub has_waiters: bool,
    #[serde(default)]
    pub mismatch: Option<Box<MismatchState>>,
    /// Read it through [`Run::get_earlier_runs`].
    #[serde(default)]
    pub earlier_runs: Vec<EarlierRun>,
    /// The latest retry that has added this run to its own children.
    #[serde(default)]
    pub reused_by: Option<Id>,
    /// For a root, a retry that may reuse results from its run tree, which retention must keep.
    #[serde(default)]
    pub retained_for: Option<Id>,
    /// For a root, counts the retries that depend on its run tree. It fences retention.
    #[serde(default)]
    pub dependent_count: u32,
    /// For a root, retention has begun to delete its run tree.
    #[serde(default)]
    pub is_partly_deleted: bool,
    /// The number of children that it had when it last began a step, a sleep or a wait for a signal.
    #[serde(default)]
    pub followed_child_count: u32,
    /// For a retry, `keep_results` was requested, so it may repeat an interrupted at-most-once run.
    #[serde(default)]
    pub is_reuse_forced: bool,
}

static EMPTY_METADATA: RunMetadata = RunMetadata {
    scope: None,
    params_owner_id: None,
    has_params: false,
    is_manual: false,
    admission: None,
    delegators: Vec::new(),
    flow_role: None,
    trigger_origin: None,
    retried_as: None,
    recovery: None,
    delegation: None,
    log_tail_bytes: 0,
    params_bytes: 0,
    has_format_1_child_ids: false,
    journal: None,
    has_mailbox: false,
    suspension: None,
    continuation: None,
    has_waiters: false,
    mismatch: None,
    earlier_runs: Vec::new(),
    reused_by: None,
    retained_for: None,
    dependent_count: 0,
    is_partly_deleted: false,
    followed_child_count: 0,
    is_reuse_forced: false,
};

impl RunMetadata {
    /// Boxes the metadata, or returns `None` if every field has its default.
    pub fn into_optional_box(self) -> Option<Box<Self>> {
        (self != EMPTY_METADATA).then(|| Box::new(self))
    }
}

/// A run's history of worker crashes. See [`crate::recovery`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryState {
    /// The worker crashes that the run has been in since it was last cleared.
    pub crash_count: u32,
    /// The losses of executing attempts that had lasted too long to be tested.
    pub late_loss_count: u32,
    /// The test window that would clear the run.
    pub required_window_ms: Millis,
    /// When its latest attempt was claimed.
    pub claimed_at: Millis,
    /// Its worker has started no other run since `claimed_at`.
    pub is_exclusive: bool,
    #[serde(default)]
    pub late_wait_losses: WaitLosses,
}

/// The losses of waiting attempts that had lasted too long to be tested.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitLosses {
    pub total_count: u32,
    /// How many consecutive losses came at about the same age of the attempt.
    pub same_age_count: u32,
    pub last_age_ms: Millis,
    /// Until this time, the run is suspended whenever it waits.
    pub suspend_until: Millis,
}

impl Run {
    /// Returns the run's metadata, or the defaults if it has none.
    pub fn metadata(&self) -> &RunMetadata {
        self.metadata.as_deref().unwrap_or(&EMPTY_METADATA)
    }

    pub(crate) fn metadata_mut(&mut self) -> &mut RunMetadata {
        self.metadata.get_or_insert_default()
    }

    /// Notes that the run has gone on from its children to a step, a sleep or a wait for a signal.
    pub(crate) fn mark_children_followed(&mut self) {
        if self.children.count() > 0 {
            self.metadata_mut().followed_child_count = self.children.count();
        }
    }

    /// Returns the scope in which the run resolves activity names. The top-level scope is empty.
    pub fn get_scope(&self) -> &str {
        self.metadata().scope.as_deref().unwrap_or_else(|| get_name_scope(&self.activity))
    }

    /// Returns the id under which the run's parameters are stored.
    pub fn get_params_owner_id(&self) -> Id {
        self.metadata().params_owner_id.unwrap_or(self.id)
    }

    /// Whether the run is pending but no worker may claim it, because it is manual, is waiting for
    /// a limiter, or has a replay mismatch.
    pub fn is_dispatch_blocked(&self) -> bool {
        let RunMetadata { is_manual, admission, .. } = self.metadata();
        self.status == Status::Pending
            && (*is_manual
                || self.is_blocked_by_mismatch()
                || admission.is_some_and(|admission| admission.stage != AdmissionStage::Admitted))
    }

    /// Whether, when this queued run is released, its message in the deferred exchange can go to
    /// the workers unchanged.
    pub fn is_released_from_exchange(&self) -> bool {
        self.delay_ms == 0 && !self.metadata().is_manual && self.metadata().admission.is_none()
    }
}
