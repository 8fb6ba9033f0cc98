//! The data that each release stored loads without loss, and its runs finish.
//!
//! `tests/formats/N` has the samples of format N. A missing sample is written by the code that has
//! that format, and never changes after a release.

mod in_progress;
mod migration;
#[cfg(feature = "server-tests")]
mod server_dump;
mod statuses;

use std::path::{Path, PathBuf};

use runtree::RunId;
use runtree_core::schema::FORMAT_VERSION;
use runtree_tests::{
    Backend, TestEnvironment, get_shared_amqp_url, get_shared_redis_url, run_with_timeout,
};
use serde_json::Value;

#[cfg(feature = "server-tests")]
pub use self::in_progress::open_channel;
use crate::FIXTURE_BINARY;

const LATEST_RELEASED_FORMAT: u8 = 1;

pub fn get_sample_directory(format: u8) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("formats/{format}"))
}

async fn run_cli(env: &TestEnvironment, arguments: &str) -> String {
    env.run_cli(&Vec::from_iter(arguments.split(' '))).await.expect_success()
}

/// The output of `runtree list --json` at the time that a sample was written.
struct StoredRuns(Vec<Value>);

impl StoredRuns {
    fn get_id(run: &Value) -> RunId {
        run["id"].as_str().unwrap().parse().unwrap()
    }

    fn get_id_by_key(&self, key: &str) -> RunId {
        Self::get_id(self.0.iter().find(|run| run["key"] == key).unwrap())
    }
}

#[derive(Clone, Copy)]
struct Sample {
    format: u8,
    backend: Backend,
    /// Prefix of its file names.
    prefix: &'static str,
}

impl Sample {
    fn get_path(self, extension: &str) -> PathBuf {
        let backend = if self.backend == Backend::Embedded { "embedded" } else { "servers" };
        get_sample_directory(self.format).join(format!("{}{backend}.{extension}", self.prefix))
    }

    async fn write(self, populate: impl AsyncFn(&mut TestEnvironment)) {
        assert_eq!(self.format, FORMAT_VERSION, "only the code of a format can write its samples");
        let mut env = TestEnvironment::new(self.backend, FIXTURE_BINARY).await;
        populate(&mut env).await;
        std::fs::create_dir_all(get_sample_directory(self.format)).unwrap();
        std::fs::write(self.get_path("jsonl"), run_cli(&env, "list --json").await).unwrap();
        if let Some(path) = env.get_database_path() {
            let database = rusqlite::Connection::open(&path).unwrap();
            database.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
            std::fs::copy(path, self.get_path("db")).unwrap();
        }
        #[cfg(feature = "server-tests")]
        if self.backend == Backend::Servers {
            server_dump::write_dump(&env.client.settings().namespace, &self.get_path("msgpack"))
                .await;
        }
    }

    /// Loads the sample into a new namespace, without opening it. Returns the settings that select
    /// it.
    async fn restore(self, data_directory: &Path) -> Vec<(&'static str, String)> {
        let namespace = format!("sample{}", fastrand::u32(..));
        #[cfg(feature = "server-tests")]
        if self.backend == Backend::Servers {
            server_dump::restore_dump(&namespace, &self.get_path("msgpack")).await;
            return vec![
                ("namespace", namespace),
                ("redis_url", get_shared_redis_url()),
                ("amqp_url", get_shared_amqp_url()),
            ];
        }
        std::fs::copy(self.get_path("db"), data_directory.join(format!("{namespace}.db"))).unwrap();
        vec![("namespace", namespace), ("data", data_directory.display().to_string())]
    }

    fn read_stored_runs(self) -> StoredRuns {
        let documents = std::fs::read_to_string(self.get_path("jsonl")).unwrap();
        StoredRuns(documents.lines().map(|line| line.parse().unwrap()).collect())
    }
}

async fn open_environment(settings: &[(&str, String)]) -> TestEnvironment {
    let settings = Vec::from_iter(settings.iter().map(|(name, value)| (*name, value.as_str())));
    let uses_servers = settings.iter().any(|(name, _)| *name == "redis_url");
    let urls = uses_servers.then(|| [get_shared_redis_url(), get_shared_amqp_url()]);
    TestEnvironment::with_settings(urls, &settings, FIXTURE_BINARY).await
}

async fn assert_runs_are_unchanged(env: &TestEnvironment, stored: &StoredRuns) {
    // The migration fails an at-most-once run that 0.1.0 had requeued at shutdown.
    for expected in stored.0.iter().filter(|run| run["key"] != "handed-back") {
        let actual = serde_json::to_value(env.get_run(StoredRuns::get_id(expected)).await).unwrap();
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&actual[field], value, "{field} of {expected}");
        }
    }
}

async fn check_samples(
    backend: Backend,
    prefix: &'static str,
    populate: impl AsyncFn(&mut TestEnvironment),
    verify: impl AsyncFn(TestEnvironment, StoredRuns),
) {
    run_with_timeout(async {
        for format in 1..=LATEST_RELEASED_FORMAT {
            let sample = Sample { format, backend, prefix };
            if !sample.get_path("jsonl").exists() {
                sample.write(&populate).await;
                panic!("a missing sample of format {format} was written; commit it");
            }
            let data_directory = tempfile::tempdir().unwrap();
            let mut env = open_environment(&sample.restore(data_directory.path()).await).await;
            env.set_variable("RUNTREE_RETENTION", "30000d");
            let stored = sample.read_stored_runs();
            assert_runs_are_unchanged(&env, &stored).await;
            verify(env, stored).await;
        }
    })
    .await;
}

#[tokio::test]
async fn embedded_runs_of_every_status_load_and_finish() {
    check_samples(Backend::Embedded, "", statuses::populate_sample, statuses::verify_sample).await;
}

#[tokio::test]
async fn embedded_work_in_progress_loads_and_finishes() {
    let prefix = in_progress::PREFIX;
    check_samples(
        Backend::Embedded,
        prefix,
        in_progress::populate_sample,
        in_progress::verify_sample,
    )
    .await;
}

#[cfg(feature = "server-tests")]
#[tokio::test]
async fn server_runs_of_every_status_load_and_finish() {
    check_samples(Backend::Servers, "", statuses::populate_sample, statuses::verify_sample).await;
}

#[cfg(feature = "server-tests")]
#[tokio::test]
async fn server_work_in_progress_loads_and_finishes() {
    let prefix = in_progress::PREFIX;
    check_samples(
        Backend::Servers,
        prefix,
        in_progress::populate_sample,
        in_progress::verify_sample,
    )
    .await;
}
