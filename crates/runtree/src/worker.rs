//! Configures, starts and stops a worker.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use runtree_core::{
    Code, Definition, Inbox, Problem, Trigger, catalog::Definitions, lease::WorkerState,
};
use runtree_engine::worker::{Registration, WorkerConfig, WorkerHandle, start_worker};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    activity::ActivityRef,
    client::Client,
    context::Context,
    error::Result,
    handler,
    instance::{Instance, InstancePool},
};

/// Async activities mostly wait for I/O, so the default far exceeds the number of cores.
const DEFAULT_SLOT_COUNT: usize = 256;

/// A builder for a worker. Register its activities, then call [`Worker::spawn`].
#[must_use = "a worker does nothing until it is spawned"]
pub struct Worker {
    client: Client,
    registrations: Vec<Registration>,
    /// Definitions without a handler: flows, manual activities, inboxes and triggers.
    declared: Definitions,
    written_at: Option<SystemTime>,
    name: Option<String>,
    slots: usize,
    has_coordinator: bool,
    is_scoped: bool,
    /// Set by the test kit.
    pub(crate) suspends_every_wait: bool,
}

impl Worker {
    /// Creates a worker with no activities, which uses the connections and settings of `client`.
    pub fn new(client: &Client) -> Self {
        let slots = client.settings().slots.unwrap_or(DEFAULT_SLOT_COUNT);
        Self {
            client: client.clone(),
            registrations: Vec::new(),
            declared: Definitions::default(),
            written_at: None,
            name: None,
            slots,
            has_coordinator: true,
            is_scoped: false,
            suspends_every_wait: false,
        }
    }

    /// Registers the async `function` as the handler of `activity`.
    ///
    /// Its future is dropped on cancellation, on a timeout and when the worker stops. An input that
    /// cannot be deserialized as `A::Input` fails the run with `invalid_input`.
    pub fn register<A, F, R>(self, activity: A, function: F) -> Self
    where
        A: ActivityRef + Into<Definition>,
        F: Fn(Context, A::Input) -> R + Send + Sync + 'static,
        R: Future<Output = Result<A::Output>> + Send + 'static,
    {
        self.add_handler(activity.into(), function)
    }

    fn add_handler<I, O, R>(
        mut self,
        definition: Definition,
        function: impl Fn(Context, I) -> R + Send + Sync + 'static,
    ) -> Self
    where
        I: DeserializeOwned,
        O: Serialize + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        let handler = handler::erase_types(self.client.clone(), function);
        self.registrations.push(Registration::new(definition, handler));
        self
    }

    /// Like [`Worker::register`], for a function that also takes a `dependency`, such as a database
    /// pool. Each attempt receives a clone of it.
    pub fn register_with<A, D, F, R>(self, activity: A, dependency: D, function: F) -> Self
    where
        A: ActivityRef + Into<Definition>,
        D: Clone + Send + Sync + 'static,
        F: Fn(Context, A::Input, D) -> R + Send + Sync + 'static,
        R: Future<Output = Result<A::Output>> + Send + 'static,
    {
        self.register(activity, move |cx, input| function(cx, input, dependency.clone()))
    }

    /// Registers the blocking `function` as the handler of `activity`. Each attempt runs on a
    /// dedicated thread.
    ///
    /// A thread cannot be interrupted. On cancellation or a timeout, [`Context::is_stopped`]
    /// becomes `true`. If the function has not returned 5 s later, the attempt is fenced: it
    /// occupies its slot until the function returns, and its result is discarded.
    pub fn register_blocking<A, F>(self, activity: A, function: F) -> Self
    where
        A: ActivityRef + Into<Definition>,
        F: Fn(Context, A::Input) -> Result<A::Output> + Send + Sync + 'static,
    {
        let function = Arc::new(function);
        let worker = self.register(activity, move |cx: Context, input| {
            let function = function.clone();
            handler::run_on_thread(cx.clone(), move || function(cx, input))
        });
        worker.allow_last_handler_to_outlive_attempt()
    }

    fn allow_last_handler_to_outlive_attempt(mut self) -> Self {
        if let Some(registration) = self.registrations.last_mut() {
            registration.may_outlive_attempt = true;
        }
        self
    }

    /// Registers an activity whose runs are executed by [`Instance`]s. `load` creates an instance,
    /// and receives the context of the first run that needs it.
    pub fn register_instance<A, T, F, R>(self, activity: A, load: F) -> Self
    where
        A: ActivityRef + Into<Definition>,
        T: Instance<Input = A::Input, Output = A::Output>,
        F: Fn(Context) -> R + Send + Sync + 'static,
        R: Future<Output = Result<T>> + Send + 'static,
    {
        let definition: Definition = activity.into();
        let pool = Arc::new(InstancePool::new(definition.clone()));
        let load = Arc::new(load);
        let worker = self.add_handler(definition, move |cx, input| {
            let load = load.clone();
            pool.clone().execute_run(cx, input, move |cx| load(cx))
        });
        worker.allow_last_handler_to_outlive_attempt()
    }

    /// Declares a flow or a manual activity. The worker writes it to the catalog at startup, so
    /// that it can be started by name.
    pub fn declare(self, activity: impl Into<Definition>) -> Self {
        Self { declared: self.declared.activity(activity), ..self }
    }

    /// Declares an inbox, which the worker writes to the catalog at startup.
    pub fn inbox(self, inbox: Inbox) -> Self {
        Self { declared: self.declared.inbox(inbox), ..self }
    }

    /// Declares a trigger, which the worker writes to the catalog at startup.
    pub fn trigger(self, trigger: Trigger) -> Self {
        Self { declared: self.declared.trigger(trigger), ..self }
    }

    /// Sets the modification time of the worker's definitions. They replace definitions that
    /// [`Client::apply`] wrote before `modified_at`. By default they replace no applied definition.
    pub fn written_at(mut self, modified_at: SystemTime) -> Self {
        self.written_at = Some(modified_at);
        self
    }

    /// Sets the number of runs that the worker executes concurrently, from 1 to 1,000,000. Waiting
    /// parents do not count. Default: [`Settings::slots`](crate::Settings::slots), or 256.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// Sets the name that appears in runs and in [`Client::workers`]. Default: `HOSTNAME:PID`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Disables the background tasks in this worker. At least one other worker or
    /// [`Coordinator`](crate::Coordinator) must run them.
    pub fn no_coordinator(mut self) -> Self {
        self.has_coordinator = false;
        self
    }

    /// Restricts the worker to the runs that its client submits from now on, their descendants, and
    /// the runs that the client or those runs wait for. `runtree run` uses this mode.
    ///
    /// The worker changes no shared definition or setting, fires no trigger and consumes no ingress
    /// message. Give it a dedicated client.
    pub fn only_own_runs(mut self) -> Self {
        self.is_scoped = true;
        self
    }

    /// Unregisters the activities for which `predicate` returns `false`.
    pub fn retain(mut self, mut predicate: impl FnMut(&Definition) -> bool) -> Self {
        self.registrations.retain(|registration| predicate(&registration.definition));
        self
    }

    /// Returns the definitions of the registered activities.
    pub fn activities(&self) -> impl Iterator<Item = &Definition> {
        self.registrations.iter().map(|registration| &registration.definition)
    }

    /// Returns whether an inbox or a trigger has been declared.
    pub fn has_inboxes_or_triggers(&self) -> bool {
        !self.declared.inboxes.is_empty() || !self.declared.triggers.is_empty()
    }

    /// Returns the definitions of the registered activities, followed by the
    /// [declared](Worker::declare) ones.
    pub fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.activities().chain(&self.declared.activities)
    }

    /// Writes the worker's definitions to the catalog, acquires a lease and starts executing runs.
    /// If the broker is unreachable, the worker keeps connecting in the background.
    ///
    /// # Errors
    /// Fails if a definition is invalid or duplicated, if the state store is unreachable, or if a
    /// server denies the user access.
    pub async fn spawn(self) -> Result<RunningWorker, Problem> {
        self.validate()?;
        let Self {
            client,
            mut registrations,
            declared,
            written_at,
            name,
            slots,
            has_coordinator,
            is_scoped,
            suspends_every_wait,
        } = self;
        for Registration { definition, .. } in &mut registrations {
            if suspends_every_wait && definition.recoveries > 0 {
                definition.suspend_after = Some(Duration::ZERO);
            }
        }
        let config = WorkerConfig {
            registrations,
            declared,
            written_at,
            name: name.unwrap_or_else(build_default_name),
            slot_count: slots,
            has_coordinator,
            is_scoped,
        };
        start_worker(client.get_services().clone(), config).await.map(RunningWorker)
    }

    /// Calls `observer` with the activity name and the input of each attempt.
    #[cfg(feature = "testing")]
    pub(crate) fn observe_attempts(
        mut self,
        observer: impl Fn(&str, &runtree_core::Json) + Clone + Send + Sync + 'static,
    ) -> Self {
        let wrap_handler = |mut registration: Registration| {
            let name = registration.definition.name.clone();
            let observer = observer.clone();
            let handler = registration.handler;
            registration.handler = Box::new(move |attempt, input| {
                observer(&name, &input);
                handler.execute(attempt, input)
            });
            registration
        };
        self.registrations = self.registrations.into_iter().map(wrap_handler).collect();
        self
    }

    fn validate(&self) -> Result<(), Problem> {
        let mut settings = self.client.settings().clone();
        settings.slots = Some(self.slots);
        settings.validate()?;
        let forbids_handler = |activity: &&Definition| activity.manual || activity.flow.is_some();
        if let Some(activity) = self.activities().find(forbids_handler) {
            return Err(Code::InvalidSetting.with_message(format!(
                "`{}` is a flow or a manual activity, which cannot have a handler; declare it \
                 instead",
                activity.name
            )));
        }
        Ok(())
    }
}

fn build_default_name() -> String {
    let system_info = rustix::system::uname();
    format!("{}:{}", system_info.nodename().to_string_lossy(), std::process::id())
}

/// A handle to a running worker. Dropping it starts a graceful shutdown in the background.
#[must_use = "a worker stops when this is dropped"]
pub struct RunningWorker(WorkerHandle);

impl RunningWorker {
    /// Returns the worker's current state, which shows whether it can execute runs.
    pub fn state(&self) -> WorkerState {
        *self.0.state.borrow()
    }

    /// Returns a function that reads the worker's [`state`](Self::state), even during shutdown.
    pub fn create_state_reader(&self) -> impl Fn() -> WorkerState + Send + Sync + use<> {
        let state = self.0.state.clone();
        move || *state.borrow()
    }

    /// Shuts the worker down: it accepts no new runs, lets executing runs finish, and releases the
    /// remaining ones to other workers.
    ///
    /// A release consumes none of a run's attempts, but a run with `recoveries = 0` fails. Returns
    /// within [`Settings::grace`](crate::Settings::grace) or 1 s, whichever is longer.
    pub async fn stop(self) {
        self.0.stop().await;
    }
}
