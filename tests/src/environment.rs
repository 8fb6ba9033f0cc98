//! An isolated runtree deployment for one test: a working directory, a namespace, a client and
//! child processes.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

use futures_util::TryStreamExt;
use runtree::{Client, Filter, Run, RunId, Settings, Status, WorkerState};
use runtree_storage::{Amqp, Broker, Redis, Sqlite, StateStore};
use tempfile::TempDir;

use crate::{
    EVENT_LOG_FILE,
    process::{CommandOutput, Process},
    server::{get_shared_amqp_url, get_shared_redis_url},
    timeout::wait_until,
};

/// Collects the stderr of every process from [`TestEnvironment::spawn_cli`].
const PROCESS_LOG_FILE: &str = "log";
/// Number of trailing lines of the process log that a failed test prints.
const PRINTED_LOG_LINE_COUNT: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// SQLite.
    Embedded,
    /// The shared RabbitMQ and Redis.
    Servers,
}

pub struct TestEnvironment {
    pub client: Client,
    /// The runtree executable that the test runs.
    pub binary: PathBuf,
    /// Environment variables of the child processes.
    variables: BTreeMap<String, String>,
    working_directory: TempDir,
}

impl TestEnvironment {
    pub async fn new(backend: Backend, binary: &str) -> Self {
        let server_urls = match backend {
            Backend::Embedded => None,
            Backend::Servers => Some([get_shared_redis_url(), get_shared_amqp_url()]),
        };
        Self::with_urls(server_urls, binary).await
    }

    /// `server_urls` is the Redis URL and the AMQP URL, or `None` for the embedded backend.
    pub async fn with_urls(server_urls: Option<[String; 2]>, binary: &str) -> Self {
        Self::with_settings(server_urls, &[], binary).await
    }

    /// Like [`Self::with_urls`], and applies `overrides` to the client and to the child processes.
    pub async fn with_settings(
        server_urls: Option<[String; 2]>,
        overrides: &[(&str, &str)],
        binary: &str,
    ) -> Self {
        let working_directory = TempDir::new().unwrap();
        let mut values = vec![("namespace", format!("test{}", fastrand::u32(..)))];
        if let Some([redis_url, amqp_url]) = server_urls {
            values.extend([("redis_url", redis_url), ("amqp_url", amqp_url)]);
        } else {
            values.push(("data", working_directory.path().join("data").display().to_string()));
        }
        values.extend(overrides.iter().map(|(name, value)| (*name, value.to_string())));

        let mut settings = Settings::default();
        let mut variables = BTreeMap::new();
        for (name, value) in values {
            settings.set(name, &value).unwrap();
            variables.insert(format!("RUNTREE_{}", name.to_uppercase()), value);
        }
        let client = Client::connect(settings).await.unwrap();
        Self { client, binary: binary.into(), variables, working_directory }
    }

    /// Sets an environment variable for the processes that start after this call.
    pub fn set_variable(&mut self, name: &str, value: impl Into<String>) {
        self.variables.insert(name.into(), value.into());
    }

    /// Returns the path of `file_name` in the working directory.
    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.working_directory.path().join(file_name)
    }

    pub fn write_file(&self, file_name: &str, contents: &str) {
        std::fs::write(self.get_path(file_name), contents).unwrap();
    }

    /// Returns the path of the SQLite database, or `None` on RabbitMQ and Redis.
    pub fn get_database_path(&self) -> Option<PathBuf> {
        let settings = self.client.settings();
        Some(settings.data.as_ref()?.join(format!("{}.db", settings.namespace)))
    }

    /// Opens new connections to the state store and the broker, which bypass the engine.
    pub async fn connect_backend(&self) -> (Arc<dyn StateStore>, Arc<dyn Broker>) {
        let Settings { redis_url, amqp_url, namespace, .. } = self.client.settings();
        if let (Some(redis_url), Some(amqp_url)) = (redis_url, amqp_url) {
            let store = Redis::connect(redis_url, namespace, Default::default()).await.unwrap();
            let broker = Amqp::new(amqp_url, namespace).unwrap();
            return (Arc::new(store), Arc::new(broker));
        }
        let sqlite = Arc::new(Sqlite::open(&self.get_database_path().unwrap()).await.unwrap());
        (sqlite.clone(), sqlite)
    }

    /// Like [`Self::connect_backend`], but returns only the state store.
    pub async fn connect_store(&self) -> Arc<dyn StateStore> {
        let (store, _) = self.connect_backend().await;
        store
    }

    /// Builds a command for any program, with this environment's working directory and variables.
    /// It inherits no `RUNTREE_*` variable from the test process.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars() {
            if name.starts_with("RUNTREE_") {
                command.env_remove(name);
            }
        }
        command
            .envs(&self.variables)
            .current_dir(self.working_directory.path())
            .stdin(Stdio::null());
        command
    }

    /// Runs `binary` to completion.
    pub async fn run_cli(&self, arguments: &[&str]) -> CommandOutput {
        let mut command = tokio::process::Command::from(self.build_command(&self.binary));
        command.args(arguments).kill_on_drop(true).output().await.unwrap().into()
    }

    /// Starts `binary` in the background. Its stderr goes to the process log, whose last lines are
    /// printed if the test fails.
    pub fn spawn_cli(&self, arguments: &[&str]) -> Process {
        let log_path = self.get_path(PROCESS_LOG_FILE);
        let log_file = std::fs::File::options().create(true).append(true).open(log_path).unwrap();
        let mut command = self.build_command(&self.binary);
        Process::spawn(command.args(arguments).stdout(Stdio::null()).stderr(log_file))
    }

    /// Reads the stderr of every process from [`Self::spawn_cli`].
    pub fn read_process_log(&self) -> String {
        std::fs::read_to_string(self.get_path(PROCESS_LOG_FILE)).unwrap()
    }

    /// Starts a worker, and waits until it is ready or has exited.
    pub async fn start_worker(&self, flags: &[&str]) -> Process {
        self.start_workers(1, flags).await.remove(0)
    }

    /// Starts workers, and waits until all are ready or one has exited.
    pub async fn start_workers(&self, worker_count: usize, flags: &[&str]) -> Vec<Process> {
        let existing_workers = self.client.workers().await.unwrap();
        let arguments = [&["worker"], flags].concat();
        let mut processes: Vec<_> = (0..worker_count).map(|_| self.spawn_cli(&arguments)).collect();
        wait_until("the workers are ready", async || {
            let mut ready_workers = self.client.workers().await.unwrap();
            ready_workers.retain(|worker| {
                let is_new = existing_workers.iter().all(|existing| existing.id != worker.id);
                is_new && worker.state == WorkerState::Ready
            });
            ready_workers.len() == worker_count || processes.iter_mut().any(Process::has_exited)
        })
        .await;
        processes
    }

    /// Reads the events that activities have recorded, in order.
    pub fn read_events(&self) -> Vec<String> {
        let event_log = std::fs::read_to_string(self.get_path(EVENT_LOG_FILE)).unwrap_or_default();
        event_log.lines().map(Into::into).collect()
    }

    pub fn read_sorted_events(&self) -> Vec<String> {
        let mut events = self.read_events();
        events.sort();
        events
    }

    pub fn clear_events(&self) {
        self.write_file(EVENT_LOG_FILE, "");
    }

    pub fn count_events(&self, event: &str) -> usize {
        self.read_events().iter().filter(|recorded_event| *recorded_event == event).count()
    }

    /// Waits until `event` has been recorded at least `min_count` times.
    pub async fn wait_for_event_count(&self, event: &str, min_count: usize) {
        let description = format!("the event `{event}` is recorded {min_count} times");
        wait_until(&description, async || self.count_events(event) >= min_count).await;
    }

    /// Unblocks every current and future step that waits for the barrier `name`.
    pub fn release_barrier(&self, name: &str) {
        self.write_file(name, "");
    }

    pub async fn get_run<O>(&self, run_id: RunId<O>) -> Run {
        self.client.show(run_id).await.unwrap()
    }

    /// Waits until the run has a final status, and returns it.
    pub async fn wait_for_run<O>(&self, run_id: RunId<O>) -> Run {
        self.client.wait_for_run(run_id).await.unwrap()
    }

    /// Waits until the whole run tree has ended, and returns the statuses of the direct children.
    pub async fn wait_for_child_statuses<O>(&self, run_id: RunId<O>) -> Vec<Status> {
        self.client.wait_family(run_id).await.unwrap();
        let tree = self.client.tree(run_id).await.unwrap();
        tree.children.iter().map(|child| child.run.status).collect()
    }

    /// Lists every run of the namespace, newest first.
    pub async fn list_runs(&self) -> Vec<Run> {
        self.client.list(Filter::default()).try_collect().await.unwrap()
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.get_path(PROCESS_LOG_FILE)).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let last_lines = &lines[lines.len().saturating_sub(PRINTED_LOG_LINE_COUNT)..];
            eprintln!("last lines of the process log:\n{}", last_lines.join("\n"));
        }
    }
}
