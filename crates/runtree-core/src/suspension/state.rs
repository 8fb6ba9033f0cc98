//! The transitions into and out of suspension.

use bytes::Bytes;

use crate::{
    limiter, recovery,
    schema::{
        Continuation, Index, Record, RecordKind, Run, Suspension, WaitSet, WakeConditions,
        decode_restartable_entry, encode_restartable_entry, encode_timed_entry,
    },
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Id, Millis, Problem, Status},
};

/// Lets the other waits of a cycle be published before the check.
const DEADLOCK_CHECK_DELAY_MS: Millis = 1_000;

/// Stores the wake conditions of an attempt that its worker has stopped in order to suspend it.
pub struct PrepareSuspension {
    pub run_id: Id,
    pub attempt: u32,
    pub conditions: WakeConditions,
    pub wait_set: Option<WaitSet>,
    /// It is in a wait with no timeout, so its descendants may use its permit.
    pub offers_permit: bool,
    pub is_restartable: bool,
    pub timeout_started_at: Millis,
}

impl PrepareSuspension {
    fn has_awaited_signal(&self, tx: &mut Transaction, run: &Run) -> bool {
        let names = &self.conditions.signal_names;
        if names.is_empty() {
            return false;
        }
        let key = RecordKind::Mailbox.to_key(run.get_mailbox_id());
        let Some(Record::Mailbox(mailbox)) = tx.read_expecting_absent(key) else { return false };
        mailbox.signals.iter().any(|signal| !signal.is_rejected && names.contains(&signal.name))
    }
}

impl Command for PrepareSuspension {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt) else { return Ok(()) };
        if run.get_suspension().is_some() {
            return Ok(());
        }
        let suspension = Suspension {
            conditions: self.conditions.clone(),
            is_released: false,
            is_due: self.has_awaited_signal(tx, &run),
            is_restartable: self.is_restartable,
            suspended_at: tx.now(),
        };
        let mut run = Run::clone(&run);
        if !run.is_waiting {
            run.begin_wait_interval(tx.now(), None);
        }
        run.set_wait_set(self.wait_set.clone());
        if self.offers_permit && run.get_limit_key().is_some() {
            limiter::open_offer(tx, &mut run);
        }
        let metadata = run.metadata_mut();
        metadata.suspension = Some(Box::new(suspension));
        metadata.continuation = Some(Continuation {
            timeout_started_at: self.timeout_started_at,
            is_deadlock_victim: false,
        });
        tx.write_run(run);
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        let id_count: usize = self.conditions.run_groups.iter().map(Vec::len).sum();
        RUN_OVERHEAD_BYTES + 2 * id_count * size_of::<Id>()
    }
}

/// Completes a prepared suspension of `run`, or makes it pending if it must continue at once. The
/// caller must write the run.
pub(crate) fn release_run(tx: &mut Transaction, run: &mut Run) {
    let now = tx.now();
    let is_sleeping = |suspension: &&Suspension| {
        !suspension.is_due && suspension.conditions.deadline.is_none_or(|deadline| deadline > now)
    };
    let Some(mut suspension) = run.get_suspension().filter(is_sleeping).cloned() else {
        return resume_run(tx, run);
    };
    if let Some(deadline) = suspension.conditions.deadline {
        tx.add_timer(deadline, run.id);
    }
    if suspension.is_restartable {
        tx.add_entry(
            Index::RestartableRuns,
            encode_restartable_entry(run, suspension.suspended_at),
        );
    }
    schedule_deadlock_check(tx, run);
    recovery::end_quarantine(run, !suspension.is_restartable);
    if let Some(trace) = &mut run.trace {
        trace.status_changed_at = now;
    }
    suspension.is_released = true;
    run.metadata_mut().suspension = Some(Box::new(suspension));
}

/// Has a coordinator look for a deadlock that the published waits of `run` may have completed. A
/// worker finds only those whose victim it is executing.
pub(crate) fn schedule_deadlock_check(tx: &mut Transaction, run: &Run) {
    if run.get_wait_set().is_some() {
        let entry = encode_timed_entry(tx.now() + DEADLOCK_CHECK_DELAY_MS, &[run.id]);
        tx.add_entry(Index::DeadlockChecks, entry);
    }
}

/// Removes the suspension of `run`, if it has one, with its timer and its index entry.
pub(crate) fn clear_suspension(tx: &mut Transaction, run: &mut Run) {
    let suspension = run.metadata.as_mut().and_then(|metadata| metadata.suspension.take());
    let Some(suspension) = suspension.filter(|suspension| suspension.is_released) else { return };
    if let Some(deadline) = suspension.conditions.deadline {
        tx.remove_timer(deadline, run.id);
    }
    if suspension.is_restartable {
        let entry = encode_restartable_entry(run, suspension.suspended_at);
        tx.remove_entry(Index::RestartableRuns, entry);
    }
}

fn resume_run(tx: &mut Transaction, run: &mut Run) {
    clear_suspension(tx, run);
    run.begin_retry_interval(tx.now());
    run.make_pending(tx.now());
    limiter::enqueue_run(tx, run);
}

/// Acts on a wake condition of `run`, which has a suspension, and writes it.
pub(crate) fn wake_run(tx: &mut Transaction, mut run: Run) {
    debug_assert_eq!(run.status, Status::Running);
    if run.is_suspended() {
        resume_run(tx, &mut run);
    } else if let Some(suspension) = &mut run.metadata_mut().suspension {
        suspension.is_due = true;
    }
    tx.write_run(run);
}

/// Wakes the run of a `RestartableRuns` entry.
pub struct RestartRun(pub Bytes);

impl Command for RestartRun {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        tx.remove_entry(Index::RestartableRuns, self.0.clone());
        if let Some(run) =
            decode_restartable_entry(&self.0).and_then(|(_, run_id)| tx.read_run(run_id))
            && let Some(suspension) = run.get_suspension()
            && encode_restartable_entry(&run, suspension.suspended_at) == self.0
        {
            wake_run(tx, Run::clone(&run));
        }
        Ok(())
    }
}

/// Wakes a suspended run that appears to be the victim of a deadlock. Its worker then confirms the
/// deadlock, and fails the wait.
pub struct WakeDeadlockVictim(pub Id);

impl Command for WakeDeadlockVictim {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        if let Some(run) = tx.read_run(self.0).filter(|run| run.is_suspended()) {
            let mut run = Run::clone(&run);
            run.metadata_mut().continuation.get_or_insert_default().is_deadlock_victim = true;
            wake_run(tx, run);
        }
        Ok(())
    }
}
