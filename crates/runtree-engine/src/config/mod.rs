//! The configuration of an engine.

mod spawner;

use std::{sync::Arc, time::Duration};

use runtree_core::NamespaceSettings;

pub use self::spawner::{RuntimeSpawner, Spawner, ThreadSpawner};

/// How long a caller outside any run waits for the state store.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// The engine's part of the user's settings.
#[derive(Clone)]
pub struct EngineConfig {
    /// The duration of a worker's lease.
    pub lease: Duration,
    /// The shutdown timeout of a worker.
    pub grace: Duration,
    /// How long a queued child waits before it is published to a deferred exchange.
    pub park_after: Duration,
    /// The number of waiting runs that a worker keeps in memory. It suspends the excess.
    pub max_waiting: usize,
    /// The namespace settings that this process was given explicitly.
    pub namespace_settings: NamespaceSettings,
    /// A failover or a restart of the state store may lose acknowledged commits.
    pub may_lose_commits: bool,
    /// Whether to migrate a namespace that workers of an earlier release are still using.
    pub allow_live_migration: bool,
    pub runtime: RuntimeOptions,
}

/// The threads, randomness and timing of an engine. The default is for production; a test that
/// runs in virtual time replaces some.
#[derive(Clone)]
pub struct RuntimeOptions {
    /// Starts blocking activities and the heartbeat.
    pub spawner: Arc<dyn Spawner>,
    /// The seed of generated ids, which must differ between engines. `None` means a random one.
    pub id_seed: Option<u128>,
    /// The shortest interval at which the state store is polled for other processes' changes.
    pub min_poll_interval: Duration,
    /// The longest interval between retention's checks of age and run count.
    pub max_retention_interval: Duration,
    /// The maximum delay between deadlock checks while no new wait begins.
    pub max_deadlock_check_backoff: Duration,
    /// The number of lingers (delays of a commit or a publish for a larger batch) to skip at
    /// startup, since a short-lived process gains nothing from them. `None` disables lingering.
    pub linger_warm_up_count: Option<u64>,
}

impl Default for RuntimeOptions {
    fn default() -> Self {
        Self {
            spawner: Arc::new(ThreadSpawner),
            id_seed: None,
            min_poll_interval: Duration::ZERO,
            max_retention_interval: Duration::from_mins(1),
            max_deadlock_check_backoff: Duration::ZERO,
            linger_warm_up_count: Some(8),
        }
    }
}

impl EngineConfig {
    /// Returns `interval`, raised to at least `min_poll_interval`.
    pub fn get_poll_interval(&self, interval: Duration) -> Duration {
        interval.max(self.runtime.min_poll_interval)
    }
}
