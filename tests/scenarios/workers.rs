//! Work distribution among workers, and workers that are suspended, killed or stopped.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use runtree::{Status::*, When, WorkerState};
use runtree_core::{
    SHARD_COUNT,
    schema::{Index, IndexScan},
};
use runtree_tests::{
    Process, TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

/// Starts a worker as PID 1 of a new PID namespace. Returns the `unshare` process, and the worker's
/// PID in the namespace of the test.
async fn start_worker_as_pid_1(env: &TestEnvironment, flags: &[&str]) -> (Process, Pid) {
    let mut command = env.build_command("unshare");
    command.args(["--user", "--map-current-user", "--pid", "--fork", "--kill-child"]);
    let parent = Process::spawn(command.arg(FIXTURE_BINARY).arg("worker").args(flags));
    let read_child_pids = |pid: &str| {
        let path = format!("/proc/{pid}/task/{pid}/children");
        std::fs::read_to_string(path).unwrap().trim().to_owned()
    };
    let read_worker_pid = || read_child_pids(&parent.id().to_string());
    // PID 1 ignores signals that it has no handler for, and the handlers are installed by the time
    // that it has a child process.
    wait_until("PID 1 has a child process", async || {
        !read_worker_pid().is_empty() && !read_child_pids(&read_worker_pid()).is_empty()
    })
    .await;
    let worker_pid = Pid::from_raw(read_worker_pid().parse().unwrap()).unwrap();
    (parent, worker_pid)
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn batch_of_runs_is_redistributed_to_workers_that_start_later(env: TestEnvironment) {
        let _first_worker = env.start_worker(&["--slots", "1"]).await;
        let scripts = vec![vec![record_event("started"), wait_for_barrier("go")]; 8];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.wait_for_event_count("started", 1).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(env.count_events("started"), 1);

        let _other_workers = env.start_workers(7, &["--slots", "1"]).await;
        let ready_at = Instant::now();
        env.wait_for_event_count("started", 8).await;
        assert!(
            ready_at.elapsed() < Duration::from_secs(4),
            "the runs were not redistributed before the outbox relay republished them"
        );
        env.release_barrier("go");
        env.client.wait_all(ids).await.unwrap();
        let worker_names: HashSet<_> =
            env.list_runs().await.into_iter().map(|run| run.worker).collect();
        assert_eq!(worker_names.len(), 8);
        assert_eq!(env.count_events("started"), 8);
    }

    async fn worker_receives_only_runs_of_its_own_activities(env: TestEnvironment) {
        let other_worker = env.start_worker(&["--only", "play", "--name", "other"]).await;
        let ids = env.client.start_all(SECONDARY_ACTIVITY, vec![vec![]; 200]).await.unwrap();
        let initial_ticks = other_worker.read_cpu_ticks();
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(
            other_worker.read_cpu_ticks() - initial_ticks < 40,
            "the idle worker used at least 20% of a core"
        );

        let _matching_worker = env.start_worker(&["--only", "special", "--name", "owner"]).await;
        env.client.wait_all(ids).await.unwrap();
        let runs = env.list_runs().await;
        assert!(runs.iter().all(|run| run.worker.as_deref() == Some("owner") && run.attempt == 1));
    }

    async fn single_calls_need_no_outbox_relay_on_an_idle_or_busy_worker(env: TestEnvironment) {
        let _worker = env.start_worker(&["--no-coordinator"]).await;
        for event in ["after idle", "after busy"] {
            for number in 0..100 {
                assert_eq!(env.client.call(ADD_FIVE, number).await.unwrap(), number + 5);
            }
            let steps = vec![record_event(event), wait_for_barrier("go")];
            env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
            env.wait_for_event_count(event, 1).await;
        }
        let store = env.connect_store().await;
        let scans = Vec::from_iter(
            (0..SHARD_COUNT).map(|shard| IndexScan::new(shard, Index::Outbox, &[], 1)),
        );
        wait_until("the outbox is empty", async || {
            store.scan_indexes(&scans).await.unwrap().concat().is_empty()
        })
        .await;
    }

    async fn stale_attempt_of_a_suspended_worker_is_fenced(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let suspended_worker = env.start_worker(&["--name", "suspended"]).await;
        // The attempt's thread is blocked, so only fencing can keep it from creating a child.
        let stale_script = vec![
            record_event("first"),
            BlockOnBarrier("resume".into()),
            record_event("resumed"),
            Start(vec![record_event("stale")]),
            Fail,
        ];
        let steps =
            vec![InFirstAttempt(stale_script), record_event("second"), wait_for_barrier("go")];
        let id = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("first", 1).await;

        // Hold SQLite's write lock, so that the worker cannot be suspended while it holds that
        // lock.
        let locked_database =
            env.get_database_path().map(|path| rusqlite::Connection::open(path).unwrap());
        if let Some(database) = &locked_database {
            database.execute_batch("BEGIN IMMEDIATE").unwrap();
        }
        suspended_worker.send_signal(Signal::STOP);
        tokio::time::sleep(Duration::from_millis(100)).await;
        drop(locked_database);

        let _other_worker = env.start_worker(&["--name", "other"]).await;
        env.wait_for_event_count("second", 1).await;
        env.release_barrier("resume");
        suspended_worker.send_signal(Signal::CONT);
        wait_until("the resumed worker has a new lease", async || {
            let workers = env.client.workers().await.unwrap();
            workers
                .iter()
                .any(|worker| worker.name == "suspended" && worker.state == WorkerState::Ready)
        })
        .await;
        env.release_barrier("go");
        assert_eq!(env.wait_for_child_statuses(id).await, []);
        let run = env.get_run(id).await;
        assert_eq!(run.status, Succeeded);
        assert_eq!(run.attempt, 2);
        assert_eq!(run.worker.as_deref(), Some("other"));
        assert_eq!(env.read_events(), ["first", "second", "resumed"]);
    }

    async fn worker_with_blocked_threads_renews_its_lease(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        env.set_variable("TOKIO_WORKER_THREADS", "1");
        let _workers = (
            env.start_worker(&["--only", "special"]).await,
            env.start_worker(&["--only", "play"]).await,
        );
        let steps = vec![record_event("started"), BlockOnBarrier("go".into())];
        let id = env.client.start(SECONDARY_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("started", 1).await;
        tokio::time::sleep(Duration::from_secs(7)).await;
        env.release_barrier("go");
        let run = env.wait_for_run(id).await;
        assert_eq!(run.status, Succeeded);
        assert_eq!(run.attempt, 1);
    }

    async fn runs_of_a_killed_worker_recover_without_affecting_a_worker_of_the_same_name(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let flags = ["--name", "same-name", "--slots", "2"];
        let build_blocked_scripts =
            || vec![vec![record_event("started"), wait_for_barrier("go")]; 2];
        let _surviving_worker = env.start_worker(&flags).await;
        let unaffected_ids =
            env.client.start_all(SCRIPTED_ACTIVITY, build_blocked_scripts()).await.unwrap();
        env.wait_for_event_count("started", 2).await;
        let killed_worker = env.start_worker(&flags).await;
        let lost_ids =
            env.client.start_all(SCRIPTED_ACTIVITY, build_blocked_scripts()).await.unwrap();
        env.wait_for_event_count("started", 4).await;

        drop(killed_worker);
        let killed_at = Instant::now();
        let _restarted_worker = env.start_worker(&flags).await;
        env.wait_for_event_count("started", 5).await;
        assert!(
            killed_at.elapsed() < Duration::from_secs(8),
            "recovery took {:?}",
            killed_at.elapsed()
        );
        env.release_barrier("go");
        for (ids, expected_attempt) in [(unaffected_ids, 1), (lost_ids, 2)] {
            for id in ids {
                let run = env.wait_for_run(id).await;
                assert_eq!(run.status, Succeeded);
                assert_eq!(run.attempt, expected_attempt);
            }
        }
    }

    async fn backlog_of_children_does_not_starve_roots(env: TestEnvironment) {
        let _worker = env.start_worker(&["--slots", "4"]).await;
        // High priority routes these runs to the `children` queue.
        let scripts = vec![vec![record_event("child"), SleepMs(100)]; 600];
        env.client.start_all(SCRIPTED_ACTIVITY, scripts).priority().await.unwrap();
        env.wait_for_event_count("child", 4).await;
        let initial_child_count = env.count_events("child");
        // The roots take as long as the children. Instant ones could all run in the moment in which
        // the worker has requeued the children's messages and has yet to receive them again.
        env.client.call_all(SCRIPTED_ACTIVITY, vec![vec![SleepMs(100)]; 20]).await.unwrap();
        let started_child_count = env.count_events("child") - initial_child_count;
        assert!((40..200).contains(&started_child_count), "{started_child_count} children started");
    }

    async fn sigterm_finishes_short_runs_and_requeues_the_rest(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_GRACE", "5s");
        let (mut parent, worker_pid) = start_worker_as_pid_1(&env, &[]).await;
        let build_script = |step| {
            vec![Queue(When::Failure, vec![record_event("failure")]), record_event("started"), step]
        };
        let steps = [
            wait_for_barrier("soon"),
            wait_for_barrier("later"),
            Call(vec![record_event("started"), wait_for_barrier("later")]),
        ];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, steps.map(build_script)).await.unwrap();
        env.wait_for_event_count("started", 4).await;

        kill_process(worker_pid, Signal::TERM).unwrap();
        let signalled_at = Instant::now();
        wait_until("the worker is stopping", async || {
            env.client.workers().await.unwrap()[0].state == WorkerState::Stopping
        })
        .await;
        env.release_barrier("soon");
        assert!(parent.wait_for_exit().await.success());
        assert!(signalled_at.elapsed() < Duration::from_secs(5));
        for (id, expected_status) in ids.iter().zip([Succeeded, Pending, Pending]) {
            assert_eq!(env.get_run(*id).await.status, expected_status);
        }
        assert!(env.client.workers().await.unwrap().is_empty());

        env.release_barrier("later");
        let _next_worker = env.start_worker(&[]).await;
        let outcomes = env.client.wait_all(ids).await.unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.status() == Succeeded));
        assert_eq!(env.count_events("failure"), 0);
    }
}

#[tokio::test]
async fn sigterm_stops_a_worker_that_is_still_connecting() {
    let env = TestEnvironment::with_urls(None, FIXTURE_BINARY).await;
    let unresponsive_server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let [redis_url, amqp_url] = ["redis", "amqp"]
        .map(|scheme| format!("{scheme}://{}", unresponsive_server.local_addr().unwrap()));
    let (mut parent, worker_pid) =
        start_worker_as_pid_1(&env, &["--redis-url", &redis_url, "--amqp-url", &amqp_url]).await;
    let _connection = unresponsive_server.accept().await.unwrap();
    kill_process(worker_pid, Signal::TERM).unwrap();
    let signalled_at = Instant::now();
    assert!(parent.wait_for_exit().await.success());
    assert!(signalled_at.elapsed() < Duration::from_secs(3));
}
