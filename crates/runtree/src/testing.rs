//! Tests activities on the real engine, without servers and in virtual time.
//!
//! ```
//! use std::time::Duration;
//! use runtree::{Activity, Context, Result, testing::TestKit};
//!
//! const CHARGE: Activity<u32, String> = Activity::new("charge");
//! const RENEW: Activity<u32, String> = Activity::new("renew");
//!
//! async fn renew(cx: Context, cents: u32) -> Result<String> {
//!     cx.call(CHARGE, cents).delay(Duration::from_hours(30 * 24)).await
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! let kit = TestKit::start(|worker| {
//!     worker.register(RENEW, renew).stub(CHARGE, |cents| Ok(format!("paid {cents}")))
//! })
//! .await?;
//! assert_eq!(kit.call(RENEW, 900).await?, "paid 900"); // at once
//! assert_eq!(kit.inputs(CHARGE), [900]);
//! assert!(kit.elapsed() >= Duration::from_hours(30 * 24));
//! # Ok(())
//! # }
//! ```

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use runtree_core::{Definition, Json, Problem, catalog::normalize_definition};
pub use runtree_engine::config::{RuntimeOptions, RuntimeSpawner, Spawner, ThreadSpawner};
use runtree_storage::{Broker, Sqlite, StateStore};
use tokio::time::Instant;

use crate::{
    activity::ActivityRef,
    client::Client,
    error::Result,
    settings::Settings,
    worker::{RunningWorker, Worker},
};

/// The only worker cannot be lost, and each lease renewal costs real time.
const LEASE_DURATION: Duration = Duration::from_hours(30 * 24);

/// An in-memory store and one worker. It dereferences to the store's [`Client`].
///
/// The kit pauses tokio's clock, which then advances whenever all tasks are idle. Delays,
/// back-offs, timeouts and all sleeps therefore take no real time. For the same reason,
/// an activity that waits on a real socket may appear to take very long: replace it with
/// [`Worker::stub`].
pub struct TestKit {
    client: Client,
    started_at: Instant,
    /// The activity name and the input of each attempt, in start order.
    attempts: Arc<Mutex<Vec<(String, Json)>>>,
    _worker: RunningWorker,
}

impl TestKit {
    /// Pauses tokio's clock and starts a worker with the activities that `register` adds.
    ///
    /// # Errors
    /// Fails as [`Worker::spawn`] does.
    ///
    /// # Panics
    /// Panics unless the runtime is single-threaded and not yet paused, as with plain
    /// `#[tokio::test]`.
    pub async fn start(register: impl FnOnce(Worker) -> Worker) -> Result<Self, Problem> {
        Self::start_with(Settings::default(), register).await
    }

    /// Like [`TestKit::start`], with custom `settings`. `amqp_url`, `redis_url`, `data` and `lease`
    /// are not used.
    pub async fn start_with(
        settings: Settings,
        register: impl FnOnce(Worker) -> Worker,
    ) -> Result<Self, Problem> {
        Self::start_at(Timestamp::now(), settings, register).await
    }

    /// Like [`TestKit::start_with`], with the store's clock set to `now`. Use it to test schedules
    /// and calendars.
    pub async fn start_at(
        now: Timestamp,
        mut settings: Settings,
        register: impl FnOnce(Worker) -> Worker,
    ) -> Result<Self, Problem> {
        tokio::time::pause();
        settings.validate()?;
        settings.lease = LEASE_DURATION;
        let store = Arc::new(Sqlite::open_in_memory(now.as_millisecond().max(0) as u64)?);
        let client =
            Client::from_backends(store.clone(), store, settings, build_single_process_options())
                .await?;
        let attempts = Arc::new(Mutex::new(Vec::new()));
        let recorded_attempts = attempts.clone();
        let observer = move |name: &str, input: &Json| {
            recorded_attempts.lock().push((name.into(), input.clone()))
        };
        let worker = register(Worker::new(&client)).observe_attempts(observer).spawn().await?;
        Ok(Self { client, started_at: Instant::now(), attempts, _worker: worker })
    }

    /// Advances virtual time by `duration`, and runs everything that becomes due.
    pub async fn advance(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    /// Returns the virtual time since the kit started.
    pub fn elapsed(&self) -> Duration {
        self.started_at.elapsed()
    }

    /// Returns the input of each attempt of `activity` that the kit's worker has started, in start
    /// order.
    ///
    /// # Panics
    /// Panics if an input cannot be deserialized as `A::Input`.
    pub fn inputs<A: ActivityRef + Into<Definition>>(&self, activity: A) -> Vec<A::Input> {
        let name = normalize_definition(activity).name;
        let attempts = self.attempts.lock();
        attempts
            .iter()
            .filter(|(activity, _)| *activity == name)
            .map(|(_, input)| input.decode().unwrap_or_else(|error| panic!("{error}")))
            .collect()
    }
}

/// Returns options with long intervals. A single process needs no polling, and short intervals
/// would make virtual days slow to simulate.
fn build_single_process_options() -> RuntimeOptions {
    RuntimeOptions {
        spawner: Arc::new(RuntimeSpawner),
        min_poll_interval: Duration::from_hours(24),
        max_retention_interval: Duration::from_hours(1),
        max_deadlock_check_backoff: Duration::MAX,
        // A delay for batching would show in the virtual time that a test measures.
        linger_warm_up_count: None,
        ..RuntimeOptions::default()
    }
}

/// Creates a client on a custom state store and broker, such as ones that inject faults.
pub async fn connect_with(
    store: Arc<dyn StateStore>,
    broker: Arc<dyn Broker>,
    settings: Settings,
    runtime: RuntimeOptions,
) -> Result<Client, Problem> {
    Client::from_backends(store, broker, settings, runtime).await
}

impl std::ops::Deref for TestKit {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Worker {
    /// Suspends every run whenever it waits, so that its code is replayed after each wait. A test that
    /// passes this way shows that the code is safe to replay. Runs with `recoveries = 0` are exempt.
    pub fn suspend_at_every_wait(mut self) -> Self {
        self.suspends_every_wait = true;
        self
    }

    /// Registers `function` for `activity`, replacing any handler that is registered for it.
    pub fn stub<A, F>(self, activity: A, function: F) -> Self
    where
        A: ActivityRef + Into<Definition> + Clone,
        F: Fn(A::Input) -> Result<A::Output> + Send + Sync + 'static,
    {
        let name = normalize_definition(activity.clone()).name;
        self.retain(|registered| registered.name != name)
            .register(activity, move |_, input| std::future::ready(function(input)))
    }
}
