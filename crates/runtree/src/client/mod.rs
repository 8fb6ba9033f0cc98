//! The client, and how it connects to a store.

mod catalog;
mod messages;
mod runs;

use std::{path::Path, sync::Arc};

use jiff::Timestamp;
use runtree_core::{Code, Problem};
use runtree_engine::{config::RuntimeOptions, services::Services, view::to_timestamp};
use runtree_storage::{Amqp, Broker, Redis, Sqlite, StateStore};

use crate::{inspect::Inspector, settings::Settings};

/// Submits, waits for and inspects runs. Cloning is cheap, and clones share their connections.
///
/// A method fails with [`Code::Unreachable`] once the state store has not responded for about 10 s,
/// except that a wait in progress survives any outage. A submission that failed this way may still
/// have been committed: set [`Request::key`](crate::Request::key) to make it safe to retry. A
/// broker outage of any length is tolerated.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    settings: Settings,
    services: Services,
    inspector: Inspector,
}

impl Client {
    /// Opens the embedded store in `data_directory` with the default settings, and creates it if it
    /// does not exist. Processes on the same machine may share the store.
    pub async fn embedded(data_directory: impl AsRef<Path>) -> Result<Self, Problem> {
        Self::connect(Settings {
            data: Some(data_directory.as_ref().into()),
            ..Settings::default()
        })
        .await
    }

    /// Connects with the settings in the `RUNTREE_*` environment variables. See
    /// [`Settings::with_env`] and [`Client::connect`].
    pub async fn from_env() -> Result<Self, Problem> {
        Self::connect(Settings::default().with_env()?).await
    }

    /// Connects to Redis and RabbitMQ if both URLs are set, or opens the embedded store if neither
    /// is. RabbitMQ is not contacted until the first submission.
    ///
    /// # Errors
    /// Fails if a setting is invalid, if only one URL is set, or if Redis denies the user access or
    /// is configured so that it can lose runs. Without URLs, it fails if `allow_embedded` is
    /// `false`, or if `data` is unset and `.runtree` contains no store for the namespace.
    pub async fn connect(settings: Settings) -> Result<Self, Problem> {
        settings.validate()?;
        let Settings { namespace, .. } = &settings;
        match (&settings.redis_url, &settings.amqp_url) {
            (Some(redis_url), Some(amqp_url)) => {
                let broker = Arc::new(Amqp::new(amqp_url, namespace)?);
                let options = settings.get_durability_options();
                let store = Arc::new(Redis::connect(redis_url, namespace, options).await?);
                Self::from_backends(store, broker, settings, RuntimeOptions::default()).await
            }
            (None, None) if !settings.allow_embedded => Err(Code::InvalidSetting.with_message(
                "there is no store: set RUNTREE_REDIS_URL and RUNTREE_AMQP_URL; the embedded store \
                 is disabled because RUNTREE_ALLOW_EMBEDDED is false",
            )),
            (None, None) => {
                let directory =
                    settings.data.as_deref().unwrap_or(Path::new(Settings::DEFAULT_DATA_DIRECTORY));
                let database_path = settings.get_database_path(directory);
                if settings.data.is_none() && !database_path.exists() {
                    return Err(Code::InvalidSetting.with_message(
                        "there is no store: set RUNTREE_REDIS_URL and RUNTREE_AMQP_URL, or for \
                         the embedded store run `runtree init` or set RUNTREE_DATA",
                    ));
                }
                let store = Arc::new(Sqlite::open(&database_path).await?);
                Self::from_backends(store.clone(), store, settings, RuntimeOptions::default()).await
            }
            (Some(_), None) => Err(build_missing_url_error("REDIS", "AMQP")),
            (None, Some(_)) => Err(build_missing_url_error("AMQP", "REDIS")),
        }
    }

    pub(crate) async fn from_backends(
        store: Arc<dyn StateStore>,
        broker: Arc<dyn Broker>,
        settings: Settings,
        runtime: RuntimeOptions,
    ) -> Result<Self, Problem> {
        let services =
            Services::start(store, broker, settings.build_engine_config(runtime)).await?;
        let inspector = Inspector::new(&services);
        Ok(Self(Arc::new(ClientInner { settings, services, inspector })))
    }

    /// Returns the inspector, which provides statistics, diagnostics and other read-only views of
    /// the namespace.
    pub fn inspect(&self) -> &Inspector {
        &self.0.inspector
    }

    /// Returns this process's estimate of the current time on the state store's clock.
    pub fn now(&self) -> Timestamp {
        to_timestamp(self.0.services.engine.clock.now())
    }

    /// Returns the settings that the client was created with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Returns the namespace's size limit for an input or output, in bytes. The value is at most 2
    /// s old.
    pub fn get_max_payload(&self) -> usize {
        self.0.services.engine.namespace.get_max_payload()
    }

    /// Publishes the messages of submitted runs, waiting at most 5 s, and disconnects from the
    /// broker.
    ///
    /// Call it before the process exits. Omitting it loses no data, but the last runs may start
    /// several seconds late.
    pub async fn close(&self) {
        self.0.services.engine.flush().await;
        self.0.services.engine.broker.close().await;
    }

    pub(crate) fn get_services(&self) -> &Services {
        &self.0.services
    }
}

fn build_missing_url_error(configured: &str, missing: &str) -> Problem {
    Code::InvalidSetting.with_message(format!(
        "RUNTREE_{configured}_URL is set and RUNTREE_{missing}_URL is not; set both, or neither \
         for the embedded store"
    ))
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("namespace", &self.settings().namespace)
            .finish_non_exhaustive()
    }
}
