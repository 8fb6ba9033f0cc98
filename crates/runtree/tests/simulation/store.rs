//! An in-memory state store that reports every commit to the oracle.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::Excluded,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use runtree_core::{
    Millis, Shard,
    schema::{Commit, CommitResult, Index, IndexScan, RecordKey, RecordKind, get_record_version},
};
use runtree_storage::{Result, StateStore, StoreStatus};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Simulation, generate_duration,
    oracle::START_TIME_MS,
    process::{Connection, Process, build_unreachable_error},
};

/// The probability that a worker is killed, and that it is stalled, between the steps of a
/// suspension, in thousandths. Random faults rarely hit that short interval.
const SUSPENSION_FAULT_PER_MILLE: u32 = 30;

pub struct SimulatedStore {
    pub records: BTreeMap<RecordKey, Bytes>,
    pub entries: BTreeMap<(Index, Shard), BTreeSet<Bytes>>,
    pub counts: BTreeMap<Bytes, i64>,
    listeners: Vec<mpsc::UnboundedSender<Bytes>>,
    started_at: Instant,
    clock_offset_ms: i64,
    outage_ends_at: Instant,
}

impl SimulatedStore {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            records: BTreeMap::new(),
            entries: BTreeMap::new(),
            counts: BTreeMap::new(),
            listeners: Vec::new(),
            started_at: now,
            clock_offset_ms: START_TIME_MS as i64,
            outage_ends_at: now,
        }
    }

    pub fn now(&self) -> Millis {
        (self.clock_offset_ms + self.started_at.elapsed().as_millis() as i64) as Millis
    }

    pub fn shift_clock(&mut self, delta_ms: i64) {
        self.clock_offset_ms += delta_ms;
    }

    pub fn start_outage(&mut self, duration: Duration) {
        self.outage_ends_at = Instant::now() + duration;
        self.listeners.clear();
    }

    fn commit(&mut self, process: &Process, commit: Commit) -> CommitResult {
        let simulation = &process.simulation;
        let mut conflicts = Vec::new();
        for (key, expected_version) in &commit.checks {
            let record = self.records.get(key);
            if get_record_version(record.map(|record| &record[..])) != *expected_version {
                conflicts.push((*key, record.cloned()));
            }
        }
        if !conflicts.is_empty() {
            simulation.oracle.lock().observe_conflict(&commit);
            return CommitResult::Conflict(conflicts);
        }
        simulation.oracle.lock().observe_commit(&commit, self.now());
        if simulation.oracle.lock().begins_suspension(&commit) {
            if simulation.should_inject_fault(SUSPENSION_FAULT_PER_MILLE) {
                process.kill();
            } else if simulation.should_inject_fault(SUSPENSION_FAULT_PER_MILLE) {
                process.stall(generate_duration(0..500));
            }
        }
        self.records.extend(commit.puts);
        for key in &commit.deletes {
            self.records.remove(key);
        }
        for (index, entry) in commit.added_entries {
            self.entries.entry((index, commit.shard)).or_default().insert(entry);
        }
        for (index, entry) in commit.removed_entries {
            self.entries.entry((index, commit.shard)).or_default().remove(&entry);
        }
        for (name, amount) in commit.counter_deltas {
            *self.counts.entry(name).or_default() += amount;
        }
        // A listener that loses a notification is disconnected, so the end of its stream signals
        // the loss.
        if let Some(notification) = commit.notification {
            self.listeners.retain(|listener| {
                !simulation.should_inject_fault(simulation.write_fault_per_mille / 2)
                    && listener.send(notification.clone()).is_ok()
            });
        }
        CommitResult::Applied
    }

    fn scan(&self, scan: &IndexScan) -> Vec<Bytes> {
        let Some(entries) =
            self.entries.get(&(scan.index, scan.shard)).filter(|_| scan.after < scan.before)
        else {
            return Vec::new();
        };
        let range =
            entries.range::<Bytes, _>((Excluded(&scan.after), Excluded(&scan.before))).cloned();
        if scan.is_descending {
            range.rev().take(scan.limit).collect()
        } else {
            range.take(scan.limit).collect()
        }
    }

    pub fn list_records(&self, kind: RecordKind) -> impl Iterator<Item = &Bytes> {
        self.records
            .range(kind.to_key(Default::default())..)
            .take_while(move |(key, _)| key.kind == kind)
            .map(|(_, record)| record)
    }
}

/// Runs `operation` on the store, or fails if the store is in an outage.
fn access_store<T>(
    simulation: &Simulation,
    operation: impl FnOnce(&mut SimulatedStore) -> T,
) -> Result<T> {
    let mut store = simulation.store.lock();
    if store.outage_ends_at > Instant::now() {
        Err(build_unreachable_error())
    } else {
        Ok(operation(&mut store))
    }
}

impl Connection {
    async fn read_store<T>(&self, operation: impl FnOnce(&mut SimulatedStore) -> T) -> Result<T> {
        self.process.simulate_read(|simulation| access_store(simulation, operation)).await
    }
}

#[async_trait]
impl StateStore for Connection {
    async fn commit(&self, commit: &Commit) -> Result<CommitResult> {
        let (commit, process) = (commit.clone(), self.process.clone());
        self.process
            .simulate_write(move |simulation| {
                access_store(simulation, |store| store.commit(&process, commit))
            })
            .await
    }

    async fn read_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        self.read_store(|store| keys.iter().map(|key| store.records.get(key).cloned()).collect())
            .await
    }

    async fn read_all_records(&self, kind: RecordKind) -> Result<Vec<Bytes>> {
        self.read_store(|store| store.list_records(kind).cloned().collect()).await
    }

    async fn count_records(&self, kind: RecordKind) -> Result<u64> {
        self.read_store(|store| store.list_records(kind).count() as u64).await
    }

    async fn read_counters(&self) -> Result<Vec<(Bytes, i64)>> {
        self.read_store(|store| store.counts.clone().into_iter().collect()).await
    }

    async fn scan_indexes(&self, scans: &[IndexScan]) -> Result<Vec<Vec<Bytes>>> {
        self.read_store(|store| scans.iter().map(|scan| store.scan(scan)).collect()).await
    }

    async fn get_status(&self) -> Result<StoreStatus> {
        // The replication id changes with each outage, since any outage may have been a failover.
        let get_state = |store: &mut SimulatedStore| {
            let replication_id = (store.outage_ends_at - store.started_at).as_millis().to_string();
            StoreStatus {
                now: store.now().saturating_add_signed(self.process.clock_skew_ms),
                full_reason: None,
                replication_id,
                memory_usage: None,
            }
        };
        self.read_store(get_state).await
    }

    async fn subscribe_to_notifications(&self) -> Result<BoxStream<'static, Bytes>> {
        let (sender, notifications) = mpsc::unbounded_channel();
        self.read_store(|store| store.listeners.push(sender)).await?;
        let notifications = futures_util::stream::unfold(
            (notifications, self.clone()),
            async |(mut notifications, connection)| {
                let notification = notifications.recv().await?;
                connection.process.simulate_network_hop(false).await;
                Some((notification, (notifications, connection)))
            },
        );
        Ok(notifications.boxed())
    }

    fn clone_with_new_connection(&self) -> Arc<dyn StateStore> {
        Arc::new(self.clone())
    }
}
