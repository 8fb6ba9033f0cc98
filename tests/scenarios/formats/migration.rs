//! The migration from format 1: when it is interrupted, and while processes of 0.1.0 are running.

use std::{process::Stdio, time::Duration};

use runtree_core::{
    Id, Run,
    schema::{
        FORMAT_VERSION, RETAINED_BYTES_COUNTER, RecordKind, decode_record, estimate_retained_bytes,
        get_record_format,
    },
};
use runtree_tests::{Backend, CommandOutput, Process, TestEnvironment, run_with_timeout};
use tempfile::TempDir;

use super::{Sample, assert_runs_are_unchanged, in_progress, open_environment};
use crate::FIXTURE_BINARY;

/// A format 1 namespace that no process has opened yet.
struct OldNamespace {
    sample: Sample,
    settings: Vec<(&'static str, String)>,
    directory: TempDir,
}

impl OldNamespace {
    async fn restore(backend: Backend) -> Self {
        let sample = Sample { format: 1, backend, prefix: in_progress::PREFIX };
        let directory = TempDir::new().unwrap();
        Self { sample, settings: sample.restore(directory.path()).await, directory }
    }

    fn get_name(&self) -> &str {
        &self.settings[0].1
    }

    fn build_command(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = std::process::Command::new(FIXTURE_BINARY);
        for (name, value) in &self.settings {
            command.env(format!("RUNTREE_{}", name.to_uppercase()), value);
        }
        command.args(arguments).current_dir(self.directory.path());
        command
    }

    fn open_database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.directory.path().join(format!("{}.db", self.get_name())))
            .unwrap()
    }

    /// Returns whether the statements of 0.1.0 can still access the runs of `shard`.
    fn is_readable_by_format_1(&self, shard: u8) -> bool {
        #[cfg(feature = "server-tests")]
        if self.sample.backend == Backend::Servers {
            let mut connection =
                redis::Client::open(runtree_tests::get_shared_redis_url()).unwrap();
            let key = format!("{}:{{{shard}}}:runs", self.get_name());
            return redis::cmd("HMGET").arg(key).arg("id").exec(&mut connection).is_ok();
        }
        self.open_database().execute("DELETE FROM entries WHERE shard = ? AND 0", [shard]).is_ok()
    }

    /// Stores the lease of a live worker, as 0.1.0 does.
    fn add_live_worker(&self) {
        let id = Id::default();
        let expires_at = runtree::jiff::Timestamp::now().as_millisecond() + 3_600_000;
        let no_strings = Vec::<String>::new();
        let lease =
            (id, "old-worker", "ready", &no_strings, 1, 0, 0, 0, 1_000, expires_at, &no_strings);
        let record = [&1_u64.to_be_bytes()[..], &[1], &rmp_serde::to_vec(&lease).unwrap()].concat();
        #[cfg(feature = "server-tests")]
        if self.sample.backend == Backend::Servers {
            let key = format!("{}:{{0}}:workers", self.get_name());
            return super::server_dump::query_redis(
                redis::cmd("HSET").arg(key).arg(&id.as_bytes()[..]).arg(record),
            );
        }
        let row = (RecordKind::Worker as u8, &id.as_bytes()[..], record);
        self.open_database().execute("INSERT INTO records VALUES (?, ?, ?)", row).unwrap();
    }
}

async fn assert_migration_is_complete(env: &TestEnvironment) {
    let store = env.connect_store().await;
    let records = store.read_all_records(RecordKind::Run).await.unwrap();
    assert!(records.iter().all(|record| get_record_format(record) == Some(FORMAT_VERSION)));
    let runs = records.iter().map(|record| decode_record::<Run>(record).unwrap());
    let expected_bytes: u64 = runs.map(|run| estimate_retained_bytes(&run)).sum();
    let counters = store.read_counters().await.unwrap().into_iter();
    let counted_bytes =
        counters.filter(|(name, _)| *name == RETAINED_BYTES_COUNTER).map(|(_, size)| size);
    assert!(expected_bytes > 0);
    assert_eq!(counted_bytes.sum::<i64>(), expected_bytes as i64);
}

async fn check_interrupted_migration(backend: Backend) {
    let namespace = OldNamespace::restore(backend).await;
    // Each round starts two processes, and kills them `delay_ms` after the migration has begun.
    // The delay grows until a process finishes first.
    let mut kill_count = 0;
    for delay_ms in (0..).map(|round: u64| round * round) {
        let spawn_process =
            |()| Process::spawn(namespace.build_command(&["workers"]).stdout(Stdio::null()));
        let mut processes = [(); 2].map(spawn_process);
        while namespace.is_readable_by_format_1(0) {
            assert!(
                !processes.iter_mut().all(Process::has_exited)
                    || !namespace.is_readable_by_format_1(0)
            );
        }
        tokio::time::sleep(Duration::from_millis(delay_ms)).await;
        if let Some(process) =
            processes.iter_mut().find_map(|process| process.has_exited().then_some(process))
        {
            assert!(process.wait_for_exit().await.success());
            break;
        }
        kill_count += 1;
    }
    assert!(kill_count > 0);
    let env = open_environment(&namespace.settings).await;
    assert_migration_is_complete(&env).await;
    assert_runs_are_unchanged(&env, &namespace.sample.read_stored_runs()).await;
}

async fn check_live_old_worker(backend: Backend) {
    let namespace = OldNamespace::restore(backend).await;
    namespace.add_live_worker();
    let listing = CommandOutput::from(namespace.build_command(&["list"]).output().unwrap());
    listing.expect_failure(2, "in use by runtree 0.1.0 (worker `");
    assert!((0..16).all(|shard| namespace.is_readable_by_format_1(shard)));

    let _coordinator = Process::spawn(
        namespace.build_command(&["coordinator", "--listen", "127.0.0.1:0"]).stderr(Stdio::null()),
    );
    let is_fenced = async || (0..16).all(|shard| !namespace.is_readable_by_format_1(shard));
    runtree_tests::wait_until("0.1.0 is fenced out of every shard", is_fenced).await;
    assert_migration_is_complete(&open_environment(&namespace.settings).await).await;
}

#[tokio::test]
async fn embedded_migration_resumes_after_sigkill() {
    run_with_timeout(check_interrupted_migration(Backend::Embedded)).await;
}

#[tokio::test]
async fn only_a_service_fences_live_old_workers_out_of_an_embedded_store() {
    run_with_timeout(check_live_old_worker(Backend::Embedded)).await;
}

#[cfg(feature = "server-tests")]
#[tokio::test]
async fn server_migration_resumes_after_sigkill() {
    run_with_timeout(check_interrupted_migration(Backend::Servers)).await;
}

#[cfg(feature = "server-tests")]
#[tokio::test]
async fn only_a_service_fences_live_old_workers_out_of_redis() {
    run_with_timeout(check_live_old_worker(Backend::Servers)).await;
}

#[tokio::test]
async fn migration_retains_history_older_than_the_default_retention() {
    run_with_timeout(async {
        let namespace = OldNamespace::restore(Backend::Embedded).await;
        let database = namespace.open_database();
        let mut select = database.prepare("SELECT value FROM records WHERE kind = ?").unwrap();
        let records =
            select.query_map([RecordKind::Run as u8], |row| row.get::<_, Vec<u8>>(0)).unwrap();
        let mut runs = records.map(|record| decode_record::<Run>(&record.unwrap()).unwrap());
        let mut run = runs.find(|run| run.root_id.is_none() && run.is_cleanup_complete()).unwrap();
        drop(runs);
        let age_ms = Duration::from_hours(80 * 24 - 1).as_millis() as u64;
        let now = runtree::jiff::Timestamp::now().as_millisecond() as u64;
        run.ended_at = Some(run.ended_at.unwrap().min(now - age_ms));
        let age_days = (now - run.ended_at.unwrap()).div_ceil(24 * 3_600_000);
        let record = runtree_core::schema::encode_record(1, &run);
        let update = "UPDATE records SET value = ? WHERE kind = ? AND field = ?";
        database
            .execute(update, (&record[..], RecordKind::Run as u8, &run.id.as_bytes()[..]))
            .unwrap();

        let report =
            CommandOutput::from(namespace.build_command(&["doctor"]).output().unwrap()).stdout;
        assert!(report.contains(&format!("retention = {age_days}days,")), "{report}");
    })
    .await;
}
