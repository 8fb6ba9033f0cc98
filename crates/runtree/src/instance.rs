//! The instance lifecycle: `load`, then `init`, `run` and `term` for each run, then `unload`.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use runtree_core::{
    ChildKind, Definition, FailureKind, Id, Json, KeepActive, limits,
    types::{HashMap, HumanDuration},
};
use runtree_engine::worker::WorkerShared;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    context::Context,
    error::{Error, Result},
};

/// An idle instance is unloaded at most a quarter of `idle_timeout` late.
const CHECKS_PER_IDLE_TIMEOUT: u32 = 4;
/// Prevents a busy loop when `idle_timeout` is very short.
const MIN_IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The handler of an activity whose state is expensive to create, such as a model or a session.
///
/// The function passed to [`Worker::register_instance`](crate::Worker::register_instance) loads an
/// instance. An instance executes one run at a time, and is reused according to
/// [`Activity::keep_active`](crate::Activity::keep_active). It is unloaded after any failure.
/// [`Activity::hook_timeout`](crate::Activity::hook_timeout) applies to every hook except `run`.
pub trait Instance: Send + 'static {
    /// The input type of a run.
    type Input: Send;
    /// The output type of a run.
    type Output: Send;

    /// The setup hook, called before each run. An error fails the attempt.
    fn init(&mut self, _cx: &Context) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }

    /// Executes one run.
    fn run(
        &mut self,
        cx: Context,
        input: Self::Input,
    ) -> impl Future<Output = Result<Self::Output>> + Send;

    /// The teardown hook, called once for every `init`, even after an error, a panic, a timeout or
    /// a cancellation. An error fails an attempt that would otherwise have succeeded.
    fn term(&mut self, _cx: &Context) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }

    /// Releases the instance's resources. It is called once for every load. An error is only
    /// logged.
    fn unload(&mut self) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }

    /// Returns whether an idle instance can be reused. If not, it is unloaded and replaced.
    /// Default: `true`.
    fn is_usable(&mut self) -> bool {
        true
    }
}

/// The lifetime that a group of idle instances is bound to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    /// Until the worker stops or `idle_timeout` expires.
    Worker,
    /// Until this calling run ends or the worker stops.
    Parent(Id),
}

struct IdleInstance<T> {
    instance: T,
    idle_since: Instant,
}

/// The idle instances of one activity in one worker.
pub(crate) struct InstancePool<T> {
    definition: Definition,
    /// A LIFO stack for each owner. Each entry has a task that runs `manage_idle_instances`.
    idle_instances: Mutex<HashMap<Owner, Vec<IdleInstance<T>>>>,
}

impl<T: Instance> InstancePool<T> {
    pub fn new(definition: Definition) -> Self {
        Self { definition, idle_instances: Mutex::default() }
    }

    /// Runs `hook` with the activity's `hook_timeout`.
    async fn run_hook<R>(&self, name: &str, hook: impl Future<Output = Result<R>>) -> Result<R> {
        let hook_timeout = self.definition.hook_timeout;
        timeout(hook_timeout, hook).await.unwrap_or_else(|_| {
            let message =
                format!("{name} exceeded its hook_timeout of {}", HumanDuration(hook_timeout));
            Err(Error::from(message).with_kind(FailureKind::Timeout))
        })
    }

    /// Runs a hook whose error, timeout or panic is only logged.
    async fn run_cleanup_hook(&self, name: &str, hook: impl Future<Output = Result>) {
        let result = AssertUnwindSafe(self.run_hook(name, hook)).catch_unwind().await;
        if let Err(error) = result.unwrap_or_else(|_| Err("the hook panicked".into())) {
            tracing::warn!(activity = self.definition.name, "{name} failed: {error}");
        }
    }

    async fn unload_instance(&self, mut instance: T) {
        self.run_cleanup_hook("unload", async { instance.unload().await }).await;
    }

    /// Executes one attempt on an idle instance, or on a new one from `load`.
    pub async fn execute_run<L: Future<Output = Result<T>>>(
        self: Arc<Self>,
        cx: Context,
        input: T::Input,
        load: impl FnOnce(Context) -> L,
    ) -> Result<Json>
    where
        T::Output: Serialize,
    {
        // Without an owner, the instance is used for this run only.
        let owner = match (self.definition.keep_active, cx.attempt.run.parent) {
            (Some(KeepActive::Worker), _) => Some(Owner::Worker),
            (Some(KeepActive::Sequence), Some(parent_ref))
                if parent_ref.child_kind == ChildKind::Call =>
            {
                Some(Owner::Parent(parent_ref.id))
            }
            _ => None,
        };
        let instance =
            match owner.and_then(|owner| self.acquire_instance(cx.attempt.get_worker(), owner)) {
                Some(instance) => instance,
                None => self.run_hook("load", load(cx.clone())).await?,
            };
        let mut guard = InstanceGuard {
            pool: self.clone(),
            cx: cx.clone(),
            instance: None,
            needs_teardown: true,
        };
        let instance = guard.instance.insert(instance);
        self.run_hook("init", instance.init(&cx)).await?;
        // The output is validated here, because an invalid one must unload the instance too.
        let output = Json::encode(&instance.run(cx.clone(), input).await?)
            .map_err(|error| error.with_context("the output"))?;
        limits::validate_payload_size(
            "the output",
            output.as_str().len(),
            cx.client().get_max_payload(),
        )?;
        guard.needs_teardown = false;
        self.run_hook("term", instance.term(&cx)).await?;
        if let Some(owner) = owner
            && let Some(instance) = guard.instance.take()
        {
            self.release_instance(cx.attempt.get_worker(), owner, instance);
        }
        Ok(output)
    }

    /// Takes the most recently used instance of `owner` that is usable, and unloads the unusable
    /// ones that it encounters.
    fn acquire_instance(self: &Arc<Self>, worker: &WorkerShared, owner: Owner) -> Option<T> {
        loop {
            let mut instance = self.idle_instances.lock().get_mut(&owner)?.pop()?.instance;
            if instance.is_usable() {
                return Some(instance);
            }
            let pool = self.clone();
            worker.cleanup_tasks.spawn(async move { pool.unload_instance(instance).await });
        }
    }

    /// Returns `instance` to the pool.
    fn release_instance(self: &Arc<Self>, worker: &Arc<WorkerShared>, owner: Owner, instance: T) {
        let mut idle_instances = self.idle_instances.lock();
        let stack = idle_instances.entry(owner).or_insert_with(|| {
            worker.cleanup_tasks.spawn(self.clone().manage_idle_instances(worker.clone(), owner));
            Vec::new()
        });
        stack.push(IdleInstance { instance, idle_since: Instant::now() });
    }

    /// Waits until `owner` ends or the worker shuts down, then unloads the owner's idle instances.
    async fn manage_idle_instances(self: Arc<Self>, worker: Arc<WorkerShared>, owner: Owner) {
        let owner_lifetime = async {
            match owner {
                Owner::Worker => self.evict_idle_instances(&worker).await,
                Owner::Parent(parent_id) => {
                    let mut watch = worker.engine.watch_runs(vec![parent_id]);
                    if watch.refresh_runs_indefinitely().await.is_ok() {
                        let _ = watch.wait_for_all().await;
                    }
                }
            }
        };
        worker.stopped.run_until_cancelled(owner_lifetime).await;
        let remaining = self.idle_instances.lock().remove(&owner).unwrap_or_default();
        join_all(remaining.into_iter().map(|idle| self.unload_instance(idle.instance))).await;
    }

    /// Periodically unloads the worker's instances that exceed `idle_timeout`. It never returns.
    async fn evict_idle_instances(self: &Arc<Self>, worker: &WorkerShared) {
        let idle_timeout = self.definition.idle_timeout;
        loop {
            sleep((idle_timeout / CHECKS_PER_IDLE_TIMEOUT).max(MIN_IDLE_CHECK_INTERVAL)).await;
            let mut idle_instances = self.idle_instances.lock();
            let stack = idle_instances.entry(Owner::Worker).or_default();
            let expired = stack.extract_if(.., |idle| idle.idle_since.elapsed() >= idle_timeout);
            for IdleInstance { instance, .. } in expired {
                let pool = self.clone();
                worker.cleanup_tasks.spawn(async move { pool.unload_instance(instance).await });
            }
        }
    }
}

/// Owns an instance during a run. Dropping it tears down and unloads the instance, which also
/// covers cancellation and panics.
struct InstanceGuard<T: Instance> {
    pool: Arc<InstancePool<T>>,
    cx: Context,
    instance: Option<T>,
    /// Whether `term` has not been called yet.
    needs_teardown: bool,
}

impl<T: Instance> Drop for InstanceGuard<T> {
    fn drop(&mut self) {
        let Some(mut instance) = self.instance.take() else { return };
        let pool = self.pool.clone();
        let cx = self.cx.clone();
        let needs_teardown = self.needs_teardown;
        // Delays recording the attempt's outcome until the cleanup ends, by a few seconds at most.
        let background_work_guard = cx.attempt.register_background_work();
        let cleanup = async move {
            if needs_teardown {
                pool.run_cleanup_hook("term", async { instance.term(&cx).await }).await;
            }
            pool.unload_instance(instance).await;
            drop(background_work_guard);
        };
        let worker = self.cx.attempt.get_worker();
        worker.cleanup_tasks.spawn_on(cleanup, &worker.runtime);
    }
}
