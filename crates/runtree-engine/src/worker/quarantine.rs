//! Executes quarantined runs, which were in repeated worker crashes, one group at a time (adaptive
//! group testing). See [`runtree_core::recovery`].
//!
//! These runs have no queue in the broker, and are read from the outbox.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use runtree_core::{
    Id, Run, SHARD_COUNT, Status,
    lifecycle::{AttemptUpdate, QuarantineMode, UpdateAttempt},
    outbox::RepublishRuns,
    recovery::QUARANTINE_GROUP_COUNT,
    schema::{
        Index, IndexScan, OutboxEntry, QueueClass, RecordKind, RecoveryState, Version,
        decode_versioned_record,
    },
};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::session::Session;
use crate::{Result, error_log::ErrorLogThrottle};

/// The maximum number of outbox entries that are read for one activity and shard.
const SCAN_LIMIT: usize = 256;
/// How often an exclusive run checks whether the worker's other attempts have ended.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often the candidates are read again while an exclusive run waits for an uncleared group.
const UNCLEARED_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The number of polls per lease duration, so that polling adds little to the recovery time.
const POLLS_PER_LEASE: u32 = 30;
/// Bounds the load on the state store when the lease is short.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(PartialEq)]
enum PollOutcome {
    GroupFound,
    NoCandidates,
}

struct Candidate {
    outbox_entry: OutboxEntry,
    version: Version,
    run: Arc<Run>,
}

impl Candidate {
    fn get_recovery(&self) -> RecoveryState {
        self.run.metadata().recovery.unwrap_or_default()
    }
}

/// One round of group testing: the runs with the same crash count are tested in groups of one size.
#[derive(Clone, Copy, Default)]
struct Round {
    crash_count: u32,
    group_size: usize,
}

/// A group whose test window was shorter than it required, so that it may still crash the
/// worker.
struct UnclearedGroup {
    attempts: TaskTracker,
    cleared_at: Instant,
}

pub(super) async fn run_quarantine_task(session: Arc<Session>) {
    let poll_interval = (session.engine().config.lease / POLLS_PER_LEASE).max(MIN_POLL_INTERVAL);
    let poll_loop = async {
        let error_log = ErrorLogThrottle::default();
        let mut round = Round::default();
        let mut uncleared_groups = Vec::new();
        loop {
            let result = test_next_group(&session, &mut round, &mut uncleared_groups).await;
            session.set_exclusive(false);
            error_log.log_result("polling for quarantined runs", &result);
            if result != Ok(PollOutcome::GroupFound) {
                sleep(poll_interval).await;
            }
        }
    };
    session.draining.run_until_cancelled(poll_loop).await;
}

/// Returns the newest quarantined runs that this worker can execute, and removes stale outbox
/// entries.
async fn list_candidates(session: &Session) -> Result<Vec<Candidate>> {
    let engine = session.engine();
    let mut scans = Vec::new();
    let oldest_entries = engine
        .reader
        .read_oldest_outbox_entries(QueueClass::Quarantine..=QueueClass::Quarantine)
        .await?;
    for queue in oldest_entries.into_keys() {
        if session.worker.registrations.contains_key(&queue.activity) {
            let build_scan =
                |shard| IndexScan::new(shard, Index::Outbox, &queue.to_outbox_prefix(), SCAN_LIMIT);
            scans.extend(
                (0..SHARD_COUNT)
                    .map(|shard| IndexScan { is_descending: true, ..build_scan(shard) }),
            );
        }
    }
    if scans.is_empty() {
        return Ok(Vec::new());
    }
    let entries = engine.store.scan_indexes(&scans).await?.concat();
    let mut outbox_entries: Vec<_> =
        entries.iter().filter_map(|entry| OutboxEntry::decode(entry)).collect();
    outbox_entries.retain(|outbox_entry| !outbox_entry.runs.is_empty());
    let keys: Vec<_> = outbox_entries
        .iter()
        .map(|outbox_entry| RecordKind::Run.to_key(outbox_entry.runs[0].0))
        .collect();
    let records = engine.reader.read_raw_records(&keys).await?;
    let mut candidates = Vec::new();
    for (outbox_entry, record) in outbox_entries.into_iter().zip(records) {
        match record.as_deref().map(decode_versioned_record::<Arc<Run>>) {
            Some(Ok((version, run)))
                if run.status == Status::Pending
                    && run.dispatch_number == outbox_entry.runs[0].1 =>
            {
                let is_in_scope = engine.scope.get().is_none_or(|scope| scope.contains(&run));
                let is_blocked_by_max_waiting =
                    session.worker.is_activity_at_max_waiting(&run.activity)
                        && run.root_id.is_none()
                        && !run.is_high_priority;
                if is_in_scope && !is_blocked_by_max_waiting {
                    candidates.push(Candidate { outbox_entry, version, run });
                }
            }
            Some(Err(_)) => engine.committer.enqueue_command(
                outbox_entry.shard(),
                RepublishRuns { outbox_entry, message_count: 1 },
            ),
            _ => engine.committer.remove_outbox_entry(outbox_entry),
        }
    }
    Ok(candidates)
}

/// Selects a group among the runs with the highest crash count, so that the run which causes the
/// crashes is identified before others start.
fn select_group(mut candidates: Vec<Candidate>, round: &mut Round) -> Vec<Candidate> {
    let crash_counts = candidates.iter().map(|candidate| candidate.get_recovery().crash_count);
    let crash_count = crash_counts.max().unwrap_or(0);
    candidates.retain(|candidate| candidate.get_recovery().crash_count == crash_count);
    if round.crash_count != crash_count || candidates.is_empty() {
        *round = Round { crash_count, group_size: 0 };
    }
    round.group_size = round.group_size.max(candidates.len().div_ceil(QUARANTINE_GROUP_COUNT));
    // Shuffled, so that different workers select different runs.
    fastrand::shuffle(&mut candidates);
    candidates.truncate(round.group_size);
    candidates
}

/// Claims the next group, and ends its quarantine if the worker survives the test window.
async fn test_next_group(
    session: &Arc<Session>,
    round: &mut Round,
    uncleared_groups: &mut Vec<UnclearedGroup>,
) -> Result<PollOutcome> {
    let engine = session.engine();
    let group = select_group(list_candidates(session).await?, round);
    let windows = group.iter().map(|candidate| candidate.get_recovery().get_window_ms());
    let Some(window) = windows.max().map(Duration::from_millis) else {
        return Ok(PollOutcome::NoCandidates);
    };
    let get_recoveries =
        |run: &Run| session.worker.registrations[&run.get_routing_activity()].definition.recoveries;
    let quarantine_mode = match &group[..] {
        [candidate]
            if candidate.get_recovery().is_last_recovery(get_recoveries(&candidate.run)) =>
        {
            QuarantineMode::Exclusive
        }
        _ => QuarantineMode::Group,
    };

    uncleared_groups
        .retain(|group| !group.attempts.is_empty() && group.cleared_at > Instant::now());
    if quarantine_mode == QuarantineMode::Exclusive
        && let Some(uncleared_group) = uncleared_groups.first()
    {
        // A crash caused by that group would be attributed to this run.
        let _ = timeout(UNCLEARED_POLL_INTERVAL, uncleared_group.attempts.wait()).await;
        return Ok(PollOutcome::GroupFound);
    }

    let required_windows =
        group.iter().map(|candidate| candidate.get_recovery().required_window_ms);
    let required_window = Duration::from_millis(required_windows.max().unwrap_or(0));
    let attempts = TaskTracker::new();
    let mut claims = Vec::new();
    for Candidate { outbox_entry, version, run } in group {
        // A group that does not get all of its slots in time is tested without the rest.
        let slot_timeout = if claims.is_empty() { Duration::MAX } else { window };
        let Ok(Ok(slot)) =
            timeout(slot_timeout, session.worker.slots.clone().acquire_owned()).await
        else {
            break;
        };
        if quarantine_mode == QuarantineMode::Exclusive {
            session.set_exclusive(true);
            // A crash caused by an attempt that has just started would be attributed to this run.
            let _ = timeout(window, wait_until_worker_is_idle(session)).await;
        }
        let claim = session.claim_runs(
            vec![(version, run)],
            slot,
            Some((quarantine_mode, attempts.clone())),
        );
        let session = session.clone();
        claims.push(session.tasks.clone().spawn(async move {
            let claimed_attempts = claim.await.ok()?;
            session.engine().committer.remove_outbox_entry(outbox_entry);
            claimed_attempts.into_iter().next()
        }));
    }
    let claimed_attempts = try_join_all(claims).await.unwrap_or_default();

    attempts.close();
    let cleared_at = Instant::now() + required_window;
    uncleared_groups.push(UnclearedGroup { attempts: attempts.clone(), cleared_at });
    let _ = timeout(window, attempts.wait()).await;
    let end_quarantine = |(run_id, attempt): (Id, u32)| {
        engine.committer.commit_command(
            run_id.shard(),
            UpdateAttempt { run_id, attempt, update: AttemptUpdate::TestWindowEnded },
        )
    };
    try_join_all(Vec::from_iter(claimed_attempts.into_iter().flatten().map(end_quarantine)))
        .await?;
    Ok(PollOutcome::GroupFound)
}

/// Returns when the worker has no attempt, and only the caller's slot is in use.
async fn wait_until_worker_is_idle(session: &Session) {
    while session.worker.count_busy_slots() > 1 || session.worker.count_waiting() > 0 {
        sleep(IDLE_POLL_INTERVAL).await;
    }
}
