//! Restarts the suspended runs that may have timers of their own, while the worker is below half of
//! its `max_waiting`.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use runtree_core::{
    Id, SHARD_COUNT,
    schema::{Index, IndexScan, decode_restartable_entry, encode_restartable_prefix},
    suspension::RestartRun,
};
use tokio::time::{sleep, timeout};

use super::session::Session;
use crate::{Result, error_log::ErrorLogThrottle};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the runs that one poll restarts.
const MAX_RESTART_COUNT: usize = 1_024;

#[derive(PartialEq)]
enum PollOutcome {
    RunsMayRemain,
    NoRuns,
}

pub(super) async fn run_restart_task(session: Arc<Session>) {
    let poll_loop = async {
        let error_log = ErrorLogThrottle::default();
        let idle_interval =
            session.engine().config.get_poll_interval(POLL_INTERVAL) - POLL_INTERVAL;
        loop {
            sleep(POLL_INTERVAL).await;
            let result = restart_runs(&session).await;
            error_log.log_result("restarting suspended runs", &result);
            if result == Ok(PollOutcome::NoRuns) {
                let _ = timeout(idle_interval, session.suspender.restartable_run_added.notified())
                    .await;
            }
        }
    };
    session.draining.run_until_cancelled(poll_loop).await;
}

async fn restart_runs(session: &Session) -> Result<PollOutcome> {
    let (worker, engine) = (&session.worker, session.engine());
    // Usually there are none, which one scan for each shard shows for all activities.
    let build_scan =
        |shard, prefix: &[u8], limit| IndexScan::new(shard, Index::RestartableRuns, prefix, limit);
    let first_scans = Vec::from_iter((0..SHARD_COUNT).map(|shard| build_scan(shard, &[], 1)));
    let first_pages = engine.store.scan_indexes(&first_scans).await?;
    if first_pages.iter().all(Vec::is_empty) {
        return Ok(PollOutcome::NoRuns);
    }
    let spare_count = engine.config.max_waiting.div_ceil(2).saturating_sub(worker.count_waiting());
    let max_count = spare_count.min(MAX_RESTART_COUNT);
    if max_count == 0 || worker.slots.available_permits() == 0 {
        return Ok(PollOutcome::RunsMayRemain);
    }
    let mut scans = Vec::new();
    for (shard, _) in (0..).zip(first_pages).filter(|(_, page)| !page.is_empty()) {
        let prefixes =
            worker.registrations.keys().map(|activity| encode_restartable_prefix(activity));
        scans.extend(prefixes.map(|prefix| build_scan(shard, &prefix, max_count)));
    }
    let entries = engine.store.scan_indexes(&scans).await?.concat().into_iter();
    let mut entries = Vec::from_iter(
        entries.filter_map(|entry| Some((decode_restartable_entry(&entry)?, entry))),
    );
    if let Some(scope) = engine.scope.get() {
        let run_ids = Vec::from_iter(entries.iter().map(|((_, run_id), _)| *run_id));
        let mut runs = engine.reader.read_intact_runs(&run_ids).await?.into_iter();
        entries.retain(|_| runs.next().flatten().is_some_and(|run| scope.contains(&run)));
    }
    // Those that have been suspended for longest go first.
    entries.sort_unstable();
    let restart = |((_, run_id), entry): ((_, Id), _)| {
        engine.committer.commit_command(run_id.shard(), RestartRun(entry))
    };
    try_join_all(Vec::from_iter(entries.into_iter().take(max_count).map(restart))).await?;
    Ok(PollOutcome::RunsMayRemain)
}
