//! The worker: it acquires a lease, claims runs, and executes each attempt through a [`Handler`].

mod attempt;
mod batch;
mod calls;
mod children;
mod claim_tracker;
mod deadlock_monitor;
mod direct_claim;
mod dispatcher;
mod execute;
mod flow;
mod handler;
mod heartbeat;
mod journal;
mod operation;
mod permit;
mod quarantine;
mod replay;
mod restart;
mod scoped_dispatcher;
mod session;
mod shared;
mod step;
mod supervisor;
mod suspend;
mod suspender;
mod timed_waits;
mod wait_state;
mod waits;

use std::{sync::Arc, time::SystemTime};

use futures_util::future::BoxFuture;
use runtree_core::{
    Code,
    catalog::Definitions,
    lease::WorkerState,
    schema::{Queue, QueueClass},
};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::{
    attempt::Attempt,
    handler::{AttemptError, Handler, Registration, is_permanent_failure},
    operation::OperationGuard,
    shared::WorkerShared,
    step::{ExecutingStep, StepResult, StepStart},
    timed_waits::SleepEnd,
};
use self::{session::Session, supervisor::supervise_worker};
use crate::{
    Result, coordinator::Coordinator, retry::check_permanent_error, scope::RunScope,
    services::Services,
};

/// What a worker executes, and how.
pub struct WorkerConfig {
    pub registrations: Vec<Registration>,
    /// The definitions that have no code: flows, manual activities, inboxes and triggers.
    pub declared: Definitions,
    /// When the worker's definitions were written, if that is known.
    pub written_at: Option<SystemTime>,
    pub name: String,
    pub slot_count: usize,
    pub has_coordinator: bool,
    /// Whether the worker executes only the runs in its own [`RunScope`].
    pub is_scoped: bool,
}

/// A running worker. Dropping it begins a graceful stop in the background.
pub struct WorkerHandle {
    pub state: watch::Receiver<WorkerState>,
    supervisor: JoinHandle<()>,
    stop_on_drop: DropGuard,
}

impl WorkerHandle {
    /// Stops the worker gracefully, and returns when it has stopped.
    pub async fn stop(self) {
        drop(self.stop_on_drop);
        let _ = self.supervisor.await;
    }
}

/// Registers the worker's definitions in the catalog, acquires a lease and begins to claim runs.
pub fn start_worker(
    services: Services,
    config: WorkerConfig,
) -> BoxFuture<'static, Result<WorkerHandle>> {
    Box::pin(async move {
        let has_coordinator = config.has_coordinator;
        let worker = register_worker(&services, config).await?;
        // Cancellation safety: nothing is awaited once runs may be claimed, so dropping this future
        // leaves no claimed run.
        let session = loop {
            match Session::start(&worker).await {
                // The process was paused for a whole lease duration while it acquired the lease.
                Err(error) if error.code() == Code::Fenced => {}
                result => break result?,
            }
        };
        let state = worker.state.subscribe();
        let stop = CancellationToken::new();
        let coordinator = has_coordinator.then(|| Coordinator::start(&services));
        let supervisor = tokio::spawn(supervise_worker(worker, session, coordinator, stop.clone()));
        Ok(WorkerHandle { state, supervisor, stop_on_drop: stop.drop_guard() })
    })
}

async fn register_worker(services: &Services, config: WorkerConfig) -> Result<Arc<WorkerShared>> {
    let Services { engine, catalog, .. } = services;
    let WorkerConfig {
        registrations,
        declared: mut definitions,
        written_at,
        name,
        slot_count,
        is_scoped,
        ..
    } = config;
    let executable_definitions =
        Vec::from_iter(registrations.iter().map(|registration| registration.definition.clone()));
    definitions.activities.splice(..0, executable_definitions.iter().cloned());
    definitions.check()?;
    engine.check_broker().await?;
    if is_scoped {
        for definition in &definitions.activities {
            catalog.define_locally(definition.clone());
        }
    } else {
        catalog.register_settings().await?;
        catalog.register_definitions(&definitions, written_at).await?;
    }
    let former_names = catalog.list_former_names(&executable_definitions).await?;
    let worker =
        Arc::new(WorkerShared::new(services, registrations, former_names, name, slot_count));

    if is_scoped {
        let scope =
            RunScope::new(worker.registrations.keys().cloned().collect(), definitions.inboxes);
        if engine.scope.set(scope).is_err() {
            return Err(Code::InvalidSetting
                .with_message("a client can have only one worker with only_own_runs"));
        }
    } else {
        check_consume_permission(&worker).await?;
    }
    worker.refresh_limits().await?;
    Ok(worker)
}

/// Fails if the broker denies this user the permission to declare and consume a queue.
async fn check_consume_permission(worker: &WorkerShared) -> Result<()> {
    let Some(activity) = worker.registrations.keys().next().cloned() else { return Ok(()) };
    let broker = &worker.engine.broker;
    let queue = Queue { class: QueueClass::Children, activity };
    check_permanent_error(|| async {
        worker.exchanges.declare_within_quota(|| broker.get_queue_depth(&queue)).await?;
        broker.consume(&queue, 1).await.map(drop)
    })
    .await
}
