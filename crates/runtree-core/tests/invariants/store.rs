//! An in-memory state store, and processes whose record caches become stale.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use runtree_core::{
    ChildKind, Id, Millis, PendingReplies, PreparedCommit, Problem, RecordCache, Run, Transaction,
    schema::{Index, RecordKey, RecordKind, Version, decode_record, get_record_version},
    transaction::Command,
};

pub const PROCESS_COUNT: usize = 3;

#[derive(Default)]
pub struct MemoryStore {
    pub records: BTreeMap<RecordKey, Bytes>,
    pub entries: BTreeSet<(Index, Bytes)>,
    /// The run records, decoded.
    pub runs: BTreeMap<Id, Run>,
    pub counters: BTreeMap<Bytes, i64>,
    /// The replies that commits have requested and no process has sent yet.
    pub unsent_replies: Vec<(Id, PendingReplies)>,
    pub now: Millis,
    /// The process whose cache the next command uses.
    pub process_index: usize,
    /// Commit each command twice, as after a lost response.
    pub duplicates_commands: bool,
    caches: [RecordCache; PROCESS_COUNT],
    last_version: Version,
}

impl MemoryStore {
    pub fn execute_command<C: Command>(&mut self, command: &C) -> Result<C::Output, Problem> {
        if self.duplicates_commands {
            let _ = self.commit_command(command);
        }
        self.commit_command(command)
    }

    /// Applies `command` until its commit needs no missing record and passes its checks.
    fn commit_command<C: Command>(&mut self, command: &C) -> Result<C::Output, Problem> {
        loop {
            self.last_version += 1;
            let mut tx = Transaction::new(&self.caches[self.process_index], 0, self.now);
            let result = command.apply(&mut tx);
            let prepared = match tx.prepare_commit(self.last_version) {
                Ok(prepared) => prepared,
                Err(missing_keys) => {
                    self.load_records(&missing_keys);
                    continue;
                }
            };
            let stale_keys = self.find_stale_keys(&prepared);
            if !stale_keys.is_empty() {
                self.load_records(&stale_keys);
                continue;
            }
            assert!(
                result.is_ok() || prepared.commit.puts.is_empty(),
                "a rejected command wrote a record"
            );
            self.apply_commit(prepared);
            return result;
        }
    }

    fn find_stale_keys(&self, prepared: &PreparedCommit) -> Vec<RecordKey> {
        let mut stale_keys = Vec::new();
        for (key, expected_version) in &prepared.commit.checks {
            let record = self.records.get(key).map(|record| &record[..]);
            if get_record_version(record) != *expected_version {
                stale_keys.push(*key);
            }
        }
        stale_keys
    }

    fn load_records(&mut self, keys: &[RecordKey]) {
        for key in keys {
            let record = self.records.get(key).map(|record| &record[..]);
            self.caches[self.process_index].insert_record(*key, record).unwrap();
        }
    }

    fn apply_commit(&mut self, prepared: PreparedCommit) {
        self.caches[self.process_index].apply_commit(&prepared);
        for run in &prepared.effects.runs_to_reply {
            self.unsent_replies.push((run.id, *run.pending_replies.clone().unwrap()));
        }
        let commit = prepared.commit;
        for (counter, delta) in commit.counter_deltas {
            *self.counters.entry(counter).or_default() += delta;
        }
        for (key, record) in commit.puts {
            if key.kind == RecordKind::Run {
                self.runs.insert(key.id, decode_record(&record).unwrap());
            }
            self.records.insert(key, record);
        }
        for key in commit.deletes {
            if key.kind == RecordKind::Run {
                self.runs.remove(&key.id);
            }
            self.records.remove(&key);
        }
        self.entries.retain(|entry| !commit.removed_entries.contains(entry));
        self.entries.extend(commit.added_entries);
    }

    pub fn list_entries(&self, index: Index) -> Vec<Bytes> {
        self.entries
            .iter()
            .filter(|(entry_index, _)| *entry_index == index)
            .map(|(_, entry)| entry.clone())
            .collect()
    }

    pub fn iter_children(&self, parent_id: Id) -> impl Iterator<Item = &Run> {
        self.runs
            .values()
            .filter(move |run| run.parent.is_some_and(|parent| parent.id == parent_id))
    }

    pub fn iter_calls(&self, parent_id: Id) -> impl Iterator<Item = &Run> {
        self.iter_children(parent_id)
            .filter(|child| child.parent.unwrap().child_kind == ChildKind::Call)
    }
}
