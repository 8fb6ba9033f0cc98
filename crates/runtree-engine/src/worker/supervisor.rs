//! Supervises a worker: it starts a new session when a lease is lost, and performs the graceful
//! shutdown.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use runtree_core::lease::WorkerState;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{execute, session::Session, shared::WorkerShared};
use crate::{
    coordinator::Coordinator, error_log::ErrorLogThrottle, namespace::REFRESH_INTERVAL,
    retry::Backoff,
};

/// A shorter `grace` would leave no time to requeue runs.
const MIN_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// The bounds of the final part of `grace`, which is reserved for stopping attempts and requeuing
/// their runs.
const MIN_STOP_RESERVE: Duration = Duration::from_millis(750);
const MAX_STOP_RESERVE: Duration = Duration::from_secs(3);
/// The bounds of the time that remains for requeuing runs after the wait for threads and hooks.
const MIN_REQUEUE_TIME: Duration = Duration::from_millis(500);
const MAX_REQUEUE_TIME: Duration = Duration::from_secs(1);
/// The maximum time that is left for the process to exit before `grace` elapses.
const MAX_EXIT_MARGIN: Duration = Duration::from_millis(375);

/// Periodically refreshes the worker's limits from the catalog, and keeps its definitions
/// registered.
async fn sync_with_catalog(worker: &WorkerShared) {
    let refresh_limits = async {
        loop {
            tokio::time::sleep(worker.engine.config.get_poll_interval(REFRESH_INTERVAL)).await;
            // The heartbeat reports an outage, and the cached limits apply during it.
            let _ = worker.refresh_limits().await;
        }
    };
    let is_scoped = worker.engine.scope.get().is_some();
    let restore_registrations =
        OptionFuture::from((!is_scoped).then(|| worker.catalog.restore_registrations()));
    tokio::join!(refresh_limits, restore_registrations);
}

/// Replaces `session` whenever it stops, until `stop` is cancelled. Then it shuts the worker down.
pub(super) async fn supervise_worker(
    worker: Arc<WorkerShared>,
    mut session: Arc<Session>,
    mut coordinator: Option<Coordinator>,
    stop: CancellationToken,
) {
    let restart_sessions = async {
        loop {
            session.stopped.cancelled().await;
            tracing::warn!("the lease could not be kept, so all attempts were stopped");
            worker.state.send_replace(WorkerState::Connecting);
            let error_log = ErrorLogThrottle::default();
            let mut backoff = Backoff::new();
            session = loop {
                let result = match session.end().await {
                    Ok(()) => Session::start(&worker).await,
                    Err(error) => Err(error),
                };
                error_log.log_result("acquiring a new lease", &result);
                match result {
                    Ok(new_session) => break new_session,
                    Err(_) => backoff.sleep().await,
                }
            };
        }
    };
    stop.run_until_cancelled(async { tokio::join!(restart_sessions, sync_with_catalog(&worker)) })
        .await;

    let shutdown_timeout = worker.engine.config.grace.max(MIN_SHUTDOWN_TIMEOUT);
    let has_background_work =
        worker.registrations.values().any(|registration| registration.may_outlive_attempt);
    let stop_reserve = if has_background_work {
        (shutdown_timeout / 2)
            .clamp(MIN_STOP_RESERVE, execute::THREAD_STOP_TIMEOUT + MAX_REQUEUE_TIME)
    } else {
        (shutdown_timeout / 4).clamp(MIN_STOP_RESERVE, MAX_STOP_RESERVE)
    };
    let requeue_time = (stop_reserve / 3).clamp(MIN_REQUEUE_TIME, MAX_REQUEUE_TIME);
    let deadline = worker.shutdown_deadline.clone();
    let _deadline_timer = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::time::sleep(shutdown_timeout - requeue_time).await;
        deadline.cancel();
    }));
    let shutdown = async {
        let drain_timeout = worker.engine.config.grace.saturating_sub(stop_reserve);
        let stop_ingress =
            coordinator.as_mut().map(|coordinator| coordinator.stop_ingress(drain_timeout));
        tokio::join!(session.drain(drain_timeout), OptionFuture::from(stop_ingress));
        let result = session.end().await;
        worker.stopped.cancel();
        worker.cleanup_tasks.close();
        tokio::join!(worker.engine.flush(), worker.cleanup_tasks.wait());
        result
    };
    let exit_margin = (stop_reserve / 8).min(MAX_EXIT_MARGIN);
    let result = tokio::time::timeout(shutdown_timeout - exit_margin, shutdown).await;
    if !matches!(result, Ok(Ok(()))) {
        tracing::warn!(
            "the worker stopped before it had requeued all of its runs; the rest are reclaimed \
             when its lease expires"
        );
    }
    worker.stopped.cancel();
    drop(coordinator);
}
