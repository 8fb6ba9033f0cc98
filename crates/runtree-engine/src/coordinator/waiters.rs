//! Notifies the suspended runs that wait for runs which have ended.

use futures_util::future::try_join_all;
use runtree_core::{
    Id,
    schema::{Index, IndexScan, decode_waiter_entry},
    suspension::{EndNotice, NotifyWaiter, RemoveWaiters},
};

use crate::{Result, engine::Engine};

/// The waiters of one run that are notified at a time. Its timer remains until all have been.
const PAGE_SIZE: usize = 512;

pub(super) async fn notify_waiters(engine: &Engine, ended_ids: Vec<Id>) -> Result<()> {
    if ended_ids.is_empty() {
        return Ok(());
    }
    let build_scan = |id: &Id| IndexScan::new(id.shard(), Index::Waiters, id.as_bytes(), PAGE_SIZE);
    let scans = Vec::from_iter(ended_ids.iter().map(build_scan));
    let (pages, runs) = tokio::try_join!(
        engine.store.scan_indexes(&scans),
        engine.reader.read_intact_runs(&ended_ids)
    )?;
    let committer = &engine.committer;
    let mut notifications = Vec::new();
    for ((id, run), entries) in ended_ids.iter().zip(runs).zip(&pages) {
        let notice = EndNotice::new(*id, run.as_deref());
        for waiter_id in entries.iter().filter_map(|entry| decode_waiter_entry(entry)) {
            notifications.push(
                committer.commit_command(waiter_id.shard(), NotifyWaiter { waiter_id, notice }),
            );
        }
    }
    try_join_all(notifications).await?;
    let remove_waiters = |(target_id, entries): (Id, Vec<_>)| {
        let is_last_page = entries.len() < PAGE_SIZE;
        committer
            .commit_command(target_id.shard(), RemoveWaiters { target_id, entries, is_last_page })
    };
    try_join_all(Vec::from_iter(ended_ids.into_iter().zip(pages).map(remove_waiters))).await?;
    Ok(())
}
