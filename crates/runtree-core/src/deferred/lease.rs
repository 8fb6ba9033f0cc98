//! The lease under which a coordinator publishes to a deferred exchange or drains it.

use std::sync::Arc;

use super::schedule::set_exchange_state;
use crate::{
    schema::{DeferredExchangeState, Record, RecordKind, Run},
    transaction::{Command, Transaction},
    types::{Id, Millis, Problem},
};

/// Acquires the lease on a run's deferred exchange, if there is work to do on it.
pub struct AcquireExchangeLease {
    pub parent_id: Id,
    /// Publish new children even if they are not due yet.
    pub is_eager: bool,
    /// The limit on deferred exchanges allows one more.
    pub can_declare_exchange: bool,
    pub lease_duration_ms: Millis,
}

/// The work to do on a deferred exchange. The caller has the lease for `Publish` and `Drain`.
#[derive(Debug)]
pub enum ExchangeTask {
    None,
    /// Another coordinator has the lease.
    LeasedElsewhere,
    /// Publish the queued children that `previous_state` does not cover.
    Publish {
        parent: Arc<Run>,
        previous_state: DeferredExchangeState,
    },
    /// Move the released children to their queues, and delete the exchange.
    Drain(Arc<Run>),
}

impl Command for AcquireExchangeLease {
    type Output = ExchangeTask;

    fn apply(&self, tx: &mut Transaction) -> Result<ExchangeTask, Problem> {
        let Some(run) = tx.read_run(self.parent_id) else { return Ok(ExchangeTask::None) };
        let Some(state) = run.deferred_exchange else { return Ok(ExchangeTask::None) };
        if state.due_at > tx.now() {
            if state.is_leased {
                return Ok(ExchangeTask::LeasedElsewhere);
            }
            if !self.is_eager || state.published_count == run.children.queued_count {
                return Ok(ExchangeTask::None);
            }
        }
        let mut run = Run::clone(&run);
        let due_at = tx.now() + self.lease_duration_ms;
        if run.is_finalized() {
            let leased_state = DeferredExchangeState { due_at, is_leased: true, ..state };
            set_exchange_state(tx, &mut run, Some(leased_state));
            return Ok(ExchangeTask::Drain(tx.write_run(run)));
        }
        if state.published_count == 0 && !self.can_declare_exchange {
            set_exchange_state(tx, &mut run, Some(DeferredExchangeState { due_at, ..state }));
            tx.write_run(run);
            return Ok(ExchangeTask::None);
        }
        let leased_state = DeferredExchangeState {
            due_at,
            is_leased: true,
            published_until_index: run.children.count(),
            published_count: run.children.queued_count,
        };
        set_exchange_state(tx, &mut run, Some(leased_state));
        tx.write_record(RecordKind::DeferredExchange.to_key(run.id), Record::Marker);
        Ok(ExchangeTask::Publish { parent: tx.write_run(run), previous_state: state })
    }
}

/// Releases the lease on a run's deferred exchange. The output is whether the exchange should still
/// exist.
pub struct ReleaseExchangeLease {
    pub parent_id: Id,
    /// The exchange was drained and deleted.
    pub is_drained: bool,
    /// The delay before publishing children that were queued during the lease.
    pub park_after_ms: Millis,
    /// The delay before checking that the broker still has the published children.
    pub check_after_ms: Millis,
}

impl Command for ReleaseExchangeLease {
    type Output = bool;

    fn apply(&self, tx: &mut Transaction) -> Result<bool, Problem> {
        let Some(run) = tx.read_run(self.parent_id) else { return Ok(false) };
        let Some(state) = run.deferred_exchange else { return Ok(false) };
        let mut run = Run::clone(&run);
        if self.is_drained {
            set_exchange_state(tx, &mut run, None);
            tx.delete_record(RecordKind::DeferredExchange.to_key(run.id));
        } else {
            let due_at = if run.is_finalized() {
                0
            } else if state.published_count < run.children.queued_count {
                tx.now() + self.park_after_ms
            } else {
                tx.now() + self.check_after_ms
            };
            let new_state = DeferredExchangeState { due_at, is_leased: false, ..state };
            set_exchange_state(tx, &mut run, Some(new_state));
        }
        tx.write_run(run);
        Ok(!self.is_drained)
    }
}
