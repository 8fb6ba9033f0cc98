//! Decides when all work is complete, and checks the state at that time.

use runtree_core::{
    SHARD_COUNT,
    schema::{
        Counter, Index, Item, RETAINED_BYTES_COUNTER, RecordKind, decode_record,
        estimate_retained_bytes,
    },
};

use super::describe_run;
use crate::{Simulation, workload::WORKFLOW_INBOX};

fn list_stored_items(simulation: &Simulation) -> Vec<Item> {
    simulation
        .store
        .lock()
        .list_records(RecordKind::InboxItem)
        .map(|record| decode_record(record).unwrap())
        .collect()
}

/// Describes each run, item, exchange and index entry that has yet to be completed or cleaned up.
pub fn list_unfinished_work(simulation: &Simulation) -> Vec<String> {
    let mut unfinished_work: Vec<_> = simulation
        .oracle
        .lock()
        .runs
        .values()
        .filter(|run| !run.is_cleanup_complete())
        .map(describe_run)
        .collect();
    // Items stay in `feed` after its flow is cancelled.
    let must_be_consumed = |item: &&Item| !["feed", WORKFLOW_INBOX].contains(&&*item.inbox);
    for item in list_stored_items(simulation).iter().filter(must_be_consumed) {
        unfinished_work.push(format!("item {}", item.value));
    }
    let broker = simulation.broker.lock();
    let undrained_exchanges =
        broker.deferred_messages.keys().filter(|parent| !broker.drained_exchanges.contains(parent));
    unfinished_work
        .extend(undrained_exchanges.map(|parent| format!("the deferred exchange of {parent}")));
    let store = simulation.store.lock();
    let transient_indexes = [
        Index::Outbox,
        Index::ClaimedAttempts,
        Index::DeferredExchanges,
        Index::LimiterWaitQueues,
        Index::Waiters,
        Index::RestartableRuns,
        Index::DeadlockChecks,
    ];
    let entries = store
        .entries
        .iter()
        .filter(|((index, _), entries)| transient_indexes.contains(index) && !entries.is_empty());
    unfinished_work.extend(
        entries.map(|((index, _), entries)| format!("{} entries in {index:?}", entries.len())),
    );
    let permission_count = store.list_records(RecordKind::ClaimPermission).count();
    // Each worker has one claim permission in each shard.
    if permission_count != usize::from(SHARD_COUNT) * store.list_records(RecordKind::Worker).count()
    {
        unfinished_work.push(format!("{permission_count} claim permissions"));
    }
    unfinished_work
}

/// Checks the invariants of the final state.
pub fn check_final_state(simulation: &Simulation, is_complete: bool) {
    let unfinished_work = list_unfinished_work(simulation);
    let stored_items = list_stored_items(simulation);
    let store = simulation.store.lock();
    let mut oracle = simulation.oracle.lock();
    check_invariant!(
        oracle,
        is_complete,
        "the simulation timed out with unfinished work: {}",
        unfinished_work.join(", ")
    );
    let mut counts = store.counts.clone();
    for run in oracle.runs.clone().values().filter(|_| is_complete) {
        oracle.check_queue_condition(run);
        oracle.check_flow(run);
        oracle.check_at_most_once(run);
        let is_deadlock_victim =
            run.error.as_ref().is_some_and(|error| error.message.contains("deadlock"));
        check_invariant!(
            oracle,
            simulation.allows_cycles || !is_deadlock_victim,
            "{} has a false deadlock error: {:?}",
            describe_run(run),
            run.error
        );
        if !oracle.is_deleted(run.id) {
            *counts.entry(RETAINED_BYTES_COUNTER).or_default() -=
                estimate_retained_bytes(run) as i64;
        }
        *counts.entry(Counter::for_run(run).encode(&run.activity)).or_default() -= 1;
    }
    for item in &stored_items {
        *counts.entry(item.get_partition().encode_counter(&item.inbox)).or_default() -= 1;
    }
    counts.retain(|name, count| {
        *count != 0
            && Counter::decode(name).is_none_or(|(counter, _)| counter != Counter::DurationSum)
    });
    if is_complete {
        oracle.check_triggers(&stored_items);
        check_invariant!(
            oracle,
            counts.is_empty(),
            "the counters differ from their expected values by {counts:?}"
        );
    }
}
