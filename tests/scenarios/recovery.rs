//! Interrupted attempts: at-most-once execution, recovery, and quarantine of runs that crash
//! workers.

use std::time::Duration;

use runtree::{FailureKind, Outcome, RunId, Status::*, When};
use runtree_tests::{
    Process, TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};
use rustix::process::Signal;

use crate::{FIXTURE_BINARY, SHORT_LEASE};

/// Restarts the worker whenever it has exited, until `condition` returns true.
async fn supervise_until(
    env: &TestEnvironment,
    worker: &mut Process,
    mut condition: impl AsyncFnMut() -> bool,
) {
    wait_until("the condition is true under a supervised worker", async || {
        if worker.has_exited() {
            *worker = env.spawn_cli(&["worker"]);
        }
        condition().await
    })
    .await;
}

async fn has_ended<O>(env: &TestEnvironment, id: RunId<O>) -> bool {
    env.get_run(id).await.status.is_final()
}

async fn assert_worker_lost<O>(env: &TestEnvironment, id: RunId<O>) {
    let run = env.wait_for_run(id).await;
    assert_eq!(run.status, Failed);
    assert_eq!(run.error.map(|error| error.kind), Some(FailureKind::WorkerLost));
}

/// Starts one executing and one waiting at-most-once run. Each queues a compensation for its
/// failure.
async fn start_at_most_once_runs(env: &TestEnvironment) -> Vec<RunId<Vec<runtree::Status>>> {
    let build_script = |step| {
        vec![
            Queue(When::Failure, vec![record_event("compensation")]),
            record_event("side effect"),
            step,
        ]
    };
    let steps = [wait_for_barrier("go"), Call(vec![record_event("child"), wait_for_barrier("go")])]
        .map(build_script);
    let ids = env.client.start_all(NO_RECOVERY, steps).await.unwrap();
    env.wait_for_event_count("side effect", 2).await;
    env.wait_for_event_count("child", 1).await;
    ids
}

async fn assert_runs_are_not_repeated(
    env: &TestEnvironment,
    ids: Vec<RunId<Vec<runtree::Status>>>,
) {
    env.release_barrier("go");
    let _worker = env.start_worker(&[]).await;
    for id in ids {
        assert_worker_lost(env, id).await;
    }
    env.wait_for_event_count("compensation", 2).await;
    assert_eq!(env.count_events("side effect"), 2);
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn at_most_once_runs_that_exceed_the_shutdown_timeout_are_not_repeated(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_GRACE", "2s");
        let mut worker = env.start_worker(&[]).await;
        let ids = start_at_most_once_runs(&env).await;
        worker.send_signal(Signal::TERM);
        assert!(worker.wait_for_exit().await.success());
        assert_runs_are_not_repeated(&env, ids).await;
    }

    async fn at_most_once_runs_of_a_killed_worker_are_not_repeated(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let worker = env.start_worker(&[]).await;
        let ids = start_at_most_once_runs(&env).await;
        drop(worker);
        assert_runs_are_not_repeated(&env, ids).await;
    }

    async fn stopping_worker_finishes_a_waiting_at_most_once_run_and_leaves_unstarted_runs_pending(
        env: TestEnvironment,
    ) {
        let _child_worker = env.start_worker(&["--only", "play"]).await;
        let mut worker = env.start_worker(&["--only", "fragile", "--slots", "1"]).await;
        let steps = vec![
            record_event("waiting"),
            Call(vec![record_event("child"), wait_for_barrier("go")]),
        ];
        let waiting_run = env.client.start(NO_RECOVERY, steps).await.unwrap();
        env.wait_for_event_count("child", 1).await;
        let steps = vec![record_event("busy"), wait_for_barrier("soon")];
        let scripts = [steps, vec![record_event("unstarted")]];
        let ids = env.client.start_all(NO_RECOVERY, scripts).await.unwrap();
        env.wait_for_event_count("busy", 1).await;
        worker.send_signal(Signal::TERM);
        tokio::time::sleep(Duration::from_millis(500)).await;
        env.release_barrier("soon");
        tokio::time::sleep(Duration::from_secs(1)).await;
        env.release_barrier("go");
        assert!(worker.wait_for_exit().await.success());
        assert_eq!(env.get_run(waiting_run).await.status, Succeeded);
        assert_eq!(env.get_run(ids[1]).await.status, Pending);
        let _next_worker = env.start_worker(&[]).await;
        assert_eq!(env.wait_for_run(ids[1]).await.status, Succeeded);
        assert_eq!(env.count_events("waiting"), 1);
        assert_eq!(env.count_events("unstarted"), 1);
    }

    async fn first_recovery_uses_every_free_slot(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let worker = env.start_worker(&[]).await;
        let scripts = vec![vec![record_event("started"), wait_for_barrier("go")]; 200];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.wait_for_event_count("started", 200).await;
        drop(worker);
        let _worker = env.start_worker(&[]).await;
        env.wait_for_event_count("started", 201).await;
        // Quarantine would start at most 13 runs in each window, and a window is longer than a
        // second.
        tokio::time::timeout(Duration::from_secs(8), env.wait_for_event_count("started", 400))
            .await
            .unwrap();
        env.release_barrier("go");
        let outcomes = env.client.wait_all(ids).await.unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.status() == Succeeded));
    }

    async fn endless_quarantined_run_delays_other_runs_for_a_bounded_time(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_LEASE", "2s");
        let mut worker = env.start_worker(&[]).await;
        let scripts = vec![vec![record_event("started"), wait_for_barrier("never")]; 3];
        env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        let holder = KeyedScript::new("k", vec![record_event("started"), wait_for_barrier("go")]);
        let successor = KeyedScript::new("k", vec![]);
        let limited_ids = env.client.start_all(KEY_LIMITED, [holder, successor]).await.unwrap();
        for start_count in [4, 8] {
            env.wait_for_event_count("started", start_count).await;
            drop(worker);
            worker = env.start_worker(&[]).await;
        }
        env.release_barrier("go");
        wait_until("doctor reports the quarantined runs", async || {
            let report = env.run_cli(&["doctor"]).await;
            report.exit_code == Some(2) && report.stdout.contains("pending in isolation")
        })
        .await;
        env.wait_for_event_count("started", 12).await;
        assert_eq!(env.wait_for_run(limited_ids[1]).await.status, Succeeded);
    }

    async fn run_that_crashes_its_worker_fails_no_other_run(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", "2s");
        let mut worker = env.start_worker(&[]).await;
        let scripts = vec![vec![record_event("healthy"), wait_for_barrier("go")]; 18];
        let healthy_runs = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.wait_for_event_count("healthy", 18).await;
        let steps = vec![Start(vec![record_event("crashing"), KillProcess]), Wait];
        let parent = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let has_failed_run = async || {
            env.client.inspect().get_activity_stats().await.unwrap()["play"].failed_count > 0
        };
        supervise_until(&env, &mut worker, has_failed_run).await;
        env.release_barrier("go");
        assert_eq!(env.client.wait(parent).await.unwrap(), Outcome::Succeeded(vec![Failed]));
        let crashing_run = env.client.tree(parent).await.unwrap().children[0].run.id;
        assert_worker_lost(&env, crashing_run).await;
        assert_eq!(env.count_events("crashing"), 4);
        let outcomes = env.client.wait_all(healthy_runs).await.unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.status() == Succeeded));
    }

    async fn run_that_crashes_its_worker_during_a_wait_fails_no_other_run(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_LEASE", "2s");
        let mut worker = env.start_worker(&[]).await;
        let steps = vec![record_event("healthy"), wait_for_barrier("go")];
        let healthy_run = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("healthy", 1).await;
        let delayed_run = env
            .client
            .start(SCRIPTED_ACTIVITY, vec![])
            .delay(Duration::from_hours(1))
            .await
            .unwrap();
        let steps = vec![
            record_event("crashing"),
            Join(vec![WaitFor(delayed_run.cast())], vec![SleepMs(300), KillProcess]),
        ];
        let crashing_run = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        supervise_until(&env, &mut worker, async || has_ended(&env, crashing_run).await).await;
        assert_worker_lost(&env, crashing_run).await;
        assert_eq!(env.count_events("crashing"), 4);
        env.release_barrier("go");
        assert_eq!(env.wait_for_run(healthy_run).await.status, Succeeded);
    }

    async fn one_recovery_allows_at_most_two_executions(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", "2s");
        let mut worker = env.start_worker(&[]).await;
        let steps = vec![record_event("crashing"), KillProcess];
        let crashing_run = env.client.start(ONE_RECOVERY, steps).await.unwrap();
        supervise_until(&env, &mut worker, async || has_ended(&env, crashing_run).await).await;
        assert_worker_lost(&env, crashing_run).await;
        assert_eq!(env.count_events("crashing"), 2);
    }

    async fn stopping_worker_requeues_a_run_only_after_its_term_hook_returns(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_GRACE", "8s");
        env.write_file(
            "runtree.toml",
            "activity.slow-term = { command = ['python3', 'slow.py'], keep_active = 'worker' }",
        );
        env.set_variable("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../sdk/python"));
        env.set_variable("PYTHONDONTWRITEBYTECODE", "1");
        env.write_file("slow.py", SLOW_TERM_PROGRAM);
        let worker = env.start_worker(&[]).await;
        env.run_cli(&["start", "slow-term"]).await.parse_run_id();
        env.wait_for_event_count("run", 1).await;
        let _next_worker = env.start_worker(&[]).await;
        worker.send_signal(Signal::TERM);
        env.wait_for_event_count("run", 2).await;
        assert_eq!(env.read_events(), ["run", "term ended", "run"]);
    }
}

const SLOW_TERM_PROGRAM: &str = r#"
import time, runtree

def record_event(event):
    with open("ledger", "a") as event_log:
        print(event, file=event_log)

class SlowTerm:
    def run(self, cx, _):
        record_event("run")
        time.sleep(600)

    def term(self, cx):
        time.sleep(1.5)
        record_event("term ended")

runtree.serve(SlowTerm)
"#;
