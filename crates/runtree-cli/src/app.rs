//! The state that subcommands share: a client, or inside an activity the worker's socket.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::LocalBoxFuture;
use runtree::{Client, Code, Definitions, Problem, Settings, Worker};
use runtree_subprocess::{
    Caller,
    protocol::{Operation, SOCKET_PATH_VARIABLE},
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{args::GlobalArgs, config::Config, registration::create_configured_worker};

/// The callback that registers the binary's Rust activities on a worker.
pub(crate) type RegisterActivities =
    Box<dyn FnOnce(Worker) -> LocalBoxFuture<'static, runtree::Result<Worker>>>;

/// How long a starting service retries its first connection to the state store.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The bounds of the delay between those retries, which is half of the elapsed time.
const MIN_STARTUP_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_STARTUP_RETRY_DELAY: Duration = Duration::from_secs(3);

pub(crate) struct App {
    pub global_args: GlobalArgs,
    /// Whether the embedded store is created if it does not exist.
    pub may_create_store: bool,
    /// Whether connecting may migrate a namespace that workers of an earlier release are using.
    pub allow_live_migration: bool,
    /// The worker's socket, if this process runs inside a command activity.
    socket_path: Option<PathBuf>,
    /// Consumed by the first call of [`App::build_worker`].
    register_activities: Option<RegisterActivities>,
    /// Opened by the first call of [`App::get_client`].
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    /// The first call of [`App::build_worker`] takes it, and leaves an empty configuration.
    config: Config,
}

fn log_notice(notice: &str) {
    tracing::info!("{notice}");
}

impl App {
    pub fn new(global_args: GlobalArgs, register_activities: RegisterActivities) -> Self {
        Self {
            global_args,
            may_create_store: false,
            allow_live_migration: false,
            socket_path: std::env::var_os(SOCKET_PATH_VARIABLE).map(PathBuf::from),
            register_activities: Some(register_activities),
            connection: None,
        }
    }

    /// Whether `--json` was given.
    pub fn is_json_output(&self) -> bool {
        self.global_args.json
    }

    pub fn is_inside_activity(&self) -> bool {
        self.socket_path.is_some()
    }

    /// Returns the worker's socket. Outside an activity, the error names `subcommand`.
    pub fn require_socket_path(&self, subcommand: &str) -> Result<&Path, Problem> {
        self.socket_path.as_deref().ok_or_else(|| {
            Code::WrongStatus.with_message(format!("{subcommand} works only inside an activity"))
        })
    }

    pub fn ensure_outside_activity(&self) -> Result<(), Problem> {
        if self.is_inside_activity() {
            return Err(Code::WrongStatus.with_message(
                "inside an activity the available subcommands are start, call, wait, queue, step, \
                 sleep, signal, progress, params, show, logs, cancel, complete, retry, resume, \
                 flow run, flow progress, flow retry and inbox push",
            ));
        }
        Ok(())
    }

    /// Loads the configuration file, and returns it with the effective settings. Flags override
    /// environment variables, which override the file.
    pub fn load_settings(&self) -> Result<(Settings, Config), Problem> {
        self.ensure_outside_activity()?;
        let config_path = self.global_args.config.as_deref();
        let config = Config::load(config_path, |name| self.global_args.is_overridden(name))?;
        let mut settings = config.settings.clone().with_env()?;
        self.global_args.apply_overrides(&mut settings)?;
        settings.allow_live_migration = self.allow_live_migration;

        let data_directory = config.directory.join(Settings::DEFAULT_DATA_DIRECTORY);
        let database_path = settings.get_database_path(&data_directory);
        let has_store_setting =
            settings.data.is_some() || settings.redis_url.is_some() || settings.amqp_url.is_some();
        if self.may_create_store || database_path.exists() {
            settings.data.get_or_insert(data_directory);
        } else if config_path.is_some() && !has_store_setting {
            // The default store, in the current directory, would belong to another project.
            return Err(Code::InvalidSetting.with_message(format!(
                "there is no store in {}: set RUNTREE_REDIS_URL and RUNTREE_AMQP_URL, or for the \
                 embedded store run `runtree dev` or set RUNTREE_DATA",
                config.directory.display()
            )));
        }
        Ok((settings, config))
    }

    /// Returns the client, and connects on the first call. It fails inside an activity.
    pub async fn get_client(&mut self) -> Result<Client, Problem> {
        if let Some(connection) = &self.connection {
            return Ok(connection.client.clone());
        }
        let (settings, config) = self.load_settings()?;
        // Boxed, so that the future of every subcommand does not embed this deeply nested one.
        let client = Box::pin(Client::connect(settings)).await?;
        self.connection = Some(Connection { client: client.clone(), config });
        Ok(client)
    }

    /// As [`App::get_client`], but retries transient errors for [`STARTUP_TIMEOUT`], because a
    /// service may be started at the same time as Redis and RabbitMQ.
    pub async fn get_client_with_retry(&mut self) -> Result<Client, Problem> {
        let started_at = Instant::now();
        loop {
            match self.get_client().await {
                Err(error) if error.is_transient() && started_at.elapsed() < STARTUP_TIMEOUT => {
                    tracing::warn!("waiting for the state store: {error}");
                    let delay = (started_at.elapsed() / 2)
                        .clamp(MIN_STARTUP_RETRY_DELAY, MAX_STARTUP_RETRY_DELAY);
                    tokio::time::sleep(delay).await;
                }
                result => return result,
            }
        }
    }

    /// As [`App::get_client`]. If the catalog lacks `activity`, it also defines this binary's
    /// activities on the client, since no worker may have registered them yet.
    pub async fn get_client_for_activity(&mut self, activity: &str) -> Result<Client, Problem> {
        let client = self.get_client().await?;
        let is_unknown = client
            .find_activity(activity)
            .await
            .is_err_and(|error| error.code() == Code::UnknownActivity);
        if is_unknown {
            self.define_all_activities().await?;
        }
        Ok(client)
    }

    /// Defines the configuration file's activities on the client, if it is connected, so that it
    /// can submit them before any worker has registered them.
    pub fn define_configured_activities(&self) {
        let Some(Connection { client, config }) = &self.connection else { return };
        for activity in &config.activities {
            client.define_activity(activity.definition.clone());
        }
    }

    /// Defines both the configuration file's activities and the Rust activities on the client.
    pub async fn define_all_activities(&mut self) -> Result<(), Problem> {
        drop(self.build_worker().await?);
        Ok(())
    }

    /// Writes the configuration file's definitions to the catalog, if the client is connected.
    pub async fn publish_definitions(&self) -> Result<(), Problem> {
        let Some(Connection { client, config }) = &self.connection else { return Ok(()) };
        client.register_definitions(&config.load_definitions(log_notice)?, config.modified_at).await
    }

    /// Builds a worker with the configuration file's activities and the Rust activities, and
    /// defines them on the client. Only the first call returns a worker that has activities.
    pub async fn build_worker(&mut self) -> Result<Worker, Problem> {
        let client = self.get_client().await?;
        let config = match &mut self.connection {
            Some(connection) => std::mem::take(&mut connection.config),
            None => Config::default(),
        };
        let mut worker = create_configured_worker(&client, config);
        if let Some(register_activities) = self.register_activities.take() {
            worker = register_activities(worker).await.map_err(|error| {
                Code::InvalidSetting
                    .with_message(format!("cannot register the activities: {error}"))
            })?;
        }
        for definition in worker.definitions() {
            client.define_activity(definition.clone());
        }
        Ok(worker)
    }

    /// As [`App::build_worker`], and adds the configuration file's inboxes and triggers. Use it for
    /// a worker that will be spawned.
    pub async fn build_worker_with_triggers(&mut self) -> Result<Worker, Problem> {
        self.get_client().await?;
        let Definitions { inboxes, triggers, .. } = match &self.connection {
            Some(connection) => connection.config.load_definitions(log_notice)?,
            None => Definitions::default(),
        };
        let mut worker = self.build_worker().await?;
        for inbox in inboxes {
            worker = worker.inbox(inbox);
        }
        for trigger in triggers {
            worker = worker.trigger(trigger);
        }
        Ok(worker)
    }

    /// Executes `operation` and decodes its result. Inside an activity the worker executes it on
    /// behalf of the run. Otherwise the client does.
    pub async fn execute_operation<T: DeserializeOwned>(
        &mut self,
        operation: Operation,
    ) -> Result<T, Problem> {
        let response = match &self.socket_path {
            Some(socket_path) => runtree_subprocess::send_request(socket_path, &operation).await?,
            None => {
                let client = match operation.activity() {
                    Some(activity) => self.get_client_for_activity(activity).await?,
                    None => self.get_client().await?,
                };
                Caller::Client(&client).execute_operation(operation).await?
            }
        };
        serde_json::from_str(response.get()).map_err(|error| {
            Code::Unreadable.with_message(format!("cannot decode the worker's response: {error}"))
        })
    }

    /// Drops the client, so that [`App::close`] does not wait for it to close.
    pub fn drop_client(&mut self) {
        self.connection = None;
    }

    pub async fn close(self) {
        if let Some(connection) = self.connection {
            connection.client.close().await;
        }
    }
}
