//! Deletes a deferred exchange before its run ends, to free a broker quota.

use super::schedule::set_exchange_state;
use crate::{
    schema::{DeferredExchangeState, FinalizationPhase, RecordKind, Run},
    transaction::{Command, Transaction},
    types::{Id, Millis, Problem},
};

/// Acquires the lease on a run's deferred exchange in order to delete it. The output is false if
/// the run has no exchange, or another process has the lease.
pub struct BeginEviction {
    pub parent_id: Id,
    pub lease_duration_ms: Millis,
}

impl Command for BeginEviction {
    type Output = bool;

    fn apply(&self, tx: &mut Transaction) -> Result<bool, Problem> {
        let Some(run) = tx.read_run(self.parent_id) else { return Ok(false) };
        let Some(state) = run.deferred_exchange else { return Ok(false) };
        let is_leased_elsewhere = state.is_leased && state.due_at > tx.now();
        if state.published_count == 0 || is_leased_elsewhere {
            return Ok(false);
        }
        let mut run = Run::clone(&run);
        let due_at = tx.now() + self.lease_duration_ms;
        let leased_state = DeferredExchangeState { due_at, is_leased: true, ..state };
        set_exchange_state(tx, &mut run, Some(leased_state));
        tx.write_run(run);
        Ok(true)
    }
}

/// Records that a run's deferred exchange was deleted, and releases the lease on it.
pub struct FinishEviction {
    pub parent_id: Id,
    /// The delay before trying to publish its children again.
    pub retry_after_ms: Millis,
}

impl Command for FinishEviction {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run(self.parent_id) else { return Ok(()) };
        let Some(state) = run.deferred_exchange else { return Ok(()) };
        let mut run = Run::clone(&run);
        let due_at = tx.now() + self.retry_after_ms;
        let is_releasing_children =
            run.finalization.is_some_and(|cursor| cursor.phase == FinalizationPhase::ReleaseQueued);
        // Children that were released from the exchange reach their queues only through
        // `ExchangeTask::Drain`, so the state is kept once any may have been.
        let new_state = if run.is_finalized() {
            DeferredExchangeState { due_at: 0, is_leased: false, ..state }
        } else if is_releasing_children {
            DeferredExchangeState { due_at, is_leased: false, ..state }
        } else {
            tx.delete_record(RecordKind::DeferredExchange.to_key(run.id));
            DeferredExchangeState { due_at, ..DeferredExchangeState::default() }
        };
        set_exchange_state(tx, &mut run, Some(new_state));
        tx.write_run(run);
        Ok(())
    }
}
