//! Fires the timers that are due.

use std::sync::Arc;

use futures_util::future::join_all;
use runtree_core::{
    lifecycle::FireTimer,
    schema::{Index, decode_entry_run_ids, decode_entry_time},
    suspension::NOTIFY_WAITERS_DUE_AT,
};

use super::{MaintenanceTask, read_due_entries, waiters::notify_waiters};
use crate::{Result, engine::Engine};

/// Bounds the commands that one iteration sends to a shard.
const MAX_TIMERS_PER_SHARD: usize = 512;

pub(super) struct TimerTask {
    pub engine: Arc<Engine>,
}

impl MaintenanceTask for TimerTask {
    const NAME: &str = "firing timers";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        let (entries, next_poll_at) =
            read_due_entries(engine, Index::Timers, MAX_TIMERS_PER_SHARD).await?;
        if entries.is_empty() {
            engine.wakeups.timers.sleep_until(&engine.clock, next_poll_at).await;
        }
        let (ended_entries, entries): (Vec<_>, Vec<_>) = entries
            .into_iter()
            .partition(|(_, entry)| decode_entry_time(entry) == NOTIFY_WAITERS_DUE_AT);
        let ended_ids =
            ended_entries.iter().flat_map(|(_, entry)| decode_entry_run_ids(entry)).collect();
        let commits = entries
            .into_iter()
            .map(|(shard, entry)| engine.committer.commit_command(shard, FireTimer(entry)));
        let (results, waiters_result) =
            tokio::join!(join_all(commits.collect::<Vec<_>>()), notify_waiters(engine, ended_ids));
        results.into_iter().chain([waiters_result]).collect()
    }
}
