//! Group commit: concurrent callers share one barrier, and so one `WAIT` or `WAITAOF`.
//!
//! Each of those blocks the connection, for up to a second under `appendfsync everysec`, so one per
//! caller would limit throughput and exceed timeouts.

use std::sync::Arc;

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use redis::{ErrorKind, RedisResult};
use runtree_core::Shard;

use super::{
    RESPONSE_TIMEOUT,
    acknowledgement::{REPLICA_TIMEOUT, probe_fsync, probe_replicas},
    connection::RedisConnection,
    durability::Acknowledgement,
};
use crate::schema::redis::Keyspace;

type PendingBarrier = Shared<BoxFuture<'static, RedisResult<u8>>>;

/// The barriers of one primary. At most one is in flight.
#[derive(Default)]
pub(super) struct BarrierQueue {
    /// The barrier that has not been sent yet, which new callers join.
    next: Mutex<Option<(Acknowledgement, PendingBarrier)>>,
    in_flight: tokio::sync::Mutex<()>,
}

impl RedisConnection {
    /// Waits for a barrier that is sent to the primary of `shard` after this call, and so covers
    /// everything that the caller has read or written. Returns the number of replicas that
    /// acknowledged it or, for [`Acknowledgement::Fsync`], 1 if it was synced.
    pub fn wait_for_barrier(
        self: &Arc<Self>,
        keyspace: &Keyspace,
        shard: Shard,
        acknowledgement: Acknowledgement,
    ) -> PendingBarrier {
        let mut next = self.barrier_queues[usize::from(shard)].next.lock();
        if let Some((next_acknowledgement, barrier)) = &*next
            && *next_acknowledgement == acknowledgement
        {
            return barrier.clone();
        }
        let connection = self.clone();
        let keyspace = keyspace.clone();
        // Spawned as a task because a caller may stop polling.
        let task = tokio::spawn(async move {
            let queue = &connection.barrier_queues[usize::from(shard)];
            let _in_flight = queue.in_flight.lock().await;
            *queue.next.lock() = None;
            let probe = async {
                match acknowledgement {
                    Acknowledgement::Replicas(count) => {
                        probe_replicas(&connection, &keyspace, shard, count, REPLICA_TIMEOUT).await
                    }
                    _ => probe_fsync(&connection, &keyspace, shard).await.map(u8::from),
                }
            };
            // Without a timeout, the task would keep an unresponsive connection open.
            tokio::time::timeout(RESPONSE_TIMEOUT, probe).await.ok()
        });
        let barrier = task.map(|task_result| match task_result {
            Ok(Some(probe_result)) => probe_result,
            Ok(None) | Err(_) => Err((ErrorKind::Io, "no reply").into()),
        });
        let barrier = barrier.boxed().shared();
        *next = Some((acknowledgement, barrier.clone()));
        barrier
    }
}
