//! Records progress, and adds a batch's progress to its target run.

use crate::{
    schema::Run,
    transaction::Transaction,
    types::{Progress, Status},
};

fn get_failed_count(progress: &Progress) -> u64 {
    progress.failed.unwrap_or(0)
}

/// Sets the progress of `run`. The counts of a batch never decrease, even when a new attempt starts
/// again from its first item, and each increase is added to its progress target.
pub(super) fn set_progress(tx: &mut Transaction, run: &mut Run, reported: Progress) {
    if !run.kind().is_batch() {
        run.progress = Some(reported);
        return;
    }
    let previous = run.progress.unwrap_or_default();
    let done_delta = reported.done.saturating_sub(previous.done);
    let failed_delta = get_failed_count(&reported).saturating_sub(get_failed_count(&previous));
    run.progress = Some(Progress {
        done: previous.done + done_delta,
        total: reported.total,
        failed: Some(get_failed_count(&previous) + failed_delta),
    });
    if let Some(target_id) = run.get_progress_target_id()
        && let Some(target) = tx.read_run(target_id)
    {
        let mut target = Run::clone(&target);
        add_progress(&mut target, Progress::new(done_delta, 0, Some(failed_delta)));
        tx.write_run(target);
    }
}

/// Adds the item counts of `batch_progress` to those of `flow_run`.
pub(super) fn add_progress(flow_run: &mut Run, batch_progress: Progress) {
    let totals = flow_run.progress.get_or_insert_default();
    totals.done += batch_progress.done;
    totals.failed = Some(get_failed_count(totals) + get_failed_count(&batch_progress));
}

/// Counts the call at `child_index` of an ended batch, if the batch's attempt stopped before it
/// reported that call. Does nothing for another kind of `run`.
pub(super) fn add_unreported_call_to_progress(
    tx: &mut Transaction,
    run: &mut Run,
    child_index: u32,
    child_status: Status,
) {
    if !run.kind().is_batch() {
        return;
    }
    let mut progress = run.progress.unwrap_or_default();
    let failed_count = get_failed_count(&progress);
    let was_reported = u64::from(child_index) < progress.done + failed_count;
    // Calls are sequential, so only the last can have been cancelled together with the batch.
    let was_interrupted =
        child_status == Status::Cancelled && child_index + 1 == run.children.count();
    if was_reported || was_interrupted {
        return;
    }
    if child_status == Status::Succeeded {
        progress.done += 1;
    } else {
        progress.failed = Some(failed_count + 1);
    }
    progress.total = progress.total.max(u64::from(child_index) + 1);
    set_progress(tx, run, progress);
}
