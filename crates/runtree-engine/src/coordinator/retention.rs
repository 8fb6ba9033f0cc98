//! Retention: deletes the run trees that are older than the retention period, or that exceed
//! `max_runs` or the byte budget.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use runtree_core::{
    ChildRef, Id, Millis, Run, Shard,
    retention::{
        DeleteRuns, DeletionCriteria, Excess, MIN_AGE_FOR_BYTES_MS, RECENT_AGE_MS, ScanFrontier,
        TreeUsages, Usage, exclude_replayable_roots, merge_scoped_settings,
    },
    schema::{Index, RecordKind, decode_entry_run_ids, decode_entry_time},
    transaction::RemoveIndexEntry,
    types::{HashMap, HashSet},
};
use tokio::time::Instant;

use super::MaintenanceTask;
use crate::{
    Result,
    engine::Engine,
    reader::{descendants::DescendantIterator, merged_scan::MergedIndexScan},
};

/// The number of runs that are read at once, and the maximum that one command deletes.
const PAGE_SIZE: usize = 1_000;
/// Bounds the size of a delete command, including the log pages and child pages of its runs.
const MAX_RECORDS_PER_COMMAND: usize = 8 * PAGE_SIZE;
/// Ages are checked this often per retention period, which bounds how long a run exceeds it.
const CHECKS_PER_RETENTION_PERIOD: u64 = 4;
/// After a pass that deleted nothing, the task sleeps at least this multiple of the pass's
/// duration, so that scanning old unfinished runs does not dominate the load on the state store.
const IDLE_TIME_FACTOR: u32 = 20;
/// Short, because large payloads can fill a store within seconds.
const BYTE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct RetentionTask {
    engine: Arc<Engine>,
    /// When age and count were last checked.
    last_full_check: Option<Instant>,
    frontiers: Frontiers,
    /// The retained bytes when the frontiers were last reset.
    bytes_at_reset: u64,
}

/// The frontier of each kind of pass, by its minimum age and whether it includes failures.
#[derive(Default)]
struct Frontiers {
    by_pass: HashMap<(Millis, bool), ScanFrontier>,
    max_rescan_delay_ms: Millis,
}

impl RetentionTask {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, last_full_check: None, frontiers: Frontiers::default(), bytes_at_reset: 0 }
    }
}

impl MaintenanceTask for RetentionTask {
    const NAME: &str = "deleting old runs";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        let started_at = Instant::now();
        engine.namespace.refresh().await?;
        let memory = engine.store.get_status().await?.memory_usage;
        let stored_settings = engine.namespace.get_stored_settings();
        let own_settings = engine.namespace.get_own_settings();
        let settings = match engine.scope.get() {
            Some(_) => merge_scoped_settings(stored_settings, own_settings, memory),
            None => stored_settings.or(own_settings),
        };
        let max_check_interval = engine.config.runtime.max_retention_interval;
        let check_interval =
            Duration::from_millis(settings.get_retention_ms() / CHECKS_PER_RETENTION_PERIOD)
                .min(max_check_interval);

        let frontiers = &mut self.frontiers;
        frontiers.max_rescan_delay_ms = settings.get_retention_ms() / CHECKS_PER_RETENTION_PERIOD;
        let mut deleted_count = 0;
        if self.last_full_check.is_none_or(|checked_at| checked_at.elapsed() >= check_interval) {
            let mut unlimited = Usage::UNLIMITED;
            deleted_count += delete_trees(
                engine,
                frontiers,
                (settings.get_retention_ms(), true),
                &mut unlimited,
            )
            .await?;
            // A suspended run may last for months, and must not displace the history.
            let run_count = engine
                .store
                .count_records(RecordKind::Run)
                .await?
                .saturating_sub(engine.reader.count_suspended_runs().await?);
            let excess = Excess::from_run_count(settings, run_count);
            deleted_count += delete_excess(engine, frontiers, excess, RECENT_AGE_MS).await?;
            self.last_full_check = Some(Instant::now());
        }
        let retained_bytes = engine.reader.read_retained_bytes().await?;
        let excess = Excess::from_retained_bytes(settings, memory, retained_bytes);
        self.bytes_at_reset = self.bytes_at_reset.min(retained_bytes);
        if !excess.amount.is_zero()
            && retained_bytes > self.bytes_at_reset + self.bytes_at_reset / 10
        {
            // The growth may be in runs that have ended behind the frontiers.
            frontiers.by_pass.clear();
            self.bytes_at_reset = retained_bytes;
        }
        deleted_count += delete_excess(engine, frontiers, excess, MIN_AGE_FOR_BYTES_MS).await?;

        let idle_time = if deleted_count == 0 {
            started_at.elapsed() * IDLE_TIME_FACTOR
        } else {
            Duration::ZERO
        };
        let interval = check_interval.min(engine.config.get_poll_interval(BYTE_CHECK_INTERVAL));
        // A jitter of 25% either way keeps the passes of different processes apart.
        let jitter_factor = 0.75 + fastrand::f32() / 2.0;
        tokio::time::sleep(interval.mul_f32(jitter_factor).max(idle_time)).await;
        Ok(())
    }
}

/// Deletes the oldest trees that ended at least `min_age` ago until `excess` is covered, and
/// returns the number of deleted runs.
async fn delete_excess(
    engine: &Engine,
    frontiers: &mut Frontiers,
    mut excess: Excess,
    min_age: Millis,
) -> Result<u64> {
    let now = engine.clock.now();
    let mut deleted_count =
        delete_trees(engine, frontiers, (RECENT_AGE_MS, false), &mut excess.amount).await?;
    if excess.amount.is_zero() {
        return Ok(deleted_count);
    }
    let failed_usage = measure_failed_trees(engine, now.saturating_sub(min_age)).await?;
    let mut failure_excess = excess.take_failure_share(failed_usage);
    deleted_count += delete_trees(engine, frontiers, (min_age, false), &mut excess.amount).await?;
    Ok(deleted_count
        + delete_trees(engine, frontiers, (min_age, true), &mut failure_excess).await?)
}

/// Returns the total usage of the ended trees that have a failed run created at or before
/// `created_by`.
async fn measure_failed_trees(engine: &Engine, created_by: Millis) -> Result<Usage> {
    let mut index_scan = MergedIndexScan::new(Index::Failed, &[Vec::new()], 0..=created_by, false);
    let mut measured_roots = HashSet::default();
    let mut total_usage = Usage::default();
    loop {
        let (entries, ids) = read_page(engine, &mut index_scan).await?;
        if entries.is_empty() {
            return Ok(total_usage);
        }
        let root_ids =
            engine.reader.read_existing_runs(&ids).await?.into_iter().map(|run| run.get_root_id());
        let root_ids = Vec::from_iter(root_ids.filter(|id| measured_roots.insert(*id)));
        let criteria = DeletionCriteria { ended_by: Millis::MAX, includes_failures: true };
        let roots = engine.reader.read_existing_runs(&root_ids).await?;
        let usages = measure_trees(engine, roots, criteria).await?;
        for usage in usages.by_root.into_values() {
            total_usage.run_count += usage.run_count;
            total_usage.byte_count += usage.byte_count;
        }
    }
}

/// Returns the next page of index entries, and the ids of their runs.
async fn read_page(
    engine: &Engine,
    index_scan: &mut MergedIndexScan,
) -> Result<(Vec<(Shard, Bytes)>, Vec<Id>)> {
    let mut entries = Vec::new();
    let mut ids = Vec::new();
    while ids.len() < PAGE_SIZE
        && let Some((shard, entry)) = index_scan.read_next_entry(&engine.reader).await?
    {
        ids.extend(decode_entry_run_ids(&entry));
        entries.push((shard, entry));
    }
    Ok((entries, ids))
}

/// Returns the usage of each tree in `roots` whose runs all match `criteria`.
async fn measure_trees(
    engine: &Engine,
    mut roots: Vec<Arc<Run>>,
    criteria: DeletionCriteria,
) -> Result<TreeUsages> {
    let mut usages = TreeUsages::new(&mut roots, criteria);
    let mut descendants =
        DescendantIterator::start(&engine.reader, roots, ChildRef::is_owned).await?;
    while let Some(batch) = descendants.read_next_batch(&engine.reader).await? {
        for run in batch {
            usages.add_run(&run);
        }
    }
    let retry_ids = Vec::from_iter(usages.dependents.iter().map(|(_, retry_id)| *retry_id));
    usages.exclude_dependencies(&engine.reader.read_existing_runs(&retry_ids).await?);
    Ok(usages)
}

/// Deletes the trees that ended at least `min_age` ago, oldest first, and subtracts them from
/// `excess` until that is zero. Returns the number of deleted runs.
async fn delete_trees(
    engine: &Engine,
    frontiers: &mut Frontiers,
    (min_age, includes_failures): (Millis, bool),
    excess: &mut Usage,
) -> Result<u64> {
    let now = engine.clock.now();
    let criteria = DeletionCriteria { ended_by: now.saturating_sub(min_age), includes_failures };
    let frontier = frontiers.by_pass.entry((min_age, includes_failures)).or_default();
    let start = frontier.get_start(now).min(criteria.ended_by);
    let mut end = start;
    let mut index_scan =
        MergedIndexScan::new(Index::Created, &[Vec::new()], start..=criteria.ended_by, false);
    let mut deleted_count = 0;
    let mut retained_count = 0;
    while !excess.is_zero() {
        let (entries, ids) = read_page(engine, &mut index_scan).await?;
        let Some((_, first_entry)) = entries.first() else {
            end = criteria.ended_by;
            break;
        };
        // The excess may be covered before the end of the page.
        end = decode_entry_time(first_entry);
        let runs = engine.reader.read_existing_runs(&ids).await?;
        let mut remaining_ids: HashSet<_> = runs.iter().map(|run| run.id).collect();
        let roots = select_trees(engine, runs, criteria, excess).await?;
        deleted_count += delete_descendants(engine, roots, &mut remaining_ids).await?;
        if !excess.is_zero() {
            retained_count += remaining_ids.len() as u64;
        }
        for (shard, created_entry) in entries {
            if !decode_entry_run_ids(&created_entry).any(|id| remaining_ids.contains(&id)) {
                engine
                    .committer
                    .enqueue_command(shard, RemoveIndexEntry(Index::Created, created_entry));
            }
        }
    }
    if end > start {
        frontier.record_pass((start, end), retained_count, now, frontiers.max_rescan_delay_ms);
    }
    Ok(deleted_count)
}

/// Returns the first roots among `runs` whose whole trees match `criteria`, until they cover
/// `excess`.
async fn select_trees(
    engine: &Engine,
    mut runs: Vec<Arc<Run>>,
    criteria: DeletionCriteria,
    excess: &mut Usage,
) -> Result<Vec<Arc<Run>>> {
    runs.retain(|run| run.root_id.is_none() && criteria.matches(run));
    let parent_ids: Vec<_> = runs.iter().filter_map(|root| Some(root.parent?.id)).collect();
    exclude_replayable_roots(&mut runs, &engine.reader.read_existing_runs(&parent_ids).await?);
    measure_trees(engine, runs.clone(), criteria).await?.select_roots(&mut runs, excess);
    Ok(runs)
}

/// Deletes `roots` and their descendants, and removes them from `remaining_ids`. The traversal is
/// post-order, so that the runs which remain after a crash are reachable from their root. Returns
/// the number of deleted runs.
async fn delete_descendants(
    engine: &Engine,
    roots: Vec<Arc<Run>>,
    remaining_ids: &mut HashSet<Id>,
) -> Result<u64> {
    let mut deleted_count = 0;
    let mut retained_root_ids = HashSet::default();
    let dependent_counts: HashMap<_, _> =
        roots.iter().map(|root| (root.id, root.metadata().dependent_count)).collect();
    let mut descendants =
        DescendantIterator::start(&engine.reader, roots, ChildRef::is_owned).await?;
    while let Some(mut batch) = descendants.read_next_batch(&engine.reader).await? {
        batch.retain(|run| !retained_root_ids.contains(&run.get_root_id()));
        batch.sort_by_key(|run| run.get_root_id());
        let max_records_per_run = batch
            .iter()
            .map(|run| {
                1 + run.log_page_count
                    + run.children.full_page_count
                    + run.get_own_journal_positions().len() as u32
            })
            .max();
        let chunk_size = (MAX_RECORDS_PER_COMMAND / max_records_per_run.unwrap_or(1) as usize)
            .clamp(1, PAGE_SIZE);
        let trees = batch.chunk_by(|first, second| first.get_root_id() == second.get_root_id());
        let chunks: Vec<_> = trees.flat_map(|tree| tree.chunks(chunk_size)).collect();
        let delete_chunk = |chunk: &&[Arc<Run>]| {
            let runs = chunk.iter().map(|run| (run.id, run.children.count())).collect();
            let root_id = chunk[0].get_root_id();
            let expected_dependent_count = dependent_counts.get(&root_id).copied().unwrap_or(0);
            engine.committer.commit_command(
                root_id.shard(),
                DeleteRuns { runs, root_id, expected_dependent_count },
            )
        };
        let results = try_join_all(Vec::from_iter(chunks.iter().map(delete_chunk))).await?;
        for (chunk, was_deleted) in chunks.into_iter().zip(results) {
            if !was_deleted {
                retained_root_ids.insert(chunk[0].get_root_id());
                continue;
            }
            deleted_count += chunk.len() as u64;
            for run in chunk {
                remaining_ids.remove(&run.id);
                if run.pending_replies.is_some() {
                    tracing::warn!(
                        run = %run.id,
                        "deleted a run with an undelivered reply, which its queue had rejected"
                    );
                }
            }
        }
    }
    Ok(deleted_count)
}
