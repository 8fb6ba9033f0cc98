//! Finds the deadlocks whose victim is suspended, and so has no worker that would find them.
//!
//! Each wait that may complete a cycle requests one check, so idle runs cause no reads.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use runtree_core::{
    schema::{Index, decode_entry_run_ids},
    suspension::WakeDeadlockVictim,
    to_millis,
    transaction::RemoveIndexEntry,
};

use super::{MaintenanceTask, read_due_entries};
use crate::{
    Result,
    engine::Engine,
    services::{catalog::Catalog, deadlock::read_wait_graph},
};

/// Bounds the runs from which one iteration traverses the graph, for each shard.
const MAX_CHECKS_PER_SHARD: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct DeadlockTask {
    pub engine: Arc<Engine>,
    pub catalog: Arc<Catalog>,
}

impl MaintenanceTask for DeadlockTask {
    const NAME: &str = "checking suspended runs for deadlocks";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        let (entries, next_poll_at) =
            read_due_entries(engine, Index::DeadlockChecks, MAX_CHECKS_PER_SHARD).await?;
        if entries.is_empty() {
            let next_poll_at = next_poll_at.max(engine.clock.now() + to_millis(POLL_INTERVAL));
            engine.wakeups.deadlock_checks.sleep_until(&engine.clock, next_poll_at).await;
            return Ok(());
        }
        let run_ids =
            Vec::from_iter(entries.iter().flat_map(|(_, entry)| decode_entry_run_ids(entry)));
        let graph = read_wait_graph(&engine.reader, &self.catalog, &run_ids).await?;
        let victim_ids = graph
            .find_deadlocks(&graph.list_suspended_ids())
            .into_iter()
            .map(|deadlock| deadlock.victim);
        let committer = &engine.committer;
        try_join_all(Vec::from_iter(
            victim_ids.map(|id| committer.commit_command(id.shard(), WakeDeadlockVictim(id))),
        ))
        .await?;
        let remove_entry = |(shard, entry)| {
            committer.commit_command(shard, RemoveIndexEntry(Index::DeadlockChecks, entry))
        };
        try_join_all(Vec::from_iter(entries.into_iter().map(remove_entry))).await?;
        Ok(())
    }
}
