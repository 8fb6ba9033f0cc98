//! The transitions to `Scheduled` and `Pending`.

use crate::{
    limiter,
    schema::Run,
    suspension::clear_suspension,
    transaction::Transaction,
    types::{Millis, Status},
};

/// Makes `run` pending, or schedules that for `delay_ms` from now. The caller must write the run.
pub(crate) fn schedule_run(tx: &mut Transaction, run: &mut Run, delay_ms: Millis) {
    clear_suspension(tx, run);
    if delay_ms > 0 {
        let due_at = tx.now() + delay_ms;
        run.status = Status::Scheduled;
        run.due_at = due_at;
        limiter::set_ready_time(run, due_at);
        tx.add_timer(due_at, run.id);
        return;
    }
    run.make_pending(tx.now());
    if !run.metadata().is_manual {
        limiter::enqueue_run(tx, run);
    } else if let Some(deadline) = get_manual_deadline(run) {
        tx.add_timer(deadline, run.id);
    }
}

/// Returns when a pending manual `run` times out, if it has a timeout.
pub(super) fn get_manual_deadline(run: &Run) -> Option<Millis> {
    let timeout_ms = run.timeout_ms?;
    (run.metadata().is_manual && run.status == Status::Pending).then_some(run.due_at + timeout_ms)
}
