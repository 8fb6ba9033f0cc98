//! Fires timers.
//!
//! A `Timers` entry stores only a due time and ids. What it means for each id is computed when it
//! fires, from the run with that id.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    finalize::{FINALIZATION_DUE_AT, resume_finalization},
    manual::time_out_manual_run,
    schedule::{get_manual_deadline, schedule_run},
};
use crate::{
    item_set::expire_item_set,
    reply::schedule_replies,
    schema::{Index, RecordKind, Run, decode_entry_run_ids, decode_entry_time},
    signal::expire_mailbox,
    suspension::wake_run,
    transaction::{Command, Transaction},
    types::{Id, Millis, Problem, Status},
};

/// The meaning of a due timer for one id.
enum Timer {
    /// A scheduled run's delay or back-off has elapsed.
    Delay(Arc<Run>),
    /// An ended run's replies have not been confirmed.
    ReplyRetry(Arc<Run>),
    /// A manual run has not been completed within its timeout.
    ManualDeadline(Arc<Run>),
    /// A suspended run's deadline has passed.
    SuspensionDeadline(Arc<Run>),
    /// A run may have children left to finalize. A stale timer of an existing run is classified as
    /// this too, and has no effect if the run has none.
    Finalization,
    /// The id is not a run's, so an idempotency key, a push commit marker, an item set or a mailbox
    /// has expired. All four are deleted, because telling them apart would need more reads.
    RecordExpiry,
    /// The finalization timer of a run that has been deleted.
    Stale,
}

impl Timer {
    fn classify(due_at: Millis, run: Option<Arc<Run>>) -> Self {
        let is_finalization_time = due_at == FINALIZATION_DUE_AT;
        let Some(run) = run else {
            return if is_finalization_time { Self::Stale } else { Self::RecordExpiry };
        };
        let reply_retry_at = run.pending_replies.as_ref().map(|replies| replies.retry_at);
        if run.status == Status::Scheduled && run.due_at == due_at {
            Self::Delay(run)
        } else if !is_finalization_time && reply_retry_at == Some(due_at) {
            Self::ReplyRetry(run)
        } else if get_manual_deadline(&run) == Some(due_at) {
            Self::ManualDeadline(run)
        } else if run.get_suspension().and_then(|suspension| suspension.conditions.deadline)
            == Some(due_at)
        {
            Self::SuspensionDeadline(run)
        } else {
            Self::Finalization
        }
    }
}

/// Removes a due entry from `Timers`, and acts on each id in it.
pub struct FireTimer(pub Bytes);

impl Command for FireTimer {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let due_at = decode_entry_time(&self.0);
        tx.remove_entry(Index::Timers, self.0.clone());
        for id in decode_entry_run_ids(&self.0) {
            fire_timer(tx, id, due_at);
        }
        Ok(())
    }
}

fn fire_timer(tx: &mut Transaction, id: Id, due_at: Millis) {
    match Timer::classify(due_at, tx.read_run(id)) {
        Timer::Delay(run) => {
            let mut run = Run::clone(&run);
            schedule_run(tx, &mut run, 0);
            tx.write_run(run);
        }
        Timer::ReplyRetry(run) => {
            let mut run = Run::clone(&run);
            schedule_replies(tx, &mut run);
            tx.write_run(run);
        }
        Timer::ManualDeadline(run) => time_out_manual_run(tx, Run::clone(&run)),
        Timer::SuspensionDeadline(run) => wake_run(tx, Run::clone(&run)),
        Timer::Finalization => {
            resume_finalization(tx, id);
        }
        Timer::RecordExpiry => {
            tx.delete_record(RecordKind::IdempotencyKey.to_key(id));
            tx.delete_record(RecordKind::PushCommitMarker.to_key(id));
            expire_item_set(tx, id, due_at);
            expire_mailbox(tx, id, due_at);
        }
        Timer::Stale => {}
    }
}
