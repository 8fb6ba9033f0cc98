//! The state of a worker that outlives its leases.

use std::sync::{
    Arc,
    atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed},
};

use runtree_core::{
    Run,
    lease::WorkerState,
    schema::{Queue, QueueClass},
    types::HashMap,
};
use tokio::sync::{Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::handler::Registration;
use crate::{
    Result,
    engine::Engine,
    services::{
        Services, catalog::Catalog, deferred_exchanges::DeferredExchanges, inboxes::InboxService,
        retry::RetryService, submitter::Submitter, worker_registry::WorkerRegistry,
    },
};

/// The state that all of a worker's sessions share.
pub struct WorkerShared {
    pub engine: Arc<Engine>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) submitter: Submitter,
    pub(super) retries: RetryService,
    pub(super) inboxes: Arc<InboxService>,
    pub(super) exchanges: Arc<DeferredExchanges>,
    pub(super) registry: WorkerRegistry,
    /// By activity name, including former names.
    pub(super) registrations: HashMap<Arc<str>, Arc<Registration>>,
    pub name: Arc<str>,
    pub slot_count: usize,
    pub slots: Arc<Semaphore>,
    /// The number of running attempts that cannot be requeued, because their `recoveries` is 0.
    pub at_most_once_count: AtomicUsize,
    /// Cancelled when the worker's `grace` has almost elapsed. An attempt that ends then stops
    /// waiting for its thread or hook.
    pub shutdown_deadline: CancellationToken,
    /// The number of attempts that are in a wait.
    waiting_count: AtomicIsize,
    /// The number of those that cannot be suspended, because their `recoveries` is 0.
    unsuspendable_count: AtomicIsize,
    pub state: watch::Sender<WorkerState>,
    /// Cancelled when the worker has stopped, which unloads the activity instances.
    pub stopped: CancellationToken,
    /// The tasks that manage and unload the activity instances.
    pub cleanup_tasks: TaskTracker,
    pub runtime: tokio::runtime::Handle,
}

impl WorkerShared {
    pub(super) fn new(
        services: &Services,
        registrations: Vec<Registration>,
        former_names: Vec<(String, String)>,
        name: String,
        slot_count: usize,
    ) -> Self {
        let mut by_name = HashMap::default();
        by_name.reserve(registrations.len());
        for registration in registrations {
            by_name
                .insert(Arc::<str>::from(&*registration.definition.name), Arc::new(registration));
        }
        for (former_name, name) in former_names {
            by_name.insert(former_name.into(), by_name[&*name].clone());
        }
        Self {
            engine: services.engine.clone(),
            catalog: services.catalog.clone(),
            submitter: services.submitter.clone(),
            retries: services.retries.clone(),
            inboxes: services.inboxes.clone(),
            exchanges: services.exchanges.clone(),
            registry: services.workers.clone(),
            registrations: by_name,
            name: name.into(),
            slot_count,
            slots: Arc::new(Semaphore::new(slot_count)),
            at_most_once_count: 0.into(),
            shutdown_deadline: CancellationToken::new(),
            waiting_count: 0.into(),
            unsuspendable_count: 0.into(),
            state: watch::Sender::new(WorkerState::Connecting),
            stopped: CancellationToken::new(),
            cleanup_tasks: TaskTracker::new(),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// Adds `delta` to the number of waiting attempts, for an attempt of `run`.
    pub(super) fn add_waiting_run(&self, run: &Run, delta: isize) {
        self.waiting_count.fetch_add(delta, Relaxed);
        if run.is_at_most_once()
            && let Some(registration) = self.registrations.get(&run.activity)
        {
            self.unsuspendable_count.fetch_add(delta, Relaxed);
            registration.unsuspendable_count.fetch_add(delta, Relaxed);
        }
    }

    pub fn count_waiting(&self) -> usize {
        self.waiting_count.load(Relaxed).unsigned_abs()
    }

    pub(super) fn count_unsuspendable(&self) -> usize {
        self.unsuspendable_count.load(Relaxed).unsigned_abs()
    }

    /// Whether the waiting attempts that cannot be suspended have reached `max_waiting`.
    pub(super) fn is_at_max_waiting(&self) -> bool {
        self.count_unsuspendable() >= self.engine.config.max_waiting
    }

    /// Whether the worker takes no roots of `activity`, because those may wait and cannot be suspended.
    pub(super) fn is_activity_at_max_waiting(&self, activity: &str) -> bool {
        let has_waiting_runs =
            |registration: &Arc<Registration>| registration.unsuspendable_count.load(Relaxed) > 0;
        self.is_at_max_waiting() && self.registrations.get(activity).is_some_and(has_waiting_runs)
    }

    pub(super) fn is_queue_paused(&self, queue: &Queue) -> bool {
        queue.class == QueueClass::Roots && self.is_activity_at_max_waiting(&queue.activity)
    }

    /// Updates each registration with the limit and the rate that the catalog has for its activity.
    pub(super) async fn refresh_limits(&self) -> Result<()> {
        let definitions = self.catalog.get_limited_definitions(Default::default()).await?;
        for registration in self.registrations.values() {
            registration.set_catalog_definition(definitions.get(&registration.definition.name));
        }
        Ok(())
    }

    pub fn count_busy_slots(&self) -> usize {
        self.slot_count - self.slots.available_permits()
    }
}
