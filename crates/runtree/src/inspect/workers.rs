//! Lists workers.

use jiff::Timestamp;
use runtree_core::{
    lease::{Lease, WorkerState},
    schema::RecordKind,
};
use runtree_engine::{Result, view::to_timestamp};
use serde::Serialize;

use super::Inspector;

/// The state of a worker as of its last heartbeat.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The id of the worker's lease. It changes whenever the worker starts or acquires a new lease.
    pub id: String,
    /// The worker's name, which need not be unique.
    pub name: String,
    /// Whether the worker can execute runs.
    pub state: WorkerState,
    /// The names of its registered activities.
    pub activities: Vec<String>,
    /// The number of runs that it can execute concurrently.
    #[serde(rename = "slots")]
    pub slot_count: usize,
    /// The number of slots in use.
    #[serde(rename = "busy")]
    pub busy_count: usize,
    /// The number of waiting runs in its memory, which occupy no slot.
    #[serde(rename = "waiting")]
    pub waiting_count: usize,
    /// When the lease was acquired.
    pub started_at: Timestamp,
}

impl Inspector {
    /// Lists the workers that hold a lease, sorted by name.
    pub(crate) async fn list_workers(&self) -> Result<Vec<WorkerInfo>> {
        let mut leases: Vec<Lease> =
            self.engine.reader.read_all_records(RecordKind::Worker).await?;
        leases.sort_by(|first, second| (&first.name, first.id).cmp(&(&second.name, second.id)));
        let now = self.engine.clock.now();
        let build_info = |lease: Lease| WorkerInfo {
            id: lease.id.to_string(),
            state: lease.get_state(now),
            name: lease.name,
            activities: lease.activities,
            slot_count: lease.slot_count,
            busy_count: lease.busy_count,
            waiting_count: lease.waiting_count,
            started_at: to_timestamp(lease.started_at),
        };
        Ok(leases.into_iter().map(build_info).collect())
    }
}
