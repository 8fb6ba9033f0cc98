//! The read set, the write set and the requested effects of a transaction.

use std::sync::Arc;

use bytes::Bytes;

use super::{RecordCache, StatusSpan};
use crate::{
    schema::{
        ABSENT_VERSION, Counter, Index, LimiterId, Record, RecordKey, RecordKind, Run, Version,
        encode_timed_entry, estimate_retained_bytes,
    },
    types::{HashMap, HashSet, Id, Millis, Problem, Shard, Status, Trace},
};

/// A record in the read set or the write set.
#[derive(Default)]
pub(super) struct RecordAccess {
    /// The version that the commit checks. `None` if the record was written without being read.
    pub expected_version: Option<Version>,
    /// The current value within the transaction.
    pub record: Option<Record>,
    pub is_written: bool,
    /// The counter that a run was in when it was read.
    pub original_counter: Option<Counter>,
    /// What a run counted against the byte budget when it was read.
    pub original_retained_bytes: u64,
}

impl RecordAccess {
    pub fn as_run(&self) -> Option<&Arc<Run>> {
        self.record.as_ref()?.as_run()
    }
}

/// A run that became pending and must be published.
pub(super) struct Dispatch {
    pub run_id: Id,
    pub dispatch_number: u32,
    pub max_runs_per_message: usize,
}

/// What a read does if the record is not in the cache.
#[derive(PartialEq)]
enum OnCacheMiss {
    RequestLoad,
    AssumeAbsent,
}

/// Accumulates the reads and writes of one or more commands, until
/// [`prepare_commit`](Self::prepare_commit).
pub struct Transaction<'a> {
    cache: &'a RecordCache,
    pub(super) shard: Shard,
    pub(super) now: Millis,
    pub(super) accesses: HashMap<RecordKey, RecordAccess>,
    pub(super) missing_keys: Vec<RecordKey>,
    /// Whether each entry is to be present after the commit.
    pub(super) index_changes: HashMap<(Index, Bytes), bool>,
    /// The new runs of each activity.
    pub(super) created_run_ids: HashMap<Arc<str>, Vec<Id>>,
    pub(super) dispatches: Vec<Dispatch>,
    pub(super) notified_run_ids: Vec<Id>,
    pub(super) has_stop_request: bool,
    pub(super) allows_direct_claim: bool,
    pub(super) notified_topic_ids: HashSet<Id>,
    /// Changes to counters, other than those that follow from the written runs.
    pub(super) counter_deltas: HashMap<Bytes, i64>,
    /// Counters that must exist after the commit, even at zero.
    pub(super) initialized_counters: Vec<Bytes>,
    pub(super) limiters_to_check: HashSet<LimiterId>,
    pub(super) run_ids_to_reply: Vec<Id>,
    pub(super) status_spans: Vec<StatusSpan>,
}

impl<'a> Transaction<'a> {
    pub fn new(cache: &'a RecordCache, shard: Shard, now: Millis) -> Self {
        Self {
            cache,
            shard,
            now,
            accesses: HashMap::default(),
            missing_keys: Vec::new(),
            index_changes: HashMap::default(),
            created_run_ids: HashMap::default(),
            dispatches: Vec::new(),
            notified_run_ids: Vec::new(),
            has_stop_request: false,
            allows_direct_claim: true,
            notified_topic_ids: HashSet::default(),
            counter_deltas: HashMap::default(),
            initialized_counters: Vec::new(),
            limiters_to_check: HashSet::default(),
            run_ids_to_reply: Vec::new(),
            status_spans: Vec::new(),
        }
    }

    /// Returns the number of records that have been read or written.
    pub fn record_count(&self) -> usize {
        self.accesses.len()
    }

    pub(crate) fn now(&self) -> Millis {
        self.now
    }

    pub(crate) fn shard(&self) -> Shard {
        self.shard
    }

    fn read_through_cache(&mut self, key: RecordKey, on_miss: OnCacheMiss) -> Option<&Record> {
        let access = self.accesses.entry(key).or_insert_with(|| {
            let cached = self.cache.get_record(key);
            if cached.is_none() && on_miss == OnCacheMiss::RequestLoad {
                self.missing_keys.push(key);
            }
            let (version, record) = cached.unwrap_or((ABSENT_VERSION, None));
            let run = record.as_ref().and_then(Record::as_run);
            RecordAccess {
                expected_version: Some(version),
                is_written: false,
                original_counter: run.map(|run| Counter::for_run(run)),
                original_retained_bytes: run.map_or(0, |run| estimate_retained_bytes(run)),
                record,
            }
        });
        access.record.as_ref()
    }

    pub(crate) fn read_record(&mut self, key: RecordKey) -> Option<&Record> {
        self.read_through_cache(key, OnCacheMiss::RequestLoad)
    }

    /// Reads a record that rarely exists. On a cache miss it is assumed to be absent, which the
    /// commit checks. That saves a round trip to load it.
    pub(crate) fn read_expecting_absent(&mut self, key: RecordKey) -> Option<&Record> {
        self.read_through_cache(key, OnCacheMiss::AssumeAbsent)
    }

    /// Whether a record still has the `version` at which the caller read it. On a cache miss it is
    /// assumed to, which the commit checks. That saves loading it again.
    pub(crate) fn has_version(&mut self, key: RecordKey, version: Version) -> bool {
        let access = self.accesses.entry(key).or_insert_with(|| {
            let (cached_version, record) = self.cache.get_record(key).unwrap_or((version, None));
            RecordAccess { expected_version: Some(cached_version), record, ..Default::default() }
        });
        access.expected_version == Some(version) && !access.is_written
    }

    pub(crate) fn read_run(&mut self, run_id: Id) -> Option<Arc<Run>> {
        self.read_record(RecordKind::Run.to_key(run_id))?.as_run().cloned()
    }

    /// Reads a run, and fails if it does not exist.
    pub(crate) fn read_existing_run(&mut self, run_id: Id) -> Result<Arc<Run>, Problem> {
        self.read_run(run_id).ok_or_else(|| run_id.to_not_found_error())
    }

    /// Reads a run, if `attempt` is its current attempt. This fences writes by a worker.
    pub(crate) fn read_run_at_attempt(&mut self, run_id: Id, attempt: u32) -> Option<Arc<Run>> {
        self.read_run(run_id).filter(|run| run.is_current_attempt(attempt))
    }

    /// Reads a run, if it has not ended.
    pub(crate) fn read_unfinished_run(&mut self, run_id: Id) -> Option<Arc<Run>> {
        self.read_run(run_id).filter(|run| !run.status.is_final())
    }

    pub(crate) fn read_run_expecting_absent(&mut self, run_id: Id) -> Option<Arc<Run>> {
        self.read_expecting_absent(RecordKind::Run.to_key(run_id))?.as_run().cloned()
    }

    /// Fails if the run has a record that cannot be decoded, which otherwise reads as absent.
    pub(crate) fn check_run_readable(&mut self, run_id: Id) -> Result<(), Problem> {
        match self.read_expecting_absent(RecordKind::Run.to_key(run_id)) {
            Some(Record::Corrupt(error)) => {
                Err(error.clone().with_context(format_args!("run {run_id}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn write_run(&mut self, mut run: Run) -> Arc<Run> {
        if let Some(trace) = &mut run.trace
            && trace.is_sampled()
        {
            self.trace_status_change(run.id, run.status, trace);
        }
        let run = Arc::new(run);
        self.write_record(RecordKind::Run.to_key(run.id), Record::Run(run.clone()));
        run
    }

    /// If the run is new or `status` differs from its previous one, records a span for the previous
    /// status and starts timing the new one.
    fn trace_status_change(&mut self, run_id: Id, status: Status, trace: &mut Trace) {
        if let Some(access) = self.accesses.get(&RecordKind::Run.to_key(run_id))
            && let Some(previous) = access.as_run()
        {
            if previous.status == status {
                return;
            }
            // A status that was entered in this transaction has no duration, and a worker records
            // the span of a running attempt.
            if !access.is_written && (previous.status != Status::Running || previous.is_suspended())
            {
                self.record_status_span(previous.clone(), trace, status);
            }
        }
        trace.status_changed_at = self.now;
    }

    pub(crate) fn record_status_span(&mut self, run: Arc<Run>, trace: &Trace, next_status: Status) {
        let duration_ms = self.now.saturating_sub(trace.status_changed_at);
        self.status_spans.push(StatusSpan { run, trace: trace.clone(), duration_ms, next_status });
    }

    pub(crate) fn write_record(&mut self, key: RecordKey, record: Record) {
        self.set_record(key, Some(record));
    }

    pub(crate) fn delete_record(&mut self, key: RecordKey) {
        self.set_record(key, None);
    }

    fn set_record(&mut self, key: RecordKey, record: Option<Record>) {
        let access = self.accesses.entry(key).or_default();
        access.record = record;
        access.is_written = true;
    }

    /// Returns a record that this transaction has written, to modify further.
    pub(crate) fn get_written_record_mut(&mut self, key: RecordKey) -> Option<&mut Record> {
        self.accesses.get_mut(&key).filter(|access| access.is_written)?.record.as_mut()
    }

    pub(crate) fn add_entry(&mut self, index: Index, entry: Bytes) {
        self.index_changes.insert((index, entry), true);
    }

    pub(crate) fn remove_entry(&mut self, index: Index, entry: Bytes) {
        self.index_changes.insert((index, entry), false);
    }

    pub(crate) fn add_timer(&mut self, due_at: Millis, id: Id) {
        self.add_entry(Index::Timers, encode_timed_entry(due_at, &[id]));
    }

    pub(crate) fn remove_timer(&mut self, due_at: Millis, id: Id) {
        self.remove_entry(Index::Timers, encode_timed_entry(due_at, &[id]));
    }

    /// Adds a new run to the `Created` and `CreatedByActivity` indexes.
    pub(crate) fn index_created_run(&mut self, run_id: Id, activity: &Arc<str>) {
        self.created_run_ids.entry(activity.clone()).or_default().push(run_id);
    }

    pub(crate) fn add_to_counter(&mut self, counter: Bytes, delta: i64) {
        *self.counter_deltas.entry(counter).or_default() += delta;
    }

    pub(crate) fn initialize_counter(&mut self, counter: Bytes) {
        self.initialized_counters.push(counter);
    }

    /// Adds a pending `run` to the outbox, to be published in a message of at most
    /// `max_runs_per_message` runs.
    pub(crate) fn dispatch_run(&mut self, run: &Run, max_runs_per_message: usize) {
        self.dispatches.push(Dispatch {
            run_id: run.id,
            dispatch_number: run.dispatch_number,
            max_runs_per_message,
        });
    }

    /// Prevents the commit from offering a run to idle workers ahead of its message.
    pub fn disable_direct_claim(&mut self) {
        self.allows_direct_claim = false;
    }

    /// Notifies the processes that are waiting for the run.
    pub(crate) fn notify_run(&mut self, run_id: Id) {
        self.notified_run_ids.push(run_id);
    }

    /// Notifies the subscribers of an inbox or a trigger.
    pub(crate) fn notify_topic(&mut self, topic_id: Id) {
        self.notified_topic_ids.insert(topic_id);
    }

    /// Notifies the run's worker that its attempt must stop.
    pub(crate) fn request_attempt_stop(&mut self, run_id: Id) {
        self.notify_run(run_id);
        self.has_stop_request = true;
    }

    /// Requests that a coordinator evaluate `limiter` immediately.
    pub(crate) fn request_limiter_check(&mut self, limiter: LimiterId) {
        self.limiters_to_check.insert(limiter);
    }

    /// Requests that the run's pending replies be sent after the commit.
    pub(crate) fn request_replies(&mut self, run_id: Id) {
        self.run_ids_to_reply.push(run_id);
    }
}
