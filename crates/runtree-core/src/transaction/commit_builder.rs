//! Converts a transaction into a commit and its effects.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::{Effects, PreparedCommit, Transaction};
use crate::{
    schema::{
        Commit, CommitNotification, Counter, Index, OutboxEntry, Queue, QueueClass,
        RETAINED_BYTES_COUNTER, RecordKey, RecordKind, Run, RunBatchMessage, Version,
        decode_entry_time, encode_created_entry, estimate_retained_bytes, get_duration_ms,
        to_activity_entry,
    },
    types::{HashMap, Id, Millis, Status},
};

/// A notification carries the records of its runs only if there are at most this many, because
/// every subscribed process receives every notification.
const MAX_NOTIFICATION_RECORDS: usize = 2;

impl Transaction<'_> {
    /// Builds the commit, which writes each record with `version`, and its effects.
    ///
    /// Fails with the keys of the records that were not in the cache. The caller must load them and
    /// apply the commands to a new transaction.
    pub fn prepare_commit(self, version: Version) -> Result<PreparedCommit, Vec<RecordKey>> {
        if !self.missing_keys.is_empty() {
            return Err(self.missing_keys);
        }
        let commit = Commit { shard: self.shard, ..Commit::default() };
        Ok(CommitBuilder { tx: self, version, commit, effects: Effects::default() }.build())
    }

    fn get_accessed_run(&self, run_id: Id) -> Option<&Arc<Run>> {
        self.accesses.get(&RecordKind::Run.to_key(run_id))?.as_run()
    }
}

struct CommitBuilder<'a> {
    tx: Transaction<'a>,
    version: Version,
    commit: Commit,
    effects: Effects,
}

impl CommitBuilder<'_> {
    fn build(mut self) -> PreparedCommit {
        self.effects.status_spans = mem::take(&mut self.tx.status_spans);
        self.add_replies();
        self.add_counter_deltas();
        // Messages and the notification reuse the encoded records.
        self.add_records();
        self.add_messages();
        self.add_notification();
        self.add_index_changes();
        PreparedCommit { version: self.version, commit: self.commit, effects: self.effects }
    }

    fn add_replies(&mut self) {
        self.tx.run_ids_to_reply.sort_unstable();
        self.tx.run_ids_to_reply.dedup();
        for run_id in &self.tx.run_ids_to_reply {
            if let Some(run) = self.tx.get_accessed_run(*run_id) {
                self.effects.runs_to_reply.push(run.clone());
            }
        }
    }

    /// Moves each written run from the counter that it was in to its current one.
    fn add_counter_deltas(&mut self) {
        let mut run_deltas = HashMap::<(Counter, &str), i64>::default();
        for access in self.tx.accesses.values().filter(|access| access.is_written) {
            let Some(run) = access.as_run() else { continue };
            let counter = Counter::for_run(run);
            if access.original_counter == Some(counter) {
                continue;
            }
            let mut add_delta =
                |counter, delta| *run_deltas.entry((counter, &run.activity)).or_default() += delta;
            if let Some(original_counter) = access.original_counter {
                add_delta(original_counter, -1);
            }
            add_delta(counter, 1);
            if let Some(duration_ms @ 1..) = get_duration_ms(run) {
                add_delta(Counter::DurationSum, duration_ms as i64);
            }
        }
        for ((counter, activity), delta) in run_deltas {
            if delta != 0 {
                self.commit.counter_deltas.push((counter.encode(activity), delta));
            }
        }
        let other_deltas = self.tx.counter_deltas.drain().filter(|(_, delta)| *delta != 0);
        self.commit.counter_deltas.extend(other_deltas);
        let initial_values = self.tx.initialized_counters.drain(..).map(|counter| (counter, 0));
        self.commit.counter_deltas.extend(initial_values);
    }

    /// Adds the checks, puts and deletes, and the change in retained bytes that they cause.
    fn add_records(&mut self) {
        let commit = &mut self.commit;
        let mut retained_bytes_delta = 0;
        for (key, access) in &self.tx.accesses {
            if let Some(expected_version) = access.expected_version {
                commit.checks.push((*key, expected_version));
            }
            if !access.is_written {
                continue;
            }
            match &access.record {
                Some(record) => commit.puts.push((*key, record.encode(self.version))),
                None => commit.deletes.push(*key),
            }
            retained_bytes_delta -= access.original_retained_bytes as i64;
            if let Some(run) = access.as_run() {
                retained_bytes_delta += estimate_retained_bytes(run) as i64;
                self.effects.changed_runs.push(run.clone());
            }
        }
        if retained_bytes_delta != 0 {
            commit.counter_deltas.push((RETAINED_BYTES_COUNTER, retained_bytes_delta));
        }
        commit.checks.sort_unstable_by_key(|(key, version)| (key.kind, *version));
        commit.puts.sort_unstable_by_key(|(key, _)| *key);
        commit.deletes.sort_unstable();
    }

    /// Groups the dispatched runs into messages, each with an outbox entry.
    fn add_messages(&mut self) {
        let mut pending_runs = Vec::new();
        for dispatch in &self.tx.dispatches {
            // A later command in the transaction may have claimed, ended or redispatched the run.
            if let Some(run) = self.tx.get_accessed_run(dispatch.run_id)
                && run.status == Status::Pending
                && run.dispatch_number == dispatch.dispatch_number
            {
                let group_key = (Queue::for_run(run), dispatch.max_runs_per_message);
                pending_runs.push((group_key, (run.id, run.dispatch_number)));
            }
        }
        // The sort is stable, so each queue keeps its dispatch order.
        pending_runs.sort_by(|(left_key, _), (right_key, _)| left_key.cmp(right_key));
        for group in pending_runs.chunk_by(|(left_key, _), (right_key, _)| left_key == right_key) {
            let ((queue, max_run_count), _) = &group[0];
            // Workers read quarantined runs from the outbox, one entry at a time.
            let is_quarantined = queue.class == QueueClass::Quarantine;
            for chunk in group.chunks(if is_quarantined { 1 } else { *max_run_count }) {
                let outbox_entry = OutboxEntry {
                    queue: queue.clone(),
                    dispatched_at: self.tx.now,
                    runs: chunk.iter().map(|(_, run)| *run).collect(),
                };
                let encoded_entry = outbox_entry.encode();
                self.tx.add_entry(Index::Outbox, encoded_entry.clone());
                if is_quarantined {
                    continue;
                }
                let run_ids = outbox_entry.runs.iter().map(|(run_id, _)| *run_id);
                let message = RunBatchMessage {
                    outbox_entries: vec![encoded_entry],
                    records: run_ids.filter_map(|run_id| self.find_encoded_run(run_id)).collect(),
                    is_merge_disabled: *max_run_count < RunBatchMessage::MAX_RUN_COUNT,
                };
                self.effects.messages.push((outbox_entry.queue, message));
            }
        }
    }

    fn add_notification(&mut self) {
        let single_pending_run = self.find_single_pending_run();
        self.effects.is_single_run = single_pending_run.is_some();
        let run_ids = &self.tx.notified_run_ids;
        let topic_ids = &self.tx.notified_topic_ids;
        if run_ids.is_empty() && topic_ids.is_empty() && single_pending_run.is_none() {
            return;
        }
        let records = if run_ids.len() <= MAX_NOTIFICATION_RECORDS {
            run_ids.iter().filter_map(|run_id| self.find_encoded_run(*run_id)).collect()
        } else {
            Vec::new()
        };
        let notification = CommitNotification {
            run_ids: run_ids.iter().flat_map(|id| *id.as_bytes()).collect(),
            has_stop_request: self.tx.has_stop_request,
            records,
            topic_ids: topic_ids.iter().flat_map(|id| *id.as_bytes()).collect(),
            single_pending_run,
        };
        self.commit.notification = Some(notification.encode());
    }

    /// Returns the record of the only dispatched run, if an idle worker may claim it directly.
    fn find_single_pending_run(&self) -> Option<Bytes> {
        let [(_, message)] = &self.effects.messages[..] else { return None };
        let [record] = &message.records[..] else { return None };
        (self.tx.allows_direct_claim && !message.is_merge_disabled).then(|| record.clone())
    }

    fn add_index_changes(&mut self) {
        let now = self.tx.now;
        let Commit { added_entries, removed_entries, .. } = &mut self.commit;
        for (activity, run_ids) in &self.tx.created_run_ids {
            for chunk in run_ids.chunks(RunBatchMessage::MAX_RUN_COUNT) {
                let entry = encode_created_entry(now, chunk, activity);
                added_entries.push((Index::CreatedByActivity, to_activity_entry(&entry)));
                added_entries.push((Index::Created, entry));
            }
        }
        for limiter in &self.tx.limiters_to_check {
            added_entries
                .push((Index::LimiterChecks, limiter.encode_check_entry(now, self.version)));
        }
        for (entry, is_present) in self.tx.index_changes.drain() {
            if is_present {
                added_entries.push(entry);
            } else {
                removed_entries.push(entry);
            }
        }
        added_entries.sort_unstable();
        removed_entries.sort_unstable();

        let effects = &mut self.effects;
        effects.earliest_timer_at = find_earliest_time(added_entries, Index::Timers);
        effects.earliest_limiter_check_at = find_earliest_time(added_entries, Index::LimiterChecks);
        effects.earliest_exchange_task_at =
            find_earliest_time(added_entries, Index::DeferredExchanges);
        effects.earliest_deadlock_check_at =
            find_earliest_time(added_entries, Index::DeadlockChecks);
    }

    /// Returns the record that the commit writes for the run. The puts must already be sorted.
    fn find_encoded_run(&self, run_id: Id) -> Option<Bytes> {
        let puts = &self.commit.puts;
        let index = puts.binary_search_by_key(&RecordKind::Run.to_key(run_id), |(key, _)| *key);
        Some(puts[index.ok()?].1.clone())
    }
}

fn find_earliest_time(sorted_entries: &[(Index, Bytes)], index: Index) -> Option<Millis> {
    let (_, entry) = sorted_entries.iter().find(|(entry_index, _)| *entry_index == index)?;
    Some(decode_entry_time(entry))
}
