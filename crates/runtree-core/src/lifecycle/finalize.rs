//! The only path by which a run ends, and the finalization of its children that follows.
//!
//! Finalization goes through each [`FinalizationPhase`]. One commit processes a bounded number of
//! one run's children, and sets timers to continue with the remaining children and with
//! descendants.

use std::{ops::Range, sync::Arc};

use super::{
    hooks::queue_hook,
    payload::store_input,
    progress::add_unreported_call_to_progress,
    schedule::{get_manual_deadline, schedule_run},
};
use crate::{
    deferred, limiter, reply,
    schema::{
        ChildList, ChildRef, FinalizationCursor, FinalizationPhase, Index, OutboxEntry, Record,
        RecordKind, Run, encode_timed_entry,
    },
    suspension::{clear_suspension, schedule_waiter_notification},
    transaction::Transaction,
    types::{ChildKind, Id, Millis, Status, When},
};

/// The pages of children that one phase may process in one commit, which bounds the commit's size.
const MAX_PAGES_PER_COMMIT: u32 = 16;
/// The due time of a timer that resumes finalization. It is constant, so that a run has at most one
/// such timer, and it sorts before every other timer.
pub(super) const FINALIZATION_DUE_AT: Millis = 0;

/// What is known about the calls of a run that is ending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallState {
    /// The call tree of every call is complete, so no call needs to be read.
    Complete,
    Unknown,
}

/// Ends `run` with `status`, finalizes as many children as one commit allows, and writes it.
pub(crate) fn end_run(
    tx: &mut Transaction,
    mut run: Run,
    status: Status,
    call_state: CallState,
) -> Arc<Run> {
    set_final_status(tx, &mut run, status, call_state);
    finalize_children(tx, run)
}

/// Cancels `run`, leaving its descendants to finalization.
pub(super) fn request_cancellation(tx: &mut Transaction, run: &Run) {
    if run.is_cancel_requested || (run.status.is_final() && run.children.count() == 0) {
        return;
    }
    let mut run = run.clone();
    run.is_cancel_requested = true;
    if run.status == Status::Running && !run.is_suspended() {
        tx.request_attempt_stop(run.id);
    } else if run.status.is_final() {
        run.finalization = Some(FinalizationCursor::at_start_of(FinalizationPhase::CancelChildren));
    } else {
        set_final_status(tx, &mut run, Status::Cancelled, CallState::Unknown);
    }
    write_with_timers(tx, run);
}

/// Continues the finalization of a run, if it has any left. Returns the run, if it exists.
pub(super) fn resume_finalization(tx: &mut Transaction, run_id: Id) -> Option<Arc<Run>> {
    let run = tx.read_run(run_id)?;
    if run.finalization.is_none() {
        return Some(run);
    }
    tx.remove_timer(FINALIZATION_DUE_AT, run_id);
    let was_call_tree_complete = run.is_call_tree_complete();
    let run = finalize_children(tx, Run::clone(&run));
    if !was_call_tree_complete && run.is_call_tree_complete() {
        wake_caller(tx, &run);
    }
    Some(run)
}

/// Gives `run` its final `status`, and sets the cursor at which its finalization starts.
fn set_final_status(tx: &mut Transaction, run: &mut Run, status: Status, call_state: CallState) {
    if run.status == Status::Scheduled {
        tx.remove_timer(run.due_at, run.id);
    } else if let Some(deadline) = get_manual_deadline(run) {
        tx.remove_timer(deadline, run.id);
    }
    limiter::leave_limiters(tx, run);
    clear_suspension(tx, run);
    schedule_waiter_notification(tx, run);
    if run.is_blocked_by_mismatch() {
        run.metadata_mut().mismatch = None;
    }
    if status != Status::Succeeded
        && let Some(hook) = run.get_failure_hook()
    {
        queue_hook(tx, run, hook);
    }
    run.end_idle_interval(tx.now());
    run.status = status;
    run.ended_at = Some(tx.now());
    if let Some(index) = Index::for_status(status) {
        tx.add_entry(index, encode_timed_entry(run.created_at, &[run.id]));
    }
    run.finalization = get_first_phase(run, call_state).map(FinalizationCursor::at_start_of);
    reply::schedule_replies(tx, run);
    tx.notify_run(run.id);
}

fn get_first_phase(run: &Run, call_state: CallState) -> Option<FinalizationPhase> {
    let has_runs_to_await = (run.children.call_count > 0 && call_state == CallState::Unknown)
        || !run.get_awaited_run_ids().is_empty();
    if has_runs_to_await || (run.is_cancel_requested && run.children.count() > 0) {
        Some(FinalizationPhase::CancelChildren)
    } else if run.children.queued_count > 0 {
        Some(FinalizationPhase::ReleaseQueued)
    } else {
        None
    }
}

fn get_next_phase(run: &Run, completed_phase: FinalizationPhase) -> Option<FinalizationPhase> {
    let has_runs_to_await = run.children.call_count > 0 || !run.get_awaited_run_ids().is_empty();
    match completed_phase {
        FinalizationPhase::CancelChildren if has_runs_to_await => {
            Some(FinalizationPhase::AwaitCalls)
        }
        FinalizationPhase::CancelChildren | FinalizationPhase::AwaitCalls
            if run.children.queued_count > 0 =>
        {
            Some(FinalizationPhase::ReleaseQueued)
        }
        _ => None,
    }
}

/// Writes `run`, with timers for its remaining finalization and for the runs that are awaiting it.
fn write_with_timers(tx: &mut Transaction, run: Run) -> Arc<Run> {
    if run.finalization.is_some() {
        tx.add_timer(FINALIZATION_DUE_AT, run.id);
    }
    if run.is_call_tree_complete() {
        // A caller that awaits an unfinished call has cancelled it, so other calls wake no caller.
        if run.is_cancel_requested {
            wake_caller(tx, &run);
        }
        if let Some(awaiting_id) = run.get_streaming_flow_id()
            && tx.read_run(awaiting_id).is_some_and(|awaiting| awaiting.finalization.is_some())
        {
            tx.add_timer(FINALIZATION_DUE_AT, awaiting_id);
        }
    }
    tx.write_run(run)
}

/// Has the finalization of the run that called `run` resumed.
fn wake_caller(tx: &mut Transaction, run: &Run) {
    if let Some(parent) = run.parent
        && parent.child_kind == ChildKind::Call
    {
        tx.add_timer(FINALIZATION_DUE_AT, parent.id);
    }
}

/// Advances the finalization of `run` as far as one commit allows, and writes it.
fn finalize_children(tx: &mut Transaction, mut run: Run) -> Arc<Run> {
    while let Some(FinalizationCursor { phase, next_child_index }) = run.finalization {
        if phase == FinalizationPhase::AwaitCalls && has_incomplete_awaited_run(tx, &run) {
            // No timer is needed: each awaited run wakes this one when its call tree is complete.
            return tx.write_run(run);
        }
        // Running children may be writing, so each one that is read can cause a conflict.
        let page_count =
            if phase == FinalizationPhase::CancelChildren { 1 } else { MAX_PAGES_PER_COMMIT };
        let end_page = next_child_index / ChildList::PAGE_SIZE + page_count;
        let end_index = (end_page * ChildList::PAGE_SIZE).min(run.children.count());
        for (child_index, child_ref) in read_child_refs(tx, &run, next_child_index..end_index) {
            if !is_child_in_phase(&run, child_ref, phase) {
                continue;
            }
            let Some(child) = tx.read_run(child_ref.id) else { continue };
            match phase {
                FinalizationPhase::CancelChildren => {
                    if run.is_cancel_requested || !child.status.is_final() {
                        request_cancellation(tx, &child);
                    }
                }
                FinalizationPhase::AwaitCalls if !child.is_call_tree_complete() => {
                    // No timer is needed: the call wakes this run when its call tree is complete.
                    run.finalization =
                        Some(FinalizationCursor { phase, next_child_index: child_index });
                    return tx.write_run(run);
                }
                FinalizationPhase::AwaitCalls => {
                    add_unreported_call_to_progress(tx, &mut run, child_index, child.status);
                }
                FinalizationPhase::ReleaseQueued => {
                    if child.status == Status::Deferred {
                        let is_in_exchange = run
                            .deferred_exchange
                            .is_some_and(|exchange| child_index < exchange.published_until_index);
                        release_queued_child(tx, &run, Run::clone(&child), is_in_exchange);
                    }
                }
            }
        }
        if end_index < run.children.count() {
            run.finalization = Some(FinalizationCursor { phase, next_child_index: end_index });
            break;
        }
        run.finalization = get_next_phase(&run, phase).map(FinalizationCursor::at_start_of);
        if run.finalization.is_none() {
            deferred::schedule_drain(tx, &mut run);
        }
    }
    write_with_timers(tx, run)
}

fn has_incomplete_awaited_run(tx: &mut Transaction, run: &Run) -> bool {
    run.get_awaited_run_ids()
        .iter()
        .any(|run_id| tx.read_run(*run_id).is_some_and(|awaited| !awaited.is_call_tree_complete()))
}

/// Whether `phase` of the finalization of `parent` applies to `child`.
fn is_child_in_phase(parent: &Run, child: ChildRef, phase: FinalizationPhase) -> bool {
    match child.kind {
        ChildKind::Start => {
            phase == FinalizationPhase::CancelChildren
                && parent.is_cancel_requested
                && !child.is_detached
        }
        ChildKind::Call => phase != FinalizationPhase::ReleaseQueued,
        ChildKind::Queue => phase == FinalizationPhase::ReleaseQueued,
    }
}

/// Reads the children of `run` in `indexes`, each with its index. `indexes` must end at the end of
/// a page or of the list.
fn read_child_refs(tx: &mut Transaction, run: &Run, indexes: Range<u32>) -> Vec<(u32, ChildRef)> {
    let mut child_refs = Vec::new();
    for page in indexes.start / ChildList::PAGE_SIZE..indexes.end.div_ceil(ChildList::PAGE_SIZE) {
        let page_children: &[ChildRef] = if page == run.children.full_page_count {
            &run.children.tail
        } else if let Some(Record::Children(children)) =
            tx.read_record(RecordKind::Children.to_page_key(run.id, page))
        {
            children
        } else {
            continue;
        };
        for (index, child_ref) in (page * ChildList::PAGE_SIZE..).zip(page_children) {
            if index >= indexes.start {
                child_refs.push((index, *child_ref));
            }
        }
    }
    child_refs
}

/// Schedules or skips a queued `child` of a `parent` whose call tree is complete, and writes it.
/// `is_in_exchange` says whether its message is in the parent's deferred exchange.
pub(super) fn release_queued_child(
    tx: &mut Transaction,
    parent: &Run,
    mut child: Run,
    is_in_exchange: bool,
) -> Arc<Run> {
    if let Some(input) = child.build_release_input(parent) {
        store_input(tx, &mut child, &input);
    }
    limiter::set_ready_time(&mut child, tx.now());
    if !is_release_condition_met(parent, &child) {
        set_final_status(tx, &mut child, Status::Skipped, CallState::Complete);
    } else if is_in_exchange && child.is_released_from_exchange() {
        // Nothing is published: a coordinator moves its message when it drains the exchange.
        child.make_pending(tx.now());
        tx.add_entry(Index::Outbox, OutboxEntry::for_single_run(&child).encode());
    } else {
        let delay_ms = child.delay_ms;
        schedule_run(tx, &mut child, delay_ms);
    }
    write_with_timers(tx, child)
}

fn is_release_condition_met(parent: &Run, child: &Run) -> bool {
    let Some(parent_ref) = child.parent else { return false };
    let when = parent_ref.when.unwrap_or_default();
    // A success child runs only if the attempt that succeeded has requested it.
    let is_from_earlier_attempt =
        parent_ref.attempt.is_some_and(|attempt| attempt != parent.attempt);
    when.matches(parent.status) && !(when == When::Success && is_from_earlier_attempt)
}
