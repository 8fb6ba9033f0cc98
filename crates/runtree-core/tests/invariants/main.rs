//! The invariants of the state machine, checked after every step of seeded random histories.

mod model;
mod store;

use std::collections::{BTreeMap, BTreeSet};

use model::{ChildRelation, Model, RECOVERIES, RETRIES, Step};
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use runtree_core::{
    ChildKind, FailureKind, Id, Run, Status, When,
    limits::IDEMPOTENCY_KEY_TTL_MS,
    retention::DeleteRuns,
    schema::{
        Counter, Index, OutboxEntry, RETAINED_BYTES_COUNTER, RecordKind, decode_claim_entry,
        encode_timed_entry, estimate_retained_bytes,
    },
};
use store::{MemoryStore, PROCESS_COUNT};

fn build_step_strategy() -> impl Strategy<Value = Step> {
    let selector = || 0..64usize;
    let when = || select(&[When::Success, When::Failure, When::Always][..]);
    let kind = select(&[ChildKind::Start, ChildKind::Call, ChildKind::Queue][..]);
    // 35 children fill more than one page.
    let child_count = prop_oneof![60 => Just(1), 8 => Just(3), 1 => Just(35)];
    let submit = (proptest::option::of(0..2u8), 0..3u8, any::<bool>());
    let spawn = (selector(), kind, when(), 0..2u8, child_count, proptest::bool::weighted(0.1));
    prop_oneof![
        2 => submit.prop_map(|(key, input_size, is_delayed)| {
            Step::Submit { key, input_size, is_delayed }
        }),
        8 => selector().prop_map(Step::Claim),
        14 => spawn.prop_map(|(selector, kind, when, input_size, child_count, is_detached)| {
            let relation = ChildRelation { kind, when, is_detached };
            Step::Spawn { selector, relation, input_size, child_count }
        }),
        1 => (selector(), when()).prop_map(|(selector, when)| Step::QueueAfter(selector, when)),
        2 => (selector(), any::<bool>()).prop_map(|(selector, is_waiting)| {
            Step::SetWaiting(selector, is_waiting)
        }),
        3 => selector().prop_map(Step::Succeed),
        3 => selector().prop_map(Step::Fail),
        1 => selector().prop_map(Step::StopAttempt),
        1 => selector().prop_map(Step::Cancel),
        1 => Just(Step::CrashWorker),
        4 => selector().prop_map(Step::FireTimer),
        1 => selector().prop_map(Step::Republish),
        2 => selector().prop_map(Step::ProcessExchange),
        1 => selector().prop_map(Step::SendReplies),
    ]
}

/// Executes `step` and checks the safety invariants. Returns `None` if it had nothing to act on.
fn execute_checked_step(model: &mut Model, step: Step) -> Option<()> {
    let previous_runs = model.store.runs.clone();
    model.execute_step(step)?;
    if let Some((run_id, attempt)) = model.acting_attempt {
        let previous = &previous_runs[&run_id];
        let was_current = previous.status == Status::Running && previous.attempt == attempt;
        assert!(was_current || previous_runs == model.store.runs, "a stale attempt changed a run");
    }
    for run in model.store.runs.values() {
        let previous = previous_runs.get(&run.id);
        if previous == Some(run) {
            continue;
        }
        assert_valid_transition(previous, run);
        if previous.is_none_or(|previous| previous.status == Status::Deferred) {
            assert_valid_release(model, run);
        }
    }
    assert_unfinished_runs_are_indexed(&model.store);
    assert_counters_are_exact(&model.store);
    Some(())
}

/// Checks the retry and recovery bounds, and that an outcome never changes.
fn assert_valid_transition(previous: Option<&Run>, run: &Run) {
    assert!(run.failure_count <= RETRIES.attempts && run.worker_loss_count <= RECOVERIES + 1);
    let is_lost = run.error.as_ref().is_some_and(|error| error.kind == FailureKind::WorkerLost);
    assert!(!is_lost || run.worker_loss_count > RECOVERIES);
    let Some(previous) = previous else { return };
    assert!(run.attempt >= previous.attempt);
    assert!(
        !previous.is_waiting || run.worker_loss_count == previous.worker_loss_count,
        "losing the worker during a wait consumed a recovery"
    );
    assert!(
        run.status != Status::Deferred || previous.status == Status::Deferred,
        "a released run was deferred again"
    );
    if previous.status.is_final() {
        let get_outcome = |run: &Run| {
            (run.status, run.output.clone(), run.error.clone(), run.ended_at, run.attempt)
        };
        assert_eq!(get_outcome(previous), get_outcome(run));
    } else if previous.is_cancel_requested && run.status.is_final() {
        assert_eq!(run.status, Status::Cancelled);
    }
}

fn have_calls_ended(store: &MemoryStore, parent_id: Id) -> bool {
    store
        .iter_calls(parent_id)
        .all(|call| call.status.is_final() && have_calls_ended(store, call.id))
}

/// Checks that a queued `run`, which is new or was deferred until this step, leaves that status
/// only after its parent's call tree has ended, and according to its condition.
fn assert_valid_release(model: &Model, run: &Run) {
    let Some(parent_ref) = run.parent else { return };
    let Some(when) = parent_ref.when else { return };
    if run.status == Status::Deferred || model.cancelled_run_ids.contains(&run.id) {
        return;
    }
    let parent = &model.store.runs[&parent_ref.id];
    assert!(
        parent.status.is_final() && have_calls_ended(&model.store, parent.id),
        "a queued child was released before its parent's call tree ended"
    );
    let should_run = match (when, parent.status) {
        (When::Success, Status::Succeeded) => {
            model.requesting_attempts[&run.id].is_none_or(|attempt| attempt == parent.attempt)
        }
        (When::Failure, Status::Failed | Status::Cancelled) | (When::Always, _) => true,
        _ => false,
    };
    assert_eq!(run.status, if should_run { Status::Pending } else { Status::Skipped });
}

/// Checks that each unfinished run is in the index through which a background task would find it.
fn assert_unfinished_runs_are_indexed(store: &MemoryStore) {
    let outbox_runs: BTreeSet<_> = store
        .list_entries(Index::Outbox)
        .iter()
        .flat_map(|entry| OutboxEntry::decode(entry).unwrap().runs)
        .collect();
    let claimed_attempts: BTreeSet<_> = store
        .list_entries(Index::ClaimedAttempts)
        .iter()
        .flat_map(|entry| decode_claim_entry(entry))
        .collect();
    for run in store.runs.values() {
        let is_indexed = match run.status {
            Status::Pending => outbox_runs.contains(&(run.id, run.dispatch_number)),
            Status::Running => claimed_attempts.contains(&(run.id, run.attempt)),
            Status::Scheduled => {
                store.entries.contains(&(Index::Timers, encode_timed_entry(run.due_at, &[run.id])))
            }
            _ => true,
        };
        assert!(is_indexed, "no index entry refers to {run:?}");
    }
}

fn assert_counters_are_exact(store: &MemoryStore) {
    let mut counters = store.counters.clone();
    let retained_bytes: u64 = store.runs.values().map(estimate_retained_bytes).sum();
    assert_eq!(counters.remove(&RETAINED_BYTES_COUNTER).unwrap_or(0), retained_bytes as i64);

    // For each (status, is_waiting), the counters' total minus the actual number of runs.
    let mut differences = BTreeMap::<_, i64>::new();
    for (name, value) in &counters {
        let (counter, _activity) = Counter::decode(name).unwrap();
        let group = match counter {
            Counter::Runs(status) | Counter::DurationBucket(status, _) => (status as u8, false),
            Counter::Waiting | Counter::Suspended => (Status::Running as u8, true),
            Counter::Throttled | Counter::PendingManual | Counter::ReplayMismatch => {
                (Status::Pending as u8, false)
            }
            Counter::DurationSum => continue,
        };
        *differences.entry(group).or_default() += value;
    }
    for run in store.runs.values() {
        *differences.entry((run.status as u8, run.is_waiting)).or_default() -= 1;
    }
    // The counters of ended runs are cumulative, so they remain once the runs have been deleted.
    let is_exact = differences.values().all(|difference| *difference == 0);
    assert!(store.runs.is_empty() || is_exact, "{differences:?}");
}

/// Repeats `steps` until none of them has anything to act on.
fn execute_until_idle(model: &mut Model, steps: &[Step]) {
    let mut has_progressed = true;
    while has_progressed {
        has_progressed = false;
        for step in steps {
            has_progressed |= execute_checked_step(model, *step).is_some();
        }
    }
}

/// Checks liveness: once the faults stop, every run ends, sends its replies and can be deleted.
fn assert_all_runs_end(model: &mut Model) {
    model.store.duplicates_commands = false;
    model.store.process_index = 0;
    execute_until_idle(model, &[Step::FireTimer(0)]);
    for run_id in &model.cancelled_run_ids {
        assert_cancellation_propagated(&model.store, *run_id);
    }
    for _ in 0..100 {
        model.store.now += 60_000;
        let steps = [Step::FireTimer(0), Step::Claim(0), Step::Succeed(0), Step::SendReplies(0)];
        execute_until_idle(model, &steps);
        for _ in model.store.list_entries(Index::DeferredExchanges) {
            execute_checked_step(model, Step::ProcessExchange(0));
        }
        if model.store.runs.values().all(Run::is_deletable)
            && model.queues_awaiting_reply.is_empty()
        {
            break;
        }
    }
    assert!(model.queues_awaiting_reply.is_empty(), "a publisher received no reply");

    let child_counts: Vec<_> =
        model.store.runs.values().map(|run| (run.id, run.children.count())).collect();
    for (run_id, child_count) in &child_counts {
        assert_eq!(model.store.iter_children(*run_id).count(), *child_count as usize);
    }
    let command =
        DeleteRuns { runs: child_counts, root_id: Id::default(), expected_dependent_count: 0 };
    assert!(model.store.execute_command(&command).unwrap(), "a run never ended");
}

/// Checks that no record or index entry leaks once the runs are deleted and their keys have
/// expired.
fn assert_store_becomes_empty(model: &mut Model) {
    model.store.now += IDEMPOTENCY_KEY_TTL_MS;
    execute_until_idle(model, &[Step::FireTimer(0), Step::Claim(0)]);
    model.execute_step(Step::CrashWorker);
    assert!(model.store.records.keys().map(|key| key.kind).eq([RecordKind::ClaimPermission]));
    for (index, _) in &model.store.entries {
        assert!(matches!(index, Index::Created | Index::CreatedByActivity), "{index:?}");
    }
}

fn assert_cancellation_propagated(store: &MemoryStore, run_id: Id) {
    let run = &store.runs[&run_id];
    if !run.status.is_final() {
        assert!(run.status == Status::Running && run.is_cancel_requested);
        return;
    }
    for child in store.iter_children(run_id) {
        let is_detached = child.root_id.is_none();
        if !is_detached && child.parent.unwrap().child_kind != ChildKind::Queue {
            assert_cancellation_propagated(store, child.id);
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn invariants_hold_in_any_history(
        history in prop::collection::vec(
            (build_step_strategy(), 0..PROCESS_COUNT, proptest::bool::weighted(0.15)),
            0..120,
        ),
    ) {
        let mut model = Model::new();
        let first_step = Step::Submit { key: None, input_size: 0, is_delayed: false };
        execute_checked_step(&mut model, first_step);
        for (step, process_index, duplicates_commands) in history {
            model.store.process_index = process_index;
            model.store.duplicates_commands = duplicates_commands;
            execute_checked_step(&mut model, step);
        }
        assert_all_runs_end(&mut model);
        assert_store_becomes_empty(&mut model);
    }
}
