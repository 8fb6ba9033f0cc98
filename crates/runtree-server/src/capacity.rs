//! Limits on connections and requests, which leave descriptors for the rest of the process.
//!
//! Requests may occupy only part of the connections, so some are always idle or free. When none is
//! free, the one that has been idle longest is closed. A probe therefore always gets a connection.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::response::ApiError;

/// Leaves a connection for each [`RequestLimit`] when the descriptor limit is very low.
const MIN_CONNECTIONS: u64 = 8;
/// Bounds the memory of connections when the descriptor limit is high.
const MAX_CONNECTIONS: u64 = 16_384;
/// The time that a new connection has to send its request before it may be evicted.
const MIN_IDLE_TIME: Duration = Duration::from_millis(250);
/// How often to look for an evictable connection while no slot is free.
const EVICTION_POLL_INTERVAL: Duration = Duration::from_millis(10);

const OVERLOADED: ApiError = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", "");

pub(crate) struct Capacity {
    connections: Arc<Semaphore>,
    pub requests: RequestLimit,
    /// The limit for `/readyz`, which waits for the state store and the broker, and so must not
    /// occupy every spare connection.
    pub readiness_probes: RequestLimit,
    /// The eviction token of each idle connection, longest idle first.
    idle_connections: Mutex<BTreeMap<IdleKey, CancellationToken>>,
}

/// When a connection became idle, and its id.
type IdleKey = (Instant, u64);

pub(crate) struct RequestLimit {
    permits: Semaphore,
    pub max_count: usize,
}

impl RequestLimit {
    fn new(max_count: usize) -> Self {
        Self { permits: Semaphore::new(max_count), max_count }
    }

    pub fn try_acquire(&self) -> Result<SemaphorePermit<'_>, ApiError> {
        self.permits.try_acquire().map_err(|_| {
            OVERLOADED.with_detail(format!(
                "the server is at its limit of {} concurrent requests; retry later",
                self.max_count
            ))
        })
    }
}

impl Capacity {
    /// Allows half of the soft descriptor limit for connections.
    pub fn from_descriptor_limit() -> Self {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_connections =
            (descriptor_limit / 2).clamp(MIN_CONNECTIONS, MAX_CONNECTIONS) as usize;
        Self {
            connections: Arc::new(Semaphore::new(max_connections)),
            requests: RequestLimit::new(max_connections * 3 / 4),
            readiness_probes: RequestLimit::new(max_connections / 8),
            idle_connections: Mutex::default(),
        }
    }

    /// Waits for a free connection slot, and evicts an idle connection if there is none.
    pub async fn acquire_slot(self: &Arc<Self>, connection_id: u64) -> ConnectionSlot {
        let permit = loop {
            if self.connections.available_permits() == 0 {
                self.evict_idle_connection();
            }
            let acquire = self.connections.clone().acquire_owned();
            if let Ok(Ok(permit)) = timeout(EVICTION_POLL_INTERVAL, acquire).await {
                break permit;
            }
        };
        let slot = ConnectionSlot {
            capacity: self.clone(),
            connection_id,
            eviction: CancellationToken::new(),
            idle_since: Mutex::new(None),
            _permit: permit,
        };
        slot.mark_idle();
        slot
    }

    fn evict_idle_connection(&self) {
        let mut idle_connections = self.idle_connections.lock();
        let Some(oldest_entry) = idle_connections.first_entry() else { return };
        let (idle_since, _) = oldest_entry.key();
        if idle_since.elapsed() >= MIN_IDLE_TIME {
            oldest_entry.remove().cancel();
        }
    }
}

/// One connection's share of the [`Capacity`].
pub(crate) struct ConnectionSlot {
    pub capacity: Arc<Capacity>,
    connection_id: u64,
    /// Cancelled when the connection must close to free its slot for a new one.
    pub eviction: CancellationToken,
    idle_since: Mutex<Option<Instant>>,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionSlot {
    /// Makes the connection evictable. That includes one whose peer is slow to read a response.
    pub fn mark_idle(&self) {
        self.mark_busy();
        let now = Instant::now();
        *self.idle_since.lock() = Some(now);
        let key = (now, self.connection_id);
        self.capacity.idle_connections.lock().insert(key, self.eviction.clone());
    }

    pub fn mark_busy(&self) {
        if let Some(idle_since) = self.idle_since.lock().take() {
            self.capacity.idle_connections.lock().remove(&(idle_since, self.connection_id));
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.mark_busy();
    }
}
