//! Tells suspended runs that a run which they wait for has ended, across shards.

use bytes::Bytes;

use super::wake_run;
use crate::{
    schema::{Index, RecordKind, Run, encode_waiter_entry},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{ChildKind, Id, Millis, Problem, Status},
};

/// The due time of the timer of an ended run that has waiters. It identifies the timer's purpose,
/// and sorts before every real time.
pub const NOTIFY_WAITERS_DUE_AT: Millis = 1;

/// Says that a run has ended.
#[derive(Clone, Copy, Debug)]
pub struct EndNotice {
    pub run_id: Id,
    /// The run that called it, if it did not succeed.
    failed_caller_id: Option<Id>,
}

impl EndNotice {
    /// `run` is the record of `run_id`, unless retention has deleted it.
    pub fn new(run_id: Id, run: Option<&Run>) -> Self {
        let parent = run.filter(|run| run.status != Status::Succeeded).and_then(|run| run.parent);
        let caller = parent.filter(|parent| parent.child_kind == ChildKind::Call);
        Self { run_id, failed_caller_id: caller.map(|caller| caller.id) }
    }
}

/// Registers `waiter_id` with runs of one shard. The output has those that have already ended.
pub struct AddWaiter {
    pub waiter_id: Id,
    pub target_ids: Vec<Id>,
}

impl Command for AddWaiter {
    type Output = Vec<EndNotice>;

    fn apply(&self, tx: &mut Transaction) -> Result<Vec<EndNotice>, Problem> {
        let mut notices = Vec::new();
        for target_id in &self.target_ids {
            match tx.read_run(*target_id) {
                Some(target) if !target.status.is_final() => {
                    tx.add_entry(Index::Waiters, encode_waiter_entry(target.id, self.waiter_id));
                    if !target.metadata().has_waiters {
                        let mut target = Run::clone(&target);
                        target.metadata_mut().has_waiters = true;
                        tx.write_run(target);
                    }
                }
                // An inbox item has no record to register with, so its waiter has a deadline.
                None if tx.read_record(RecordKind::InboxItem.to_key(*target_id)).is_some() => {}
                target => notices.push(EndNotice::new(*target_id, target.as_deref())),
            }
        }
        Ok(notices)
    }

    fn estimate_size_bytes(&self) -> usize {
        self.target_ids.len() * RUN_OVERHEAD_BYTES
    }
}

/// Sets the timer that notifies the waiters of a `run` that is ending, if it has any.
pub(crate) fn schedule_waiter_notification(tx: &mut Transaction, run: &Run) {
    if run.metadata().has_waiters {
        tx.add_timer(NOTIFY_WAITERS_DUE_AT, run.id);
    }
}

/// Applies a notice to the wake conditions of `waiter_id`. Repeating it has no effect.
pub struct NotifyWaiter {
    pub waiter_id: Id,
    pub notice: EndNotice,
}

impl Command for NotifyWaiter {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run(self.waiter_id) else { return Ok(()) };
        let Some(suspension) = run.get_suspension() else { return Ok(()) };
        let ended_id = self.notice.run_id;
        let groups = &suspension.conditions.run_groups;
        if self.notice.failed_caller_id == Some(run.id)
            || groups.iter().any(|group| *group == [ended_id])
        {
            wake_run(tx, Run::clone(&run));
        } else if groups.iter().any(|group| group.contains(&ended_id)) {
            let mut suspension = suspension.clone();
            for group in &mut suspension.conditions.run_groups {
                group.retain(|run_id| *run_id != ended_id);
            }
            let mut run = Run::clone(&run);
            run.metadata_mut().suspension = Some(Box::new(suspension));
            tx.write_run(run);
        }
        Ok(())
    }
}

/// Removes the `Waiters` entries of the ended run `target_id` that have been notified.
pub struct RemoveWaiters {
    pub target_id: Id,
    pub entries: Vec<Bytes>,
    /// No others remain, so the run's timer is removed too.
    pub is_last_page: bool,
}

impl Command for RemoveWaiters {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        for entry in &self.entries {
            tx.remove_entry(Index::Waiters, entry.clone());
        }
        if self.is_last_page {
            tx.remove_timer(NOTIFY_WAITERS_DUE_AT, self.target_id);
        }
        Ok(())
    }
}
