//! `doctor`, the dashboard and the metrics report why runnable work is stalled.

use std::time::Duration;

use runtree_tests::{
    Process, TestEnvironment, find_free_port, on_both_backends, run_program,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::FIXTURE_BINARY;

/// Starts a process that serves the dashboard and the metrics, and runs no background task. Returns
/// the process and its address.
async fn start_observer(env: &TestEnvironment) -> (Process, String) {
    let address = format!("127.0.0.1:{}", find_free_port());
    let observer =
        env.spawn_cli(&["dev", "--no-coordinator", "--only", "echo", "--listen", &address]);
    wait_until("the HTTP server accepts connections", async || {
        tokio::net::TcpStream::connect(&address).await.is_ok()
    })
    .await;
    (observer, address)
}

async fn assert_reported(env: &TestEnvironment, labels: &str, detail: &str) {
    let (_observer, address) = start_observer(env).await;
    let fetch_page =
        async |path| run_program("curl", &["--silent", &format!("http://{address}{path}")]).await;
    let expected_metric = format!("runtree_stalled{{{labels}}} 1");
    wait_until(&expected_metric, async || fetch_page("/metrics").await.contains(&expected_metric))
        .await;
    assert!(fetch_page("/").await.contains(detail));
    let report = env.run_cli(&["doctor"]).await;
    assert_eq!(report.exit_code, Some(2), "{report:?}");
    assert!(report.stdout.contains(detail), "{report:?}");
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn missing_worker_is_reported(env: TestEnvironment) {
        env.client.start(SCRIPTED_ACTIVITY, vec![]).await.unwrap();
        assert_reported(&env, r#"activity="play",cause="no_worker""#, "1 pending and no worker")
            .await;
    }

    async fn missing_coordinator_is_reported(env: TestEnvironment) {
        let _worker = env.start_worker(&["--no-coordinator"]).await;
        env.client.start(SCRIPTED_ACTIVITY, vec![]).delay(Duration::from_millis(1)).await.unwrap();
        assert_reported(&env, r#"activity="",cause="no_coordinator""#, "a timer is overdue").await;
    }

    async fn roots_without_recoveries_are_reported_at_max_waiting(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_MAX_WAITING", "1");
        let _worker = env.start_worker(&[]).await;
        let steps = vec![Call(vec![record_event("child"), wait_for_barrier("never")])];
        env.client.start(NO_RECOVERY, steps).await.unwrap();
        env.wait_for_event_count("child", 1).await;
        assert_eq!(env.run_cli(&["doctor"]).await.exit_code, Some(0));
        env.client.call(SECONDARY_ACTIVITY, vec![]).await.unwrap();

        let held_id = env.client.start(NO_RECOVERY, vec![]).await.unwrap();
        assert_reported(&env, r#"activity="fragile",cause="max_waiting""#, "are at max_waiting")
            .await;
        let reason = env.client.inspect().get_block_reason(held_id).await.unwrap().unwrap();
        assert!(reason.message.contains("at max_waiting and recoveries = 0"), "{reason:?}");
    }
}
