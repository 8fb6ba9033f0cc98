//! Admits the runs that wait for a concurrency or rate limiter. See [`runtree_core::limiter`].

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    future::{OptionFuture, try_join_all},
    stream,
};
use runtree_core::{
    Definition, Millis, Shard,
    limiter::{LimiterEvaluation, ScheduleLimiterCheck},
    schema::{Index, LimiterId, LimiterState, RecordKind, decode_record, get_record_version},
    to_millis,
    transaction::{RemoveIndexEntry, ReplaceResult},
    types::HashMap,
};

use super::{MaintenanceTask, read_due_entries};
use crate::{Result, engine::Engine, services::catalog::Catalog};

/// Bounds the delay until a changed limit applies to the runs that are already queued.
const DEFINITION_CHECK_INTERVAL_MS: Millis = 2_000;
/// Bounds the concurrent reads of the state store.
const MAX_CONCURRENT_EVALUATIONS: usize = 64;
/// Bounds the check requests that one iteration reads from a shard.
const MAX_REQUESTS_PER_SHARD: usize = 256;
/// The poll interval is the idle time divided by this, so it grows geometrically while idle.
const IDLE_TIME_DIVISOR: Millis = 8;
/// The poll interval immediately after work, which bounds the admission latency under load.
const MIN_POLL_INTERVAL_MS: Millis = 2;

#[derive(PartialEq)]
enum EvaluationOutcome {
    Complete,
    /// The state had changed, an admitted run had ended, or more runs may be admissible.
    Repeat,
}

pub(super) struct LimiterTask {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    /// The last time at which a check request was due.
    last_active_at: Millis,
    /// The definition of each limited activity, as of `definitions_read_at`.
    known_definitions: HashMap<String, Definition>,
    definitions_read_at: Millis,
}

impl LimiterTask {
    pub fn new(engine: Arc<Engine>, catalog: Arc<Catalog>) -> Self {
        Self {
            engine,
            catalog,
            last_active_at: 0,
            known_definitions: HashMap::default(),
            definitions_read_at: 0,
        }
    }

    /// Requests a check of every limiter if a limit or a rate has changed, because no run would.
    async fn check_definition_changes(&mut self) -> Result<()> {
        let engine = &self.engine;
        let now = engine.clock.now();
        if now < self.definitions_read_at + DEFINITION_CHECK_INTERVAL_MS {
            return Ok(());
        }
        let definitions = self.catalog.get_limited_definitions(Default::default()).await?;
        let has_changed = |(name, previous): (&String, &Definition)| {
            definitions.get(name).is_none_or(|current| {
                current.limit != previous.limit || current.rate != previous.rate
            })
        };
        if self.known_definitions.iter().any(has_changed) {
            let states =
                engine.reader.read_all_records::<LimiterState>(RecordKind::LimiterState).await?;
            for limiter in states.into_iter().filter_map(|state| state.limiter) {
                engine
                    .committer
                    .enqueue_command(limiter.id.shard(), ScheduleLimiterCheck(limiter, now));
            }
        }
        self.known_definitions = definitions;
        self.definitions_read_at = now;
        Ok(())
    }
}

impl MaintenanceTask for LimiterTask {
    const NAME: &str = "admitting limited runs";

    async fn run_once(&mut self) -> Result<()> {
        self.check_definition_changes().await?;
        let engine = &self.engine;
        let (entries, next_poll_at) =
            read_due_entries(engine, Index::LimiterChecks, MAX_REQUESTS_PER_SHARD).await?;
        let now = engine.clock.now();
        if entries.is_empty() {
            // Commits of other processes do not wake this task, so it polls often after recent
            // work.
            let idle_ms = now.saturating_sub(self.last_active_at);
            let interval_ms = (idle_ms / IDLE_TIME_DIVISOR).max(MIN_POLL_INTERVAL_MS);
            let poll_interval = engine.config.get_poll_interval(Duration::from_millis(interval_ms));
            engine
                .wakeups
                .limiters
                .sleep_until(&engine.clock, next_poll_at.min(now + to_millis(poll_interval)))
                .await;
            return Ok(());
        }
        self.last_active_at = now;
        let mut requests = HashMap::<LimiterId, Vec<(Shard, Bytes)>>::default();
        for (shard, entry) in entries {
            if let Some(limiter) = LimiterId::decode_check_entry(&entry) {
                requests.entry(limiter).or_default().push((shard, entry));
            }
        }
        let definitions = self
            .catalog
            .get_limited_definitions(
                requests
                    .keys()
                    .map(|limiter| (&*limiter.activity, limiter.is_rate_limit))
                    .collect(),
            )
            .await?;
        for (name, definition) in &definitions {
            self.known_definitions.entry(name.clone()).or_insert_with(|| definition.clone());
        }
        let checks: Vec<_> = requests
            .into_iter()
            .map(|(limiter, entries)| {
                check_limiter(engine, definitions.get(&*limiter.activity), limiter, entries)
            })
            .collect();
        stream::iter(checks).buffer_unordered(MAX_CONCURRENT_EVALUATIONS).try_collect().await
    }
}

/// Evaluates `limiter` until no more runs can be admitted, and then removes its check `requests`.
async fn check_limiter(
    engine: &Engine,
    definition: Option<&Definition>,
    limiter: LimiterId,
    requests: Vec<(Shard, Bytes)>,
) -> Result<()> {
    while evaluate_limiter(engine, definition, &limiter).await? == EvaluationOutcome::Repeat {}
    // The requests are removed last, so that another process repeats the check after a crash.
    let removals = requests.into_iter().map(|(shard, entry)| {
        engine.committer.commit_command(shard, RemoveIndexEntry(Index::LimiterChecks, entry))
    });
    try_join_all(removals).await.map(drop)
}

/// Reads a limiter's state and wait queues, and commits its admissions.
async fn evaluate_limiter(
    engine: &Engine,
    definition: Option<&Definition>,
    limiter: &LimiterId,
) -> Result<EvaluationOutcome> {
    let record = engine
        .reader
        .read_raw_records(&[RecordKind::LimiterState.to_key(limiter.id)])
        .await?
        .remove(0);
    let state: LimiterState = record.as_deref().map(decode_record).transpose()?.unwrap_or_default();
    let holder_ids = Vec::from_iter(state.permits.iter().map(|permit| permit.run_id));
    let holders = engine.reader.read_intact_runs(&holder_ids).await?;
    let version = get_record_version(record.as_deref());
    let evaluation =
        LimiterEvaluation::begin(limiter, definition, version, state, &holders, engine.clock.now());
    let pages = engine.store.scan_indexes(&evaluation.build_scans()).await?;
    let plan = evaluation.finish(&pages);

    let shard = limiter.id.shard();
    if let Some(update) = plan.state_update
        && engine.committer.commit_with_timeout(shard, update).await? == ReplaceResult::Conflict
    {
        return Ok(EvaluationOutcome::Repeat);
    }
    let next_check = plan.next_check_at.map(|check_at| {
        engine.committer.commit_command(shard, ScheduleLimiterCheck(limiter.clone(), check_at))
    });
    let admissions = Vec::from_iter(
        plan.admissions
            .into_iter()
            .map(|(shard, admit)| engine.committer.commit_command(shard, admit)),
    );
    OptionFuture::from(next_check).await.transpose()?;
    // An admission returns false if one of its runs has ended since it was read.
    let has_ended_run = try_join_all(admissions).await?.contains(&false);
    if has_ended_run || plan.is_truncated {
        Ok(EvaluationOutcome::Repeat)
    } else {
        Ok(EvaluationOutcome::Complete)
    }
}
