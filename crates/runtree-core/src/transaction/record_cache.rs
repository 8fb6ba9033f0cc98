//! A process's cache of the records of one shard.

use std::{collections::hash_map::Entry, sync::Arc};

use super::PreparedCommit;
use crate::{
    schema::{Record, RecordKey, RecordKind, Run, Version, get_record_version},
    types::{HashMap, Problem, Status},
};

/// Records as they were last seen. They may be stale.
#[derive(Debug, Default)]
pub struct RecordCache {
    /// A `None` record is known to be absent.
    records: HashMap<RecordKey, (Version, Option<Record>)>,
}

impl RecordCache {
    /// Caches what the state store returned for `key`. `None` means that the record is absent.
    pub fn insert_record(&mut self, key: RecordKey, encoded: Option<&[u8]>) -> Result<(), Problem> {
        let record = encoded.map(|bytes| Record::decode(key.kind, bytes)).transpose()?;
        self.records.insert(key, (get_record_version(encoded), record));
        Ok(())
    }

    /// Caches a run that was decoded elsewhere, such as from a message.
    pub fn insert_run(&mut self, version: Version, run: Arc<Run>) {
        self.records.insert(RecordKind::Run.to_key(run.id), (version, Some(Record::Run(run))));
    }

    /// Updates the cache after `prepared` was applied. Of the records that it read or wrote, only
    /// those that a later command is likely to need are retained.
    pub fn apply_commit(&mut self, prepared: &PreparedCommit) {
        for (key, _) in &prepared.commit.checks {
            if let Entry::Occupied(entry) = self.records.entry(*key) {
                let should_retain = match &entry.get().1 {
                    Some(Record::Run(run)) => is_likely_to_change_locally(run),
                    Some(Record::Marker) => {
                        key.kind != RecordKind::Journal && !is_always_read_by_caller(key.kind)
                    }
                    Some(Record::TriggerState(_)) => true,
                    _ => false,
                };
                if !should_retain {
                    entry.remove();
                }
            }
        }
        for key in &prepared.commit.deletes {
            self.records.remove(key);
        }
        for (key, record) in &prepared.commit.puts {
            if matches!(key.kind, RecordKind::TriggerState | RecordKind::PushCommitMarker) {
                // This process encoded the record, so decoding it cannot fail.
                let _ = self.insert_record(*key, Some(record));
            } else if key.kind == RecordKind::RoutingVersion {
                // Its cached version is stale, and would make the next commit conflict.
                self.records.remove(key);
            }
        }
        for run in &prepared.effects.changed_runs {
            if is_likely_to_change_locally(run) {
                self.insert_run(prepared.version, run.clone());
            } else {
                self.records.remove(&RecordKind::Run.to_key(run.id));
            }
        }
    }

    pub fn record_count(&self) -> usize {
        self.records.len()
    }

    pub(super) fn get_record(&self, key: RecordKey) -> Option<(Version, Option<Record>)> {
        self.records.get(&key).cloned()
    }
}

/// Whether records of `kind` are written only by a caller that has just read their version. A
/// cached version is then never newer, and a stale one would cost a conflict.
fn is_always_read_by_caller(kind: RecordKind) -> bool {
    use RecordKind::{Activity, Format, Inbox, LimiterState, Settings, Trigger, Worker};
    matches!(kind, Activity | Format | Inbox | LimiterState | Settings | Trigger | Worker)
}

/// Whether the process that has just accessed `run` is likely to make its next change.
fn is_likely_to_change_locally(run: &Run) -> bool {
    matches!(run.status, Status::Running | Status::Deferred) && !run.is_suspended()
}
