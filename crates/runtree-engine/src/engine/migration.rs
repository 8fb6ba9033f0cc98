//! Migrates a namespace from format 1.
//!
//! Every step is idempotent and the format marker is finished last, so any number of processes may
//! migrate at once, and the next one continues after a crash.

use std::sync::Arc;

use futures_util::future::try_join_all;
use runtree_core::{
    Code, Id, Millis, NamespaceSettings, Payload, Run,
    lease::Lease,
    migration::{MigrateRuns, RunMigration},
    retention::get_max_bytes,
    schema::{
        ABSENT_VERSION, FORMAT_VERSION, LimiterState, RecordKey, RecordKind, decode_entry_run_ids,
        decode_record,
    },
    transaction::ReplaceRecords,
    types::HashMap,
};
use runtree_storage::StateStore;

use super::Engine;
use crate::{
    Result,
    reader::{get_inline_payload, merged_scan::MergedIndexScan},
    retry::retry_with_timeout,
};

const PAGE_SIZE: usize = 2_000;
const DAY_MS: Millis = 24 * 60 * 60 * 1_000;

/// Migrates the storage layout, which makes the namespace inaccessible to processes of 0.1.0. Fails
/// if one of their workers has a valid lease, unless `allow_live_migration` is set.
pub(super) async fn migrate_layout(
    store: &dyn StateStore,
    allow_live_migration: bool,
) -> Result<()> {
    let Some(workers) = store.read_format_1_workers().await? else { return Ok(()) };
    if !allow_live_migration {
        let now = store.get_status().await?.now;
        let leases = workers.iter().filter_map(|record| decode_record::<Lease>(record).ok());
        if let Some(lease) = leases.into_iter().find(|lease| lease.expires_at > now) {
            return Err(Code::WrongStatus.with_message(format!(
                "the namespace has format 1 and is in use by runtree 0.1.0 (worker `{}`), which \
                 migrating it to format {FORMAT_VERSION} would cut off; use 0.1.0's command line, or upgrade \
                 the workers first",
                lease.name
            )));
        }
    }
    store.migrate_layout().await
}

pub(super) async fn migrate_records(engine: &Engine) -> Result<()> {
    tracing::info!("migrating the namespace to format {FORMAT_VERSION}");
    let mut delegate_ids = HashMap::default();
    for limiter_state in
        engine.reader.read_all_records::<LimiterState>(RecordKind::LimiterState).await?
    {
        delegate_ids.extend(
            limiter_state
                .permits
                .iter()
                .filter_map(|permit| Some((permit.delegator_id?, permit.run_id))),
        );
    }
    let mut scan = MergedIndexScan::for_all_runs();
    let mut oldest_ended_at = engine.clock.now();
    loop {
        let mut ids = Vec::new();
        while ids.len() < PAGE_SIZE
            && let Some((_, entry)) = scan.read_next_entry(&engine.reader).await?
        {
            ids.extend(decode_entry_run_ids(&entry));
        }
        if ids.is_empty() {
            break;
        }
        ids.sort_unstable_by_key(|id| id.shard());
        let mut runs = engine.reader.read_existing_runs(&ids).await?;
        let end_times =
            runs.iter().filter(|run| run.root_id.is_none()).filter_map(|run| run.ended_at);
        oldest_ended_at = end_times.fold(oldest_ended_at, Millis::min);
        runs.retain(|run| run.payload_bytes.is_none());
        let shards = runs.chunk_by(|first, second| first.id.shard() == second.id.shard());
        try_join_all(shards.map(|runs| migrate_runs(engine, runs, &delegate_ids))).await?;
    }
    store_settings_that_keep_history(engine, oldest_ended_at).await?;
    while engine.namespace.refresh().await? < FORMAT_VERSION.into() {
        let version = *engine.namespace.generation.borrow();
        engine.namespace.write_format_marker(version).await?;
    }
    Ok(())
}

/// Returns the total size in bytes of the records at `keys`.
async fn measure_records(engine: &Engine, keys: &[RecordKey]) -> Result<usize> {
    Ok(engine
        .reader
        .read_raw_records(keys)
        .await?
        .iter()
        .flatten()
        .map(|record| record.len())
        .sum())
}

/// Migrates `runs`, which must all be in one shard.
async fn migrate_runs(
    engine: &Engine,
    runs: &[Arc<Run>],
    delegate_ids: &HashMap<Id, Id>,
) -> Result<()> {
    let mut migrations = Vec::with_capacity(runs.len());
    for run in runs {
        let mut payload_keys = Vec::new();
        if run.input == Payload::External {
            payload_keys.push(RecordKind::Input.to_key(run.id));
        }
        if get_inline_payload(RecordKind::Output, run).is_none() {
            payload_keys.push(RecordKind::Output.to_key(run.id));
        }
        let params_keys =
            Vec::from_iter(run.metadata().has_params.then(|| RecordKind::Params.to_key(run.id)));
        migrations.push(RunMigration {
            id: run.id,
            payload_bytes: measure_records(engine, &payload_keys).await? as u64,
            params_bytes: measure_records(engine, &params_keys).await?,
            delegate_id: delegate_ids.get(&run.id).copied(),
        });
    }
    engine.committer.commit_with_timeout(runs[0].id.shard(), MigrateRuns(migrations)).await
}

/// Format 1 did not store its retention settings. Where the history shows that they were above the
/// defaults, it stores values that cover it, so that a process with the defaults deletes none of
/// it.
async fn store_settings_that_keep_history(engine: &Engine, oldest_ended_at: Millis) -> Result<()> {
    let defaults = NamespaceSettings::default();
    let memory = retry_with_timeout(|| engine.store.get_status()).await?.memory_usage;
    let max_age_ms = engine.clock.now().saturating_sub(oldest_ended_at);
    let run_count = retry_with_timeout(|| engine.store.count_records(RecordKind::Run)).await?;
    let byte_count = engine.reader.read_retained_bytes().await?;
    // Retention lags a little, so only a clear excess counts.
    let is_excess = |value: u64, default: u64| value > default + default / 10;
    let settings = NamespaceSettings {
        retention_ms: is_excess(max_age_ms, defaults.get_retention_ms())
            .then(|| max_age_ms.next_multiple_of(DAY_MS)),
        max_runs: is_excess(run_count, defaults.get_max_runs()).then_some(run_count),
        max_bytes: (byte_count > get_max_bytes(defaults, memory))
            .then_some(byte_count + byte_count / 4),
        max_payload: None,
    };
    if settings != defaults {
        let key = NamespaceSettings::get_key();
        let mut command = ReplaceRecords::default();
        command.expect_version(key, ABSENT_VERSION).put_record(key, &settings);
        engine.committer.commit_with_timeout(key.id.shard(), command).await?;
    }
    Ok(())
}
