//! Rejects new roots while the state store is nearly full, so that accepted runs can still end.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use parking_lot::Mutex;
use runtree_core::Code;
use runtree_storage::StateStore;
use tokio::time::Instant;

use crate::{Result, clock::Clock, retry::retry_with_timeout};

/// A check that found free capacity is trusted for this many admitted bytes, and for this long.
const RECHECK_AFTER_BYTES: usize = 1 << 20;
const RECHECK_AFTER: Duration = Duration::from_secs(1);

/// Resolves to the reason why the store is full, if it is.
type CapacityCheck = BoxFuture<'static, Result<Option<String>>>;

/// The last check, if it found free capacity.
struct FreeCapacity {
    checked_at: Instant,
    admitted_bytes: usize,
}

pub struct CapacityGuard {
    store: Arc<dyn StateStore>,
    clock: Arc<Clock>,
    free_capacity: Mutex<Option<FreeCapacity>>,
    /// Concurrent callers share one check. An async lock would not do, since a caller that holds it
    /// may stop being polled.
    pending_check: Mutex<Option<WeakShared<CapacityCheck>>>,
}

impl CapacityGuard {
    pub fn new(store: Arc<dyn StateStore>, clock: Arc<Clock>) -> Self {
        Self { store, clock, free_capacity: Mutex::default(), pending_check: Mutex::default() }
    }

    /// Reads the store's state, which also synchronizes the clock. Returns the reason why the store
    /// is full, if it is.
    pub async fn refresh(&self) -> Result<Option<String>> {
        let full_reason = self.clock.sync(&*self.store).await?.full_reason;
        *self.free_capacity.lock() = full_reason
            .is_none()
            .then(|| FreeCapacity { checked_at: Instant::now(), admitted_bytes: 0 });
        Ok(full_reason)
    }

    /// Fails with `TableFull` unless the store has capacity for new roots of `byte_count` bytes.
    pub async fn admit(self: &Arc<Self>, byte_count: usize) -> Result<()> {
        if let Some(admitted_bytes) = self.reserve_bytes(byte_count) {
            if (admitted_bytes - byte_count..admitted_bytes).contains(&(RECHECK_AFTER_BYTES / 2)) {
                // Checks ahead, so that a stream of callers never waits for a check.
                tokio::spawn(self.get_or_start_check().0);
            }
            return Ok(());
        }
        match Box::pin(retry_with_timeout(|| self.wait_for_check(byte_count))).await? {
            None => Ok(()),
            Some(reason) => Err(Code::TableFull.with_message(format!(
                "new roots are refused so that accepted runs can end: {reason}; add memory or disk \
                 space, or lower max_bytes with `runtree apply`"
            ))),
        }
    }

    /// The bytes admitted since the last check, including these, if that check is still trusted.
    fn reserve_bytes(&self, byte_count: usize) -> Option<usize> {
        let mut free_capacity = self.free_capacity.lock();
        let FreeCapacity { checked_at, admitted_bytes } = free_capacity.as_mut()?;
        *admitted_bytes += byte_count;
        (*admitted_bytes < RECHECK_AFTER_BYTES && checked_at.elapsed() < RECHECK_AFTER)
            .then_some(*admitted_bytes)
    }

    /// Returns the reason why the store is full, if it is.
    async fn wait_for_check(self: &Arc<Self>, byte_count: usize) -> Result<Option<String>> {
        loop {
            let (check, is_new_check) = self.get_or_start_check();
            let full_reason = check.await?;
            if is_new_check || full_reason.is_some() || self.reserve_bytes(byte_count).is_some() {
                return Ok(full_reason);
            }
        }
    }

    /// The check that is in flight, and whether this call has started it.
    fn get_or_start_check(self: &Arc<Self>) -> (Shared<CapacityCheck>, bool) {
        let mut pending_check = self.pending_check.lock();
        if let Some(check) = pending_check.as_ref().and_then(WeakShared::upgrade)
            && check.peek().is_none()
        {
            return (check, false);
        }
        let guard = self.clone();
        let check = async move { guard.refresh().await }.boxed().shared();
        *pending_check = check.downgrade();
        (check, true)
    }
}
