//! Assembles the components that every process has.

mod migration;

use std::{sync::Arc, time::Duration};

use runtree_core::{Id, schema::FORMAT_VERSION};
use runtree_storage::{Broker, StateStore};
use tokio::sync::OnceCell;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Result,
    capacity::CapacityGuard,
    clock::{Clock, IdGenerator, Wakeups},
    committer::{Committer, EffectRunner},
    config::EngineConfig,
    linger_backoff::LingerBackoff,
    namespace::{self, Namespace},
    notification::{self, NotificationHub, watch::RunWatch},
    publisher::Publisher,
    reader::Reader,
    replier::Replier,
    retry::check_permanent_error,
    scope::SharedScope,
};

/// How long [`Engine::flush`] waits for the servers.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A process's access to one namespace. Its tasks stop when it is dropped.
pub struct Engine {
    pub config: EngineConfig,
    pub store: Arc<dyn StateStore>,
    pub broker: Arc<dyn Broker>,
    pub scope: SharedScope,
    pub clock: Arc<Clock>,
    pub ids: IdGenerator,
    pub wakeups: Arc<Wakeups>,
    pub reader: Reader,
    pub capacity: Arc<CapacityGuard>,
    pub notifications: Arc<NotificationHub>,
    pub publisher: Publisher,
    pub replier: Arc<Replier>,
    pub committer: Arc<Committer>,
    pub namespace: Arc<Namespace>,
    broker_checked: OnceCell<()>,
    _close_on_drop: DropGuard,
}

impl Engine {
    /// Opens the namespace, and migrates it if it has an older format.
    pub async fn start(
        store: Arc<dyn StateStore>,
        broker: Arc<dyn Broker>,
        config: EngineConfig,
    ) -> Result<Self> {
        migration::migrate_layout(&*store, config.allow_live_migration).await?;
        let closed = CancellationToken::new();
        let engine = Self::assemble(store, broker, config, closed.clone());
        engine.capacity.refresh().await?;
        if engine.namespace.refresh().await? < FORMAT_VERSION.into() {
            Box::pin(migration::migrate_records(&engine)).await?;
        }
        let interval = engine.config.get_poll_interval(namespace::REFRESH_INTERVAL);
        tokio::spawn(
            closed
                .run_until_cancelled_owned(engine.namespace.clone().refresh_periodically(interval)),
        );
        Ok(engine)
    }

    fn assemble(
        store: Arc<dyn StateStore>,
        broker: Arc<dyn Broker>,
        config: EngineConfig,
        closed: CancellationToken,
    ) -> Self {
        let linger_warm_up_count = config.runtime.linger_warm_up_count;
        let scope = SharedScope::default();
        let clock = Arc::new(Clock::default());
        let wakeups = Arc::new(Wakeups::default());
        let reader = Reader::new(store.clone());
        let recheck_interval = config.get_poll_interval(notification::RECHECK_INTERVAL);
        let notifications = Arc::new(NotificationHub::new(
            store.clone(),
            scope.clone(),
            recheck_interval,
            closed.clone(),
        ));
        let publisher = Publisher::start(broker.clone(), linger_warm_up_count.is_some());
        let replier = Arc::new(Replier::new(broker.clone(), reader.clone()));
        let effects = EffectRunner {
            publisher: publisher.clone(),
            replier: replier.clone(),
            notifications: notifications.clone(),
            wakeups: wakeups.clone(),
            scope: scope.clone(),
            may_lose_commits: config.may_lose_commits,
            publish_delay_backoff: LingerBackoff::new(linger_warm_up_count).into(),
        };
        let committer = Arc::new(Committer::start(
            store.clone(),
            clock.clone(),
            effects,
            linger_warm_up_count,
            closed.clone(),
        ));
        let id_seed = config.runtime.id_seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u128());
        Self {
            ids: IdGenerator::new(clock.clone(), id_seed),
            capacity: Arc::new(CapacityGuard::new(store.clone(), clock.clone())),
            namespace: Arc::new(Namespace::new(
                store.clone(),
                committer.clone(),
                config.namespace_settings,
            )),
            broker_checked: OnceCell::new(),
            _close_on_drop: closed.drop_guard(),
            config,
            store,
            broker,
            scope,
            clock,
            wakeups,
            reader,
            notifications,
            publisher,
            replier,
            committer,
        }
    }

    /// Fails if the broker rejects this user's credentials or permissions. An unreachable broker is
    /// not an error.
    pub async fn check_broker(&self) -> Result<()> {
        let check = || Box::pin(check_permanent_error(|| self.broker.check_publishing()));
        self.broker_checked.get_or_try_init(check).await.copied()
    }

    /// Fails unless new roots or items of `byte_count` bytes may be written.
    pub async fn admit(&self, byte_count: usize) -> Result<()> {
        self.check_broker().await?;
        self.capacity.admit(byte_count).await
    }

    /// Watches runs for their ends. Messages that are lingering are published at once, since one of
    /// these runs may be among them.
    pub fn watch_runs(&self, ids: Vec<Id>) -> RunWatch {
        self.publisher.flush_linger();
        RunWatch::new(&self.notifications, ids)
    }

    /// A watch that has read its runs, and the ids of those that have ended or no longer exist.
    pub async fn watch_existing_runs(&self, ids: Vec<Id>) -> Result<(RunWatch, Vec<Id>)> {
        let mut watch = self.watch_runs(ids);
        let ended_ids = watch.read_existing_runs().await?;
        Ok((watch, ended_ids))
    }

    /// Waits until pending commands, replies and messages have been sent, for [`FLUSH_TIMEOUT`] at
    /// most.
    pub async fn flush(&self) {
        let flush = async {
            self.committer.flush().await;
            self.replier.flush().await;
            // Sent replies are recorded by a further commit.
            self.committer.flush().await;
            self.publisher.flush().await;
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flush).await;
    }
}
