//! Handles a pending run whose record cannot be decoded.

use std::sync::Arc;

use super::{NewRun, end_run, finalize::CallState};
use crate::{
    schema::Counter,
    transaction::Transaction,
    types::{Failure, FailureKind, Id, Json, Status},
};

/// If the record of the pending run `run_id` is corrupt, replaces it with that of a failed run, so
/// that its waiters return and the other runs in its message proceed.
pub(crate) fn fail_run_if_corrupt(tx: &mut Transaction, run_id: Id, activity: &Arc<str>) {
    let Err(error) = tx.check_run_readable(run_id) else { return };
    let mut run = NewRun::new(run_id, activity.clone(), Json::null()).build_record(tx);
    run.error = Some(Box::new(Failure::new(FailureKind::Error, error.to_string())));
    // The transaction cannot tell which counter a corrupt record was in.
    tx.add_to_counter(Counter::Runs(Status::Pending).encode(activity), -1);
    end_run(tx, run, Status::Failed, CallState::Complete);
}
