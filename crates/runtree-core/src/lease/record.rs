//! A worker's record, which is its lease, and the rules of its expiry.

use serde::{Deserialize, Serialize};

use crate::{
    schema::{RecordKind, Version},
    transaction::ReplaceRecords,
    types::{Id, Millis},
};

/// A worker renews its lease this many times in the lease's duration, and stops its attempts when
/// only one such period is left.
pub const RENEWALS_PER_LEASE: u32 = 5;

/// Whether a worker can work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum WorkerState {
    /// It takes runs.
    Ready,
    /// It is not connected to the broker or the state store, and keeps trying.
    Connecting,
    /// It is finishing its runs and takes no more.
    Stopping,
    /// Its lease has run out.
    Lost,
}

/// A worker's record. Fields are stored by position: add new ones last, with a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    pub id: Id,
    pub name: String,
    pub state: WorkerState,
    pub activities: Vec<String>,
    pub slot_count: usize,
    pub busy_count: usize,
    pub waiting_count: usize,
    pub started_at: Millis,
    pub duration_ms: Millis,
    pub expires_at: Millis,
    /// For each queue that delivered since the last renewal, when its oldest message was sent.
    pub oldest_delivery_times: Vec<(String, Millis)>,
    /// The activities with `recoveries = 0` whose roots it does not take, because of `max_waiting`.
    #[serde(default)]
    pub activities_at_max_waiting: Vec<String>,
}

impl Lease {
    /// Its state at `now`, which is `Lost` as soon as the lease has expired.
    pub fn get_state(&self, now: Millis) -> WorkerState {
        if self.expires_at < now { WorkerState::Lost } else { self.state }
    }

    /// Whether the worker's attempts may be reclaimed, given that the state store has accepted
    /// writes for the last `store_available_ms`. No worker can renew during an outage, so each gets
    /// a whole lease after it.
    pub fn is_reclaimable(&self, now: Millis, store_available_ms: Millis) -> bool {
        self.expires_at < now && store_available_ms >= self.duration_ms
    }

    /// The time by which a lost worker had crashed: that of the first renewal that it missed.
    pub fn estimate_crash_time(&self) -> Millis {
        self.expires_at - self.duration_ms + self.duration_ms / u64::from(RENEWALS_PER_LEASE)
    }

    /// The command that marks the worker as lost, unless it has renewed its lease since `version`.
    pub fn build_mark_lost_command(&self, version: Version) -> ReplaceRecords {
        let key = RecordKind::Worker.to_key(self.id);
        let lost = Self { state: WorkerState::Lost, ..self.clone() };
        let mut command = ReplaceRecords::default();
        command.expect_version(key, version).put_record(key, &lost);
        command
    }
}
