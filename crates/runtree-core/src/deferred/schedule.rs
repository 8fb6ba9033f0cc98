//! Schedules work on a run's deferred exchange.

use crate::{
    schema::{DeferredExchangeState, Index, Run, encode_timed_entry},
    transaction::Transaction,
    types::Millis,
};

/// Replaces the exchange state of `run`, and its `DeferredExchanges` entry.
pub(super) fn set_exchange_state(
    tx: &mut Transaction,
    run: &mut Run,
    new_state: Option<DeferredExchangeState>,
) {
    if let Some(old_state) = run.deferred_exchange {
        tx.remove_entry(Index::DeferredExchanges, encode_timed_entry(old_state.due_at, &[run.id]));
    }
    if let Some(new_state) = new_state {
        tx.add_entry(Index::DeferredExchanges, encode_timed_entry(new_state.due_at, &[run.id]));
    }
    run.deferred_exchange = new_state;
}

/// Schedules the publication of a child that `parent` has just queued, `park_after_ms` from now at
/// the latest. If the exchange is leased, releasing the lease schedules it.
pub(crate) fn schedule_publish(tx: &mut Transaction, parent: &mut Run, park_after_ms: Millis) {
    let due_at = tx.now() + park_after_ms;
    if parent.deferred_exchange.is_none_or(|state| !state.is_leased && due_at < state.due_at) {
        let state =
            DeferredExchangeState { due_at, ..parent.deferred_exchange.unwrap_or_default() };
        set_exchange_state(tx, parent, Some(state));
    }
}

/// Schedules the immediate drain of the exchange of a finalized `run`, or clears its state if no
/// child was published. If the exchange is leased, releasing the lease schedules it.
pub(crate) fn schedule_drain(tx: &mut Transaction, run: &mut Run) {
    if let Some(state) = run.deferred_exchange
        && !state.is_leased
    {
        let new_state =
            (state.published_count > 0).then_some(DeferredExchangeState { due_at: 0, ..state });
        set_exchange_state(tx, run, new_state);
    }
}
