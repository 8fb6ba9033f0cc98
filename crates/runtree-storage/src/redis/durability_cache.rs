//! Caches a connection's latest check, so that a commit needs no extra round trip.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use runtree_core::Code;
use tokio::time::Instant;

use super::{
    connection::RedisConnection,
    durability_check::{CheckReason, DurabilityChecker, DurabilityReport},
};
use crate::Result;

/// At this age a check is refreshed in the background, so a busy connection never waits.
const REFRESH_AGE: Duration = Duration::from_millis(400);
/// At this age callers wait for the refresh. It bounds how long a change in Redis goes unnoticed.
const MAX_AGE: Duration = Duration::from_secs(1);

type PendingCheck = Shared<BoxFuture<'static, Result<Arc<DurabilityReport>>>>;

#[derive(Default)]
pub(super) struct DurabilityCache {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last successful check, and when it finished.
    latest: Option<(Instant, Arc<DurabilityReport>)>,
    pending: Option<PendingCheck>,
}

impl RedisConnection {
    /// Returns a check of this connection that is at most [`MAX_AGE`] old.
    pub async fn get_report(
        self: &Arc<Self>,
        checker: &Arc<DurabilityChecker>,
    ) -> Result<Arc<DurabilityReport>> {
        let pending = {
            let mut state = self.durability_cache.state.lock();
            match state.latest.clone() {
                Some((finished_at, report)) if finished_at.elapsed() < MAX_AGE => {
                    self.refresh_if_due(&mut state, checker);
                    return Ok(report);
                }
                _ => self.start_check(&mut state, checker).clone(),
            }
        };
        pending.await
    }

    /// Refreshes an old check in the background.
    pub fn refresh_report(self: &Arc<Self>, checker: &Arc<DurabilityChecker>) {
        self.refresh_if_due(&mut self.durability_cache.state.lock(), checker);
    }

    /// Runs a check now, and caches it.
    pub async fn run_check(
        &self,
        checker: &DurabilityChecker,
        reason: CheckReason,
    ) -> Result<Arc<DurabilityReport>> {
        let result = checker.check(self, &reason).await.map(Arc::new);
        self.mark_lost_on_transient_error(&result);
        let latest = result.clone().ok().map(|report| (Instant::now(), report));
        *self.durability_cache.state.lock() = State { latest, pending: None };
        result
    }

    fn refresh_if_due(self: &Arc<Self>, state: &mut State, checker: &Arc<DurabilityChecker>) {
        if state.latest.as_ref().is_none_or(|(finished_at, _)| finished_at.elapsed() >= REFRESH_AGE)
        {
            let _ = self.start_check(state, checker);
        }
    }

    /// Spawns a check unless one is running. It is a task because a caller may stop polling.
    fn start_check<'a>(
        self: &Arc<Self>,
        state: &'a mut State,
        checker: &Arc<DurabilityChecker>,
    ) -> &'a PendingCheck {
        state.pending.get_or_insert_with(|| {
            let reason = match &state.latest {
                Some((_, previous)) => CheckReason::Refresh(previous.clone()),
                None => CheckReason::Reconnect,
            };
            let connection = self.clone();
            let checker = checker.clone();
            let task = tokio::spawn(async move { connection.run_check(&checker, reason).await });
            let weak_connection = Arc::downgrade(self);
            let handle_abort = move |error| {
                // The task's runtime has shut down. A new connection has an empty cache.
                if let Some(connection) = weak_connection.upgrade() {
                    connection.mark_lost();
                }
                Err(Code::Unreachable
                    .with_message(format!("the durability check of Redis failed: {error}")))
            };
            task.map(|result| result.unwrap_or_else(handle_abort)).boxed().shared()
        })
    }
}
