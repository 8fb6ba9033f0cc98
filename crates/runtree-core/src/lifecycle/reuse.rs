//! Gives a retry the results of the run that it retries.
//!
//! Nothing is copied. The retry refers to the earlier runs' journal, mailbox and parameters, and
//! lists their children as its own.

use std::sync::Arc;

use super::progress::add_progress;
use crate::{
    journal::discard_tentative_entries,
    schema::{ChildOrigin, ChildRef, EarlierRun, ParentRef, Run},
    transaction::Transaction,
    types::{ChildKind, Id},
};

/// Makes the new `retry` reuse the results of `original`. The caller must write `retry`.
pub(crate) fn inherit_results(tx: &mut Transaction, retry: &mut Run, original: &Run) {
    let journal = original.metadata().journal;
    let journal_end_position = journal.map_or(0, |state| state.end_position);
    let metadata = retry.metadata_mut();
    metadata.earlier_runs = original.get_earlier_runs().to_vec();
    metadata.earlier_runs.push(EarlierRun { id: original.id, journal_end_position });
    metadata.journal = journal;
    metadata.params_owner_id.get_or_insert(original.get_params_owner_id());
    metadata.has_format_1_child_ids = original.metadata().has_format_1_child_ids;
    retry.inherit_flow_items(original);
    discard_tentative_entries(tx, retry);
}

/// Records that `retry_id` is the retry of `original`.
pub(crate) fn mark_retried(tx: &mut Transaction, original: &Run, retry_id: Id) {
    let mut original = original.clone();
    original.metadata_mut().retried_as = Some(retry_id);
    tx.write_run(original);
}

/// Marks an earlier run's `child` as reused by the retry `parent`. Returns it, and the reference
/// that the caller must append to the children of `parent`.
pub(super) fn reuse_child(
    tx: &mut Transaction,
    parent: &mut Run,
    child: &Run,
    kind: ChildKind,
    is_detached: bool,
) -> (Arc<Run>, ChildRef) {
    let mut child = child.clone();
    child.metadata_mut().reused_by = Some(parent.id);
    if !child.status.is_final() {
        // Its end must resume the finalization of the run that now waits for it.
        let attempt = Some(parent.attempt);
        child.parent = Some(ParentRef { id: parent.id, child_kind: kind, when: None, attempt });
    }
    if child.kind().is_batch() {
        add_progress(parent, child.progress.unwrap_or_default());
    }
    let child_ref = ChildRef { id: child.id, kind, is_detached, origin: ChildOrigin::Reused };
    (tx.write_run(child), child_ref)
}
